"""Lets a site displace instructions that direct jumps lead between, by pointing those jumps at the trampoline."""

import itertools

from markpatch.analysis.program import Function
from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder


def jumps_into(finder: SiteFinder, function: Function, site: PatchSite) -> list[Instruction]:
    """Return the jumps to each instruction of a site but the first.

    Raises CannotPatchError unless those are the only ways in, and each of them can be redirected.
    """
    found = []
    for before, entered in itertools.pairwise(site.instructions):
        jumps = finder.code_map.branch_finder.jumps_to(function, entered.address)
        if jumps is None or not (jumps or before.falls_through or entered.traits & Trait.PADDING):
            raise CannotPatchError(f"not every way to {entered.address:#x} is known")
        for jump in jumps:
            _check_can_change(finder, jump)
        found += jumps
    return found


def _check_can_change(finder: SiteFinder, jump: Instruction) -> None:
    """Raise CannotPatchError unless a jump may be given another target."""
    if jump.address in finder.fixed or finder.code_map.pins.reason(jump.address, jump.end):
        raise CannotPatchError(f"the jump at {jump.address:#x} must stay as it is")
    if finder.need_at(jump.address).has_own_copy:
        raise CannotPatchError(f"the jump at {jump.address:#x} is being patched itself")


def can_retarget(finder: SiteFinder, jump: Instruction) -> bool:
    """Return whether a jump can be pointed at a trampoline where it is. Any other needs a patch site of its own."""
    try:
        ENCODERS[jump.isa].retarget(jump, jump.address)
        finder.check_one_page(jump.address, jump.end)
        finder.check_intact(jump.address, jump.end)
    except (CannotEncodeError, CannotPatchError):
        return False
    return True
