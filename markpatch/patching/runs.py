"""Runs of neighbouring instructions: those that are long enough for a jump, and what ties their members together."""

from collections.abc import Iterator, Sequence

from markpatch.analysis.listing import CodeListing, Role
from markpatch.arch.neutral import Instruction, Trait

MOST_NEIGHBOURS = 6
_LONGEST_EXCLUSIVE = 32  # the instructions that an exclusive-access sequence is taken to have at most


def runs_around(code: Sequence[Instruction], index: int, size: int) -> Iterator[range]:
    """Yield the indexes of the shortest runs of at least `size` bytes that hold `code[index]`, later runs first.

    No run ends inside an IT block.
    """
    ends = []  # Of the instructions from `code[index]` on, as far as any run can need them.
    start = code[index].address
    for last in range(index, min(index + MOST_NEIGHBOURS + 1, len(code))):
        instruction = code[last]
        if instruction.block is None or instruction.block[1] == instruction.end:
            ends.append((instruction.end, last + 1))
            if instruction.end - start >= size:
                break
    for first in range(index, max(index - MOST_NEIGHBOURS, -1), -1):
        start = start if first == index else code[first].address
        for end, stop in ends:
            if end - start >= size:
                yield range(first, stop)
                break


def in_exclusive_sequence(code: Sequence[Instruction], index: int) -> bool:
    """Return whether an instruction comes after an exclusive load, and no later than the store that goes with it."""
    first = max(index - _LONGEST_EXCLUSIVE, 0)
    positions = code.positions(Role.FRAGILE, first, index) if isinstance(code, CodeListing) else range(first, index)
    for instruction in map(code.__getitem__, reversed(positions)):
        if instruction.traits & (Trait.OPENS_EXCLUSIVE | Trait.CLOSES_EXCLUSIVE):
            return bool(instruction.traits & Trait.OPENS_EXCLUSIVE)
    return bool(code[index].traits & Trait.CLOSES_EXCLUSIVE)


def is_plain_run(run: Sequence[Instruction]) -> bool:
    """Return whether some instructions can all be relocated, and each but padding is reached from the one before."""
    end, is_reached = run[0].address, True
    for instruction in run:
        if not instruction.is_plain or instruction.address != end:
            return False
        if not is_reached and not instruction.traits & Trait.PADDING:
            return False
        end, is_reached = instruction.end, instruction.falls_through
    return True
