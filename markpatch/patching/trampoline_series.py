"""Writes the trampolines of plain sites in bulk, for a plan with thousands of functions.

A site is plain if its instructions can be copied as they are, each of its payloads is a jump to a body, and no other
site depends on it. The trampolines of a large program's plain sites have only a few hundred layouts. So those of one
layout lie side by side, and each part of the layout is filled in for all of them at once.
"""

import bisect
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from markpatch.arch.cfi import FrameSeries, FrameTemplate, StandIn
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Trait
from markpatch.classes import NamedTuple, dataclass, field
from markpatch.patching.claims import PatchSite
from markpatch.patching.code_buffer import ALIGNMENT
from markpatch.patching.diversions import Diversion
from markpatch.patching.insertions import Insertion, Payload, Timing
from markpatch.patching.planner import Plan
from markpatch.patching.target import CodeSpace

_TIMINGS = Timing.BEFORE, Timing.JUST_BEFORE  # in the order in which they run


class _Part(NamedTuple):
    """An instruction of a layout: the copy of a displaced one, a jump to a payload's body, or else the jump back."""

    offset: int  # in the trampoline
    original: int  # the offset in the site of the instruction that it stands for
    copied: slice | None = None  # of the site's bytes
    payload: int | None = None  # an index among the site's insertions


class _Layout:
    """The form of the trampolines for all sites with the same sizes of instructions and places of payloads."""

    def __init__(self, site: PatchSite, insertions: list[Insertion]) -> None:
        jump_size = ENCODERS[site.isa].jump_size
        self.size = 0
        self.parts: list[_Part] = []
        self.ways_in: dict[int, int] = {}  # for each instruction but the first, from its offset to that of its copy
        for instruction in site.instructions:
            original = instruction.address - site.start
            if original:
                self.ways_in[original] = self.size
            for index, insertion in enumerate(insertions):
                if insertion.point.address == instruction.address:
                    self._add(_Part(self.size, original, payload=index), jump_size)
            if not instruction.traits & Trait.PADDING:
                size = len(instruction.code)
                self._add(_Part(self.size, original, copied=slice(original, original + size)), size)
        if all(instruction.falls_through for instruction in site.instructions):
            self._add(_Part(self.size, site.end - site.start), jump_size)

    def _add(self, part: _Part, size: int) -> None:
        self.parts.append(part)
        self.size += size


@dataclass(slots=True)
class _Series:
    """The sites that have one layout. Each list has an item for each site."""

    sites: list[PatchSite] = field(default_factory=list)
    codes: list[bytes] = field(default_factory=list)
    insertions: list[list[Insertion]] = field(default_factory=list)  # in the order in which they run


class PlainSites:
    """The plain sites of a plan. They need no order among their writes, and so can be written before all others."""

    def __init__(self, plan: Plan, bodies: Mapping[Payload, int]) -> None:
        self._plan, self._bodies = plan, bodies
        self._series: dict[tuple[object, ...], _Series] = defaultdict(_Series)
        self.starts: set[int] = set()
        self.insertions: set[Insertion] = set()
        self.resumes: dict[Payload, int] = {}  # where the trampoline goes on after each payload
        for site, insertions in self._candidates():
            if len(insertions) > 1:
                insertions.sort(key=_running_order)
            assert site.run is not None
            offsets = [insertion.point.address - site.start for insertion in insertions]
            series = self._series[site.isa, site.run.rows, *offsets]
            series.sites.append(site)
            series.codes.append(site.run.code)
            series.insertions.append(insertions)
            self.starts.add(site.start)
            self.insertions.update(insertions)

    def _candidates(self) -> Iterable[tuple[PatchSite, list[Insertion]]]:
        """Return each plain site with its insertions."""
        plan, claims = self._plan, self._plan.claims
        sites = {site.start: site for site in claims.sites if site.run and site.run.moves_freely}
        if not plan.is_running:  # For a file, each trampoline is also shown to the user.
            return []
        needed = [*claims.relays, *claims.jumps_to, *(site.falls_into for site in claims.sites)]
        for site in filter(None, map(claims.site_over, filter(None, needed))):
            sites.pop(site.start, None)
        if not sites:
            return []
        starts, found, unfit = sorted(sites), defaultdict[int, list[Insertion]](list), set()
        for insertion, anchor in plan.anchors.items():
            start = starts[bisect.bisect(starts, anchor.address) - 1]
            if start <= anchor.address < sites[start].end:
                found[start].append(insertion)
                if (
                    anchor is not insertion.point
                    or anchor.timing not in _TIMINGS
                    or insertion.payload not in self._bodies
                ):
                    unfit.add(start)
        return ((sites[start], insertions) for start, insertions in found.items() if start not in unfit)

    def write(self, space: CodeSpace, symbol_name: Callable[[int], str]) -> list[Diversion]:
        """Add the trampolines, with their unwind rules and symbols. Returns the sites' jumps, in order of address."""
        names = {start: symbol_name(start) for start in sorted(self.starts)}
        diversions = []
        for series in self._series.values():
            layout, first = _Layout(series.sites[0], series.insertions[0]), space.next_address(ALIGNMENT)
            step, encoder = layout.size + -layout.size % ALIGNMENT, ENCODERS[series.sites[0].isa]
            places, origins = range(first, first + step * len(series.sites), step), [s.start for s in series.sites]
            space.add_code(self._code(series, layout, places), ALIGNMENT)
            rows = [StandIn(part.offset, part.original, 0) for part in layout.parts]
            template = FrameTemplate(encoder.isa, rows, layout.size, space.load_bias(self._plan.code_map.elf))
            space.add_frames([FrameSeries(template, list(places), origins)])
            pointers = _shifted(places, encoder.isa.mode_bit)
            space.add_symbols([names[start] for start in origins], pointers, [layout.size] * len(origins))
            diversions += _diversions(series, layout, places)
        return sorted(diversions, key=operator.attrgetter("address"))

    def _code(self, series: _Series, layout: _Layout, places: range) -> bytes:
        """Return the trampolines of a series, which are to start at `places`."""
        encoder = ENCODERS[series.sites[0].isa]
        columns: list[Iterable[bytes]] = []  # each has one part of every trampoline
        for part in layout.parts:
            sources = _shifted(places, part.offset)
            if part.copied is not None:
                columns.append(map(operator.itemgetter(part.copied), series.codes))
            elif part.payload is not None:
                payloads = [own[part.payload].payload for own in series.insertions]
                columns.append(map(encoder.jump, sources, map(self._bodies.__getitem__, payloads)))
                self.resumes.update(zip(payloads, _shifted(sources, encoder.jump_size), strict=True))
            else:
                columns.append(map(encoder.jump, sources, [site.end for site in series.sites]))
        columns.append(itertools.repeat(bytes(places.step - layout.size)))
        return b"".join(map(b"".join, zip(*columns, strict=False)))


def _diversions(series: _Series, layout: _Layout, places: range) -> list[Diversion]:
    """Return the jumps from the sites of a series to their trampolines."""
    isa, diversions, ways_in = series.sites[0].isa, [], layout.ways_in.items()
    encoder = ENCODERS[isa]
    filler = encoder.filler * ((len(series.codes[0]) - encoder.jump_size) // len(encoder.filler))
    for site, old, insertions, place in zip(series.sites, series.codes, series.insertions, places, strict=True):
        start, moves_in = site.start, {}
        for original, offset in ways_in:
            moves_in[start + original] = place + offset
        new = encoder.jump(start, place) + filler
        diversions.append(Diversion(insertions[0].subject, isa, start, old, new, moves_in, {}))
    return diversions


def _running_order(insertion: Insertion) -> tuple[int, int]:
    return insertion.point.address, _TIMINGS.index(insertion.point.timing)


def _shifted(addresses: range, distance: int) -> range:
    return range(addresses.start + distance, addresses.stop + distance, addresses.step)
