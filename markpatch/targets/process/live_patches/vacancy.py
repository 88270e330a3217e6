"""Proves that a process no longer uses the code or the variables of a patch that has been reverted."""

import time
from collections.abc import Sequence

from markpatch.targets.process.live_patches.records import LivePart, PartState, read_parts
from markpatch.targets.process.live_patches.stacks import PointerSearch, StackJudge
from markpatch.targets.process.live_patches.unwinder import StackUnwinder
from markpatch.targets.process.live_patches.waiting import ObserverMaker, ThreadsInsideError, ThreadWatch
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import MemoryMapping
from markpatch.targets.process.ptrace.parked_frames import switches_contexts, written_memory
from markpatch.targets.process.ptrace.positions import is_stack
from markpatch.targets.process.ptrace.tracee import BusyError
from markpatch.targets.process.scratch_regions import read_regions

_WAIT = 0.25  # seconds
_MOST_SEARCHED, _CHUNK, _LARGEST_GUARD = 256 << 20, 1 << 20, 64 << 10  # bytes


def vacate_reverted(process: Process, new_observer: ObserverMaker) -> bool:
    """Do as `vacate` for all the parts that are out. Returns whether no patch's code is then in use at all."""
    in_use = [part for part in read_parts(process, process.modules(), read_regions(process)) if part.may_be_in_use]
    reverted = [part for part in in_use if not part.is_in_place]
    return vacate(process, new_observer, reverted) and len(reverted) == len(in_use)


def vacate(process: Process, new_observer: ObserverMaker, parts: Sequence[LivePart]) -> bool:
    """Wait briefly for all threads to leave the code of some parts that are out. Returns False if one may be there."""
    if not parts:
        return True
    if switches_contexts(process):  # A coroutine may be suspended there, on a stack that no thread has.
        return False
    judge = StackJudge(process, StackUnwinder(process, process.modules()), (part.added_code for part in parts))
    try:
        ThreadWatch(process, judge, new_observer).await_vacancy(time.monotonic() + _WAIT)
    except (ThreadsInsideError, BusyError):
        return False
    with process.writing("markpatch's own data"):
        for part in parts:
            process.write(part.region.span.start, bytes([PartState.VACANT]))
    return True


def may_be_pointed_at(process: Process, variables: range) -> bool:
    """Return whether the program's heap or its variables may have a pointer to some of a patch's variables.

    Stacks are left out, since pointers stay behind on them. A process that is too large to search may have one.
    """
    regions = [region.span for region in read_regions(process)]
    written = written_memory(process)
    if sum(map(len, written)) > _MOST_SEARCHED:
        return True
    search = PointerSearch(process.architecture.pointer_size, [variables])
    for span in written:
        mapping = process.mapping_at(span.start)
        if mapping is None or _is_thread_stack(process, mapping):
            continue
        for start in span[::_CHUNK]:
            for at, word in search.candidates(start, process.read(start, min(_CHUNK, span.stop - start))):
                if word in variables and not any(at in region for region in regions):
                    return True
    return False


def _is_thread_stack(process: Process, mapping: MemoryMapping) -> bool:
    """Return whether a mapping is a stack. An allocator's arena can also follow memory that has no access."""
    guard = process.mapping_at(mapping.start - 1)
    is_guarded = guard is not None and guard.end - guard.start <= _LARGEST_GUARD and not guard.inode
    return mapping.path == "[stack]" or (is_guarded and not mapping.inode and is_stack(process, mapping))
