"""Follows direct jumps through code that cannot be decoded linearly, as its bounds or its data are unknown."""

from collections.abc import Callable, Iterator

from markpatch.analysis.program import Program
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.model import IsaName


def reachable(program: Program, isa: IsaName, start: int, may_enter: Callable[[int], bool]) -> Iterator[Instruction]:
    """Yield each instruction that control reaches from an address by falling through, direct jumps and flags.

    A path ends at an address for which `may_enter` is false.
    """
    seen: set[int] = set()
    waiting = [start]
    while waiting:
        address = waiting.pop()
        if address in seen or not may_enter(address):
            continue
        seen.add(address)
        if (instruction := program.instruction(isa, address)) is None:
            continue
        yield instruction
        waiting += program.flag_ways.get(address, ())
        if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
            waiting.append(instruction.target)
        if instruction.falls_through:
            waiting.append(instruction.end)
