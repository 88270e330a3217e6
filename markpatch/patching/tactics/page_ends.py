"""The tactic for running code whose patch site must start at the last byte of a page.

No write to two pages is sure to be made whole. So only that last byte changes, into the opcode of a short jump. The
byte after it stays and serves as the distance, which leaves just one place for the relay.
"""

from markpatch.analysis.program import Function
from markpatch.arch.code import ENCODERS, lift
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.runs import runs_around
from markpatch.patching.site_finder import SiteFinder
from markpatch.patching.tactics.donors import donor_runs_over
from markpatch.patching.tactics.relays import RelayFinder
from markpatch.patching.tactics.search import SiteSearch
from markpatch.patching.write_order import PAGE, check_write_order


def jump_by_next_byte(finder: SiteFinder, address: int) -> None:
    """Claim a site whose short jump has its opcode in one page, and its distance unchanged in the next."""
    function, code, index = finder.locate_movable(address)
    encoder, claims = ENCODERS[function.isa], finder.claims
    size = encoder.short_jump_size or 0
    run = next((run for run in runs_around(code, index, size) if (code[run.start].address + 1) % PAGE == 0), None)
    if finder.running is None or run is None:
        raise CannotPatchError("no site of it starts at the end of a page")
    start, targets = code[run.start].address, finder.code_map.branch_targets_of(function)
    jump = encoder.short_jump(start, start)[:1] + finder.code_map.elf.read(start + 1, size - 1)
    relay = lift(function.isa, jump, start)[0].target
    assert isinstance(relay, int)
    with claims.all_or_nothing():
        site = finder.checked_site(code, run, targets, size, relay=relay)
        place = range(relay, relay + encoder.jump_size)
        if place.start < site.end and site.start < place.stop:
            raise CannotPatchError("its relay would lie in itself")
        if not _is_free_padding(finder, site, targets, place):
            _claim_donor(finder, function, site, place)
        claims.add(site)
        check_write_order(claims, site)


def _is_free_padding(finder: SiteFinder, site: PatchSite, targets: frozenset[int], place: range) -> bool:
    """Return whether some bytes near a site are padding that never runs, and that nothing else uses."""
    runs = RelayFinder(finder).usable_padding(site, targets)
    if finder.claims.overwritten.isdisjoint(place) and any(place.start in run and place[-1] in run for run in runs):
        finder.check_intact(place.start, place.stop)
        return True
    return False


def _claim_donor(finder: SiteFinder, function: Function, site: PatchSite, place: range) -> None:
    """Displace the instructions around some bytes, so that those can hold a site's relay. Raises CannotPatchError."""
    claims = finder.claims

    def relay_if_free() -> int | None:
        return None if claims.relays.intersection(range(place.start - len(place) + 1, place.stop)) else place.start

    SiteSearch(finder).claim_donor(function, site, list(donor_runs_over(finder, site, place)), relay_if_free, 0)
