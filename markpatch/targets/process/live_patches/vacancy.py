"""Proves that no thread is left in the code of a patch that has been reverted, and notes that in its region."""

import time
from collections.abc import Sequence

from markpatch.targets.process.live_patches.records import LivePart, PartState, read_parts
from markpatch.targets.process.live_patches.stacks import StackJudge
from markpatch.targets.process.live_patches.unwinder import StackUnwinder
from markpatch.targets.process.live_patches.waiting import ObserverMaker, ThreadsInsideError, ThreadWatch
from markpatch.targets.process.modules import Process
from markpatch.targets.process.ptrace.tracee import BusyError
from markpatch.targets.process.scratch_regions import read_regions

_WAIT = 0.25  # seconds


def are_all_vacant(process: Process, new_observer: ObserverMaker) -> bool:
    """Return whether no patch with code of its own is in place, and no thread is in the code of any other."""
    in_use = [part for part in read_parts(process, process.modules(), read_regions(process)) if part.may_be_in_use]
    return not any(part.is_in_place for part in in_use) and vacate(process, new_observer, in_use)


def vacate(process: Process, new_observer: ObserverMaker, parts: Sequence[LivePart]) -> bool:
    """Wait briefly for all threads to leave the code of some parts that are out. Returns False if one may be there."""
    if not parts:
        return True
    judge = StackJudge(process, StackUnwinder(process, process.modules()), (part.added_code for part in parts))
    try:
        ThreadWatch(process, judge, new_observer).await_vacancy(time.monotonic() + _WAIT)
    except (ThreadsInsideError, BusyError):
        return False
    with process.writing("markpatch's own data"):
        for part in parts:
            process.write(part.region.span.start, bytes([PartState.VACANT]))
    return True
