"""Decides what markpatch may do to a process that has a seccomp filter.

The tracing agent judges each filter as it is installed (c_src/tracing_agent/filters.c). Of any other filter we
know only that it is there, and take it to forbid everything unless the user has vouched for it.
"""

import os
import time
from collections.abc import Collection

from markpatch.arch.code import CALL_SITES
from markpatch.targets.process.agent.tracing_agent import Restrictions
from markpatch.targets.process.procfs.maps import (
    DeniedError,
    blocked_call,
    check_seccomp,
    is_dead,
    status_of,
    threads_of,
)
from markpatch.targets.process.target import ProcessTarget

# In the order of the bits of c_src/recorder/forbidden.h.
FILTERED = (
    *("sigprocmask", "futex", "gettid", "getpid", "readlinkat", "clock_gettime", "mmap", "munmap", "mremap"),
    *("munlock", "madvise", "prlimit", "socket", "bind", "recvmsg", "close", "restart_syscall"),
    *("memfd_create", "flock", "read", "openat", "mlock2", "mlockall", "sched_yield", "others", "counter"),
)
LEAVING_CALLS = ("sigprocmask", "munmap", "restart_syscall")
PATCHING_CALLS = (*LEAVING_CALLS, "mmap", "munlock", "mremap")
JOINING_CALLS = (*PATCHING_CALLS, "madvise", "socket", "bind", "recvmsg", "close", "clock_gettime", "counter")

# Whoever vouches for a filter need not think of these. A process can be traced without them.
_OPTIONAL_CALLS = ("memfd_create", "flock", "openat", "read", "mlock2", "mlockall", "sched_yield")

_STRICT_MODE = "1"
_LOOKS, _BETWEEN_LOOKS = 50, 0.002


def filter_count(status: dict[str, str]) -> int:
    """Return how many filters a thread's status shows. Strict mode counts as one."""
    return int(status.get("Seccomp_filters", 0)) or int(status.get("Seccomp", "0") != "0")


def most_filters(pid: int) -> int:
    """Return the count of the thread that has the most."""
    return max((filter_count(status_of(pid, thread)) for thread in threads_of(pid)), default=0)


def everything_forbidden(status: dict[str, str]) -> int:
    """Return the bits that stand for a filter which nobody has judged."""
    calls = (1 << FILTERED.index("counter")) - 1
    return 2 * calls + 1 if status.get("Seccomp") == _STRICT_MODE else calls


def with_present_filters(pid: int, known: Restrictions) -> Restrictions:
    """Count in the filters of a process that joins a trace. They are ours too, or judged, or vouched for."""
    count = most_filters(pid)
    is_vouched_for = count > max(known.filter_count, filter_count(status_of(os.getpid())))
    withheld = sum(1 << FILTERED.index(name) for name in _OPTIONAL_CALLS) if is_vouched_for else 0
    return known._replace(forbidden=known.forbidden | withheld, filter_count=count)


def forbidden_among(known: Restrictions, calls: Collection[str]) -> list[str]:
    """Return those of the calls that a filter is known to forbid, or to allow only with some arguments."""
    return [name for name in calls if known.forbidden >> FILTERED.index(name) & 1]


def check_calls(target: ProcessTarget, known: Restrictions, calls: Collection[str]) -> None:
    """Raise DeniedError unless the process can make all of these calls for us."""
    pid = target.process.pid
    if forbidden := forbidden_among(known, calls):
        what = "reading the clock" if forbidden == ["counter"] else forbidden[0]
        raise DeniedError(f"process {pid}: has a seccomp filter that may forbid {what}, which markpatch needs there")
    if not target.module_cache.despite_seccomp and most_filters(pid) > known.filter_count:
        check_seccomp(pid)


def check_stop(target: ProcessTarget, known: Restrictions) -> None:
    """Raise DeniedError if stopping the process could kill it.

    A wait with a timeout goes on as restart_syscall after a stop. Where a filter may forbid that call, every thread
    must be seen in some other call. Strict mode allows no such wait.
    """
    try:
        check_calls(target, known, ["restart_syscall"])
    except DeniedError:
        for _ in range(_LOOKS):
            if all(_can_be_stopped(target, thread) for thread in threads_of(target.process.pid)):
                return
            time.sleep(_BETWEEN_LOOKS)
        raise


def _can_be_stopped(target: ProcessTarget, thread: int) -> bool:
    pid, architecture = target.process.pid, target.process.architecture
    status = status_of(pid, thread)
    if is_dead(pid, thread) or status.get("Seccomp") == _STRICT_MODE or not filter_count(status):
        return True
    call = blocked_call(pid, thread)
    if call is None:
        return False
    if call.number == architecture.threads.calls.futex:
        return call.arguments[3] == 0  # it has no timeout
    return call.number not in CALL_SITES[architecture.instruction_sets[0].name].timed_waits.values()
