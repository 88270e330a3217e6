"""A trace restores an idle server's code byte for byte, whichever call its threads wait in."""

import pytest
from support.processes import Target
from support.tools import exhaustive
from support.tracing import code_of, eventually, program

import markpatch
from markpatch.targets.process.procfs.maps import blocked_call, threads_of

SERVER = """#include <execinfo.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/socket.h>
#define WAIT(name, call) static void *name(void *_) { call; abort(); }
#define START(name) pthread_create(&(pthread_t){0}, 0, name, 0)
static int listener(int seconds) {
    int opened = socket(AF_UNIX, SOCK_STREAM, 0);
    setsockopt(opened, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){seconds, 0}, sizeof(struct timeval));
    return bind(opened, &(struct sockaddr){.sa_family = AF_UNIX}, 2), listen(opened, 1), opened;
}
static void on_signal(int number) { if (HAS_UNWINDER) backtrace(&(void *){0}, 1); }
static struct epoll_event event;
static sigset_t none;
WAIT(a, epoll_wait(epoll_create1(0), &event, 1, -1))
WAIT(b, epoll_wait(epoll_create1(0), &event, 1, 999000))
WAIT(c, epoll_pwait(epoll_create1(0), &event, 1, 999000, &none))
WAIT(d, poll(0, 0, -1))
WAIT(e, poll(0, 0, 999000))
WAIT(f, select(0, 0, 0, 0, 0))
WAIT(g, select(0, 0, 0, 0, &(struct timeval){999, 0}))
WAIT(h, sigtimedwait(&none, 0, &(struct timespec){999, 0}))
WAIT(i, accept(listener(0), 0, 0))
WAIT(j, accept(listener(HAS_UNWINDER ? 0 : 999), 0, 0))
int main(void) {
    signal(SIGUSR1, on_signal);
    START(a), START(b), START(c), START(d), START(e), START(f), START(g), START(h), START(i), START(j);
    ANSWER(hit(n))
}"""


@pytest.mark.parametrize("kind", ["dynamic", exhaustive("i386")])
@pytest.mark.parametrize("has_unwinder", [False, True])
def test_the_code_is_restored(has_unwinder, kind, tmp_path):
    """Only a socket's own timeout takes a stub, which needs hooks if the program has an unwinder."""
    with Target(program(tmp_path, SERVER, f"-DHAS_UNWINDER={has_unwinder:d}", kind=kind), user=None) as target:
        eventually(lambda: all(blocked_call(target.pid, thread) for thread in threads_of(target.pid)))
        code = code_of(target.pid)
        for _ in range(3):
            with markpatch.trace("app:ev", pid=target.pid) as trace:
                assert target.ask()[0] == "ok"
            assert (trace.notices, code.items() <= code_of(target.pid).items()) == ([], True)
