"""Finds out from /proc which system call a thread sleeps in, and since when, without waking it."""

import contextlib
import os
import re
import time

from markpatch.classes import NamedTuple
from markpatch.regexes import regex
from markpatch.targets.process.procfs.maps import BlockedCall, blocked_call, status_of

_STATE, _PROCESSOR = 0, 36  # among the fields of /proc/PID/stat that follow the name
_SCHEDULER_FIELDS = regex(rb"se\.exec_start *: *([\d.]+).*?nr_voluntary_switches *: *(\d+)", re.DOTALL)
WATCHING = 0.001  # seconds for which a running thread is watched for its next system call
_WATCHING_AT_MOST = 0.25  # seconds, where that time counts only while the thread has a processor


class LastRun(NamedTuple):
    """When a thread was last on a processor. This changes whenever the thread runs."""

    scheduler_time: float  # in seconds, by the scheduler's clock of that processor
    sleeps: int  # how often it has gone to sleep


class Sleep(NamedTuple):
    """A thread's sleep in a system call."""

    call: BlockedCall
    last_run: LastRun | None  # None if the kernel does not tell
    began: float  # by time.monotonic(); it may have begun earlier, but not later
    is_dated: bool  # False if `began` is merely when it was first seen


def last_run(pid: int, thread: int) -> LastRun | None:
    """Return when a thread last ran, or None if it has gone or the kernel does not tell.

    A kernel before 6.15 tells only if it was built with CONFIG_SCHED_DEBUG.
    """
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/sched", "rb", buffering=0) as file:
        if match := _SCHEDULER_FIELDS.search(file.read(4096)):
            return LastRun(float(match[1]) / 1000, int(match[2]))
    return None


def sleep_count(pid: int, thread: int) -> int:
    """Return how often a thread has gone to sleep. Every kernel tells that."""
    return int(status_of(pid, thread).get("voluntary_ctxt_switches", 0))


def await_call(pid: int, thread: int) -> BlockedCall | None:
    """Return the call that a thread blocks in, waiting until it has had a processor for long enough to get there.

    A thread that only waits for a processor shows no call, though it may be in the middle of a transfer.
    """
    if call := blocked_call(pid, thread):
        return call
    deadline, enough = time.monotonic() + _WATCHING_AT_MOST, processor_time(pid, thread) + WATCHING
    while time.monotonic() < deadline and status_of(pid, thread).get("State", "").startswith(("S", "R")):
        if (call := blocked_call(pid, thread)) or processor_time(pid, thread) > enough:
            return call
        time.sleep(0.0001)
    return None


def processor_time(pid: int, thread: int) -> float:
    """Return the seconds for which a thread has run, as of its last clock tick, or 0 if the kernel does not tell."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/schedstat", "rb", buffering=0) as file:
        return int(file.read(64).partition(b" ")[0] or 0) / 1e9
    return 0


class SleepFinder:
    """Finds the sleeps of one process's threads. It caches clock offsets, so it is good for one moment only."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._clock_offsets: dict[int, float | None] = {}  # by processor

    def sleep_of(self, thread: int) -> Sleep | None:
        """Return a thread's sleep, or None unless it is in an interruptible one in a system call."""
        before, call = last_run(self._pid, thread), blocked_call(self._pid, thread)
        try:
            with open(f"/proc/{self._pid}/task/{thread}/stat", errors="replace") as file:
                fields = file.read().rpartition(")")[2].split()
        except OSError:
            return None
        if call is None or not fields or fields[_STATE] != "S" or last_run(self._pid, thread) != before:
            return None
        processor, now = int(fields[_PROCESSOR]), time.monotonic()
        if processor not in self._clock_offsets:
            self._clock_offsets[processor] = _clock_offset(processor)
        offset = self._clock_offsets[processor]
        if offset is None or before is None or not before.scheduler_time:  # it is zero just after a migration
            return Sleep(call, before, now, is_dated=False)
        return Sleep(call, before, min(before.scheduler_time + offset, now), is_dated=True)


def _clock_offset(processor: int) -> float | None:
    """Return what must be added to a processor's scheduler clock to give time.monotonic().

    That clock stands still while a hypervisor takes the processor away, so each processor has its own offset, which
    only grows. A time in the past therefore comes out too late rather than too early.
    """
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [processor])
    except OSError:
        return None
    try:
        time.clock_gettime(time.CLOCK_THREAD_CPUTIME_ID)  # this brings our own se.exec_start up to date
        with open("/proc/thread-self/sched", "rb", buffering=0) as file:
            match = _SCHEDULER_FIELDS.search(file.read(4096))
        return time.monotonic() - float(match[1]) / 1000 if match else None
    except OSError:
        return None
    finally:
        os.sched_setaffinity(0, allowed)
