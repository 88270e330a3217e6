"""Decides what markpatch may do to a process that has a seccomp filter.

The tracing agent judges each filter as it is installed (c_src/tracing_agent/filters.c). Of any other filter we
know only that it is there, and take it to forbid everything unless the user vouches for it with --despite-seccomp.
"""

import os
import time
from collections.abc import Collection

from markpatch.arch.code import CALL_SITES
from markpatch.layouts import recorder
from markpatch.targets.process.agent.state import Restrictions
from markpatch.targets.process.agent.tracing_agent import TracingAgent
from markpatch.targets.process.procfs.maps import (
    DeniedError,
    blocked_call,
    check_seccomp,
    is_dead,
    status_of,
    threads_of,
)
from markpatch.targets.process.target import ProcessTarget

# These are the calls that a process makes for us at each stage, by their names in c_src/recorder/forbidden.h.
LEAVING_CALLS = ("sigprocmask", "munmap", "restart_syscall")
PATCHING_CALLS = (*LEAVING_CALLS, "mmap", "munlock", "mremap")
JOINING_CALLS = (*PATCHING_CALLS, "madvise", "socket", "bind", "recvmsg", "close", "clock_gettime", "counter")

# A process can be traced without these calls, so they are not made under a filter that the user has vouched for.
_OPTIONAL_CALLS = ("memfd_create", "flock", "openat", "read", "mlock2", "mlockall", "sched_yield")

UNSEEN_FILTER = (
    "installs a seccomp filter, which markpatch cannot see coming, and which may kill it for a hit's system calls; "
    "give --despite-seccomp if the filter allows those in docs/limits.md"
)

_STRICT_MODE = "1"
_MOST_LOOKS = 50
_SECONDS_BETWEEN_LOOKS = 0.002


def _bit_of(call: str) -> int:
    """Return the bit of `Restrictions.forbidden` that stands for a call."""
    index: int = getattr(recorder, f"FILTERED_{call.upper()}")
    return 1 << index


def filter_count(status: dict[str, str]) -> int:
    """Return how many filters a thread's status shows. Strict mode counts as one."""
    return int(status.get("Seccomp_filters", 0)) or int(status.get("Seccomp", "0") != "0")


def most_filters(pid: int) -> int:
    """Return the largest number of filters that any thread of a process has."""
    return max((filter_count(status_of(pid, thread)) for thread in threads_of(pid)), default=0)


def everything_forbidden(status: dict[str, str]) -> int:
    """Return the bits that stand for a filter which nobody has judged."""
    if status.get("Seccomp") == _STRICT_MODE:
        return recorder.FORBIDDEN_ALL_CALLS | _bit_of("counter")
    return recorder.FORBIDDEN_ALL_CALLS


def with_present_filters(pid: int, known: Restrictions) -> Restrictions:
    """Return the restrictions of a process that joins a trace, with its present filters counted as known.

    Each of those filters is markpatch's own too, or has been judged by an agent, or the user has vouched for it.
    """
    count = most_filters(pid)
    is_vouched_for = count > max(known.filter_count, filter_count(status_of(os.getpid())))
    withheld = sum(map(_bit_of, _OPTIONAL_CALLS)) if is_vouched_for else 0
    return known._replace(forbidden=known.forbidden | withheld, filter_count=count)


def forbidden_among(known: Restrictions, calls: Collection[str]) -> list[str]:
    """Return those of the calls that a filter is known to forbid, or to allow only with some arguments."""
    return [name for name in calls if known.forbidden & _bit_of(name)]


def restrictions_of(agent: TracingAgent | None, inherited: Restrictions | None = None) -> Restrictions:
    """Return the restrictions that a process's agent knows of. A new agent has those from before an exec, or none."""
    known = agent.state.restrictions() if agent else None
    return known or inherited or Restrictions()


def guard_remote_calls(
    target: ProcessTarget, agent: TracingAgent | None, calls: Collection[str], inherited: Restrictions | None = None
) -> None:
    """Have the target refuse each remote call from now on, unless the process's filters then allow these calls."""
    target.check_remote_calls = lambda: _check_calls(target, restrictions_of(agent, inherited), calls)


def _check_calls(target: ProcessTarget, known: Restrictions, calls: Collection[str]) -> None:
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
        _check_calls(target, known, ["restart_syscall"])
    except DeniedError:
        for _ in range(_MOST_LOOKS):
            if all(_can_be_stopped(target, thread) for thread in threads_of(target.process.pid)):
                return
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        raise


def _can_be_stopped(target: ProcessTarget, thread: int) -> bool:
    """Return whether a thread is sure not to go on with restart_syscall under a filter after a stop."""
    pid, architecture = target.process.pid, target.process.architecture
    status = status_of(pid, thread)
    if is_dead(pid, thread) or status.get("Seccomp") == _STRICT_MODE or not filter_count(status):
        return True
    call = blocked_call(pid, thread)
    if call is None:
        return False
    if call.number == architecture.threads.calls.futex:
        return call.arguments[3] == 0  # The wait has no timeout.
    return call.number not in CALL_SITES[architecture.instruction_sets[0].name].timed_waits.values()
