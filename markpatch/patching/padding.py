"""Finds padding that never runs, and can so hold relays: in functions, after them, and in code that has no symbol."""

from collections.abc import Iterator

from markpatch.analysis.listing import CodeListing, Role
from markpatch.analysis.program import Program
from markpatch.arch import ISAS
from markpatch.arch.neutral import Trait
from markpatch.model import IsaName

_LONGEST_GAP = 16384  # more bytes than this between two functions are not decoded


def dead_padding(program: Program, isa: IsaName, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) of each run of padding that begins in a range, and that execution cannot fall into.

    The caller must still cut a run short at any branch target that the search of a nearby function has found.
    """
    yield from program.dead_padding(isa, start, end)
    if ISAS[isa].has_data_in_code:
        return
    for gap in _gaps(program, isa, start, end):
        listing = program.listing(isa, gap.start, gap.stop)
        if listing and listing[-1].end == gap.stop:  # or else the gap holds something other than instructions
            yield from _padding_in(listing, range(start, end))


def _gaps(program: Program, isa: IsaName, start: int, end: int) -> Iterator[range]:
    """Yield the stretches of code between functions that overlap a range, such as a C library's start-up code."""
    for low, high in program.elf.code_ranges:
        address = max(start, low)
        while address < min(end, high):
            if function := program.function_containing(address, isa):
                address = function.part_at(address)[1]
                continue
            first = last = address
            while first > low and address - first < _LONGEST_GAP and not program.function_containing(first - 1, isa):
                first -= 1
            while last < high and last - first < _LONGEST_GAP and not program.function_containing(last, isa):
                last += 1
            if last - first >= _LONGEST_GAP:
                return
            yield range(first, last)
            address = last


def _padding_in(listing: CodeListing, starts: range) -> Iterator[tuple[int, int]]:
    """Yield the runs of padding that follow a jump, a return or a trap, up to where a branch of the listing leads."""
    targets = {branch.target for branch in listing.select(Role.JUMP_INSIDE | Role.CALL_INSIDE | Role.UNUSUAL)}
    near = listing[max(listing.positions_in(starts).start - 1, 0) : listing.positions_in(starts).stop + 1]
    for position, before in enumerate(near):
        if not before.falls_through and before.end in starts:
            stop = position + 1
            while stop < len(near) and near[stop].traits & Trait.PADDING and near[stop].address not in targets:
                stop += 1
            yield before.end, near[stop - 1].end
