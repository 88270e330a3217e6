"""Finds a place for the relay of a site that has space only for a short jump: in another site, or in padding."""

import contextlib
from collections.abc import Iterator, Sequence

from markpatch.analysis.listing import CodeListing
from markpatch.analysis.program import Function
from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.model import IsaName
from markpatch.patching.claims import PatchSite
from markpatch.patching.instructions import CannotPatchError
from markpatch.patching.padding import dead_padding
from markpatch.patching.runs import MOST_NEIGHBOURS
from markpatch.patching.site_finder import SiteFinder


class RelayFinder:
    """Looks near the sites of one plan for bytes that a relay can take. It claims nothing itself."""

    def __init__(self, finder: SiteFinder) -> None:
        self._finder, self._claims, self._code_map = finder, finder.claims, finder.code_map
        self._program, self._elf = finder.code_map.program, finder.code_map.elf

    def with_relay(self, function: Function, site: PatchSite, targets: frozenset[int]) -> PatchSite:
        """Return a site with its relay, and a donor if it needs one. Raises CannotPatchError.

        `targets` are the branch targets of the site's function.
        """
        claims = self._claims
        if self._finder.running and any(instruction.address in claims.redirected for instruction in site.instructions):
            raise CannotPatchError("it holds a redirected jump, which may have to be written before its relay can be")
        if (relay := self.unused_place(site, targets)) is not None:
            return PatchSite(site.instructions, relay)
        donor = self._donor(function, site)
        return PatchSite(site.instructions, claims.slots_in(donor.instructions, ENCODERS[site.isa].jump_size)[0], donor)

    def unused_place(self, site: PatchSite, targets: frozenset[int]) -> int | None:
        """Find a place for a relay within a short jump's reach: in the rest of another site, or in padding."""
        slot = self.slot_near(site)
        return self._place_in_padding(site, targets) if slot is None else slot

    def slot_near(self, site: PatchSite) -> int | None:
        """Find a place for a site's relay in the rest of another site."""
        start, reach = site.start, DECODERS[site.isa].nearby
        for at in sorted(self._claims.relay_slots.intersection(range(start - reach, start + reach))):
            if self._elf.keeps_distance(start, at) and _is_near(site.isa, start, at):
                return at
        return None

    def _place_in_padding(self, site: PatchSite, targets: frozenset[int]) -> int | None:
        """Find a place for a site's relay in padding that never runs."""
        isa, jump_size, overwritten = site.isa, ENCODERS[site.isa].jump_size, self._claims.overwritten
        for padding in self.usable_padding(site, targets):
            for at in range(padding.start, padding.stop - jump_size + 1):
                span = range(at, at + jump_size)
                is_free = overwritten.isdisjoint(span) and not self._is_reserved(isa, span)
                is_apart = span.stop <= site.start or at >= site.end
                # A relay starts the padding or follows another, so that the rest still decodes as whole instructions.
                is_packed = at == padding.start or at - 1 in overwritten
                if is_free and is_apart and is_packed and _is_near(isa, site.start, at):
                    with contextlib.suppress(CannotPatchError):
                        self._finder.check_intact(span.start, span.stop)
                        return at
        return None

    def usable_padding(self, site: PatchSite, targets: frozenset[int]) -> Iterator[range]:
        """Yield the runs of padding near a site that never run. `targets` are those of the site's function."""
        isa, reach = site.isa, DECODERS[site.isa].nearby
        for begin, end in dead_padding(self._program, isa, site.start - reach, site.start + reach):
            if self._elf.keeps_distance(site.start, begin) and not self._follows_replaced(isa, begin):
                # What follows a branch target is live, even if it looks like padding.
                yield range(begin, next((at for at in range(begin, end) if at in targets or self._is_in_use(at)), end))

    def _is_reserved(self, isa: IsaName, span: range) -> bool:
        """Return whether the jump of a later site is likely to need any of some bytes."""
        return not self._finder.reserved.isdisjoint(range(span.start - ENCODERS[isa].jump_size + 1, span.stop))

    def _follows_replaced(self, isa: IsaName, address: int) -> bool:
        """Return whether a replaced instruction ends here. What replaces a jump or a return may run on into padding."""
        needs = self._finder.needs
        starts = (at for at in range(address - LOOKAHEAD, address) if at in needs and needs[at].is_replaced)
        replaced = (self._program.instruction(isa, at) for at in starts)
        return any(instruction and instruction.end == address for instruction in replaced)

    def _is_in_use(self, address: int) -> bool:
        """Return whether a marker, a payload, the linker or the kernel refers to a byte that looks like padding."""
        finder = self._finder
        is_named = address in finder.fixed or address in finder.needs or address in finder.new_branch_targets
        return is_named or self._code_map.pins.reason(address, address + 1) is not None

    def _donor(self, function: Function, site: PatchSite) -> PatchSite:
        """Find nearby instructions that are as long as their own jump and a relay, in this function or a neighbour."""
        isa, start, end = function.isa, site.start, site.end
        jump_size, reach = ENCODERS[isa].jump_size, DECODERS[isa].nearby
        neighbours = self._program.functions_between(start - reach, start + reach, isa)
        for owner in dict.fromkeys([function, *neighbours]):
            for code, run in self._long_runs_near(owner, start):
                span = range(code[run[0]].address, code[run[-1]].end)
                is_apart = span.stop <= start or span.start >= end
                if not is_apart or self._is_reserved(isa, span) or not self._elf.keeps_distance(start, span.start):
                    continue
                if _is_near(isa, start, self._claims.slots_in(code[run.start : run.stop], jump_size)[0]):
                    with contextlib.suppress(CannotPatchError):
                        targets = self._code_map.branch_targets_of(owner)
                        return self._finder.checked_site(code, run, targets, 2 * jump_size)
        raise CannotPatchError("there is no padding nearby to jump through")

    def _long_runs_near(self, function: Function, address: int) -> Iterator[tuple[CodeListing, range]]:
        """Yield a function's runs that can hold a jump and a relay, each as a listing and positions in it."""
        jump_size, reach = ENCODERS[function.isa].jump_size, DECODERS[function.isa].nearby
        for span in function.ranges:
            code = self._program.listing(function.isa, *span)
            for index in code.positions_in(range(address - reach - jump_size, address + reach + jump_size + 1)):
                if run := self._run_with_slot(code, index):
                    yield code, run

    def _run_with_slot(self, code: Sequence[Instruction], first: int) -> range | None:
        """Return the shortest run from an instruction on that has a place for a relay behind its own jump.

        It has no call, and nothing that a payload needs or that another site has displaced.
        """
        jump_size, claims = ENCODERS[code[first].isa].jump_size, self._claims
        for stop in range(first + 1, min(first + 2 * MOST_NEIGHBOURS, len(code)) + 1):
            last = code[stop - 1]
            is_taken = last.address in self._finder.needs or last.address in claims.overwritten
            if is_taken or last.transfer is Transfer.CALL:
                return None
            is_block_whole = last.block is None or last.block[1] == last.end
            is_long = last.end - code[first].address >= 2 * jump_size
            if is_long and is_block_whole and claims.slots_in(code[first:stop], jump_size):
                return range(first, stop)
        return None


def _is_near(isa: IsaName, source: int, target: int) -> bool:
    """Return whether a short jump reaches from one address to another."""
    try:
        ENCODERS[isa].short_jump(source, target)
    except CannotEncodeError:
        return False
    return True
