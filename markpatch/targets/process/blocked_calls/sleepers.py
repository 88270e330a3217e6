"""Leaves a thread asleep while the rest of its process is stopped, where waking it would show (docs/live.md).

Such a thread is in the kernel, so it runs none of the code that is being written. It is looked at again before each
write, and stopped like the others as soon as it has woken.
"""

import functools
import time
from collections.abc import Callable, Sequence

from markpatch.targets.process.blocked_calls.remainders import is_stop_unseen
from markpatch.targets.process.blocked_calls.resumer import CallResumer, Lender, holds_stubs
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import BlockedCall, DeniedError, blocked_call, check_seccomp, threads_of
from markpatch.targets.process.procfs.sleeps import Sleep, SleepFinder, last_run
from markpatch.targets.process.ptrace.positions import has_signal_frame
from markpatch.targets.process.ptrace.tracee import OutOfDateError, Tracee, stop_threads
from markpatch.targets.process.scratch_regions import read_rooms

_LONG_SLEEP = 0.2  # seconds. A thread that wakes more often is too likely to wake between a look and a write
_MOST_LOOKS = 4000  # for one stop; each takes some microseconds, during which the other threads stand still


class SleeperWatch(CallResumer):
    """Chooses the threads that stay asleep during one stop, and keeps an eye on them."""

    def __init__(self, process: Process, check_calls: Callable[[], None], lend: Lender, writes: int) -> None:
        """`writes` is how many will be made while the process is stopped."""
        super().__init__(process, check_calls, lend)
        self._most_sleepers = _MOST_LOOKS // (writes + 1)
        self._seen: set[int] = set()
        self._chosen: dict[int, BlockedCall] = {}  # by thread
        self._sleepers: dict[Tracee, BlockedCall] = {}

    def look_at(self, threads: Sequence[int]) -> None:
        pid, finder = self._process.pid, SleepFinder(self._process.pid)
        is_first_look = not self._seen  # at any other, some threads may be stopped already
        self._seen.update(threads)
        sleeps: dict[int, Sleep] = {}
        for thread in threads:
            self._chosen.pop(thread, None)
            call = blocked_call(pid, thread) if len(sleeps) + len(self._sleepers) < self._most_sleepers else None
            if call and self._must_not_wake(thread, call) and (sleep := finder.sleep_of(thread)):
                sleeps[thread] = sleep
        if is_first_look:
            self._await_long_sleeps(sleeps)
        self._chosen |= {thread: sleep.call for thread, sleep in sleeps.items() if _is_long(sleep)}
        self._drop_those_in_our_way()
        super().look_at(threads)

    def _await_long_sleeps(self, sleeps: dict[int, Sleep]) -> None:
        """Wait until each sleep has either ended, and is removed, or turned out to be a long one."""
        pid = self._process.pid
        while short := [thread for thread, sleep in sleeps.items() if not _is_long(sleep)]:
            time.sleep(0.002)
            for thread in short:
                if (blocked_call(pid, thread), last_run(pid, thread)) != (sleeps[thread].call, sleeps[thread].last_run):
                    del sleeps[thread]

    @functools.cached_property
    def _forbids_stubs(self) -> bool:
        try:
            check_seccomp(self._process.pid)
        except DeniedError:
            return True
        return False

    def _must_not_wake(self, thread: int, call: BlockedCall) -> bool:
        if self._is_filtered:
            return True
        is_fragile = call.number in self._rules.fragile_calls
        if is_fragile and self._forbids_stubs:
            return True
        if is_fragile and len(self._seen) == 1:
            return False  # a stub can finish its call, and there is no other thread that could cancel it meanwhile
        return not is_stop_unseen(self._process, thread, call)

    def _drop_those_in_our_way(self) -> None:
        """Whoever stops the process has to see a thread that is inside our own code, or inside a signal handler."""
        if not self._chosen:
            return
        ours = [room.span for room in read_rooms(self._process) if not holds_stubs(room)]
        for thread, call in list(self._chosen.items()):
            if any(call.pc in span or call.sp in span for span in ours) or has_signal_frame(self._process, call.sp):
                del self._chosen[thread]

    def should_interrupt(self, tracee: Tracee) -> bool:
        if call := self._chosen.pop(tracee.thread, None):
            self._sleepers[tracee] = call
            return False
        return super().should_interrupt(tracee)

    def releasing(self, tracee: Tracee) -> None:
        if self._sleepers.pop(tracee, None) and tracee.poll():  # a signal has stopped it
            self.stopped(tracee)
        super().releasing(tracee)

    @property
    def has_sleepers(self) -> bool:
        """Whether any thread is still left asleep."""
        return bool(self._sleepers)

    def stop_woken(self) -> list[Tracee]:
        """Stop the sleepers that have left their calls, and return those that are still alive."""
        woken = [it for it, call in self._sleepers.items() if blocked_call(it.pid, it.thread) != call]
        if not woken:
            return []
        for tracee in woken:
            del self._sleepers[tracee]
        alive = stop_threads(woken, self)
        if not self._seen.issuperset(threads_of(self._process.pid)):
            raise OutOfDateError
        return alive


def _is_long(sleep: Sleep) -> bool:
    return time.monotonic() - sleep.began >= _LONG_SLEEP
