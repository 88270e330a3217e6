"""System calls for which Python has no function, or for which a seccomp filter of our own may kill us.

A filter cannot be read without privileges, and systemd's kill by default. So under a filter, each call that is not
an everyday one is first tried in a child process, and fails here with EPERM if that child died of it.
"""

import contextlib
import ctypes
import errno
import functools
import os
from collections.abc import Callable

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 4, 15, 36
_PTRACE_SEIZE = 0x4206
_SYNC_FILE_RANGE_WRITE = 2

_libc = ctypes.CDLL(None, use_errno=True)


def system_call(number: int, *arguments: int) -> int:
    """Make a system call by its number, without blocking other Python threads. Raises OSError."""
    _require(_survives_call(number))
    return _checked(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def create_memory_file(name: str) -> int:
    """Return a descriptor for a new file that has no path, and that can be sealed. Raises OSError."""
    create = functools.partial(_libc.memfd_create, name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    _require(_survives(create))
    return _checked(create())


def change_owner(descriptor: int, user: int, group: int) -> None:
    """Change the owner and the group of an open file. Raises OSError."""
    _require(_survives(functools.partial(_libc.fchown, -1, user, group)))
    os.fchown(descriptor, user, group)


def start_writeback(descriptor: int) -> None:
    """Have the kernel begin to store a file's changed pages. A later fsync waits for them, and reports any error."""
    if not has_filter() and hasattr(_libc, "sync_file_range"):
        _libc.sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def become_subreaper() -> None:
    """Have orphans among our descendants become our children. Raises OSError."""
    _checked(_prctl(_PR_SET_CHILD_SUBREAPER, 1))


def set_name(name: str) -> None:
    """Set the name under which `ps` and `killall` know this thread."""
    _libc.prctl(_PR_SET_NAME, name.encode())


def signal_at_parents_end(number: int) -> None:
    """Have the kernel send us a signal when the thread that forked us ends."""
    _prctl(_PR_SET_PDEATHSIG, number)


@functools.cache
def filter_allows_ptrace() -> bool:
    """Return whether our seccomp filters, if we have any, let a ptrace call reach the kernel."""

    def error_of_seizing(pid: int) -> int:
        has_failed = _libc.ptrace(_PTRACE_SEIZE, pid, None, None) != 0
        return ctypes.get_errno() if has_failed else 0

    # A filter can make up an error, but gives the same one both times.
    return _holds_under_filter(lambda: error_of_seizing(0) == errno.ESRCH != error_of_seizing(os.getpid()))


@functools.cache
def _survives_call(number: int) -> bool:
    """Return whether our seccomp filter lets us survive the system call with this number."""
    return _survives(functools.partial(_libc.syscall, *map(ctypes.c_long, (number, 0, 0, 0, 0, 0, 0))))


def _survives(call: Callable[[], int]) -> bool:
    """Return whether a child process survives making a call."""
    return _holds_under_filter(lambda: call() is not None)


def _holds_under_filter(test: Callable[[], bool]) -> bool:
    """Run a test in a child process, whose death counts as failure. Without a filter, the test is taken to pass."""
    if not has_filter():
        return True
    # The answer comes through a pipe, as the child's status is lost where SIGCHLD is ignored.
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as answer:
        try:
            child = os.fork()
            if child == 0:
                try:
                    _prctl(_PR_SET_DUMPABLE, 0)  # SIGSYS would leave a core file.
                    if test():
                        os.write(writer, b"!")
                finally:
                    os._exit(0)
        finally:
            os.close(writer)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
        os.set_blocking(reader, False)  # A child of another thread may hold the pipe open.
        return answer.read(1) == b"!"


def has_filter() -> bool:
    """Return whether this thread runs under a seccomp filter."""
    try:
        with open("/proc/thread-self/status", "rb") as status:
            return b"\nSeccomp:\t2\n" in status.read()
    except OSError:
        return True  # Without /proc, only a trial can tell.


def _prctl(option: int, value: int) -> int:
    result: int = _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
    return result


def _require(is_allowed: bool) -> None:
    """Raise PermissionError for a call that the filter forbids."""
    if not is_allowed:
        raise PermissionError(errno.EPERM, "markpatch runs under a seccomp filter that forbids the system call")


def _checked(result: int) -> int:
    """Return the result of a libc call, or raise OSError from errno if the result is negative."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
