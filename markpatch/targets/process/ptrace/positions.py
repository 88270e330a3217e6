"""Finds where stopped threads will go on: at their program counters, and where their signal handlers will return."""

import re
from collections.abc import Iterable, Iterator, Mapping

from markpatch.arch.threads import Registers
from markpatch.classes import NamedTuple
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import MemoryMapping
from markpatch.targets.process.ptrace.tracee import Tracee

_LONGEST_STACK = 64 << 20
_LONGEST_IN_HEAP = 256 << 10  # the bytes searched of a stack that is no mapping of its own, whose end is not known
_LARGEST_FRAME = 16 << 10  # the most that the kernel saves on a stack for a signal handler


class Position(NamedTuple):
    """One place at which a thread will go on, in run-time addresses."""

    tracee: Tracee
    pc: int
    sp: int
    saved_at: int | None  # where a signal frame has the pc; None for the thread's own register


class SavedContext(NamedTuple):
    """What a signal frame holds of the code that was interrupted."""

    pc: int
    sp: int
    saved_at: int  # the address of the word that holds the pc


def positions(process: Process, tracees: Iterable[Tracee]) -> Iterator[Position]:
    """Yield each thread's own position, and those in its signal frames. Stale frames may be among them."""
    for tracee in tracees:
        registers = tracee.registers(process.architecture)
        yield Position(tracee, registers["pc"], registers["sp"], None)
        yield from (Position(tracee, *frame) for frame in saved_contexts(process, registers["sp"]))


def saved_contexts(process: Process, stack_pointer: int) -> Iterator[SavedContext]:
    """Yield the signal frames through which a thread with this stack pointer may return."""
    stacks: list[range] = []
    pointers = [stack_pointer]
    for sp in pointers:  # a handler on its own stack leads to the stack that it has interrupted
        if not any(sp in stack for stack in stacks):
            stacks.append(stack_above(process, sp))
            frames = list(signal_frames(process, stacks[-1]))
            pointers += [frame.sp for frame in frames]
            yield from frames


def move_threads(process: Process, tracees: Iterable[Tracee], moves: Mapping[int, int]) -> int:
    """Make each thread that would go on at a key of `moves` go on at its value. Returns how many were moved."""
    architecture = process.architecture
    in_the_way = [position for position in positions(process, tracees) if position.pc in moves]
    for tracee, pc, _, saved_at in in_the_way:
        if saved_at is None:
            tracee.set_registers(architecture, tracee.registers(architecture) | {"pc": moves[pc]})
        else:
            process.write(saved_at, moves[pc].to_bytes(architecture.pointer_size, "little"))
    return len(in_the_way)


def stack_above(process: Process, sp: int) -> range:
    """Return the part of a stack that is in use, given its stack pointer."""
    if process.mapping_at(sp) is None:  # the stack is new, or has grown
        process.read_mappings()
    mapping = process.mapping_at(sp)
    if mapping is None:
        return range(sp, sp + 1)
    return range(sp, min(mapping.end, sp + (_LONGEST_STACK if is_stack(process, mapping) else _LONGEST_IN_HEAP)))


def is_stack(process: Process, mapping: MemoryMapping) -> bool:
    """Return whether a mapping is one stack, as the first thread's is, and as one with a guard page below it is."""
    below = process.mapping_at(mapping.start - 1)
    return mapping.path == "[stack]" or (below is not None and below.permissions.startswith("---"))


def has_returned_from_handler(process: Process, registers: Registers) -> bool:
    """Return whether a signal frame that leads to just these registers is left below the thread's stack pointer."""
    pc, sp = registers["pc"], registers["sp"]
    mapping = process.mapping_at(sp)
    below = range(max(sp - _LARGEST_FRAME, mapping.start if mapping else 0), sp)
    return any((frame.pc, frame.sp) == (pc, sp) for frame in signal_frames(process, below))


def signal_frames(process: Process, stack: range, data: bytes | None = None) -> Iterator[SavedContext]:
    """Yield what looks like a signal frame in some memory, be it in use or not. `data` is that, if it has been read."""
    frame, pointer_size = process.architecture.threads.frame, process.architecture.pointer_size
    data = process.read(stack.start, len(stack)) if data is None else data
    for mark in re.finditer(frame.mark, data, re.DOTALL):
        places = mark.start() + frame.pc, mark.start() + frame.sp
        if min(places) >= 0 and (stack.start + mark.start()) % pointer_size == 0:
            pc, sp = (int.from_bytes(data[at : at + pointer_size], "little") for at in places)
            yield SavedContext(pc, sp, stack.start + places[0])
