"""The builds of examples/, as a user with markpatch on the PATH runs them."""

import shutil

from support.tools import ROOT, capture, check, need

_PKG_CONFIG = 'export PKG_CONFIG_PATH="$(markpatch config --pkgconfig-dir)"'
BUILDS = {
    "cmake": ("cmake", "cmake -B build && cmake --build build"),
    "cmake-dir": (
        "cmake",
        'cmake -B build -G Ninja -Dmarkpatch_DIR="$(markpatch config --cmake-dir)" && ninja -C build',
    ),
    "fetch": ("cmake-fetch", 'cmake -B build -DMARKPATCH_REPOSITORY="$REPOSITORY" && cmake --build build'),
    "meson": ("meson", f"{_PKG_CONFIG} && meson setup build && meson test -C build --print-errorlogs"),
    "subproject": (
        "meson",
        'git clone -q "$REPOSITORY" subprojects/markpatch; meson setup build && meson test -C build -v',
    ),
    "make": ("pkg-config", f"{_PKG_CONFIG} && make && mkdir -p build && cp app build"),
}
HITS = "run_begin: 1 words\nword: hello\nrun_end: \n"


def check_examples(directory, environment, repository):
    """Check that each example builds a program whose markers work, and fails on a finding of the audit."""
    need("cmake", "meson", "ninja", "pkg-config")
    environment = environment | {"REPOSITORY": str(repository)}
    for name, (folder, script) in BUILDS.items():
        home = shutil.copytree(ROOT / "examples", directory / name)
        options = {"cwd": home / folder, "env": environment}
        check("sh", "-c", script, **options)
        assert capture("sh", "-c", "markpatch enable build/app '*' -o on 2>&1 && ./on hello", **options).stderr == HITS
        (home / "main.c").write_text((home / "main.c").read_text().replace("MARK(word,", "MARK(renamed,"))
        for _ in range(2):  # a failed build must not leave a program that the next takes to be up to date
            result = capture("sh", "-c", script, **options)
            assert (result.returncode != 0, "[marker-missing]" in result.stdout) == (True, True), (name, result)
