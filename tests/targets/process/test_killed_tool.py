"""Killing markpatch while it holds threads harms no program, since its helper process finishes the work."""

import os
import signal
import subprocess
import time

import pytest
from support.processes import SharedList, Target, native
from support.tools import FIXTURES, build, exhaustive
from support.tracing import eventually, program

import markpatch
from markpatch.targets.process.blocked_calls.resumer import CallResumer
from markpatch.targets.process.blocked_calls.sleepers import SleeperWatch
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs import family
from markpatch.targets.process.procfs.maps import blocked_call, is_dead, tracer_of
from markpatch.targets.process.ptrace import helper
from markpatch.targets.process.ptrace.remote_calls import RemoteThread
from markpatch.targets.process.ptrace.tracee import OutOfDateError, Tracee
from markpatch.targets.process.target import change_process
from markpatch.targets.process.transaction import Transaction

# Each window is the moment just after one of these has returned.
WINDOWS = {
    "interrupted": (Tracee, "interrupt"),
    "in a remote call": (RemoteThread, "system_call"),
    "behind a barrier": (SleeperWatch, "_place_barriers"),
    "written": (Transaction, "_write"),
    "before the release": (CallResumer, "releasing"),
}


def kill_inside(window, work):
    """Do some work in a child. Its whole process group gets SIGKILL as soon as the work is inside a window."""
    if tool := os.fork():
        assert os.waitpid(tool, 0)[1] == signal.SIGKILL
        return
    try:
        os.setsid()
        tool, (owner, name) = os.getpid(), WINDOWS[window]
        original = getattr(owner, name)

        def and_kill(*arguments):
            result = original(*arguments)
            if not is_dead(tool, tool):
                os.killpg(tool, signal.SIGKILL)
                eventually(lambda: is_dead(tool, tool))
            return result

        setattr(owner, name, and_kill)
        work()
    finally:
        os._exit(1)


def attach(pid, pattern="app:ev", **options):
    return markpatch.trace(pattern, pid=pid, buffer_size=4096, threads=8, **options)


@pytest.fixture(scope="module")
def writer_program(tmp_path_factory):
    text = """static char block[200000];
    static void *nap(void *_) { pause(); return _; }
    int main(int count, char **words) {
        if (count > 1) pthread_create(&(pthread_t){0}, 0, nap, 0);
        hit(1);
        return write(1, block, sizeof block) / 10000 + hit(0);
    }"""
    return program(tmp_path_factory.mktemp("writer"), text)


def keeps_changing(pid):
    """Have a job stop a process for all of its work, as the last resort after it was out of date."""

    def job(target):
        if not tracer_of(pid):
            raise OutOfDateError

    change_process(pid, job, ModuleCache())


WORK = {
    "attach": attach,
    "enable": lambda pid: markpatch.enable_process(pid, "app:ev"),
    "last resort": keeps_changing,
}


@pytest.mark.parametrize(
    ("work", "window", "threads"),
    [
        ("attach", "behind a barrier", ["two"]),
        *(("attach", window, []) for window in WINDOWS if window != "behind a barrier"),
        ("enable", "in a remote call", []),
        ("enable", "written", ["two"]),
        ("last resort", "interrupted", []),
    ],
)
def test_a_blocked_write_is_whole(work, window, threads, writer_program):
    with subprocess.Popen([writer_program, *threads], stdout=subprocess.PIPE) as writer:
        eventually(lambda: (call := blocked_call(writer.pid, writer.pid)) and call.arguments[0] == 1)
        kill_inside(window, lambda: WORK[work](writer.pid))
        eventually(lambda: not tracer_of(writer.pid))
        assert (len(writer.stdout.read()), writer.wait()) == (200000, 27)


@pytest.mark.parametrize("isa", ["x86_64", exhaustive("i386")])
def test_every_call_ends_as_it_would_have(isa, tmp_path):
    """fixtures/guest/blocked.c has the calls."""
    path = build(tmp_path / "blocked", FIXTURES / "guest/blocked.c", "-O2", "-pthread", *native(isa), isa=isa)
    with Target(path, "threads", "3000", user=None) as target:
        target.ask()
        time.sleep(1.2)
        for window in ("behind a barrier", "interrupted"):
            kill_inside(window, lambda: attach(target.pid, "ended"))
        eventually(lambda: not tracer_of(target.pid))
        assert target.ask()[0] == "done"


def test_a_helper_gives_up_once_the_tool_has_gone(tmp_path):
    helpers = SharedList(tmp_path)

    def outlive_the_tool():
        helpers.append(os.getpid())
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)

    with Target("cat", user=None) as target:
        kill_inside("written", lambda: helper.in_helper([target.pid], outlive_the_tool))
    (pid,) = helpers
    eventually(lambda: is_dead(pid, pid))


def test_a_killed_helper_is_an_error():
    with Target("cat", user=None) as target, pytest.raises(markpatch.RefusedError, match="has been killed"):
        helper.in_helper([target.pid], lambda: helper.is_helper() and os.kill(os.getpid(), signal.SIGKILL))


def test_the_work_is_done_without_a_helper_where_there_can_be_none(monkeypatch):
    def fail():
        raise BlockingIOError

    with Target("cat", user=None) as target:
        assert helper.in_helper([target.pid], helper.is_helper)
        assert not helper.in_helper([os.getpid()], helper.is_helper)
        with monkeypatch.context() as patch:
            patch.setattr(family, "yama_scope", lambda: 1)
            patch.setattr(family, "_CAP_SYS_PTRACE", 0)
            assert not helper.in_helper([target.pid], helper.is_helper)
            assert not family.is_traceable_only_by_ancestors(os.getppid())
        monkeypatch.setattr(os, "fork", fail)
        assert not helper.in_helper([target.pid], helper.is_helper)
