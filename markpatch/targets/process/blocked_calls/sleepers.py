"""Leaves a thread asleep during a stop that only looks at the process, where waking it would show (docs/live.md).

A stop that writes code leaves no thread asleep. Only a trap or a loop in the program's own code could keep a thread
that wakes away from the writes, and that would stay there if we were killed.
"""

import functools
import os
import time
from collections.abc import Callable, Sequence

from markpatch.targets.process.blocked_calls.resumer import CallResumer, RemoteCaller
from markpatch.targets.process.blocked_calls.stub_regions import holds_stubs
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import BlockedCall, blocked_call, threads_of
from markpatch.targets.process.ptrace.positions import saved_contexts
from markpatch.targets.process.ptrace.tracee import OutOfDateError, Tracee, stop_threads
from markpatch.targets.process.scratch_regions import read_regions

_SETTLING = 0.005  # seconds for which a thread that has woken may run on, to sleep again


class SleeperWatch(CallResumer):
    """Chooses the threads that stay asleep during one stop, and stops those of them that wake."""

    def __init__(self, process: Process, check_calls: Callable[[], None], call_with: RemoteCaller) -> None:
        super().__init__(process, check_calls, call_with)
        self._seen: set[int] = set()
        self._calls: dict[int, BlockedCall] = {}  # the latest in which each thread could stay, be it still there or not
        self._sleepers: dict[Tracee, BlockedCall] = {}

    def look_at(self, threads: Sequence[int]) -> None:
        self._seen.update(threads)
        super().look_at(threads)

    def _stays_asleep(self, thread: int, call: BlockedCall) -> bool:
        if self._calls.get(thread) != call and self._is_in_added_code(call):
            return False
        self._calls[thread] = call
        return True

    @functools.cached_property
    def _added_code(self) -> list[range]:
        return [region.span for region in read_regions(self._process) if not holds_stubs(region)]

    def _is_in_added_code(self, call: BlockedCall) -> bool:
        """Return whether a thread will go on in our own code, so that it must be stopped and looked at."""
        places = [call.pc, call.sp, *(frame.pc for frame in saved_contexts(self._process, call.sp))]
        return any(place in span for span in self._added_code for place in places)

    def should_interrupt(self, tracee: Tracee) -> bool:
        if super().should_interrupt(tracee):
            return True
        self._sleepers[tracee] = self._calls[tracee.thread]
        return False

    def releasing(self, tracee: Tracee) -> None:
        if self._sleepers.pop(tracee, None) and tracee.poll():  # a signal has stopped it
            self.stopped(tracee)
        super().releasing(tracee)

    def stop_woken(self) -> list[Tracee]:
        """Stop the sleepers that have left their calls, and return those that are still alive."""
        if not self._sleepers:
            return []
        woken = self._stop_awake()
        if not self._seen.issuperset(threads_of(self._process.pid)):
            raise OutOfDateError
        return woken

    def _stop_awake(self) -> list[Tracee]:
        """Stop the sleepers that are awake. Each first gets a moment to finish a transfer that it has begun."""
        deadline = time.monotonic() + _SETTLING
        awake = [tracee for tracee in self._sleepers if not self._is_asleep(tracee)]
        while time.monotonic() < deadline and not all(tracee.poll() for tracee in awake):
            os.sched_yield()
            awake = [tracee for tracee in awake if not self._is_asleep(tracee)]
        for tracee in awake:
            del self._sleepers[tracee]
        return stop_threads(awake, self)

    def _is_asleep(self, tracee: Tracee) -> bool:
        """Return whether a sleeper is in a system call at the place where it was left."""
        call, known = blocked_call(tracee.pid, tracee.thread), self._sleepers[tracee]
        return call is not None and (call.pc, call.sp) == (known.pc, known.sp)
