"""The README's three commands, from packages installed outside the checkout."""

import os
import re
import shutil
import sys
import tomllib
import zipfile

import pytest
from support import server
from support.tools import FIXTURES, ROOT, capture, check, need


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
markpatch trace -e boot -- ./server | grep -q ' boot: ready'
markpatch run -e boot -- ./server 2>&1 | grep -q '^boot: ready'
markpatch enable /usr/bin/python3.11 'python:import*start=%s' -o python
./python -c 'import json' 2>&1 | grep -q 'start: json'
c++ $(markpatch config --cflags) header/copies.cpp header/copies_other.cpp -o copies
markpatch list copies | grep -q '(.*)'
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(source, tmp_path):
    """The wheel gets the lowest dependencies that it allows, and a poorer Python."""
    need("git", "cc", "c++", "/usr/bin/python3.11")
    clone, work = tmp_path / "clone", tmp_path / "work"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", ".venv", "build", "__pycache__", ".*_cache"))
    if source == "wheel":
        check(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            check("git", *identity, *command, cwd=clone)
        package = f"git+file://{clone}"
    pins = lowest_dependencies() if source == "wheel" else []
    check(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    check(
        sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-compile", package, *pins
    )
    (tmp_path / "sitecustomize.py").write_text(POORER_PYTHON if source == "wheel" else "")
    shutil.rmtree(clone)
    shutil.copytree(FIXTURES, work, ignore=shutil.ignore_patterns("build"))
    script = """cc $(markpatch config --cflags) -O2 -s server.c store.c -o server
    markpatch list server
    markpatch enable server 'req_*' -o server.on 2>/dev/null && ./server.on"""
    environment = os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
    environment |= {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    check("sh", "-exc", script + "\n" + EVERY_VERB, cwd=work, env=environment)
    result = capture("sh", "-ec", script, cwd=work, env=environment)
    assert result.stderr.splitlines() == server.hits("req_start", "req_timing", "req_done", "req_error")
    assert "store_scan" in result.stdout
    assert result.stdout.endswith(server.OUTPUT)


def test_without_a_compiler_the_command_is_a_python_script(tmp_path):
    environment = os.environ | {"PATH": str(tmp_path)}
    check(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, env=environment)
    (wheel,) = tmp_path.glob("*-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        (script,) = (archive.read(name) for name in archive.namelist() if name.endswith("/scripts/markpatch"))
    assert script.startswith(b"#!python\n")
    assert check(sys.executable, "-c", script.decode(), "--version").startswith("markpatch ")
