"""A thread whose call a stop would harm is left asleep if nothing is written, or else waited for or refused."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time

import pytest
from support.confined import FILTER
from support.processes import SharedList, Target
from support.tools import cli
from support.tracing import code_of, eventually, program

import markpatch
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs import sleeps
from markpatch.targets.process.procfs.family import descendants
from markpatch.targets.process.procfs.maps import blocked_call, status_of, threads_of
from markpatch.targets.process.ptrace import remote_calls
from markpatch.targets.process.target import change_process
from markpatch.targets.process.transaction import Transaction

HEADERS = "".join(f"#include <{name}.h>\n" for name in ["sys/socket", "sys/file", "sys/eventfd", "termios", "fcntl"])
PROBE = "__attribute__((aligned(4096), used)) void probe(const char *format, ...) {}\n"
FILTERED = "forbid(SYS_ppoll, SECCOMP_RET_KILL_PROCESS)"

# A thread waits for two bytes, of which it has one. A signal to the child sends the other.
WAKING = """static int pair[2];
static volatile int received, sum, is_trap_blocked;
static void wake(int number) { write(pair[1], "x", 1); }
static void *wait_then_hit(void *_) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGTRAP), %s;
    received = recv(pair[0], &(short){0}, 2, MSG_WAITALL);
    pthread_sigmask(0, 0, &set), is_trap_blocked = sigismember(&set, SIGTRAP);
    for (;;) sum = hit(3), usleep(1000);
    return _;
}
int main(void) {
    pthread_t thread;
    socketpair(AF_UNIX, SOCK_STREAM, 0, pair), wake(0), pthread_create(&thread, 0, wait_then_hit, 0);
    if (fork() == 0) return signal(SIGUSR1, wake), prctl(PR_SET_PDEATHSIG, SIGKILL), pause(), pause();
    usleep(50000);
    ANSWER(printf("%%d %%d %%d ", received, sum, is_trap_blocked))
}"""


@pytest.mark.parametrize(("kind", "is_blocked"), [("dynamic", False), ("dynamic", True), ("i386", False)])
def test_a_thread_whose_call_can_end_just_before_a_write_runs_nothing_until_the_last(
    kind, is_blocked, tmp_path, monkeypatch
):
    text = HEADERS + WAKING % ("pthread_sigmask(SIG_BLOCK, &set, 0)" if is_blocked else "(void)0")
    write, states = Transaction._write, SharedList(tmp_path)

    def wake_and_write(transaction):
        if not states:
            os.kill(child, signal.SIGUSR1)
            time.sleep(0.05)
            states.append(status_of(target.pid, sleeper)["State"][0])
        write(transaction)

    with Target(program(tmp_path, text, kind=kind), user=None) as target:
        (sleeper,), (child,) = set(threads_of(target.pid)) - {target.pid}, descendants([target.pid])
        code = code_of(target.pid)
        monkeypatch.setattr(Transaction, "_write", wake_and_write)
        with markpatch.trace("app:ev", pid=target.pid) as trace:
            assert next(iter(trace)).args == (3,)
        assert list(states) == ["t"]
        eventually(lambda: target.ask()[0] == f"2 16 {is_blocked:d} ok")
        assert code_of(target.pid) == code


def test_a_stop_that_only_looks_leaves_a_thread_asleep_until_it_wakes(tmp_path):
    looks = SharedList(tmp_path)

    def look(tracees):
        looks.append(len(tracees))
        if len(tracees) == 1:
            os.kill(child, signal.SIGUSR1)
            eventually(lambda: blocked_call(target.pid, sleeper) != call)

    with Target(program(tmp_path, HEADERS + WAKING % "(void)0"), user=None) as target:
        (sleeper,), (child,) = set(threads_of(target.pid)) - {target.pid}, descendants([target.pid])
        call = blocked_call(target.pid, sleeper)
        change_process(target.pid, lambda it: it.while_stopped(look), ModuleCache())
        assert list(looks) == [1, 2]
        eventually(lambda: target.ask()[0] == "2 16 0 ok")


@pytest.mark.parametrize("has_threads", [False, True])
def test_a_transfer_under_a_seccomp_filter_is_whole_however_often_it_blocks(has_threads, tmp_path):
    text = """static char block[300000];
    static void *fill(void *_) {
        do { MARK(own, "x"); usleep(20000); } while (write(1, block, sizeof block) == sizeof block);
        _exit(1);
    }
    int main(void) { pthread_t thread; %s; if (%d) pthread_create(&thread, 0, fill, 0), pause(); fill(0); }"""
    path = program(tmp_path, FILTER + PROBE + text % (FILTERED, has_threads))
    slow_reader = "int main(void) { for (char some[65536]; read(0, some, sizeof some) > 0;) usleep(3000); }"
    reader = program(tmp_path, slow_reader, name="reader")
    # A call that begins between the last look and the stop is still cut short (docs/live.md). That spoils about one try
    # in 30 on a busy machine. Without the wait for the call, nearly every try would fail.
    assert any(survives_switching(path, reader) for _ in range(3))


def survives_switching(path, reader):
    """Return whether a program that exits at a short write still runs after its marker has been switched often."""
    with subprocess.Popen([path], stdout=subprocess.PIPE) as writer, subprocess.Popen([reader], stdin=writer.stdout):
        try:
            eventually(lambda: status_of(writer.pid)["Seccomp"] == "2")
            for _ in range(4):
                markpatch.enable_process(writer.pid, "own", probe="probe")
                markpatch.disable_process(writer.pid, "own")
            time.sleep(0.05)
            return writer.poll() is None
        except markpatch.MarkpatchError:
            assert writer.wait(5) == 1
            return False
        finally:
            writer.kill()


# Each blocks the only thread on standard input, which is a Unix socket that has had one byte of two.
UNFINISHABLE = {
    "control buffer": """char control[64];
        struct msghdr header = {0, 0, &(struct iovec){&(short){0}, 2}, 1, control, sizeof control};
        return recvmsg(0, &header, MSG_WAITALL);""",
    "seccomp filter": f"{FILTERED}; return recv(0, &(short){{0}}, 2, MSG_WAITALL);",
}


@pytest.mark.parametrize("case", UNFINISHABLE)
def test_the_only_thread_is_refused_while_its_call_cannot_be_finished(case, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_calls, "PATIENCE", 0.2)
    path = program(tmp_path, HEADERS + FILTER + f"int main(void) {{ hit(1); {UNFINISHABLE[case]} }}", "-w")
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen([path], stdin=theirs) as process:
        try:
            ours.send(b"x")
            eventually(lambda: (call := blocked_call(process.pid, process.pid)) and call.arguments[0] == 0)
            time.sleep(0.05)
            code = code_of(process.pid)
            result = cli("trace", "-e", "app:ev", "--despite-seccomp", "--duration", "0.1", "--pid", process.pid)
            assert (result.status, "a stop could cut it short; try again" in result.err) == (2, True), result.err
            assert code_of(process.pid) == code
        finally:
            ours.send(b"x")
        assert process.wait(30) == 2


def test_a_timeout_that_cannot_be_kept_is_waited_out(tmp_path):
    """A terminal's VTIME starts again with each read, so the thread is taken just as one has begun."""
    text = """static long now(void) {
        struct timespec t;
        return clock_gettime(CLOCK_MONOTONIC, &t), t.tv_sec * 1000 + t.tv_nsec / 1000000;
    }
    int main(void) {
        struct termios settings;
        int master = posix_openpt(O_RDWR | O_NOCTTY);
        int slave = (unlockpt(master), open(ptsname(master), O_RDWR | O_NOCTTY));
        tcgetattr(slave, &settings), cfmakeraw(&settings);
        settings.c_cc[VMIN] = 0, settings.c_cc[VTIME] = 15, tcsetattr(slave, TCSANOW, &settings);
        for (long began; began = now(), read(slave, &(char){0}, 1) == 0;) hit(1), dprintf(1, "%ld\\n", now() - began);
    }"""
    with subprocess.Popen([program(tmp_path, HEADERS + text)], stdout=subprocess.PIPE) as process:
        try:
            time.sleep(0.5)
            began = time.monotonic()
            # On a busy machine, markpatch can miss each of those moments for five seconds, and then it refuses.
            eventually(lambda: cli("enable", "--pid", process.pid, "app:ev")[0] == 0, seconds=60)
            reads = 2 + int((time.monotonic() - began) / 1.5)
            assert all(1400 < int(process.stdout.readline()) < 1900 for _ in range(reads))
        finally:
            process.kill()


TIMED = """#include <sys/epoll.h>
static long now(void) {
    struct timespec t;
    return clock_gettime(CLOCK_MONOTONIC, &t), t.tv_sec * 1000 + t.tv_nsec / 1000000;
}
static void *wait_on(void *_) {
    int events = epoll_create1(0);
    for (long began; began = now(), !epoll_wait(events, &(struct epoll_event){0}, 1, %d);)
        hit(1), dprintf(1, "%%ld\\n", now() - began);
    return _;
}
int main(void) { if (%d) pthread_create(&(pthread_t){0}, 0, wait_on, 0), pause(); wait_on(0); }"""


@contextlib.contextmanager
def waiting(directory, milliseconds, has_threads=False):
    """Start a program that keeps waiting for so long, and prints the length of each wait."""
    with subprocess.Popen([program(directory, TIMED % (milliseconds, has_threads))], stdout=subprocess.PIPE) as process:
        try:
            eventually(lambda: len(threads_of(process.pid)) == 1 + has_threads)
            eventually(lambda: all(blocked_call(process.pid, thread) for thread in threads_of(process.pid)))
            yield process
        finally:
            process.kill()


def test_a_long_timeout_of_another_thread_ends_on_time(tmp_path):
    with waiting(tmp_path, 2000, has_threads=True) as process:
        time.sleep(0.7)
        markpatch.trace("app:ev", pid=process.pid).close()
        assert 1990 < int(process.stdout.readline()) < 2500


def test_a_timeout_whose_start_the_kernel_does_not_tell_is_caught_as_it_begins(tmp_path, monkeypatch):
    monkeypatch.setattr(sleeps, "_SCHEDULER_FIELDS", re.compile(b"no such field"))
    with waiting(tmp_path, 1500) as process:
        time.sleep(0.7)
        markpatch.enable_process(process.pid, "app:ev")
        assert all(1490 < int(process.stdout.readline()) < 2100 for _ in range(2))


def test_a_long_timeout_whose_start_the_kernel_does_not_tell_is_not_restarted(tmp_path, monkeypatch):
    monkeypatch.setattr(sleeps, "_SCHEDULER_FIELDS", re.compile(b"no such field"))
    monkeypatch.setattr(remote_calls, "PATIENCE", 0.2)
    with waiting(tmp_path, 999000) as process, pytest.raises(markpatch.RefusedError, match="start its timeout again"):
        time.sleep(0.05)
        markpatch.enable_process(process.pid, "app:ev")


IDLE = {
    "eventfd": "read(eventfd(0, 0), &(long long){0}, 8)",
    "flock": "flock(open(words[0], O_RDONLY), LOCK_EX), flock(open(words[0], O_RDONLY), LOCK_EX)",
    "accept under a filter": f"""int listener = socket(AF_UNIX, SOCK_STREAM, 0);
        bind(listener, &(struct sockaddr){{.sa_family = AF_UNIX}}, 2), listen(listener, 1);
        {FILTERED}, accept(listener, 0, 0)""",
}


@pytest.mark.parametrize("case", IDLE)
def test_an_idle_server_with_one_thread_is_traced_and_sleeps_on(case, tmp_path):
    path = program(tmp_path, HEADERS + FILTER + f"int main(int count, char **words) {{ hit(1); {IDLE[case]}; }}", "-w")
    with subprocess.Popen([path]) as process:
        try:
            eventually(lambda: status_of(process.pid)["State"][0] == "S")
            time.sleep(0.05)
            call = blocked_call(process.pid, process.pid)
            with markpatch.trace("app:ev", pid=process.pid, despite_seccomp=True) as trace:
                pass
            assert trace.notices == []
            eventually(lambda: blocked_call(process.pid, process.pid) == call)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("wait", "is_refused"),
    [
        ("poll(0, 0, -1)", False),
        ("clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &(struct timespec){1 << 29, 0}, 0)", False),
        ("syscall(SYS_futex, &(int){0}, 9, 0, &(struct timespec){1 << 29, 0}, 0, -1)", False),
        ("sleep(999)", True),
    ],
    ids=["poll", "deadline", "futex", "sleep"],
)
def test_without_restart_syscall_a_wait_is_repeated_unless_that_makes_it_late(wait, is_refused, tmp_path):
    forbid = "forbid(SYS_restart_syscall, SECCOMP_RET_KILL_PROCESS)"
    text = f'#include <poll.h>\nint main(void) {{ MARK(own, "x"); {forbid}; {wait}; }}'
    with subprocess.Popen([program(tmp_path, FILTER + PROBE + text)]) as process:
        try:
            eventually(lambda: status_of(process.pid)["Seccomp"] == "2" and blocked_call(process.pid, process.pid))
            time.sleep(0.05)
            call = blocked_call(process.pid, process.pid)
            with pytest.raises(markpatch.RefusedError, match="timeout") if is_refused else contextlib.nullcontext():
                change_process(process.pid, lambda it: it.while_all_stopped(len), ModuleCache(), patience=0.1)
            eventually(lambda: blocked_call(process.pid, process.pid) == call)
        finally:
            process.kill()
