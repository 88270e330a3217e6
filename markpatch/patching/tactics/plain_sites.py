"""The quick tactics: displace instructions that nothing branches between, and use a relay if they are too short."""

import contextlib
from collections.abc import Iterator

from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.neutral import Trait
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.runs import runs_around
from markpatch.patching.site_finder import SiteFinder

_TOO_SHORT = "its function is too short for a jump"


def first_site(finder: SiteFinder, address: int) -> None:
    """Displace the fewest instructions that make way for a jump. Nothing may branch between them."""
    if site := finder.evident_site(address):
        finder.claims.add(site)
        return
    reasons = []
    for candidate in candidates(finder, address):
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
    for candidate in candidates(finder, address):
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


def candidates(finder: SiteFinder, address: int) -> Iterator[PatchSite | str]:
    """Yield, best first, each site that holds an instruction, or else the reason why that site will not do.

    Raises CannotPatchError if the instruction itself must stay where it is.
    """
    function, code, index = finder.locate_movable(address)
    encoder = ENCODERS[function.isa]
    targets, doubt = frozenset[int](), None
    if DECODERS[function.isa].nearby:  # without that, a jump fits in any instruction, so no neighbour moves
        try:
            targets = finder.code_map.branch_targets_of(function)
        except CannotPatchError as why:
            doubt = str(why)
    for jump_size in filter(None, (encoder.jump_size, encoder.short_jump_size)):
        is_short = jump_size != encoder.jump_size
        for run in runs_around(code, index, jump_size):
            if doubt and (len(run) > 1 or is_short):
                yield doubt
                continue
            try:
                site = finder.checked_site(code, run, targets, jump_size)
                if is_short:
                    from markpatch.patching.tactics.relays import RelayFinder

                    site = RelayFinder(finder).with_relay(function, site, targets)
                yield site
            except CannotPatchError as why:
                yield str(why)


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
            return finder.checked_site(code, range(first, last + 1), frozenset(), size)
    return None
