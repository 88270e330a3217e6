"""patchelf moves a file's notes, as Nix, conda and auditwheel builds do. Its markers keep working."""

import functools
import shutil
import struct
import sys

import pytest
from support import server as expected
from support.auditing import complaints
from support.processes import Target
from support.tools import (
    FIXTURES,
    ISAS,
    build,
    build_runtime,
    build_text,
    capture,
    check,
    markers,
    need,
    overwrite,
    run,
    switched_on,
    with_sdt,
)

import markpatch
from markpatch.elf.opening import open_linked

SOURCES = FIXTURES / "server.c", FIXTURES / "store.c"
LONG_PATH = "$ORIGIN:" + "/absent" * 700
LOADER = "/lib64/" + "./" * 30 + "ld-linux-x86-64.so.2"
CHANGES = {
    "rpath": ["--force-rpath", "--set-rpath", LONG_PATH],
    "needed": ["--add-needed", "libm.so.6"],
    "interpreter": ["--set-interpreter", LOADER],
}
SHARED = "-shared", "-fPIC"
LIBRARY = '#include <markpatch.h>\nvoid NAME(void) { MARK(hit, "x"); }'
ATTACHER = r"""#include <dlfcn.h>
#include <markpatch.h>
#include <markpatch/runtime.h>
#include <stdio.h>
void linked(void);
static int hits;
static void count(void *, const char *, const char *, va_list) { hits++; }
int main(int, char **words) {
    int sites = mark_attach("hit", 0, count, 0);
    MARK(hit, "x");
    linked();
    ((void (*)(void))dlsym(dlopen(words[1], RTLD_NOW), "opened"))();
    printf("sites=%d hits=%d", sites, hits);
}"""


def our_notes(path):
    return [note for note in open_linked(str(path))[0].loaded_notes() if note.owner == b"markpatch"]


def patchelf(path, change="rpath"):
    """Gives whether that moved a note of ours."""
    need("patchelf")
    before = our_notes(path)
    check("patchelf", *CHANGES[change], path)
    return our_notes(path) != before


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    @functools.cache
    def built(isa="x86_64"):
        return build_runtime(tmp_path_factory.mktemp("runtime"), isa)

    return built


@pytest.mark.parametrize("header", ["today", "released"])
@pytest.mark.parametrize("mode", ["-pie", "-no-pie"])
@pytest.mark.parametrize(
    ("isa", "ld", "change"),
    [
        *((isa, "bfd", "rpath") for isa in ISAS),
        ("x86_64", "lld", "needed"),
        ("x86_64", "bfd", "interpreter"),
        ("x86_64", "gold", "rpath"),
        ("x86_64", "mold", "rpath"),
    ],
)
def test_the_tool_reads_and_switches_it(release, isa, ld, change, mode, header, tmp_path):
    include = release.include if header == "released" else None
    layout = "-DMARK_SLOTS" if change == "needed" else "-DNOP"
    program = build(tmp_path / "server", *SOURCES, "-O2", "-s", mode, layout, isa=isa, ld=ld, include=include)
    before = markers(program)
    assert patchelf(program, change) or (mode, change) != ("-no-pie", "rpath")  # else it moves only what is in the way
    assert (markers(program), complaints(program)) == (before, [])
    assert run(switched_on(program), isa=isa).stderr.splitlines() == expected.HITS


@pytest.mark.parametrize("mode", ["-pie", "-no-pie"])
def test_a_process_whose_file_is_gone_is_switched(mode, tmp_path):
    program = build(tmp_path / "server", FIXTURES / "live/server.c", mode)
    assert patchelf(program)
    with Target(program, user=None) as target:
        program.unlink()
        markpatch.enable_process(target.pid, "req_done")
        assert target.ask()[1] == ["req_done: 2 0"]


def attacher(directory, runtime_file, mode, isa="x86_64", **options):
    """A program, a library that it links and one that it opens, each with a marker."""
    options["isa"] = isa
    linked = build_text(directory, LIBRARY, *SHARED, "-DNAME=linked", name="liblinked.so", **options)
    opened = build_text(directory, LIBRARY, *SHARED, "-DNAME=opened", name="opened.so", **options)
    flags = mode, f"-L{directory}", "-llinked", str(runtime_file), f"-Wl,-rpath={directory}"
    return build_text(directory, ATTACHER, *flags, **options), linked, opened


@pytest.mark.parametrize("mode", ["-pie", "-no-pie"])
@pytest.mark.parametrize(
    ("isa", "form"), [("x86_64", "libmarkpatch.so"), *((isa, "libmarkpatch.a") for isa in ISAS if isa != "arm")]
)
def test_the_runtime_and_its_modules_find_each_other(runtime, isa, form, mode, tmp_path):
    own = shutil.copy(runtime(isa) / form, tmp_path / form)
    program, _, opened = files = attacher(tmp_path, own, mode, isa)
    moved = [patchelf(file) for file in (*files, *[own] * form.endswith(".so"))]
    assert any(moved)
    result = run(program, opened, isa=isa)
    assert (result.returncode, result.stdout) == (0, "sites=2 hits=3")


@pytest.mark.parametrize("ld", ["bfd", "gold", "lld", "mold"])
@pytest.mark.parametrize("form", ["libmarkpatch.so", "libmarkpatch.a"])
def test_the_runtime_and_the_released_headers_modules_find_each_other(runtime, release, form, ld, tmp_path):
    own = shutil.copy(runtime() / form, tmp_path / form)
    program, _, opened = files = attacher(tmp_path, own, "-pie", include=release.include, ld=ld)
    for file in (*files, *[own] * form.endswith(".so")):
        for change in ("rpath", "needed"):
            patchelf(file, change)
    assert run(program, opened).stdout == "sites=2 hits=3"


def test_a_released_program_that_links_the_runtime_and_is_no_pie(runtime, release, tmp_path):
    text = ATTACHER.replace("linked();", "").replace(
        '((void (*)(void))dlsym(dlopen(words[1], RTLD_NOW), "opened"))()', "(void)words"
    )
    program = build_text(tmp_path, text, "-no-pie", str(runtime() / "libmarkpatch.a"), include=release.include)
    assert patchelf(program)
    assert run(program).stdout == "sites=1 hits=1"


def test_a_module_does_not_follow_the_released_runtimes_moved_note(release, tmp_path):
    own = tmp_path / "libmarkpatch.so"
    shutil.copy(release.runtime / own.name, own)
    program, _, opened = attacher(tmp_path, own, "-pie")
    assert patchelf(own)
    result = run(program, opened)
    assert (result.returncode, result.stdout) == (0, "sites=2 hits=2")


@pytest.mark.parametrize("offset", [0, 24, -4096, 1 << 20, -(1 << 31)])
def test_the_runtime_survives_any_note(runtime, offset, tmp_path):
    program, linked, opened = attacher(tmp_path, runtime() / "libmarkpatch.a", "-pie")
    for file in (program, linked):
        elf = open_linked(str(file))[0]
        for note in our_notes(file):
            for field in range(4, len(note.contents), 4):
                overwrite(file, elf.offset_of(note.position + field), struct.pack("<i", offset))
    result = run(program, opened)
    assert (result.returncode, result.stdout.split()[0]) == (0, "sites=0")


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("mode", ["-pie", "-no-pie"])
@pytest.mark.parametrize("isa", ["x86_64", "aarch64"])
def test_code_is_added_before_or_after_it(isa, mode, order, tmp_path):
    text = """#include <markpatch.h>
    #include <sys/sdt.h>
    int main(int n, char **) { MARK(own, "%d", n); STAP_PROBE1(app, one, n); STAP_PROBE1(app, two, n + 1); }"""
    program = build_text(tmp_path, text, mode, *with_sdt(tmp_path), isa=isa)
    if order == "after":
        patchelf(program)
    markpatch.enable(program, "app:one", in_place=True)
    if order == "before":
        patchelf(program)
    markpatch.enable(program, "own", in_place=True)
    assert run(program, isa=isa).stderr == "own: 1\napp:one: 1\n"
    markpatch.disable(program, "own", "app:one", in_place=True)
    if isa == "x86_64":
        result = capture(sys.executable, "-m", "markpatch", "run", "-e", "*o*e", "-e", "own", program)
        assert result.stderr == "own: 1\napp:one: 1\n"
    if (order, mode) == ("before", "-pie"):  # patchelf's segment now follows ours, which cannot grow
        with pytest.raises(markpatch.RefusedError, match="before that tool"):
            markpatch.enable(program, "app:two", in_place=True)
    else:
        assert run(switched_on(program, "app:two"), isa=isa).stderr == "app:two: 2\n"
