"""Waits for threads to leave some code, and finds a moment at which none is inside it.

All of this stops threads, so it belongs in a helper process. It sets no breakpoint and takes no single step: either
would kill the process if markpatch died just then. It only looks, lets a thread run, and looks again.
"""

import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence

from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError
from markpatch.targets.process.live_patches.stacks import Sighting, StackJudge
from markpatch.targets.process.live_patches.unwinder import StackCopy, copy_stack
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import BlockedCall, blocked_call, is_dead, threads_of
from markpatch.targets.process.procfs.sleeps import processor_time, sleep_count
from markpatch.targets.process.ptrace.tracee import (
    PATIENCE,
    BusyError,
    OutOfDateError,
    Stop,
    StopObserver,
    Tracee,
    as_tracer,
    release_threads,
    stop_threads,
    while_stopped,
)

ObserverMaker = Callable[[], StopObserver]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.01  # seconds for which the process runs between two looks
_HOLD = 0.004  # seconds for which threads are held while others run out of the code
_SHORT_TRIES = 1.0  # seconds after which holds grow, since the patch would otherwise be refused
_GROWTH, _LONGEST_HOLD = 1.05, 0.05  # for each further try; seconds
_OVERTIME = 10.0  # seconds past a deadline for threads that only lack a processor, as on a busy machine
_FAIR_CHANCE = 0.1  # seconds of processor time in which a running thread should have been seen outside
_LONGEST_SYSTEM_CALL = 4  # bytes; after a stop, the kernel puts a blocked thread back before its instruction
_MOST_AT_ONCE = 16  # threads that are interrupted for one look
_STEP = 0.00002  # seconds for which those others run


class ThreadsInsideError(RefusedError):
    """Some threads have stayed inside the watched code. There is a line for each."""


class _ThreadLook(NamedTuple):
    """The latest look at a thread that was inside the code."""

    sighting: Sighting
    sleeps: int  # its count of sleeps, once it has gone back into any system call that it was in
    first_time: float  # the processor time that it had used by the first look


class _StoppedCopy(NamedTuple):
    """What is read of a thread while it is stopped."""

    stack: StackCopy
    sleeps: int  # how often it has gone to sleep; the stop counts


class ThreadWatch:
    """Watches the threads of one process, with regard to the code of one judge."""

    def __init__(self, process: Process, judge: StackJudge, new_observer: ObserverMaker) -> None:
        self._process, self._judge, self._new_observer = process, judge, new_observer
        self._architecture = process.architecture

    def await_returns(self, deadline: float, may_repeat: Callable[[int], bool]) -> None:
        """Wait until each thread has shown that its calls of the code come to an end. Raises ThreadsInsideError.

        `may_repeat` tells whether the code at a run-time address is in a loop.
        """
        self._await_each(threads_of(self._process.pid), deadline, may_repeat)

    def await_vacancy(self, deadline: float) -> None:
        """Wait until no thread is left in some code to which nothing leads any more. Raises ThreadsInsideError."""
        seen: set[int] = set()
        while new := [thread for thread in threads_of(self._process.pid) if thread not in seen]:
            if seen and time.monotonic() > deadline:
                raise BusyError(f"process {self._process.pid}: it keeps starting threads")
            self._await_each(new, deadline, None)
            seen.update(new)

    def _await_each(self, waiting: list[int], deadline: float, may_repeat: Callable[[int], bool] | None) -> None:
        """Wait for some threads, each at its own time. With `may_repeat`, a call that is seen to end will do."""
        looks: dict[int, _ThreadLook] = {}
        pause = _FIRST_PAUSE
        while True:
            try:
                left = self._look_at(waiting, looks, may_repeat)
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                left = set()
            if not (waiting := [thread for thread in waiting if thread not in left]):
                return
            if time.monotonic() > deadline:
                is_final = may_repeat is None or time.monotonic() > deadline + _OVERTIME
                inside = [looks[thread] for thread in waiting if thread in looks]
                if staying := [look for look in inside if is_final or self._has_had_its_chance(look)]:
                    raise self._refusal(look.sighting for look in staying)
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE)

    def _has_had_its_chance(self, look: _ThreadLook) -> bool:
        """Return whether a thread sleeps, or has run for long enough that it should have been seen to leave."""
        pid, thread = self._process.pid, look.sighting.thread
        return bool(blocked_call(pid, thread)) or not 0 < processor_time(pid, thread) < look.first_time + _FAIR_CHANCE

    def _look_at(
        self, threads: list[int], looks: dict[int, _ThreadLook], may_repeat: Callable[[int], bool] | None
    ) -> set[int]:
        """Look at some threads once, and return those that have left. `looks` takes note of the others."""
        pid, left = self._process.pid, set[int]()
        sleeps: dict[int, int] = {}  # by each thread that has to be stopped
        for thread in threads:
            count, call = sleep_count(pid, thread), blocked_call(pid, thread)
            if call and thread in looks and count <= looks[thread].sleeps:
                continue  # It is still asleep where it was.
            if call and self._sleeps_outside(thread, call, count):
                left.add(thread)
            else:
                sleeps[thread] = count
        copies = as_tracer(functools.partial(self._copy_each, list(sleeps))) if sleeps else {}
        for thread, count in sleeps.items():
            sighting = self._judge.sighting(copies[thread].stack) if thread in copies else None
            earlier = looks.get(thread)
            if may_repeat and sighting and not sighting.calls:
                sighting = None  # Nothing shows that it is inside, let alone that it stays there.
            if sighting is None or (earlier and may_repeat and _is_leaving(earlier, sighting, count, may_repeat)):
                left.add(thread)
            else:
                first_time = earlier.first_time if earlier else processor_time(pid, thread)
                looks[thread] = _ThreadLook(sighting, copies[thread].sleeps + 1, first_time)
        return left

    def _sleeps_outside(self, thread: int, call: BlockedCall, sleeps: int) -> bool:
        """Return whether a blocked thread can be shown to be outside the code without waking it, as most can."""
        if self._judge.has_link_register:
            return False
        copy, pid = copy_stack(self._process, thread, {"pc": call.pc, "sp": call.sp}), self._process.pid
        is_undisturbed = blocked_call(pid, thread) == call and sleep_count(pid, thread) == sleeps
        return is_undisturbed and not self._judge.may_be_inside(copy)

    def _copy_each(self, threads: list[int]) -> dict[int, _StoppedCopy]:
        """Copy the stacks of those of some threads that are still alive. Each goes on as soon as that is done.

        A few are interrupted together, since each may have to wait for a processor before it can stop.
        """
        copies: dict[int, _StoppedCopy] = {}
        for first in range(0, len(threads), _MOST_AT_ONCE):
            observer, few = self._new_observer(), threads[first : first + _MOST_AT_ONCE]
            observer.look_at(few)
            pending: list[Tracee] = []
            try:
                for thread in few:
                    if (tracee := Tracee(self._process.pid, thread)).seize() and observer.should_interrupt(tracee):
                        tracee.interrupt()
                        pending.append(tracee)
                    self._copy_stopped(pending, observer, copies)
            finally:  # Even after an error, the system calls of those that have been interrupted may need mending.
                deadline = time.monotonic() + PATIENCE
                while pending and time.monotonic() < deadline:
                    time.sleep(_STEP)
                    self._copy_stopped(pending, observer, copies)
            if pending:
                raise BusyError(
                    f"process {self._process.pid}: thread {pending[0].thread} does not stop, as in an uninterruptible "
                    "sleep; try again later"
                )
        return copies

    def _copy_stopped(self, pending: list[Tracee], observer: StopObserver, copies: dict[int, _StoppedCopy]) -> None:
        """Copy the stacks of those interrupted threads that have stopped, release them, and take them off the list."""
        for tracee in [tracee for tracee in pending if tracee.stop or tracee.poll()]:
            pending.remove(tracee)
            try:
                observer.stopped(tracee)
                if tracee.stop is Stop.EXEC:
                    raise OutOfDateError
                if tracee.stop is not Stop.GONE:
                    copies[tracee.thread] = _StoppedCopy(self._copy(tracee), sleep_count(tracee.pid, tracee.thread))
            finally:
                release_threads([tracee], observer)

    def _copy(self, tracee: Tracee) -> StackCopy:
        return copy_stack(self._process, tracee.thread, tracee.registers(self._architecture))

    def while_all_outside(self, action: Callable[[Sequence[Tracee]], bool], deadline: float) -> bool:
        """Run an action while every thread is stopped outside the code, and return its result.

        The process runs between tries. Busy threads are seldom all outside at once, so during a try those that are
        inside run on for a moment. If that is not enough, all are let go. The moment grows only if tries keep failing
        although no thread sleeps inside. Raises ThreadsInsideError.
        """
        hold, grows_from = _HOLD, time.monotonic() + _SHORT_TRIES
        while True:
            observer = self._new_observer()
            attempt = functools.partial(self._attempt, action, observer, hold)
            result = while_stopped(self._process.pid, attempt, PATIENCE, observer)
            if isinstance(result, bool):
                return result
            sightings = list(filter(None, map(self._judge.sighting, result)))
            is_asleep = any(blocked_call(self._process.pid, each.thread) for each in sightings)
            if sightings and time.monotonic() > (deadline if is_asleep else deadline + _OVERTIME):
                raise self._refusal(sightings)
            if time.monotonic() > deadline + _OVERTIME:
                raise BusyError(f"process {self._process.pid}: it keeps starting threads")
            time.sleep(2 * hold)
            if time.monotonic() > grows_from and not is_asleep:
                hold = min(_GROWTH * hold, _LONGEST_HOLD)

    def _attempt(
        self, action: Callable[[Sequence[Tracee]], bool], observer: StopObserver, hold: float, tracees: list[Tracee]
    ) -> bool | list[StackCopy]:
        """With all threads stopped: return the action's result, or else the stacks of the threads that are inside.

        Those take turns to run. One processor is kept for us, or we would wait out their time slices while the rest are
        held. Where the stop itself has taken longer than `hold`, as with many threads, they get as long again.
        """
        inside = list(filter(self._is_inside, tracees))
        pid, now = self._process.pid, time.monotonic()
        give_up_at = now + max(hold, now - min((tracee.interrupted_at for tracee in tracees), default=now))
        at_once = max(len(os.sched_getaffinity(0)) - 1, 1)
        has_run, are_busy = bool(inside), True
        while inside:
            if time.monotonic() > give_up_at or not are_busy:
                return list(map(self._copy, inside))
            running, inside = inside[:at_once], inside[at_once:]
            are_busy = _let_run(running, observer)
            inside += (tracee for tracee in running if tracee.stop is not Stop.GONE and self._is_inside(tracee))
        if has_run and not {tracee.thread for tracee in tracees}.issuperset(_living_threads(pid)):
            return []
        return action([tracee for tracee in tracees if tracee.stop is not Stop.GONE])

    def _is_inside(self, tracee: Tracee) -> bool:
        if not self._judge.watched:
            return False
        if self._judge.is_at(tracee.program_counter(self._architecture)):
            return True
        return self._judge.sighting(self._copy(tracee)) is not None

    def _refusal(self, sightings: Iterable[Sighting]) -> ThreadsInsideError:
        return ThreadsInsideError(*(f"process {self._process.pid}: {self._judge.describe(it)}" for it in sightings))


def _is_leaving(earlier: _ThreadLook, now: Sighting, sleeps: int, may_repeat: Callable[[int], bool]) -> bool:
    """Return whether a thread that is still inside some code is in another call of it, or is moving and in no loop."""
    before = earlier.sighting
    if any(now.caller.get(name, value) != value for name, value in before.caller.items()):
        return True
    has_moved = abs(now.pc - before.pc) > _LONGEST_SYSTEM_CALL or sleeps > earlier.sleeps
    return has_moved and not any(map(may_repeat, (*before.calls, *now.calls)))


def _living_threads(pid: int) -> list[int]:
    return [thread for thread in threads_of(pid) if not is_dead(pid, thread)]


def _let_run(tracees: list[Tracee], observer: StopObserver) -> bool:
    """Let some stopped threads run for a moment, and stop them again. Returns False if any has gone to sleep."""
    release_threads(tracees, observer)
    time.sleep(_STEP)
    are_busy = not any(blocked_call(tracee.pid, tracee.thread) for tracee in tracees)
    observer.look_at([tracee.thread for tracee in tracees])
    for tracee in tracees:
        if not tracee.seize():
            tracee.stop = Stop.GONE
    stopped = stop_threads([tracee for tracee in tracees if tracee.stop is None], observer)
    if any(tracee.stop is Stop.EXEC for tracee in stopped):
        raise OutOfDateError
    return are_busy
