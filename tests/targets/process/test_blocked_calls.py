"""A system call ends as it would have, though its thread is stopped or makes remote calls meanwhile."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from support.processes import Target, native
from support.tools import FIXTURES, build, build_text, capture, exhaustive
from support.tracing import code_of, eventually, has_buffers, program

import markpatch
from markpatch.targets.process.blocked_calls import resumer, sleepers, stub_regions
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs import descriptors
from markpatch.targets.process.procfs.maps import blocked_call
from markpatch.targets.process.target import change_process

TIMEOUT_MS = 5000
RECVMMSG_AND_CONNECT = 299, 42  # on x86-64


def blocked(directory, isa, *flags):
    return build(
        directory / "blocked",
        FIXTURES / "guest/blocked.c",
        "-O2",
        "-pthread",
        *native(isa) * (not flags),
        *flags,
        isa=isa,
    )


def come_and_go(pid, pattern="ended", **options):
    with markpatch.trace(pattern, pid=pid, buffer_size=4096, threads=8, **options) as trace:
        pass
    assert trace.notices == []


@pytest.fixture
def no_sleepers(monkeypatch):
    """Has every thread stopped, even by a stop that writes nothing."""
    monkeypatch.setattr(sleepers.SleeperWatch, "_stays_asleep", lambda *_: False)


def without_sockets(copy):
    """Return a way to copy a descriptor that fails for a socket, as it does where pidfd_getfd is denied."""

    def failing(descriptor):
        is_socket = os.readlink(f"/proc/{descriptor.thread}/fd/{descriptor.number}").startswith("socket:")
        call = blocked_call(descriptor.pid, descriptor.thread)
        if is_socket and descriptor.number not in unfinishable and call and call.number in RECVMMSG_AND_CONNECT:
            unfinishable.add(descriptor.number)
        if is_socket and descriptor.number not in unfinishable:
            raise PermissionError
        return copy(descriptor)

    unfinishable = set()
    return failing


@pytest.mark.parametrize(
    ("isa", "flags", "way"),
    [
        ("x86_64", [], "stopped"),
        ("i386", [], "stopped"),
        ("x86_64", [], "hidden sockets"),
        ("x86_64", [], "remote call"),
        exhaustive("i386", [], "remote call"),
        exhaustive("x86_64", [], "as usual"),
        exhaustive("i386", [], "as usual"),
        exhaustive("x86_64", ["-static"], "stopped"),
        exhaustive("i386", ["-static"], "stopped"),
    ],
)
def test_every_call_ends_as_it_would_have(isa, flags, way, tmp_path, request, monkeypatch):
    """fixtures/guest/blocked.c has the calls. Each is in a process of its own where it is to make a remote call."""
    if way == "stopped":
        request.getfixturevalue("no_sleepers")
    if way == "hidden sockets":
        monkeypatch.setattr(descriptors.Descriptor, "_copy", without_sockets(descriptors.Descriptor._copy))
    monkeypatch.setattr(stub_regions, "_may_unwind", lambda *_: False)
    mode = "processes" if way == "remote call" else "threads"
    with Target(blocked(tmp_path, isa, *flags), mode, str(TIMEOUT_MS), user=None) as target:
        code = code_of(target.pid)
        come_and_go(target.pid)
        assert target.ask()[0] == "started"
        time.sleep(1.5)
        come_and_go(target.pid, children=True)
        assert (code.items() <= code_of(target.pid).items(), has_buffers(target.pid)) == (True, False)
        assert target.ask()[0] == "done"


@pytest.mark.parametrize("isa", ["x86_64", exhaustive("i386")])
def test_a_long_stop_makes_no_timeout_late(isa, tmp_path):
    with Target(blocked(tmp_path, isa), "threads", "3000", user=None) as target:
        target.ask()
        time.sleep(0.3)
        change_process(target.pid, lambda it: it.while_all_stopped(lambda _: time.sleep(1.5)), ModuleCache())
        assert target.ask()[0] == "done"


WRITER = """static char block[200000];
__attribute__((aligned(4096), used)) void probe(const char *format, ...) {}
static void nothing(int number) {}
int main(void) {
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = nothing}, 0);
    MARK(own, "%d", hit(1));
    return write(1, block, sizeof block) / 10000;
}"""


def is_writing(pid):
    return (call := blocked_call(pid, pid)) and call.arguments[0] == 1


@pytest.mark.parametrize("verb", ["enable", "enable a USDT probe", "trace a function"])
def test_a_single_threads_write_is_finished(verb, tmp_path, no_sleepers):
    with subprocess.Popen([program(tmp_path, WRITER)], stdout=subprocess.PIPE) as writer:
        eventually(lambda: is_writing(writer.pid))
        if verb == "enable":
            markpatch.enable_process(writer.pid, "own", probe="probe")
        elif verb == "enable a USDT probe":
            markpatch.enable_process(writer.pid, "app:ev")
        else:
            come_and_go(writer.pid, "own", functions=["probe"])
        assert (len(writer.stdout.read()), writer.wait()) == (200000, 20)


@pytest.mark.parametrize(("event", "status"), [("signal", 6), ("hang-up", -signal.SIGPIPE)])
def test_a_write_that_is_being_finished_can_still_be_cut_short(event, status, tmp_path):
    with subprocess.Popen([program(tmp_path, WRITER)], stdout=subprocess.PIPE) as writer:
        eventually(lambda: is_writing(writer.pid))
        come_and_go(writer.pid, "own")
        eventually(lambda: is_writing(writer.pid))
        if event == "signal":
            writer.send_signal(signal.SIGUSR1)
        else:
            writer.stdout.close()
        assert writer.wait(30) == status


def test_a_busy_writer_is_never_cut_short(tmp_path):
    text = """static char block[300000];
    static int ends[2];
    static volatile int short_writes;
    static void *drain(void *_) { for (char some[4096];;) read(ends[0], some, sizeof some); return _; }
    static void *fill(void *_) {
        for (;; usleep(100)) short_writes += write(ends[1], block, sizeof block) != sizeof block;
        return _;
    }
    int main(void) {
        pthread_t thread;
        pipe(ends), pthread_create(&thread, 0, drain, 0), pthread_create(&thread, 0, fill, 0);
        ANSWER(hit(n); printf("%d ", short_writes))
    }"""
    with Target(program(tmp_path, text), user=None) as target:
        for _ in range(8):
            come_and_go(target.pid, "app:ev")
        assert target.ask()[0] == "0 ok"


def test_loading_the_runtime_does_not_restart_a_timeout(tmp_path):
    text = """#include <sys/epoll.h>
    static long now(void) {
        struct timespec t;
        return clock_gettime(CLOCK_MONOTONIC, &t), t.tv_sec * 1000 + t.tv_nsec / 1000000;
    }
    int main(void) {
        ANSWER(MARK(own, "x"); long began = now();
               printf("%d ", n ? epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, 4000) : 0);
               printf("%ld ", (now() - began) / 1000))
    }"""
    path, library = program(tmp_path, text), build_text(tmp_path, "int unused;", "-shared", name="empty.so")
    with Target(path, user=None) as warm_up:  # the runtime is compiled at its first use
        markpatch.load(warm_up.pid, library)
    with Target(path, user=None) as target:
        print(file=target.process.stdin, flush=True)
        time.sleep(1.2)
        markpatch.load(target.pid, library)
        assert target.process.stdout.readline() == "0 4 ok\n"


CANCELLED = """#include <markpatch.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>
static int unwound, ends[2], pair[2];
static char block[200000];
struct Guard { ~Guard() { unwound++; } };
static void *wait_in(void *which) {
    Guard guard;
    epoll_event event;
    timeval timeout = {999, 0};
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    if (which == ends) return (void *)write(ends[1], block, sizeof block);
    if (which == pair) return (void *)read(pair[0], block, 1);
    return (void *)(long)epoll_wait(epoll_create1(0), &event, 1, 999000);
}
int main() {
    pthread_t threads[3];
    void *which[] = {ends, pair, 0};
    if (pipe(ends) || socketpair(AF_UNIX, SOCK_STREAM, 0, pair)) return 1;
    getchar(), puts("ready"), fflush(stdout), getchar();
    for (int n = 0; n < 3; n++) pthread_create(&threads[n], 0, wait_in, which[n]);
    usleep(20000), puts("started"), fflush(stdout), getchar();
    MARK(ended, "x");
    for (pthread_t thread : threads) pthread_cancel(thread), pthread_join(thread, 0);
    printf("%d\\n", unwound);
}"""


@pytest.mark.parametrize("blocks", ["before the trace", "just before it ends"])
def test_blocked_threads_can_be_cancelled_after_a_trace(blocks, tmp_path):
    with Target(build_text(tmp_path, CANCELLED, "-O2", "-pthread", suffix=".cpp"), user=None) as target:
        if blocks == "before the trace":
            target.ask()
        with markpatch.trace("ended", pid=target.pid):
            if blocks == "just before it ends":
                target.ask()
        assert target.ask()[0] == "3"


CANCELLED_WRITER = """#include <poll.h>
static char block[200000];
static int ends[2];
static void *fill(void *unused) {
    long count = write(ends[1], block, sizeof block);
    pthread_testcancel();
    return (void *)count;
}
int main(int count, char **words) {
    pthread_t thread;
    struct timespec deadline;
    void *result = 0;
    pipe(ends), pthread_create(&thread, 0, fill, 0);
    while (poll(&(struct pollfd){ends[1], POLLOUT, 0}, 1, 0)) usleep(1000);
    LIMIT;
    getchar(), puts("ready"), fflush(stdout), getchar();
    hit(1);
    if (!strcmp(words[1], "cancelled")) pthread_cancel(thread);
    else for (long left = sizeof block; left;) left -= read(ends[0], block, left);
    clock_gettime(CLOCK_REALTIME, &deadline), deadline.tv_sec += 20;
    pthread_timedjoin_np(thread, &result, &deadline);
    printf("%ld\\n", (long)result);
}"""


@pytest.mark.parametrize("ending", ["cancelled", "drained", "drained with no descriptors"])
def test_a_write_that_may_be_cancelled_ends_as_it_would_have(ending, tmp_path):
    """Like a recent glibc, musl acts on a cancellation only at its own system call, or once the call has returned."""
    limit = "setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 64})" if "no descriptors" in ending else ""
    with Target(program(tmp_path, CANCELLED_WRITER, f"-DLIMIT={limit}", kind="musl"), ending, user=None) as target:
        markpatch.enable_process(target.pid, "app:ev")
        assert target.ask()[0] == ("-1" if ending == "cancelled" else "200000")


@contextlib.contextmanager
def blocked_writer(directory, kind="dynamic"):
    """Start fixtures/guest/writer.c, and wait until its write has filled the pipe."""
    path = program(directory, (FIXTURES / "guest/writer.c").read_text(), kind=kind)
    with subprocess.Popen([path], stdout=subprocess.PIPE) as writer:
        eventually(lambda: is_writing(writer.pid))
        yield writer


@pytest.mark.parametrize("kind", ["dynamic", "static", "i386"])
@pytest.mark.parametrize("when", ["during a trace", "after two traces"])
def test_a_signal_handler_unwinds_out_of_a_stub(kind, when, tmp_path):
    with blocked_writer(tmp_path, kind) as writer, contextlib.ExitStack() as tracing:
        if when == "during a trace":
            tracing.enter_context(markpatch.trace("began", pid=writer.pid))
        else:
            come_and_go(writer.pid, "began")
            come_and_go(writer.pid, "began")
        eventually(lambda: is_writing(writer.pid))
        writer.send_signal(signal.SIGUSR1)
        assert writer.wait(30) == 42


def test_the_hooks_for_a_stub_go_once_it_is_empty(tmp_path):
    text = """static char block[200000];
    static void nothing(int number) { pthread_exit(0); }
    int main(void) { signal(SIGUSR1, nothing); write(1, block, sizeof block); hit(1); pause(); }"""
    with subprocess.Popen([program(tmp_path, text)], stdout=subprocess.PIPE) as writer:
        try:
            eventually(lambda: is_writing(writer.pid))
            code = code_of(writer.pid)
            come_and_go(writer.pid, "app:ev")
            assert len(writer.stdout.read(200000)) == 200000
            come_and_go(writer.pid, "app:ev")
            assert code_of(writer.pid) == code
        finally:
            writer.kill()


def test_a_write_that_is_traced_itself_is_finished(tmp_path):
    with blocked_writer(tmp_path) as writer:
        with markpatch.trace(functions=["write"], pid=writer.pid):
            size = len(writer.stdout.read())
        assert (size, writer.wait()) == (200000, 0)


def test_a_call_that_was_not_seen_before_the_stop_is_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(resumer.CallResumer, "look_at", lambda *_: None)
    with blocked_writer(tmp_path) as writer:
        come_and_go(writer.pid, "began")
        assert (len(writer.stdout.read()), writer.wait()) == (200000, 0)


def test_a_process_that_keeps_closing_libraries_is_attached_to_every_time(tmp_path):
    text = """static void *churn(void *_) {
        const char *names[] = {"libm.so.6", "libresolv.so.2", "libutil.so.1"};
        for (int n = 0;; n++) {
            void *library = dlopen(names[n % 3], RTLD_NOW);
            usleep(1000), hit(n), dlclose(library);
        }
        return _;
    }
    int main(void) { pthread_t thread; pthread_create(&thread, 0, churn, 0); ANSWER(MARK(own, "x")) }"""
    with Target(program(tmp_path, text), user=None) as target:
        for _ in range(6):
            with markpatch.trace("app:ev", pid=target.pid) as trace:
                assert next(iter(trace)).marker == "app:ev"
            markpatch.enable_process(target.pid, "own")
            assert target.ask() == ("ok", ["own: x"])
            markpatch.disable_process(target.pid, "own")
        assert not has_buffers(target.pid)


def test_a_sleep_goes_on_under_a_filter_that_kills_for_restart_syscall(tmp_path):
    text = """#include <linux/filter.h>
    #include <linux/seccomp.h>
    __attribute__((aligned(4096), used)) void probe(const char *format, ...) {}
    static void *nap(void *_) { for (;;) usleep(20000); return _; }
    int main(void) {
        struct sock_filter code[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_restart_syscall, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
        pthread_t thread;
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){4, code});
        pthread_create(&thread, 0, nap, 0);
        ANSWER(MARK(own, "%d", n); usleep(50000))
    }"""
    with Target(program(tmp_path, text), user=None) as target:
        markpatch.enable_process(target.pid, "own", probe="probe")
        markpatch.disable_process(target.pid, "own")
        assert target.ask() == ("ok", [])


def test_a_request_to_end_the_tool_waits_until_the_threads_are_released(tmp_path):
    script = """import os, signal, sys, time
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.target import change_process
def end_ourselves(_threads):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
change_process(int(sys.argv[1]), lambda target: target.while_all_stopped(end_ourselves), ModuleCache())"""
    with subprocess.Popen([program(tmp_path, WRITER)], stdout=subprocess.PIPE) as writer:
        eventually(lambda: is_writing(writer.pid))
        assert capture(sys.executable, "-c", script, writer.pid).returncode == -signal.SIGTERM
        assert (len(writer.stdout.read()), writer.wait()) == (200000, 20)


def test_no_stub_makes_a_call_that_a_filter_kills_for(tmp_path):
    """The filter allows all that a trace needs, and the trace knows that, as it has seen the filter installed."""
    text = """#include <linux/filter.h>
    #include <linux/seccomp.h>
    #include <sys/socket.h>
    int main(void) {
        struct sock_filter code[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ppoll, 0, 1),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
        int pair[2];
        socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
        setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){2, 0}, sizeof(struct timeval));
        getchar(), puts("ready"), fflush(stdout), getchar();
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){4, code});
        hit(1), puts("confined"), fflush(stdout);
        return recv(pair[0], &(char){0}, 1, 0) != -1 || errno != EAGAIN;
    }"""
    with Target(program(tmp_path, text), user=None) as target:
        with markpatch.trace("app:ev", pid=target.pid):
            assert target.ask()[0] == "confined"
            time.sleep(0.1)
        assert target.process.wait(30) == 0
