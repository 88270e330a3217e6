"""Leaves a thread asleep while the rest of its process is stopped, where waking it would show (docs/live.md).

Such a thread is in the kernel, and we are its tracer, so a signal stops it before any handler runs. Its only way back
into the program is the instruction after its system call. While memory is being written, that instruction is replaced
by a barrier (a trap, or a jump to itself), so the thread cannot run code that is half written.
"""

import contextlib
import functools
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from markpatch.arch.threads import Barrier
from markpatch.targets.process.blocked_calls.resumer import CallResumer, RemoteCaller
from markpatch.targets.process.blocked_calls.stop_effects import StopEffect
from markpatch.targets.process.blocked_calls.stub_regions import holds_stubs
from markpatch.targets.process.modules import MemoryWrite, Process
from markpatch.targets.process.procfs.maps import BlockedCall, blocked_call, status_of, threads_of
from markpatch.targets.process.ptrace.helper import is_helper
from markpatch.targets.process.ptrace.positions import saved_contexts
from markpatch.targets.process.ptrace.tracee import BusyError, OutOfDateError, Stop, Tracee, stop_threads
from markpatch.targets.process.scratch_regions import read_regions

_LONGEST_CALL = 4  # bytes in an instruction that makes a system call
_SETTLING = 0.005  # seconds for which a thread that has woken may run on, to reach a barrier or sleep again
_MOST_ROUNDS = 8  # of placing barriers, for threads that keep going to sleep somewhere else
_SIGTRAP_BIT = 1 << signal.SIGTRAP - 1
_CALLS_WITH_OWN_MASK = ("rt_sigtimedwait", "epoll_pwait", "io_pgetevents", "io_uring_enter")


class _Sleeper(NamedTuple):
    """How one thread is left asleep."""

    call: BlockedCall
    barrier: Barrier | None = None  # None if nothing is to be written during the stop
    blocks_sigtrap: bool = False


class SleeperWatch(CallResumer):
    """Chooses the threads that stay asleep during one stop, and keeps them from running while memory is written."""

    def __init__(
        self, process: Process, check_calls: Callable[[], None], call_with: RemoteCaller, written: Sequence[range] = ()
    ) -> None:
        """`written` has the run-time addresses that will be written while the process is stopped."""
        super().__init__(process, check_calls, call_with)
        self._written = written
        self._seen: set[int] = set()
        self._plans: dict[int, _Sleeper] = {}  # the latest for each thread, be it still asleep or not
        self._sleepers: dict[Tracee, _Sleeper] = {}
        self._trap_ends: set[int] = set()  # the program counters with which a thread can stop after a barrier's trap

    def look_at(self, threads: Sequence[int]) -> None:
        self._seen.update(threads)
        super().look_at(threads)

    def _stays_asleep(self, thread: int, call: BlockedCall, effect: StopEffect) -> bool:
        # Only a helper is sure to live until it has taken a barrier out again.
        if effect.is_repairable and self._written and not is_helper():
            return False
        # A process's only thread is woken for remote calls anyway.
        if effect is StopEffect.SHORTENS_TIMEOUT and self._written and len(self._seen) == 1:
            return False
        if thread in self._plans and self._plans[thread].call == call:
            return True
        if self._is_in_our_way(call):
            return False
        plan = self._plan_barrier(thread, call) if self._written else _Sleeper(call)
        if plan:
            self._plans[thread] = plan
        return plan is not None

    @functools.cached_property
    def _added_code(self) -> list[range]:
        return [region.span for region in read_regions(self._process) if not holds_stubs(region)]

    def _is_in_our_way(self, call: BlockedCall) -> bool:
        """Return whether a thread will go on in our own code, or in code that is to be written, so must be stopped."""
        places = [call.pc, call.sp, *(frame.pc for frame in saved_contexts(self._process, call.sp))]
        return any(place in span for span in (*self._added_code, *self._written) for place in places)

    def _plan_barrier(self, thread: int, call: BlockedCall) -> _Sleeper | None:
        """Plan the barrier after a thread's call. Return None if the program could notice any that might go there."""
        process = self._process
        barrier, mapping = self._rules.barrier(call.pc, process.read), process.mapping_at(call.pc)
        if mapping is None or not mapping.permissions.endswith("p"):
            return None
        end = barrier.address + len(barrier.code)
        if any(span.start < end and call.pc - _LONGEST_CALL < span.stop for span in self._written):
            return None
        if len(barrier.code) > 1 and not process.architecture.is_written_whole(barrier.address, len(barrier.code)):
            return None
        if not barrier.traps:
            return _Sleeper(call, barrier)
        # For a trap whose signal is ignored or blocked, the kernel unblocks the signal and forgets its action.
        status = status_of(process.pid, thread)
        is_ignored, is_caught, is_blocked = (
            bool(int(status.get(name, "0"), 16) & _SIGTRAP_BIT) for name in ("SigIgn", "SigCgt", "SigBlk")
        )
        if is_ignored or (is_caught and (is_blocked or self._hides_signal_mask(call))):
            return None
        return _Sleeper(call, barrier, is_blocked)

    def _hides_signal_mask(self, call: BlockedCall) -> bool:
        """Return whether a call may have replaced the thread's signal mask for as long as it waits."""
        name = self._rules.fragile_calls.get(call.number, "")
        return name.startswith(_CALLS_WITH_OWN_MASK) and not (name.startswith("epoll") and call.arguments[4] == 0)

    def should_interrupt(self, tracee: Tracee) -> bool:
        if super().should_interrupt(tracee):
            return True
        self._sleepers[tracee] = self._plans[tracee.thread]
        return False

    def stopped(self, tracee: Tracee) -> None:
        if self._trap_ends and tracee.thread in self._plans and tracee.stop in (Stop.INTERRUPT, Stop.SIGNAL):
            with contextlib.suppress(OutOfDateError):
                self._undo_trap(tracee)
        super().stopped(tracee)

    def _undo_trap(self, tracee: Tracee) -> None:
        """If a thread has run into a barrier's trap, take its SIGTRAP away and put it back before the barrier."""
        architecture = self._process.architecture
        registers = tracee.registers(architecture)
        if registers["pc"] not in self._trap_ends:
            return
        while tracee.stop is Stop.INTERRUPT and tracee.pending_signals() & _SIGTRAP_BIT:
            tracee.resume()
            tracee.wait()
        if tracee.signal != signal.SIGTRAP:
            return
        tracee.signal = 0
        tracee.set_registers(architecture, registers | {"pc": registers["pc"] - 1})
        if self._plans[tracee.thread].blocks_sigtrap:
            tracee.signal_mask |= _SIGTRAP_BIT

    def releasing(self, tracee: Tracee) -> None:
        if self._sleepers.pop(tracee, None) and tracee.poll():  # a signal has stopped it
            self.stopped(tracee)
        super().releasing(tracee)

    @property
    def has_sleepers(self) -> bool:
        """Whether any thread is still left asleep."""
        return bool(self._sleepers)

    @contextlib.contextmanager
    def barriers(self) -> Iterator[list[Tracee]]:
        """Keep the sleepers from running any of the program's code during the block.

        This gives the threads that had woken before their barriers were in place, and that are now stopped.
        """
        originals: dict[int, bytes] = {}
        try:
            yield self._place_barriers(originals)
        finally:
            if originals:
                with contextlib.suppress(OSError):  # only the process's end can make this fail
                    self._process.write_all(deque(map(MemoryWrite, originals, originals.values())))
                self._stop_awake()

    def _place_barriers(self, originals: dict[int, bytes]) -> list[Tracee]:
        """Return once each sleeper has been seen asleep behind a barrier. `originals` gets the replaced bytes."""
        woken: list[Tracee] = []
        for _ in range(_MOST_ROUNDS):
            barriers = {sleeper.barrier for sleeper in self._sleepers.values() if sleeper.barrier}
            missing = [barrier for barrier in barriers if barrier.address not in originals]
            if not missing:
                return woken
            for barrier in missing:
                originals[barrier.address] = self._process.read(barrier.address, len(barrier.code))
                if barrier.traps:
                    self._trap_ends.add(barrier.address + 1)
                with self._process.writing("its code"):
                    self._process.write(barrier.address, barrier.code)
            woken += self.stop_woken()
        raise BusyError(f"process {self._process.pid}: its threads keep entering calls that a stop would cut short")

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
        call, known = blocked_call(tracee.pid, tracee.thread), self._sleepers[tracee].call
        return call is not None and (call.pc, call.sp) == (known.pc, known.sp)
