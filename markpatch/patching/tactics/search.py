"""The thorough tactic: tries each run of instructions around one, with whatever it takes to make that a site.

A run may take over earlier sites (`merging`), end in a call that the trampoline emulates, have jumps that lead into it
(`redirection`), get its relay from another run (`donors`), and go past the end of its section (`section_end`). A short
jump that has to be redirected needs a site too, so the search is recursive.
"""

import contextlib
from collections.abc import Callable, Iterator

from markpatch.analysis.program import Function
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Transfer
from markpatch.classes import NamedTuple
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.runs import runs_around
from markpatch.patching.site_finder import SiteFinder
from markpatch.patching.tactics.donors import Run, donor_runs
from markpatch.patching.tactics.merging import check_keeps_relays, remove_sites_in, with_whole_sites
from markpatch.patching.tactics.redirection import can_retarget, jumps_into
from markpatch.patching.tactics.relays import RelayFinder
from markpatch.patching.tactics.section_end import with_gap_after
from markpatch.patching.write_order import check_write_order

_DEEPEST = 4  # a site can need other sites, which can need others in turn; this limits the chain
_MOST_ATTEMPTS = 3000  # the runs that one search may try, which bounds the time that a refusal takes


class _Means(NamedTuple):
    """What a site may resort to."""

    redirects: bool
    emulates_call: bool


def searched_site(finder: SiteFinder, address: int, *, must_start: bool = False) -> None:
    """Claim a site for an instruction by any means. With `must_start`, a jump must take the instruction's own place."""
    SiteSearch(finder).displace(address, 0, must_start)


class SiteSearch:
    """One search for a site, and for the further sites that it needs."""

    def __init__(self, finder: SiteFinder) -> None:
        self._finder, self._claims, self._code_map = finder, finder.claims, finder.code_map
        self._attempts_left = _MOST_ATTEMPTS

    def displace(self, address: int, depth: int, must_start: bool = False) -> None:
        """Claim the first site around an instruction that can be made to work, or raise CannotPatchError."""
        function, own_code, index = self._finder.locate_movable(address)
        code, encoder = with_gap_after(self._code_map.elf, own_code), ENCODERS[function.isa]
        for means in self._means(function, depth, self._finder.need_at(address).leaves):
            for jump_size in filter(None, (encoder.jump_size, encoder.short_jump_size)):
                for indexes in runs_around(code, index, jump_size):
                    run = Run(function, code, with_whole_sites(self._claims, code, indexes))
                    if must_start and run.span.start != address:
                        continue
                    with contextlib.suppress(CannotPatchError), self._claims.all_or_nothing():
                        site = self._claim(run, jump_size, means, depth)
                        if must_start and site.calls_trampoline:
                            raise CannotPatchError("it would not start with a jump")
                        return
        raise CannotPatchError(f"no patch site can be made at {address:#x}")

    def _means(self, function: Function, depth: int, may_move_call: bool = False) -> Iterator[_Means]:
        """Yield what a site in a function may resort to, mildest first.

        With `may_move_call`, a displaced call may get a return address in the trampoline if there is no other way.
        """
        can_redirect = depth < _DEEPEST and self._code_map.program.can_sweep(function.isa)
        # An emulated call would leave no entry on a shadow stack, and the callee's return would then fault.
        for emulates_call in (False,) if self._finder.has_shadow_stack and not may_move_call else (False, True):
            for redirects in (False, True) if can_redirect else (False,):
                yield _Means(redirects, emulates_call)

    def _claim(self, run: Run, jump_size: int, means: _Means, depth: int) -> PatchSite:
        """Claim a run as a site, with all that it needs. The caller takes the claims back if this raises."""
        finder, claims = self._finder, self._claims
        if means.emulates_call and run.code[run.indexes[-1]].transfer is not Transfer.CALL:
            raise CannotPatchError("it has no call")  # so milder means have tried the same
        if self._attempts_left == 0:
            raise CannotPatchError("the search takes too long")
        self._attempts_left -= 1
        is_short = jump_size < ENCODERS[run.function.isa].jump_size
        if not is_short:
            remove_sites_in(claims, run.span)
        site = self._checked_site(run, jump_size, means)
        check_keeps_relays(claims, site)
        jumps = jumps_into(finder, run.function, site) if means.redirects else []
        if means.redirects and not jumps:
            raise CannotPatchError("no jump leads into it")  # so milder means have tried the same
        if is_short:
            site = site.with_relay(self._relay_for(run.function, site, depth))
        claims.add(site)
        for jump in jumps:
            claims.redirect(jump)
        for jump in jumps:
            if not claims.displaced_at(jump.address) and not can_retarget(finder, jump):
                self.displace(jump.address, depth + 1)
        if finder.running and (final := claims.site_over(site.start)):  # a later site may have taken this one over
            check_write_order(claims, final)
        return site

    def _checked_site(self, run: Run, jump_size: int, means: _Means) -> PatchSite:
        """Return the site for a run, still without a relay. Raises CannotPatchError."""
        is_whole = len(run.indexes) == 1 and jump_size == ENCODERS[run.function.isa].jump_size
        targets = frozenset[int]() if is_whole else self._code_map.branch_targets_of(run.function)
        return self._finder.checked_site(
            run.code, run.indexes, targets, jump_size, redirecting=means.redirects, emulates_call=means.emulates_call
        )

    def _relay_for(self, function: Function, site: PatchSite, depth: int) -> int:
        """Return the place for the relay of a site that is not claimed yet. If there is none, claim a donor."""
        relays = RelayFinder(self._finder)
        relay = relays.unused_place(site, self._code_map.branch_targets_of(function))
        if relay is not None:
            return relay
        runs = list(donor_runs(self._finder, function, site))
        return self.claim_donor(function, site, runs, lambda: relays.slot_near(site), depth)

    def claim_donor(
        self, function: Function, site: PatchSite, runs: list[Run], find_relay: Callable[[], int | None], depth: int
    ) -> int:
        """Claim the first of some runs after which `find_relay` has a place for a site's relay, and return that."""
        for means in self._means(function, depth + 1):
            for run in runs:
                with contextlib.suppress(CannotPatchError), self._claims.all_or_nothing():
                    if self._claim(run, ENCODERS[site.isa].jump_size, means, depth + 1).calls_trampoline:
                        raise CannotPatchError("its call leaves no bytes unused")
                    relay = find_relay()
                    if relay is None or not self._claims.overwritten.isdisjoint(range(site.start, site.end)):
                        raise CannotPatchError("it makes no place for the relay")
                    return relay
        raise CannotPatchError("there is no place nearby to jump through")
