"""Writes the trampolines of a plan's plain sites in bulk.

Those of a large program have only a few hundred layouts, and each is worked out once. Plain sites need no order among
their writes, and so can be written before all others.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping

from markpatch.arch.cfi import FrameSeries, FrameTemplate, StandIn
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait
from markpatch.classes import dataclass
from markpatch.elf.file import TRAMPOLINE_PREFIX
from markpatch.model import IsaName
from markpatch.patching.claims import PlainSite
from markpatch.patching.code_buffer import ALIGNMENT
from markpatch.patching.diversions import Diversion
from markpatch.patching.insertions import Payload
from markpatch.patching.planner import Plan
from markpatch.patching.steps import AddedCode, Disassembly
from markpatch.patching.target import CodeSpace

_NO_MOVES: dict[int, int] = {}


@dataclass(slots=True)
class _Part:
    """Some code of a layout: copied instructions, a relocated one, a jump to a payload's body, or the jump back."""

    offset: int  # in the trampoline
    copied: slice | None = None  # of the site's bytes
    relocated: int | None = None  # an index among the site's instructions
    payload: int | None = None  # an index among the site's payloads


class _Layout:
    """The form of the trampolines for all sites with the same shapes of instructions and places of payloads."""

    def __init__(self, site: PlainSite, load_bias: int | None) -> None:
        self.encoder = encoder = ENCODERS[site.isa]
        self.size = 0
        self.parts: list[_Part] = []
        self.ways_in: list[tuple[int, int]] = []  # for each instruction but the first, its offset and that of its copy
        self._rows: list[StandIn] = []
        instructions = site.instructions()
        assert {each.address for each in site.payloads} <= {each.address for each in instructions}
        for position, instruction in enumerate(instructions):
            original = instruction.address - site.start
            if original:
                self.ways_in.append((original, self.size))
            for index, payload in enumerate(site.payloads):
                if payload.address == instruction.address:
                    self._add(_Part(self.size, payload=index), original, encoder.jump_size)
            if not instruction.traits & Trait.PADDING:
                self._add_copy(instruction, position, original)
        if all(instruction.falls_through for instruction in instructions):
            self._add(_Part(self.size), len(site.code), encoder.jump_size)
        self.frames = FrameSeries(FrameTemplate(encoder.isa, self._rows, self.size, load_bias), [], [])
        self.padding = bytes(-self.size % ALIGNMENT)  # after the trampoline
        self.filler = encoder.filler * ((len(site.code) - encoder.jump_size) // len(encoder.filler))

    def _add_copy(self, instruction: Instruction, position: int, original: int) -> None:
        if instruction.moves_freely:
            size = len(instruction.code)
            self._add(_Part(self.size, copied=slice(original, original + size)), original, size)
        else:
            code = self.encoder.relocate(instruction, instruction.address)
            assert len(code) == len(instruction.code) or self.encoder.is_long_jump(code), "it is one instruction"
            self._add(_Part(self.size, relocated=position), original, len(code))

    def _add(self, part: _Part, original: int, size: int) -> None:
        """Append the part for one instruction, which stands for that at the offset `original` in the site."""
        before = self.parts[-1].copied if self.parts else None
        if before and part.copied and before.stop == part.copied.start:
            self.parts[-1].copied = slice(before.start, part.copied.stop)
        else:
            self.parts.append(part)
        self._rows.append(StandIn(part.offset, original, 0))
        self.size += size


@dataclass(slots=True)
class _ShownTrampolines:
    """Makes a step that shows each of some trampolines, which lie side by side. The lists have an item for each."""

    isa: IsaName
    code: bytearray
    subjects: list[str]
    origins: list[int]
    places: list[int]
    sizes: list[int]

    def __iter__(self) -> Iterator[AddedCode]:
        for subject, origin, place, size in zip(self.subjects, self.origins, self.places, self.sizes, strict=True):
            offset = place - self.places[0]
            code = bytes(self.code[offset : offset + size])
            yield AddedCode(f"{subject} (added code)", place, code, Disassembly(self.isa, code, place), origin)


class PlainTrampolines:
    """The trampolines of a plan's plain sites."""

    def __init__(self, plan: Plan, find_space: Callable[[int], CodeSpace], bodies: Mapping[Payload, int]) -> None:
        """Add them to a code space, with their unwind rules and symbols. Raises CannotEncodeError."""
        self._bodies, self._code = bodies, bytearray()
        self.shown: Iterable[AddedCode] = ()  # for a file, a step for each trampoline
        self.diversions: list[Diversion] = []  # the sites' jumps, in order of address
        self.resumes: dict[Payload, int] = {}  # where the trampoline goes on after each payload
        if sites := sorted(plan.claims.plain.values(), key=operator.attrgetter("start")):
            space = find_space(sites[0].start)
            self._write(sites, space, space.load_bias(plan.code_map.elf), plan.is_running)

    def _write(self, sites: list[PlainSite], space: CodeSpace, load_bias: int | None, is_running: bool) -> None:
        layouts: dict[tuple[object, ...], _Layout] = {}
        first, names, places, sizes = space.next_address(ALIGNMENT), [], [], []
        for site in sites:
            start, payloads = site.start, site.payloads
            form: tuple[object, ...]
            if len(payloads) == 1:
                form = site.isa, site.shape, payloads[0].address - start
            else:
                form = site.isa, site.shape, *[payload.address - start for payload in payloads]
            if (layout := layouts.get(form)) is None:
                layout = layouts[form] = _Layout(site, load_bias)
            place = first + len(self._code)
            self._append_trampoline(site, layout, place)
            layout.frames.starts.append(place)
            layout.frames.origins.append(start)
            names.append(f"{TRAMPOLINE_PREFIX}{site.function_name or hex(start)}")
            places.append(place)
            sizes.append(layout.size)
            self.diversions.append(_diversion(site, layout, place, is_running))
        space.add_code(bytes(self._code), ALIGNMENT)
        space.add_frames([layout.frames for layout in layouts.values()])
        assert not any(layout.encoder.isa.mode_bit for layout in layouts.values()), "such code has no outlines"
        space.add_symbols(names, places, sizes)
        if not is_running:
            subjects, origins = [each.subject for each in self.diversions], [site.start for site in sites]
            self.shown = _ShownTrampolines(sites[0].isa, self._code, subjects, origins, places, sizes)

    def _append_trampoline(self, site: PlainSite, layout: _Layout, place: int) -> None:
        """Append the trampoline of a site, which is to be at the address `place`."""
        encoder, code = layout.encoder, self._code
        size_before = len(code)
        for part in layout.parts:
            if part.copied is not None:
                code += site.code[part.copied]
            elif part.payload is not None:
                payload, at = site.payloads[part.payload], place + part.offset
                code += encoder.jump(at, self._bodies[payload])
                self.resumes[payload] = at + encoder.jump_size
            elif part.relocated is not None:
                code += encoder.relocate(site.instruction(part.relocated), place + part.offset)
            else:
                code += encoder.jump(place + part.offset, site.start + len(site.code))
        assert len(code) - size_before == layout.size, "instructions of one shape are relocated alike"
        code += layout.padding


def _diversion(site: PlainSite, layout: _Layout, place: int, is_running: bool) -> Diversion:
    """Return the jump from a site to its trampoline. Only running code has threads to move."""
    start, moves_in = site.start, _NO_MOVES
    if is_running and layout.ways_in:
        moves_in = {}
        for original, offset in layout.ways_in:
            moves_in[start + original] = place + offset
    new = layout.encoder.jump(start, place) + layout.filler
    return Diversion(site.payloads[0].subject, start, site.code, new, moves_in, _NO_MOVES, site.isa)
