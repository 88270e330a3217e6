"""The ways to get a jump in at an instruction, and the order in which they are tried.

A tactic claims a patch site that displaces the instruction, and any further sites that this takes. If it cannot, it
raises CannotPatchError and has claimed nothing. A new tactic is a function here and an entry in `tactics_for`.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence

from markpatch.arch.code import ENCODERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait
from markpatch.patching.claims import PatchSite
from markpatch.patching.insertions import Insertion
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder

Tactic = Callable[[SiteFinder, int], None]  # is given the instruction's address

_DEEPEST_REDIRECTION = 3  # displacing a jump's target can displace the jump, and so on; this limits the chain
_TOO_SHORT = "its function is too short for a jump"


def tactics_for(insertion: Insertion, is_running: bool) -> Sequence[Tactic]:
    """Return the tactics to try for an insertion, in order."""
    if not is_running:
        return [first_site, site_with_jumps_into_it] if insertion.payload.allows_redirection else [first_site]
    if insertion.group.is_function:  # there may be tens of thousands, so the search must be short
        return [first_site]
    return [least_disruptive_site]


def displace(finder: SiteFinder, address: int, tactics: Iterable[Tactic]) -> None:
    """Use the first tactic that works at an instruction. If none does, raise the first one's CannotPatchError."""
    errors = []
    for tactic in tactics:
        try:
            return tactic(finder, address)
        except CannotPatchError as error:
            errors.append(error)
    raise errors[0]


def first_site(finder: SiteFinder, address: int) -> None:
    """Displace the fewest instructions that make way for a jump. Nothing may branch between them."""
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


def site_with_jumps_into_it(finder: SiteFinder, address: int, depth: int = 0) -> None:
    """Displace instructions that direct jumps lead between, and point those jumps at the trampoline.

    A short jump cannot reach the trampoline, so it gets a site of its own.
    """
    program = finder.code_map.program
    if depth < _DEEPEST_REDIRECTION and program.can_sweep(program.elf.isa_at(address)):
        for candidate in finder.candidates(address, redirecting=True):
            if isinstance(candidate, PatchSite):
                with contextlib.suppress(CannotPatchError), finder.claims.all_or_nothing():
                    _claim_with_jumps(finder, candidate, depth)
                    return
    raise CannotPatchError("the jumps that lead to its neighbours cannot be redirected")


def _claim_with_jumps(finder: SiteFinder, site: PatchSite, depth: int) -> None:
    """Claim a site, and redirect the jumps to each of its instructions but the first."""
    code_map, claims = finder.code_map, finder.claims
    function = finder.locate(site.start).function
    claims.add(site)
    for before, entered in itertools.pairwise(site.instructions):
        jumps = code_map.branch_finder.jumps_to(function, entered.address)
        if jumps is None or not (jumps or before.falls_through or entered.traits & Trait.PADDING):
            raise CannotPatchError(f"not every way to {entered.address:#x} is known")
        for jump in jumps:
            if jump.address in finder.fixed or code_map.pins.reason(jump.address, jump.end):
                raise CannotPatchError(f"a jump that must stay as it is leads to {entered.address:#x}")
            if finder.need_at(jump.address).is_replaced:
                raise CannotPatchError(f"a jump that is being replaced leads to {entered.address:#x}")
            claims.redirected.append(jump)
            if jump.address not in claims.overwritten and not _reaches_far(jump):
                try:
                    first_site(finder, jump.address)
                except CannotPatchError:
                    site_with_jumps_into_it(finder, jump.address, depth + 1)


def redirect_past_payloads(finder: SiteFinder, jumps: Iterable[Instruction]) -> None:
    """Make jumps to the start of a site skip the payloads that come BEFORE its first instruction."""
    for jump in jumps:
        finder.claims.redirected.append(jump)
        if jump.address in finder.claims.overwritten:
            continue
        if _reaches_far(jump):
            finder.check_writable(jump.address, jump.end)
        else:
            least_disruptive_site(finder, jump.address)


def _reaches_far(jump: Instruction) -> bool:
    """Return whether a jump can be pointed at a trampoline without being displaced itself."""
    try:
        ENCODERS[jump.isa].retarget(jump, jump.address)
    except CannotEncodeError:
        return False
    return True
