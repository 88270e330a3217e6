"""The ways to get a jump in at an instruction, and the order in which they are tried.

A tactic claims a patch site that displaces the instruction, and any further sites that this takes. If it cannot, it
raises CannotPatchError and has claimed nothing.

The tactics of `plain_sites` are quick, and do for nearly every instruction; `relays` helps where a jump has to be
short. Where they fail, the planner comes back once the other sites have been chosen, and tries the rest: `search`,
which combines most of this package, and then two for sites with a single byte to write, `lone_returns` and `page_ends`.
At a wrapper's jump, `whole_paths` is first.
"""

from collections.abc import Callable, Iterable, Sequence

from markpatch.arch.neutral import Instruction
from markpatch.patching.insertions import Insertion
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder
from markpatch.patching.tactics.plain_sites import first_site, least_disruptive_site
from markpatch.patching.tactics.redirection import can_retarget

Tactic = Callable[[SiteFinder, int], None]  # is given the instruction's address


def tactics_for(insertion: Insertion, is_running: bool, is_thorough: bool) -> Sequence[Tactic]:
    """Return the tactics to try for an insertion, in order."""
    # There may be tens of thousands of functions, so for those the first site will do.
    quick = least_disruptive_site if is_running and not insertion.group.is_function else first_site
    if not is_thorough:
        if insertion.payload.leaves:
            from markpatch.patching.tactics.whole_paths import through_call, whole_function, whole_path

            return [through_call, quick] if insertion.payload.moves_call else [whole_function, whole_path, quick]
        return [quick]
    from markpatch.patching.tactics.lone_returns import fall_into_next_site
    from markpatch.patching.tactics.page_ends import jump_by_next_byte
    from markpatch.patching.tactics.search import searched_site

    return [quick, searched_site, fall_into_next_site, jump_by_next_byte]


def displace(finder: SiteFinder, address: int, tactics: Iterable[Tactic]) -> None:
    """Use the first tactic that works at an instruction. If none does, raise the first one's CannotPatchError."""
    errors = []
    for tactic in tactics:
        try:
            return tactic(finder, address)
        except CannotPatchError as error:
            errors.append(error)
    raise errors[0]


def redirect_past_payloads(finder: SiteFinder, jumps: Iterable[Instruction], tactics: Sequence[Tactic]) -> None:
    """Make jumps to a displaced instruction skip the payloads that come BEFORE it."""
    for jump in jumps:
        if not finder.claims.displaced_at(jump.address) and not can_retarget(finder, jump):
            displace(finder, jump.address, tactics)
        finder.claims.redirect(jump, skips_payloads=True)
