"""The quick tactics: displace instructions that nothing branches between, and use a relay if they are too short."""

import contextlib

from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Trait
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder

_TOO_SHORT = "its function is too short for a jump"


def first_site(finder: SiteFinder, address: int) -> None:
    """Displace the fewest instructions that make way for a jump. Nothing may branch between them."""
    if site := finder.evident_site(address):
        finder.claims.add(site)
        return
    reasons = []
    for candidate in finder.candidates(address):
        if isinstance(candidate, PatchSite):
            finder.claims.add(candidate)
            return
        reasons.append(candidate)
    raise CannotPatchError(reasons[0] if reasons else _TOO_SHORT)


def least_disruptive_site(finder: SiteFinder, address: int) -> None:
    """Displace a single instruction if any site allows that, since no thread can be in the middle of one."""
    if site := _site_without_search(finder, address):
        finder.claims.add(site)
        return
    reasons, sites = [], []
    for candidate in finder.candidates(address):
        if not isinstance(candidate, PatchSite):
            reasons.append(candidate)
        elif candidate.donor or any(not other.traits & Trait.PADDING for other in candidate.instructions[1:]):
            sites.append(candidate)
        else:
            finder.claims.add(candidate)
            return
    if not sites:
        raise CannotPatchError(reasons[0] if reasons else _TOO_SHORT)
    finder.claims.add(sites[0])


def _site_without_search(finder: SiteFinder, address: int) -> PatchSite | None:
    """Return a site for an instruction as long as a jump, or that is a whole function with padding behind it.

    Nothing branches into such a site, which spares the slow search for the function's branch targets.
    """
    function, code, first = finder.locate(address)
    if finder.code_map.branch_finder.has_searched(function):
        return None
    size, last = ENCODERS[function.isa].jump_size, first
    if function.name and function.ranges == ((address, code[first].end),):
        last = next((index for index in range(first, len(code)) if code[index].end >= address + size), first)
    with contextlib.suppress(CannotPatchError):
        if code[last].end - address >= size:
            return finder.site(function, code, range(first, last + 1), frozenset(), size)
    return None
