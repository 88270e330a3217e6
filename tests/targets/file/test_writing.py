"""How the output comes to be: whole, or not at all."""

import errno
import os
import resource
import stat
import subprocess
import sys

import pytest
from support import server as expected
from support.tools import build_text, capture, cli, markers, need_root, run

import markpatch


def test_output_keeps_size_and_mode_and_only_the_site_differs(server):
    server.chmod(0o751)
    output = server.with_name("out")
    assert cli("enable", server, "req_start", "-o", output).status == 0
    assert stat.S_IMODE(output.stat().st_mode) == 0o751
    assert sum(old != new for old, new in zip(server.read_bytes(), output.read_bytes(), strict=True)) == 1
    assert run(output).stderr.splitlines() == expected.hits("req_start")


def test_dry_run_disassembles_and_writes_nothing(server):
    before = server.read_bytes(), os.listdir(server.parent)
    status, out, _ = cli("enable", server, "boot", "--dry-run")
    heading, old, new = out.splitlines()
    assert status == 0
    assert f"{markers(server)['boot'].sites[0].address:#x}" in heading
    assert ("test" in old, "jmp" in new) == (True, True)
    assert (server.read_bytes(), os.listdir(server.parent)) == before


def test_switching_twice_changes_nothing(server):
    markpatch.enable(server, "*", in_place=True)
    assert markpatch.enable(server, "*", in_place=True).edits == ()
    assert "already on" in cli("enable", server, "boot", "--in-place").err


def test_in_place_follows_a_symlink(server):
    link = server.with_name("link")
    link.symlink_to(server.name)
    assert cli("enable", link, "boot", "--in-place").status == 0
    assert link.is_symlink()
    assert markers(server)["boot"].state == "call"


def test_in_place_on_a_running_program(tmp_path):
    text = '#include <markpatch.h>\n#include <stdio.h>\nint main(void) { getchar(); MARK(m, "hit"); }'
    program = build_text(tmp_path, text, "-O2")
    with subprocess.Popen([program], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as running:
        assert cli("enable", program, "m", "--in-place").status == 0
        assert running.communicate(b"\n")[1] == b""
    assert run(program, input="\n").stderr == "m: hit\n"


def test_set_user_id_never_passes_to_another_owner(server):
    need_root("to give a file to another user")
    os.chown(server, 12345, 12345)
    server.chmod(0o4755)
    output = server.with_name("out")
    assert "not set-user-ID" in cli("enable", server, "boot", "-o", output).err
    assert stat.S_IMODE(output.stat().st_mode) == 0o755
    markpatch.enable(server, "boot", in_place=True)
    assert (stat.S_IMODE(server.stat().st_mode), server.stat().st_uid) == (0o4755, 12345)


@pytest.mark.parametrize("destination", ["--in-place", "--output=out"])
def test_no_room(server, destination):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    original = server.read_bytes()
    command = sys.executable, "-B", "-m", "markpatch", "enable", server, "*", destination
    result = capture(*command, preexec_fn=limit, cwd=server.parent)
    assert result.returncode == 2
    assert result.stderr.endswith("cannot be written: File too large\n")
    assert (server.read_bytes(), os.listdir(server.parent)) == (original, ["server"])


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["open", "pwrite", "pread", "fchown", "fchmod", "fsync", "replace"])
def test_a_failure_at_any_step_leaves_the_original(server, step, failure, monkeypatch):
    original, real = server.read_bytes(), getattr(os, step)
    for failing_call in range(1, 100):
        calls = iter(range(1, 1000))

        def sometimes(*arguments, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise failure
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, step, sometimes)
            status, _, err = cli("enable", server, "*", "--in-place")
        if status == 0:
            break
        assert status == 130 or (status == 2 and "No space left on device" in err and str(server) in err)
        assert (server.read_bytes(), os.listdir(server.parent)) == (original, ["server"])
    assert 1 < failing_call < 99


@pytest.mark.parametrize(("name", "cause"), [(".", "not a regular file"), ("missing/out", "No such file")])
def test_bad_destination(server, name, cause):
    status, _, err = cli("enable", server, "*", "-o", server.parent / name)
    assert status == 2
    assert cause in err


def test_options_may_come_between_the_patterns(server):
    assert cli("enable", server, "boot", "--in-place", "req_start").status == 0
    assert [name for name, marker in markers(server).items() if marker.state == "call"] == ["boot", "req_start"]
    assert cli("enable", server, "boot", "--in-place", "--nonsense").status == 2
