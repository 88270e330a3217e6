"""Marking, tracing and patching as in the README, and the other verbs, from packages installed outside the checkout."""

import os
import platform
import re
import shutil
import sys
import tomllib
import zipfile

import pytest
from support import server
from support.docs import first_screen, missing_output
from support.examples import check_examples
from support.tools import FIXTURES, ISAS, ROOT, build, capture, check, need, run
from support.wheels import copy_checkout, release_wheel, with_caching_compilers

import markpatch


def lowest_dependencies():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [re.sub(r">=([\d.]+)(,<[\d.]+)?", r"==\1", dependency) for dependency in dependencies]


# Takes away what conda-forge's Python lacks, as it is built against an old libc, and what Python 3.12 has dropped.
POORER_PYTHON = """import fcntl, os, sys
for module in (os, fcntl):
    for name in [name for name in vars(module) if any(part in name for part in ("memfd", "MFD_", "SEAL", "OFD_"))]:
        delattr(module, name)
sys.modules.update(distutils=None, pkg_resources=None)
"""
EVERY_VERB = """cc $(markpatch config --cflags) -O2 -g -DCLASSIC=1 -w server.c store.c -o classic
markpatch list classic | grep -q 'store.c:[0-9]'
markpatch audit server >/dev/null
markpatch show server boot | grep -q 'test eax'
markpatch run -e boot -- ./server 2>&1 | grep -q '^boot: ready'
markpatch enable /usr/bin/python3.11 'python:import*start=%s' -o python
./python -c 'import json' 2>&1 | grep -q 'start: json'
c++ $(markpatch config --cflags) header/copies.cpp header/copies_other.cpp -o copies
markpatch list copies | grep -q '(.*)'
"""


# With only the package's own command, and the shell's built-in ones, on PATH.
WITHOUT_A_COMPILER = """markpatch enable /usr/bin/python3.11 'python:import*start=%s' -o python
./python -c 'import json'
markpatch fence server --before $MAIN -o fenced && ./fenced
markpatch run -e boot -- ./server
markpatch trace -e req_error -- ./server
"""
FOREIGN = "markpatch enable {0} app:floats -o {0}.on"


def check_first_screen(folder, environment):
    """The README's first commands mark, switch a flag, trace and patch, with no file of the checkout."""
    folder.mkdir()
    script = first_screen()
    assert all(word in script for word in ("MARK(", "MARK_IF(", "markpatch trace", "markpatch patch"))
    result = capture("sh", "-ec", script.replace(" && ", "\n"), cwd=folder, env=environment)
    assert (result.returncode, missing_output(script, result)) == (0, []), result.stderr


def check_without_a_compiler(venv, work, environment, isas):
    """The package has the added code of `isas`, and says what it needs for any other."""
    environment = environment | {"PATH": f"{venv}/bin", "XDG_CACHE_HOME": str(work / "untouched")}
    environment["MAIN"] = re.search(r"Entry point address: +(\w+)", check("readelf", "-h", work / "server"))[1]
    result = capture("/bin/sh", "-ec", WITHOUT_A_COMPILER, cwd=work, env=environment)
    assert result.returncode == 0, result.stderr
    assert {"python:import__find__load__start: json", "boot: ready"} <= set(result.stderr.splitlines())
    assert (result.stdout.count(server.OUTPUT), " req_error: " in result.stdout) == (3, True)
    for isa in ISAS[1:]:
        program = build(work / isa, FIXTURES / "usdt/forms.c", "-O1", isa=isa)
        result = capture("/bin/sh", "-ec", FOREIGN.format(program), env=environment)
        if isa in isas:
            assert run(f"{program}.on", isa=isa).stderr == "app:floats: 1.5 1.5 0.100000001\n"
        else:
            assert (result.returncode, "there is no C compiler for it" in result.stderr) == (2, True)
    assert not (work / "untouched").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(source, tmp_path):
    """The wheel is that of `make dist`. It gets the lowest dependencies that it allows, and a poorer Python."""
    need("git", "cc", "c++", "/usr/bin/python3.11")
    clone, work = tmp_path / "clone", tmp_path / "work"
    copy_checkout(clone)
    if source == "wheel":
        package = release_wheel(platform.machine())
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "test"]):
            check("git", *identity, *command, cwd=clone)
        check("git", "clone", "--bare", clone, tmp_path / "repository")
        package = f"git+file://{clone}"
    pins = lowest_dependencies() if source == "wheel" else []
    check(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    pip = sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python"
    check(*pip, "install", "--no-compile", package, *pins, env=with_caching_compilers(tmp_path / "compilers"))
    (tmp_path / "sitecustomize.py").write_text(POORER_PYTHON if source == "wheel" else "")
    shutil.rmtree(clone)
    shutil.copytree(FIXTURES, work, ignore=shutil.ignore_patterns("build"))
    script = """cc $(markpatch config --cflags) -O2 -s server.c store.c -o server
    markpatch list server
    markpatch enable server 'req_*' -o server.on 2>/dev/null && ./server.on"""
    environment = os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
    environment |= {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    check_first_screen(tmp_path / "empty", environment)
    result = capture("sh", "-ec", script, cwd=work, env=environment)
    check("sh", "-exc", EVERY_VERB, cwd=work, env=environment)
    assert result.stderr.splitlines() == server.hits("req_start", "req_timing", "req_done", "req_error")
    assert "store_scan" in result.stdout
    assert result.stdout.endswith(server.OUTPUT)
    check_without_a_compiler(tmp_path / "venv", work, environment, ISAS if source == "wheel" else ISAS[:1])
    patching = capture(
        "sh", "-c", "cc shop.c && markpatch patch a.out --at main --insert nop --in-place", cwd=work, env=environment
    )
    assert (patching.returncode, "needs keystone" in patching.stderr) == (
        (2, True) if source == "wheel" else (0, False)
    )
    if source == "git":  # what the package lacks is compiled once
        check("sh", "-ec", FOREIGN.format("thumb"), cwd=work, env=environment)
        check_examples(tmp_path / "examples", environment, tmp_path / "repository")
        assert run(work / "thumb.on", isa="thumb").stderr.startswith("app:floats: 1.5 ")
    assert [path.name for path in (tmp_path / "cache").glob("markpatch/*/*")] == ["dispatcher"] * (source == "git")


def test_without_a_compiler_the_command_is_a_python_script(tmp_path):
    environment = os.environ | {"PATH": str(tmp_path)}
    check(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, env=environment)
    (wheel,) = tmp_path.glob("*-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        (script,) = (archive.read(name) for name in archive.namelist() if name.endswith("/scripts/markpatch"))
    assert script.startswith(b"#!python\n")
    assert check(sys.executable, "-c", script.decode(), "--version").startswith("markpatch ")


def test_the_files_for_build_systems_give_this_version():
    for name in ("c_src/cmake/markpatchConfigVersion.cmake", "c_src/pkgconfig/markpatch-header.pc", "meson.build"):
        assert markpatch.__version__ in (ROOT / name).read_text()
