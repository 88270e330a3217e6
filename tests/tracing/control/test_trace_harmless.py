"""A traced process runs correctly, and is left as it was, however the trace ends and whoever else is watching."""

import os
import random
import re
import signal
import subprocess
import sys
import time

import pytest
from support.processes import SharedList, Target
from support.tools import capture, exhaustive, need, need_root
from support.tracing import address_space, code_of, eventually, finish, has_buffers, program, spinner, texts

import markpatch
from markpatch.targets.process import transaction as memory
from markpatch.targets.process.procfs.maps import blocked_call, status_of
from markpatch.targets.process.ptrace import remote_calls

ALL = "app:*", "own"
TOOL = sys.executable, "-m", "markpatch", "trace"
SERVER = 'int main(void) { ANSWER(hit(n); MARK(own, "%d", n)) }'


def many_times(count):
    """Return the cases of a stress test: `count` rounds on request, and a tenth as many or fewer in CI."""
    full = [pytest.param(kind, count, marks=pytest.mark.on_request) for kind in ("dynamic", "static", "musl")]
    return [
        *full,
        exhaustive("dynamic", count // 10),
        exhaustive("static", count // 30),
        exhaustive("musl", count // 30),
    ]


def attach(pid, *patterns):
    return markpatch.trace(*patterns or ALL, pid=pid, buffer_size=4096, threads=8)


@pytest.mark.parametrize(("kind", "rounds"), [*many_times(1000), ("dynamic", 40), ("i386", 20)])
def test_attaching_and_detaching_under_signals(kind, rounds, tmp_path, monkeypatch):
    moved, move_threads = SharedList(tmp_path), memory.move_threads
    monkeypatch.setattr(memory, "move_threads", lambda *arguments: moved.append(move_threads(*arguments)))
    choices = [ALL, ["app:cramped"], ["app:short=%lx", "own"]]
    with Target(spinner(tmp_path, kind), user=None) as target:
        before, code, seen = target.ask()[0], code_of(target.pid), set()
        for round in range(rounds + 400):
            if round >= rounds and any(moved):
                break
            with attach(target.pid, *choices[round % 3]) as trace:
                seen.add(next(iter(trace)).marker)
            assert trace.notices == []
            if round == 3:
                size = address_space(target.pid)
        assert (target.ask()[0], code_of(target.pid) == code) == (before, True)
        assert (address_space(target.pid), has_buffers(target.pid)) == (size, False)
    assert "app:cramped" in seen
    assert sum(moved) > 0  # so the threads were in the way


def kill_a_tool(pid, chance, duration):
    """At a random instant. Every other time, that is just after it has begun to hold a thread."""
    if not (tool := os.fork()):
        try:
            while True:
                attach(pid).close()
        finally:
            os._exit(1)
    time.sleep(chance.random() * duration)
    if chance.random() < 0.5:
        threads, deadline = os.listdir(f"/proc/{pid}/task"), time.monotonic() + 1
        while time.monotonic() < deadline and all(status_of(pid, int(it))["TracerPid"] == "0" for it in threads):
            time.sleep(0.0002)
        time.sleep(chance.random() * 0.001)
    os.kill(tool, signal.SIGKILL)
    assert os.waitpid(tool, 0)[1] == signal.SIGKILL


@pytest.mark.parametrize(("kind", "kills"), [*many_times(300), ("static", 20), ("i386", 20)])
def test_the_tool_is_killed_at_random_instants(kind, kills, tmp_path):
    chance = random.Random(kind)
    with Target(spinner(tmp_path, kind), user=None) as target:
        before, code = target.ask()[0], code_of(target.pid)
        attach(target.pid).close()
        started = time.monotonic()
        attach(target.pid).close()
        duration, size = time.monotonic() - started, address_space(target.pid)
        for _ in range(kills):
            kill_a_tool(target.pid, chance, duration)
            assert target.ask()[0].startswith("semaphore")
        attach(target.pid, "own").close()
        assert (target.ask()[0], code_of(target.pid) == code) == (before, True)
        assert (address_space(target.pid) < size + 65536, has_buffers(target.pid)) == (True, False)


BLOCKED = r"""
static volatile int signals;
static void count(int number) { signals++; }
static long now(void) {
    struct timespec t;
    return clock_gettime(CLOCK_MONOTONIC, &t), t.tv_sec * 1000 + t.tv_nsec / 1000000;
}
int main(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = count}, 0);
    for (char byte; read(0, &byte, 1) == 1; fflush(stdout)) {
        long started = now(), result = 0;
        hit(byte);
        if (byte == 's') result = nanosleep(&(struct timespec){1, 500000000}, 0);
        if (byte == 'r') result = read(0, &byte, 1);
        printf("%ld %d %ld\n", result, signals, (now() - started + 100) / 500);
    }
}"""


@pytest.mark.parametrize("kind", ["dynamic", "i386"])
@pytest.mark.parametrize("is_abandoned", [False, True], ids=["restored", "abandoned"])
def test_a_thread_used_for_a_remote_call_sleeps_no_longer_and_no_shorter(kind, is_abandoned, tmp_path, monkeypatch):
    """An abandoned thread is left to find its own way out of the remote-call stub, as if the tool had died."""
    with Target(program(tmp_path, BLOCKED, kind=kind), user=None) as target:
        attach(target.pid, "app:ev").close()
        code = code_of(target.pid)
        with monkeypatch.context() as patch:
            if is_abandoned:
                patch.setattr(remote_calls.RemoteThread, "bring_to_rest", lambda _: False)
            print("s", end="", file=target.process.stdin, flush=True)
            time.sleep(0.5)
            attach(target.pid, "app:ev").close()
        assert target.process.stdout.readline() == "0 0 3\n"
        attach(target.pid, "app:ev").close()
        assert code_of(target.pid) == code


@pytest.mark.parametrize("kind", ["dynamic", "i386"])
def test_a_signal_during_a_remote_call_interrupts_the_call_that_it_would_have(kind, tmp_path, monkeypatch):
    with Target(program(tmp_path, BLOCKED, kind=kind), user=None) as target:
        call = remote_calls.RemoteThread.call
        monkeypatch.setattr(
            remote_calls.RemoteThread, "call", lambda *words: (os.kill(target.pid, signal.SIGUSR1), call(*words))[1]
        )
        print("r", end="", file=target.process.stdin, flush=True)
        time.sleep(0.1)
        with attach(target.pid, "app:ev"):
            assert target.process.stdout.readline().startswith("-1 1 ")


def test_a_stopped_process_stays_stopped(tmp_path):
    with Target(program(tmp_path, SERVER), user=None) as target:
        os.kill(target.pid, signal.SIGSTOP)
        os.waitpid(target.pid, os.WUNTRACED)
        with attach(target.pid) as trace:
            eventually(lambda: status_of(target.pid)["State"][0] == "T")
            os.kill(target.pid, signal.SIGCONT)
            target.ask()
            assert texts(finish(trace)) == ["1", "1"]


@pytest.mark.parametrize(
    "cleaner", [lambda pid: attach(pid, "own").close(), lambda pid: markpatch.disable_process(pid, "own")]
)
def test_after_a_kill_hits_fall_silent_and_the_next_trace_or_switch_cleans_up(cleaner, tmp_path):
    with Target(spinner(tmp_path, "dynamic"), user=None) as target:
        before, code = target.ask()[0], code_of(target.pid)
        with subprocess.Popen([*TOOL, "-e", *ALL, "--pid", str(target.pid)], stdout=subprocess.PIPE) as tool:
            tool.stdout.readline()
            assert target.ask()[0].startswith("semaphore 1,")
            tool.kill()
        assert (target.ask()[0], code_of(target.pid) == code) == (before, False)
        cleaner(target.pid)
        assert (code_of(target.pid) == code, has_buffers(target.pid)) == (True, False)


def test_a_stopped_tool_holds_a_process_up_only_once(tmp_path):
    text = 'int main(void) { ANSWER(hit(n); dlclose(dlopen("libm.so.6", RTLD_NOW))) }'
    with Target(program(tmp_path, text), user=None) as target:
        command = [*TOOL, "-e", "app:ev", "--pid", str(target.pid)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as tool:
            eventually(lambda: len(os.listdir(f"/proc/{tool.pid}/task")) > 2 and has_buffers(target.pid))
            time.sleep(1)
            tool.send_signal(signal.SIGSTOP)
            assert [target.ask()[0] for _ in range(50)] == 50 * ["ok"]
            tool.send_signal(signal.SIGCONT)
            assert "went on without it" in tool.stderr.readline()
            tool.terminate()
            assert len(tool.stdout.readlines()) == 50


def test_two_traces_and_enable_share_a_probe_and_leave_in_any_order(tmp_path):
    with Target(program(tmp_path, SERVER), user=None) as target:
        code = code_of(target.pid)
        with attach(target.pid, "app:ev=first %d") as first, attach(target.pid, "app:ev=second %x", "own") as second:
            markpatch.enable_process(target.pid, "app:ev=printed %d")
            assert target.ask()[1] == ["app:ev: printed 1"]
            assert texts(finish(first)) == ["first 1"]
            assert target.ask()[1] == ["app:ev: printed 2"]
            markpatch.disable_process(target.pid, "app:ev", "own")
            assert target.ask()[1] == []
            assert texts(finish(second)) == ["second 1", "1", "second 2", "2", "second 3", "3"]
        assert (code_of(target.pid) == code, has_buffers(target.pid)) == (True, False)


def test_a_ninth_trace_is_refused(tmp_path):
    with Target(program(tmp_path, SERVER), user=None) as target:
        traces = [attach(target.pid) for _ in range(8)]
        with pytest.raises(markpatch.RefusedError, match="as many traces as it can take"):
            attach(target.pid)
        target.ask()
        assert [texts(finish(trace)) for trace in traces] == 8 * [["1", "1"]]
        for trace in traces:
            trace.close()


def test_gdb_watches_a_traced_probe(tmp_path):
    need("gdb")
    with Target(program(tmp_path, SERVER), user=None) as target, attach(target.pid, "app:ev") as trace:
        script = ["break -probe-stap app:ev", f"shell echo > /proc/{os.getpid()}/fd/{target.process.stdin.fileno()}"]
        script += ["continue", "print $_probe_arg0", "detach"]
        out = capture("gdb", "-nx", "-batch", "-p", target.pid, *(f"-ex={line}" for line in script)).stdout
        assert ("$1 = 1" in out, target.process.stdout.readline(), target.ask()[0]) == (True, "ok\n", "ok")
        assert texts(finish(trace)) == ["1", "2"]


@pytest.mark.parametrize("bpftrace_is_first", [True, False])
def test_bpftrace_watches_a_traced_probe_and_either_may_leave_first(bpftrace_is_first, tmp_path):
    need("bpftrace")
    need_root("for bpftrace")
    path = spinner(tmp_path, "dynamic")

    def start_bpftrace():
        script = f'usdt:{path}:app:cramped /arg0 % 600000 == 0/ {{ printf("value %lu\\n", arg0); }}'
        peer = subprocess.Popen(["bpftrace", "-B", "line", "-e", script], stdout=subprocess.PIPE, text=True)
        assert any(re.fullmatch(r"value \d+\n", line) for line in peer.stdout)
        return peer

    with Target(path, user=None) as target:
        before, code = target.ask()[0], code_of(target.pid)
        peer = start_bpftrace() if bpftrace_is_first else None
        with attach(target.pid, "app:cramped") as trace, peer or start_bpftrace() as peer:
            try:
                assert target.ask()[0].startswith("semaphore 2,")
                assert next(iter(trace)).marker == "app:cramped"
                if not bpftrace_is_first:
                    trace.close()
            finally:
                peer.terminate()
        assert (target.ask()[0], code_of(target.pid) == code) == (before, True)


def test_a_probe_whose_code_another_tool_has_changed_is_named_and_left(tmp_path):
    path = program(tmp_path, SERVER, "-no-pie")
    (site,) = next(it for it in markpatch.list_markers(path)[0].markers if it.name == "app:ev").sites
    with Target(path, user=None) as target, open(f"/proc/{target.pid}/mem", "r+b", buffering=0) as file:
        file.seek(site.address - 8)
        file.write(b"\xcc" * 24)
        with attach(target.pid) as trace:
            assert re.search(r"cannot switch 'app:ev': .* is not as in the file", trace.notices[0])
        with pytest.raises(markpatch.RefusedError, match="cannot switch 'app:ev'"):
            attach(target.pid, "app:ev", "own")
        assert not has_buffers(target.pid)


def test_the_thread_that_makes_remote_calls_is_one_that_sleeps(tmp_path, monkeypatch):
    text = """static void *nap(void *_) { pause(); return _; }
    int main(void) { pthread_t t; pthread_create(&t, 0, nap, 0); ANSWER(hit(n)) }"""
    callers, run = SharedList(tmp_path), remote_calls._run_in_stub
    monkeypatch.setattr(remote_calls, "_run_in_stub", lambda *words: (callers.append(words[2].thread), run(*words))[1])
    with Target(program(tmp_path, text), user=None) as target:
        (sleeper,) = {int(it) for it in os.listdir(f"/proc/{target.pid}/task")} - {target.pid}
        eventually(lambda: blocked_call(target.pid, sleeper))
        with attach(target.pid, "app:ev"):
            assert next(iter(callers)) == sleeper
