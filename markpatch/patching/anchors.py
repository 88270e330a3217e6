"""Chooses the instructions that could carry a payload in running code, where its own instruction may have to stay.

A USDT probe's nop must stay. gdb and the kernel put their breakpoint on it whenever they like, and the kernel then
goes on just after it, whatever was there. So the jump displaces the instruction after the nop, or the one before,
provided that every way through that instruction also passes the nop. Failing that, the jumps that lead in after the
nop are pointed past the payload.
"""

from collections.abc import Iterator, Sequence

from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.classes import dataclass
from markpatch.patching.insertions import Leeway, PatchPoint, Timing
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder

_MOST_FROM_START = 8  # how many of a function's first instructions are considered


@dataclass(slots=True)
class Anchor:
    """The displaced instruction at which a payload runs."""

    address: int
    timing: Timing
    is_entered: bool = False  # jumps lead to it without passing the patch point, so they must skip the payload


def displaces_nop(point: PatchPoint, is_running: bool) -> bool:
    """Return whether a point is a USDT probe's nop that the jump may overwrite.

    In running code that is so only on instruction sets whose nop is as long as a jump. On those, neighbours are never
    displaced, and so nothing is known of the branches that lead to them.
    """
    if point.leeway is not Leeway.USDT_NOP or point.isa is None:
        return False
    return not is_running or len(ISAS[point.isa].nop) >= ENCODERS[point.isa].jump_size


def anchors_for(finder: SiteFinder, point: PatchPoint) -> list[Anchor]:
    """Return the anchors that would do for a point, best first. Raises CannotPatchError."""
    own = Anchor(point.address, point.timing)
    if finder.running is None or point.leeway is Leeway.NONE:
        return [own]
    function, code, index = finder.locate(point.address)
    nops = finder.code_map.usdt_nops
    if code[index].block:
        raise CannotPatchError("it is in an IT block")
    if point.leeway is Leeway.SYSTEM_CALL:
        return list(_preceding(code, index, frozenset(), nops))
    if point.leeway is Leeway.FUNCTION_START:
        return _near_start(code[index : index + _MOST_FROM_START])
    if displaces_nop(point, is_running=True):
        return [own]
    targets = finder.code_map.branch_targets_of(function)
    neighbours = [*_following(code, index, targets, nops), *_preceding(code, index, targets, nops)]
    return sorted(neighbours, key=lambda anchor: anchor.is_entered)


def _following(code: Sequence[Instruction], index: int, targets: frozenset[int], nops: set[int]) -> Iterator[Anchor]:
    """Yield the first instruction after `code[index]` that is no USDT nop, if it can carry the payload."""
    for position in range(index + 1, len(code)):
        before, instruction = code[position - 1], code[position]
        is_entered, is_nop = instruction.address in targets, instruction.address in nops
        if instruction.address != before.end or (is_entered and is_nop):
            return
        if not is_nop:
            yield Anchor(instruction.address, Timing.BEFORE, is_entered)
            return


def _preceding(code: Sequence[Instruction], index: int, targets: frozenset[int], nops: set[int]) -> Iterator[Anchor]:
    """Yield the last instruction before `code[index]` that is no USDT nop, if it is the only way there."""
    for position in range(index, 0, -1):
        before, instruction = code[position - 1], code[position]
        if instruction.address in targets or instruction.address != before.end:
            return
        if before.address not in nops:
            if before.falls_through and before.transfer is not Transfer.CALL:
                yield Anchor(before.address, Timing.AFTER)
            return


def _near_start(code: Sequence[Instruction]) -> list[Anchor]:
    """Return the instructions that every call of a function starts with, those that hold a whole jump first."""
    straight = []
    for instruction in code:
        if instruction.traits & Trait.SYSTEM_CALL:
            break
        if not instruction.traits & Trait.LANDING_PAD:
            straight.append(instruction)
        if instruction.transfer is not Transfer.NEXT:
            break
    straight.sort(key=lambda instruction: len(instruction.code) < ENCODERS[instruction.isa].jump_size)
    return [Anchor(instruction.address, Timing.BEFORE) for instruction in straight]
