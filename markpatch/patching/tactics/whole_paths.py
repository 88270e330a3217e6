"""The tactic for the entry of a short wrapped function: displace all of it that runs straight to a return.

The copy then needs no jump back, which would be a fifth of the time of a call through the wrapper.
"""

from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.neutral import Transfer
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder

_LONGEST = 64  # bytes; on a longer path, one jump hardly counts


def whole_path(finder: SiteFinder, address: int) -> None:
    """Displace the instructions from one on, up to the first that never falls through. None may be a call."""
    function, code, first = finder.locate_movable(address)
    jump_size = ENCODERS[function.isa].jump_size
    # Only where neighbours ever move are the branch targets known.
    if DECODERS[function.isa].nearby and finder.code_map.program.can_sweep(function.isa):
        for last in range(first, len(code)):
            instruction = code[last]
            if instruction.transfer is Transfer.CALL or instruction.end - address > _LONGEST:
                break
            if not instruction.falls_through and instruction.end - address >= jump_size:
                targets = finder.code_map.branch_targets_of(function)
                finder.claims.add(finder.site(function, code, range(first, last + 1), targets, jump_size))
                return
    raise CannotPatchError("it does not run straight to a return")
