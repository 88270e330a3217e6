"""Writes the trampolines of plain sites in bulk, for a plan with thousands of functions.

A site is plain if it is a run of an outline, each of its payloads is a jump to a body, and no other site depends on it.
The trampolines of a large program's plain sites have only a few hundred layouts, and each is worked out once.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping

from markpatch.arch.cfi import FrameSeries, FrameTemplate, StandIn
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait
from markpatch.classes import dataclass
from markpatch.elf.file import TRAMPOLINE_PREFIX
from markpatch.patching.claims import OutlinedSite
from markpatch.patching.code_buffer import ALIGNMENT
from markpatch.patching.diversions import Diversion
from markpatch.patching.insertions import Insertion, Payload, Timing
from markpatch.patching.planner import Plan
from markpatch.patching.target import CodeSpace

_TIMINGS = Timing.BEFORE, Timing.JUST_BEFORE  # in the order in which they run


@dataclass(slots=True)
class _Part:
    """An instruction of a layout: that for a displaced one, a jump to a payload's body, or else the jump back."""

    offset: int  # in the trampoline
    copied: slice | None = None  # of the site's bytes
    relocated: int | None = None  # an index among the site's instructions
    payload: int | None = None  # an index among the site's insertions


class _Layout:
    """The form of the trampolines for all sites with the same shapes of instructions and places of payloads."""

    def __init__(self, site: OutlinedSite, insertions: list[Insertion], load_bias: int | None) -> None:
        self.encoder = encoder = ENCODERS[site.isa]
        self.size = 0
        self.parts: list[_Part] = []
        self.ways_in: list[tuple[int, int]] = []  # for each instruction but the first, its offset and that of its copy
        self._rows: list[StandIn] = []
        for position, instruction in enumerate(site.instructions):
            original = instruction.address - site.start
            if original:
                self.ways_in.append((original, self.size))
            for index, insertion in enumerate(insertions):
                if insertion.point.address == instruction.address:
                    self._add(_Part(self.size, payload=index), original, encoder.jump_size)
            if not instruction.traits & Trait.PADDING:
                self._add_copy(instruction, position, original)
        if all(instruction.falls_through for instruction in site.instructions):
            self._add(_Part(self.size), site.end - site.start, encoder.jump_size)
        self.frames = FrameSeries(FrameTemplate(encoder.isa, self._rows, self.size, load_bias), [], [])
        self.padding = bytes(-self.size % ALIGNMENT)  # after the trampoline
        self.filler = encoder.filler * ((site.end - site.start - encoder.jump_size) // len(encoder.filler))

    def _add_copy(self, instruction: Instruction, position: int, original: int) -> None:
        if instruction.moves_freely:
            size = len(instruction.code)
            self._add(_Part(self.size, copied=slice(original, original + size)), original, size)
        else:
            code = self.encoder.relocate(instruction, instruction.address)
            assert len(code) == len(instruction.code) or self.encoder.is_long_jump(code), "it is one instruction"
            self._add(_Part(self.size, relocated=position), original, len(code))

    def _add(self, part: _Part, original: int, size: int) -> None:
        """Append a part, which stands for the instruction at the offset `original` in the site."""
        self.parts.append(part)
        self._rows.append(StandIn(part.offset, original, 0))
        self.size += size


class PlainSites:
    """The plain sites of a plan. They need no order among their writes, and so can be written before all others."""

    def __init__(self, plan: Plan, bodies: Mapping[Payload, int]) -> None:
        self._plan, self._bodies = plan, bodies
        self._sites = _independent_sites(plan)
        self._insertions: dict[int, list[Insertion]] = defaultdict(list)  # by the start of their site
        self.other_insertions = self._distribute()  # those of all other sites, in the plan's order
        self.starts = self._insertions.keys()
        self.resumes: dict[Payload, int] = {}  # where the trampoline goes on after each payload

    def _distribute(self) -> list[Insertion]:
        """Give each plain site its insertions, and return those that are left."""
        anchors, sites = self._plan.anchors, self._sites
        if not sites:
            return list(anchors)
        starts, others, unfit = sorted(sites), list[Insertion](), set[int]()
        for insertion, anchor in anchors.items():
            start = starts[bisect.bisect(starts, anchor.address) - 1]
            if not start <= anchor.address < sites[start].end:
                others.append(insertion)
            elif anchor is insertion.point and anchor.timing in _TIMINGS and insertion.payload in self._bodies:
                self._insertions[start].append(insertion)
            else:
                unfit.add(start)
        if not unfit:
            return others
        for start in unfit:
            del sites[start]
        self._insertions.clear()
        return self._distribute()

    def write(self, space: CodeSpace) -> list[Diversion]:
        """Add the trampolines, with their unwind rules and symbols. Returns the sites' jumps, in order of address."""
        layouts: dict[tuple[object, ...], _Layout] = {}
        first, code = space.next_address(ALIGNMENT), bytearray()
        diversions, names, pointers, sizes = [], [], [], []
        for start in sorted(self.starts):
            site, insertions = self._sites[start], self._insertions[start]
            form: tuple[object, ...]
            if len(insertions) == 1:
                form = site.isa, site.run.shape, insertions[0].point.address - start
            else:
                insertions.sort(key=_running_order)
                form = site.isa, site.run.shape, *[insertion.point.address - start for insertion in insertions]
            if (layout := layouts.get(form)) is None:
                layout = layouts[form] = _Layout(site, insertions, space.load_bias(self._plan.code_map.elf))
            place = first + len(code)
            self._append_trampoline(code, place, layout, site, insertions)
            layout.frames.starts.append(place)
            layout.frames.origins.append(start)
            names.append(f"{TRAMPOLINE_PREFIX}{site.run.function_name or hex(start)}")
            pointers.append(place | layout.encoder.isa.mode_bit)
            sizes.append(layout.size)
            diversions.append(_diversion(site, insertions[0].subject, layout, place))
        space.add_code(bytes(code), ALIGNMENT)
        space.add_frames([layout.frames for layout in layouts.values()])
        space.add_symbols(names, pointers, sizes)
        return diversions

    def _append_trampoline(
        self, code: bytearray, place: int, layout: _Layout, site: OutlinedSite, insertions: list[Insertion]
    ) -> None:
        """Append the trampoline of a site, which is to be at the address `place`."""
        encoder, size_before = layout.encoder, len(code)
        for part in layout.parts:
            if part.copied is not None:
                code += site.run.code[part.copied]
            elif part.payload is not None:
                payload, at = insertions[part.payload].payload, place + part.offset
                code += encoder.jump(at, self._bodies[payload])
                self.resumes[payload] = at + encoder.jump_size
            elif part.relocated is not None:
                code += encoder.relocate(site.instructions[part.relocated], place + part.offset)
            else:
                code += encoder.jump(place + part.offset, site.end)
        assert len(code) - size_before == layout.size, "instructions of one shape are relocated alike"
        code += layout.padding


def _independent_sites(plan: Plan) -> dict[int, OutlinedSite]:
    """Return, by their starts, the sites that are plain if their payloads are."""
    claims = plan.claims
    if not plan.is_running:  # For a file, each trampoline is also shown to the user.
        return {}
    sites = {start: site for start, site in claims.by_start.items() if isinstance(site, OutlinedSite)}
    needed = [*claims.relays, *claims.jumps_to, *claims.redirected, *[site.falls_into for site in claims.sites]]
    for site in filter(None, map(claims.site_over, filter(None, needed))):
        sites.pop(site.start, None)
    return sites


def _diversion(site: OutlinedSite, subject: str, layout: _Layout, place: int) -> Diversion:
    """Return the jump from a site to its trampoline."""
    start, moves_in = site.start, {}
    for original, offset in layout.ways_in:
        moves_in[start + original] = place + offset
    new = layout.encoder.jump(start, place) + layout.filler
    return Diversion(subject, start, site.run.code, new, moves_in, {}, site.isa)


def _running_order(insertion: Insertion) -> tuple[int, int]:
    return insertion.point.address, _TIMINGS.index(insertion.point.timing)
