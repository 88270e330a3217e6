"""Killing markpatch while it holds threads harms no program, since its helper process finishes the work."""

import contextlib
import itertools
import os
import signal
import subprocess
import time
from collections import deque

import pytest
from support.processes import SharedList, Target, native
from support.tools import FIXTURES, build, exhaustive
from support.tracing import code_of, eventually, program

import markpatch
from markpatch.targets.process.blocked_calls.resumer import CallResumer
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process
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
    "written": (Transaction, "_write"),
    "before the release": (CallResumer, "releasing"),
}


def is_helper():
    with open("/proc/self/comm") as name:
        return name.read().strip() == helper.NAME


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
        ("attach", "written", ["two"]),
        *(("attach", window, []) for window in WINDOWS),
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
        for window in ("written", "interrupted"):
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
        helper.in_helper([target.pid], lambda: is_helper() and os.kill(os.getpid(), signal.SIGKILL))


def test_the_work_is_done_without_a_helper_where_there_can_be_none(monkeypatch):
    def fail():
        raise BlockingIOError

    with Target("cat", user=None) as target:
        assert helper.in_helper([target.pid], is_helper)
        assert not helper.in_helper([os.getpid()], is_helper)
        with monkeypatch.context() as patch:
            patch.setattr(family, "yama_scope", lambda: 1)
            patch.setattr(family, "_CAP_SYS_PTRACE", 0)
            assert not helper.in_helper([target.pid], is_helper)
            assert not family.is_traceable_only_by_ancestors(os.getppid())
        monkeypatch.setattr(os, "fork", fail)
        assert not helper.in_helper([target.pid], is_helper)


# One thread keeps checking the results of the probed code, and another is blocked in a transfer that is partly done.
CHECKER = """#include <sys/socket.h>
static int pair[2];
static volatile long rounds, received;
__attribute__((noipa)) int twice(int n) { return 2 * n; }
static void *check(void *_) {
    nice(8); /* It leaves most of a busy processor to the tool and to other tests. */
    for (int expected = hit(3);; rounds++) if (hit(3) != expected || twice(4) != 8) abort();
    return _;
}
static void *receive(void *_) {
    for (;; received++) if (recv(pair[0], &(short){0}, 2, MSG_WAITALL) == 2) write(pair[1], "x", 1);
    return _;
}
int main(void) {
    pthread_t thread;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair), write(pair[1], "x", 1);
    pthread_create(&thread, 0, check, 0), pthread_create(&thread, 0, receive, 0);
    ANSWER(long before = rounds; long earlier = received; write(pair[1], "xx", 2);
           while (rounds < before + 100 || received == earlier) usleep(100))
}"""


@pytest.mark.parametrize(("kind", "stride"), [("dynamic", 5), exhaustive("dynamic", 1), exhaustive("i386", 1)])
@pytest.mark.parametrize("phase", ["attach", "detach"])
def test_a_program_runs_on_if_the_helper_is_killed_between_two_writes(kind, stride, phase, tmp_path, monkeypatch):
    """A later trace also puts back whatever has been left."""
    write_all, kills = Process.write_all, SharedList(tmp_path)

    def die_after_writing(limit, written):
        def dying(process, writes):
            while writes:
                mapping = process.mapping_at(writes[0].address)
                write_all(process, deque([writes.popleft()]))
                if is_helper() and mapping and mapping.inode and "x" in mapping.permissions and next(written) == limit:
                    kills.append(limit)
                    os.kill(os.getpid(), signal.SIGKILL)

        return dying

    path = program(tmp_path, CHECKER, kind=kind)
    for limit in itertools.count(0, stride):
        with Target(path, user=None) as target:
            code = code_of(target.pid)
            trace = attach(target.pid, functions=["twice"]) if phase == "detach" else None
            with monkeypatch.context() as patch, contextlib.suppress(markpatch.RefusedError):
                patch.setattr(Process, "write_all", die_after_writing(limit, itertools.count()))
                trace = trace or attach(target.pid, functions=["twice"])
                if phase == "detach":
                    trace.close()
            assert target.ask()[0] == "ok"
            if trace:
                trace.close()
            attach(target.pid).close()
            assert (target.ask()[0], code_of(target.pid)) == ("ok", code)
        if limit not in kills:
            break
    assert limit > 2
