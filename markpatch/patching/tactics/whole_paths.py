"""The tactics for the entry of a short wrapped function: displace all of it, or all that runs straight to a return.

The copy then needs no jump back, which would be a fifth of the time of a call through the wrapper.
"""

from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.patching.instructions import CannotPatchError, LocatedInstruction
from markpatch.patching.site_finder import SiteFinder
from markpatch.patching.tactics.redirection import jumps_into

_LONGEST = 64  # bytes; on a longer path, one jump hardly counts


def whole_function(finder: SiteFinder, address: int) -> None:
    """Displace a function from an instruction to its end. It must have jumps, which all lead forward, and no call."""
    function, code, first = _locate(finder, address)
    end = function.part_at(address)[1]
    if end - address > _LONGEST:
        raise CannotPatchError("it is too long")
    run = range(first, next((index for index in range(first, len(code)) if code[index].address >= end), len(code)))
    if code[run[-1]].falls_through or not all(_stays_ahead(code[index], end) for index in run):
        raise CannotPatchError("it has a call, a loop or a jump elsewhere")
    targets, jump_size = finder.code_map.branch_targets_of(function), ENCODERS[function.isa].jump_size
    site = finder.checked_site(code, run, targets, jump_size, redirecting=True)
    jumps = jumps_into(finder, function, site)
    if not jumps or not all(address <= jump.address < end for jump in jumps) or end - address < jump_size:
        raise CannotPatchError("it has no jumps of its own alone")
    finder.claims.add(site)
    for jump in jumps:
        finder.claims.redirect(jump)


def _stays_ahead(instruction: Instruction, end: int) -> bool:
    if instruction.transfer is Transfer.JUMP:
        return isinstance(instruction.target, int) and instruction.address < instruction.target < end
    return instruction.transfer is not Transfer.CALL


def whole_path(finder: SiteFinder, address: int) -> None:
    """Displace the instructions from one on, up to the first that never falls through. None may be a call."""
    function, code, first = _locate(finder, address)
    jump_size = ENCODERS[function.isa].jump_size
    for last in range(first, len(code)):
        instruction = code[last]
        if instruction.transfer is Transfer.CALL or instruction.end - address > _LONGEST:
            break
        if not instruction.falls_through and instruction.end - address >= jump_size:
            targets = finder.code_map.branch_targets_of(function)
            finder.claims.add(finder.checked_site(code, range(first, last + 1), targets, jump_size))
            return
    raise CannotPatchError("it does not run straight to a return")


def through_call(finder: SiteFinder, address: int) -> None:
    """Displace the instructions from one on, up to and including the first call. That spares a relay."""
    function, code, first = _locate(finder, address)
    last = next(index for index in range(first, len(code)) if code[index].transfer is Transfer.CALL)
    targets, jump_size = finder.code_map.branch_targets_of(function), ENCODERS[function.isa].jump_size
    finder.claims.add(finder.checked_site(code, range(first, last + 1), targets, jump_size, emulates_call=True))


def _locate(finder: SiteFinder, address: int) -> LocatedInstruction:
    """Find an instruction. Raises CannotPatchError unless all branch targets near it can be known."""
    located = finder.locate_movable(address)
    if not DECODERS[located.function.isa].nearby or not finder.code_map.program.can_sweep(located.function.isa):
        raise CannotPatchError("its neighbours are never displaced")
    return located
