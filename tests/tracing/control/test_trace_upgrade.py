"""A process may still hold the tracing agent, the probes or the runtime of an earlier release."""

import os
import subprocess
import sys

import pytest
from support.confined import WITHOUT_PTRACE
from support.processes import Target
from support.release import unpack_release
from support.tools import cli
from support.tracing import code_of, eventually, finish, has_buffers, program, texts

import markpatch

FIRST_WITH_AN_AGENT = "25f354f"


def test_its_live_trace_is_named_and_what_a_killed_one_leaves_is_cleaned_up(tmp_path):
    earlier = unpack_release(FIRST_WITH_AN_AGENT)
    path = program(tmp_path, 'int main(void) { ANSWER(hit(n); MARK(own, "%d", n)) }')
    with Target(path, user=None) as target:
        code = code_of(target.pid)
        command = [sys.executable, "-m", "markpatch", "trace", "-e", "app:ev", "own", "--pid", str(target.pid)]
        options = {"cwd": earlier.directory, "env": os.environ | {"PYTHONPATH": str(earlier.directory)}}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as tool:
            try:
                eventually(lambda: code_of(target.pid) != code and has_buffers(target.pid), seconds=120)
                with pytest.raises(markpatch.RefusedError, match="an older markpatch is tracing it; end that"):
                    markpatch.trace("app:ev", pid=target.pid)
            finally:
                tool.kill()
        with markpatch.trace("app:ev", "own", pid=target.pid) as trace:
            target.ask()
            assert (texts(finish(trace)), trace.notices) == (["1", "1"], [])
        assert (target.ask()[0], code_of(target.pid) == code, has_buffers(target.pid)) == ("ok", True, False)


def test_a_probe_that_it_switched_on_can_be_traced_and_goes_on_printing(tmp_path):
    # The release needs padding behind the tiny `hit`, so another function must follow it.
    path = program(tmp_path, "void following(void) {} int main(void) { ANSWER(hit(n)) }")
    with Target(path, user=None) as target:
        code = code_of(target.pid)
        unpack_release(FIRST_WITH_AN_AGENT).tool("enable", "--pid", target.pid, "app:ev")
        with markpatch.trace("app:ev", pid=target.pid) as trace:
            assert target.ask() == ("ok", ["app:ev: 1"])
            assert [(event.marker, event.args) for event in finish(trace)] == [("app:ev", (1,))]
        assert target.ask() == ("ok", ["app:ev: 2"])
        markpatch.disable_process(target.pid, "app:ev")
        assert (target.ask(), code_of(target.pid) == code) == (("ok", []), True)


def test_its_trace_of_a_function_keeps_its_sites_while_it_runs_and_is_taken_out_once_killed(tmp_path):
    earlier = unpack_release(FIRST_WITH_AN_AGENT)
    text = """__attribute__((noipa)) int twice(int n) { return 1234567 * n + 89; }
    int main(void) { ANSWER(hit(n); twice(n)) }"""
    with Target(program(tmp_path, text), user=None) as target:
        code = code_of(target.pid)
        command = [sys.executable, "-m", "markpatch", "trace", "-f", "twice", "--pid", str(target.pid)]
        options = {"cwd": earlier.directory, "env": os.environ | {"PYTHONPATH": str(earlier.directory)}}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as tool:
            try:
                eventually(lambda: code_of(target.pid) != code and has_buffers(target.pid), seconds=120)
                with pytest.raises(markpatch.RefusedError, match="an older markpatch is tracing it; end that"):
                    markpatch.enable_process(target.pid, "app:ev")
            finally:
                tool.kill()
        markpatch.enable_process(target.pid, "app:ev")
        assert target.ask() == ("ok", ["app:ev: 1"])
        markpatch.disable_process(target.pid, "app:ev")
        assert code_of(target.pid) == code


def test_markers_are_traced_through_its_runtime(tmp_path):
    runtime = unpack_release(FIRST_WITH_AN_AGENT).runtime
    linking = "-Wl,--no-as-needed", f"-L{runtime}", "-lmarkpatch", f"-Wl,-rpath={runtime}"
    path = program(tmp_path, 'int main(void) { ANSWER(MARK(own, "%d %s %lx", -3, "text", -1L)) }', *linking)
    without_ptrace, recording = program(tmp_path, WITHOUT_PTRACE, name="wrapper"), tmp_path / "run.rec"
    with Target(path, user=None, env=os.environ | {"MARKPATCH_CONTROL": "1"}) as target:
        arguments = "record", "-e", "own", "--count", "1", "-o", recording, "--pid", str(target.pid)
        with subprocess.Popen([without_ptrace, sys.executable, "-m", "markpatch", *arguments]) as tool:
            try:
                eventually(lambda: target.ask() and tool.poll() is not None, seconds=120)
            finally:
                tool.kill()
    assert tool.returncode == 0
    assert cli("trace", "-i", recording).out.endswith("own: -3 text ffffffffffffffff\n")
