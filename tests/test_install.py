"""The README's three commands, from packages installed outside the checkout."""

import os
import shutil
import sys

import pytest
from support import server
from support.tools import FIXTURES, ROOT, capture, check, need


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(source, tmp_path):
    need("git", "cc")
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
    check(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    check(sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-compile", package)
    shutil.rmtree(clone)
    shutil.copytree(FIXTURES, work, ignore=shutil.ignore_patterns("build"))
    script = """cc $(markpatch config --cflags) -O2 -s server.c store.c -o server
    markpatch list server
    markpatch enable server 'req_*' -o server.on 2>/dev/null && ./server.on"""
    environment = os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
    result = capture("sh", "-ec", script, cwd=work, env=environment)
    assert result.stderr.splitlines() == server.hits("req_start", "req_timing", "req_done", "req_error")
    assert "store_scan" in result.stdout
    assert result.stdout.endswith(server.OUTPUT)
