"""Lists the runs of instructions that could be displaced only so that a relay fits behind their own jump.

Unlike the donors that the quick tactics find, these may have payloads, and may grow a site that is there already.
"""

import bisect
from collections.abc import Iterator, Sequence

from markpatch.analysis.program import Function
from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.neutral import Instruction
from markpatch.classes import NamedTuple
from markpatch.patching.claims import Claims, PatchSite, starts_without_relays
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.site_finder import SiteFinder
from markpatch.patching.tactics.merging import with_whole_sites

_MOST_STARTS = 4  # the instructions that are tried as the first of a run over given bytes


class Run(NamedTuple):
    """Neighbouring instructions of a function, which a site could displace."""

    function: Function
    code: Sequence[Instruction]
    indexes: range  # into `code`

    @property
    def span(self) -> range:
        """The addresses of the instructions' bytes."""
        return range(self.code[self.indexes[0]].address, self.code[self.indexes[-1]].end)

    def is_apart_from(self, site: PatchSite) -> bool:
        """Return whether the run has no byte in common with a site."""
        return self.span.stop <= site.start or self.span.start >= site.end


def donor_runs(finder: SiteFinder, function: Function, site: PatchSite) -> Iterator[Run]:
    """Yield the runs near a site that are long enough for one more relay, those of the site's own function first."""
    reach, elf = DECODERS[site.isa].nearby, finder.code_map.elf
    near = range(site.start - reach, site.start + reach)
    if not finder.code_map.program.can_sweep(site.isa):
        return
    neighbours = finder.code_map.program.functions_between(near.start, near.stop, site.isa)
    for owner in dict.fromkeys([function, *neighbours]):
        for start, end in owner.ranges:
            if owner.isa != site.isa or end <= near.start or start >= near.stop:
                continue
            if elf.keeps_distance(start, site.start):
                yield from (run for run in _runs_in(finder, start, near) if run.is_apart_from(site))


def donor_runs_over(finder: SiteFinder, site: PatchSite, place: range) -> Iterator[Run]:
    """Yield the runs, apart from a site, that have some given bytes behind their own jump."""
    owner = finder.code_map.program.function_containing(place.start, site.isa)
    if owner is None:
        return
    function, code, _ = finder.locate(next(start for start, end in owner.ranges if start <= place.start < end))
    latest_start = place.start - ENCODERS[site.isa].jump_size
    stop = _first_index_from(code, place.stop)
    for first in reversed(range(_first_index_from(code, latest_start + 1))[-_MOST_STARTS:]):
        run = Run(function, code, with_whole_sites(finder.claims, code, range(first, stop)))
        shunned = starts_without_relays(code[run.indexes.start : run.indexes.stop])
        if run.span.stop >= place.stop and run.is_apart_from(site) and place.start not in shunned:
            yield run


def _runs_in(finder: SiteFinder, part_start: int, near: range) -> Iterator[Run]:
    """Yield the runs that start within a range, in one part of a function."""
    try:
        function, code, _ = finder.locate(part_start)
    except CannotPatchError:
        return
    for first in range(_first_index_from(code, near.start), len(code)):
        address = code[first].address
        if address >= near.stop:
            return
        if not finder.claims.is_inside_site(address) and (indexes := _long_enough(finder.claims, code, first)):
            yield Run(function, code, indexes)


def _first_index_from(code: Sequence[Instruction], address: int) -> int:
    """Return the index of the first instruction that starts at or after an address."""
    return bisect.bisect_left(code, address, key=lambda instruction: instruction.address)


def _long_enough(claims: Claims, code: Sequence[Instruction], first: int) -> range | None:
    """Return the shortest run from an instruction on that holds a jump, the relays that it has now, and one more."""
    jump_size = ENCODERS[code[first].isa].jump_size
    for last in range(first, len(code)):
        indexes = with_whole_sites(claims, code, range(first, last + 1))
        final = code[indexes[-1]]
        is_block_whole = final.block is None or final.block[1] == final.end
        # No relay starts where an instruction does, so a run of one-byte instructions has no place for one.
        has_inner_bytes = final.end - code[first].address > indexes.stop - first
        if is_block_whole and has_inner_bytes and claims.slots_in(code[first : indexes.stop], jump_size):
            return indexes
    return None
