"""Writes the code that takes a thread from a probe point to the agent, and back."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markpatch.arch.code import ENCODERS, STUBS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.stubs import Stub, StubPlaces, StubWriter
from markpatch.errors import RefusedError
from markpatch.model import IsaName
from markpatch.patching.detours import Detours, PatchSite
from markpatch.patching.probes.site_descriptors import SiteWriter
from markpatch.patching.target import ScratchRegion
from markpatch.patching.trampolines import CodeMaker, Detoured, Insertion, write_trampolines
from markpatch.probes.probe import Probe, ProbePoint


class Anchor(NamedTuple):
    """The moved instruction at which a point's stub runs."""

    address: int
    is_after: bool = False
    is_exit: bool = False  # so every way to the instruction runs the stub
    if_taken: bool = False  # it is a conditional jump, and the stub runs on the way to its target


class Visit(NamedTuple):
    """One point of one probe."""

    probe: Probe
    point: ProbePoint
    control: int  # the address of its struct markpatch_marker
    anchor: Anchor


class PlacedStub(NamedTuple):
    """A stub in its room."""

    start: int
    stub: Stub


def write_stubs(
    detours: Detours,
    windows: Sequence[PatchSite],
    room: ScratchRegion,
    enter: int,
    visits: Sequence[Visit],
    has_gates: bool,
) -> tuple[Detoured, list[PlacedStub]]:
    """The trampolines, and a stub for each visit. `enter` is the address of the agent's markpatch_enter."""
    writer = _VisitWriter(detours, room, enter, visits, has_gates)
    try:
        return writer.write_trampolines(windows), [writer.write_stub(index) for index in range(len(visits))]
    except CannotEncodeError as why:
        path = detours.program.elf.path
        raise RefusedError(f"{path}: the added code cannot be joined to the file's own: {why}") from None


def _turn(point: ProbePoint) -> tuple[bool, int, bool]:
    """Of the stubs at one anchor, a function's entry comes first. It returns before those that have jumped to it."""
    return point.boundary is None, point.address, point.boundary is not None and point.boundary.is_tail_target


class _VisitWriter:
    """A trampoline jumps to a stub, and the stub back. So the stubs get their places first."""

    def __init__(
        self, detours: Detours, room: ScratchRegion, enter: int, visits: Sequence[Visit], has_gates: bool
    ) -> None:
        self._has_gates = has_gates
        self._detours, self._room, self._enter, self._visits = detours, room, enter, visits
        self._starts: list[int] = []
        self._resumes: dict[int, int] = {}  # by the index of a visit: where its stub goes back to
        self._sites = SiteWriter(room, is_in_process=not has_gates)

    def _stub(self, isa: IsaName, at: int, places: StubPlaces) -> Stub:
        writer = StubWriter(ENCODERS[isa], at, places.site, self._room.load_bias(self._detours.program.elf))
        return STUBS[isa].write(writer, places)

    def write_trampolines(self, windows: Sequence[PatchSite]) -> Detoured:
        size_of = functools.cache(lambda isa: len(self._stub(isa, 0, StubPlaces(0, 0, 0, 0, self._has_gates)).code))
        self._starts = [self._room.add_code(bytes(size_of(visit.point.isa))) for visit in self._visits]
        indexes: dict[Anchor, list[int]] = defaultdict(list)
        for index, visit in sorted(enumerate(self._visits), key=lambda item: _turn(item[1].point)):
            indexes[visit.anchor].append(index)
        names = {visit.anchor.address: visit.probe.name for visit in self._visits}
        insertions = {
            address: Insertion(
                before=self._visiting(indexes.get(Anchor(address))),
                just_before=self._visiting(indexes.get(Anchor(address, is_exit=True))),
                after=self._visiting(indexes.get(Anchor(address, is_after=True))),
                instead=self._taking(address, indexes.get(Anchor(address, is_exit=True, if_taken=True), [])),
                reads_stack=True,
            )
            for address in names
        }
        subjects = []
        for window in windows:
            held = [names[moved.address] for moved in window.instructions if moved.address in names]
            subjects.append((window, f"{held[0]}: site" if held else "branch to moved code"))
        return write_trampolines(self._detours, lambda _: self._room, insertions, subjects)

    def _visiting(self, indexes: list[int] | None) -> CodeMaker | None:
        return functools.partial(self._to_stubs, indexes) if indexes else None

    def _to_stubs(self, indexes: list[int], isa: IsaName, at: int) -> bytes:
        code = b""
        for index in indexes:
            code += ENCODERS[isa].jump(at + len(code), self._starts[index])
            self._resumes[index] = at + len(code)
        return code

    def _taking(self, address: int, indexes: list[int]) -> CodeMaker | None:
        """A conditional jump's copy, which passes some stubs if it is taken."""

        def code(isa: IsaName, at: int) -> bytes:
            encoder, jump = ENCODERS[isa], self._detours.program.instruction(isa, address)
            assert jump is not None and isinstance(jump.target, int)
            taken = at + len(encoder.relocate(dataclasses.replace(jump, target=at), at)) + encoder.jump_size
            visits = self._to_stubs(indexes, isa, taken)
            visits += encoder.jump(taken + len(visits), jump.target)
            past = encoder.jump(taken - encoder.jump_size, taken + len(visits))
            return encoder.relocate(dataclasses.replace(jump, target=taken), at) + past + visits

        return code if indexes else None

    def write_stub(self, index: int) -> PlacedStub:
        probe, point, control, _ = self._visits[index]
        room, start, stubs = self._room, self._starts[index], STUBS[point.isa]
        at = self._sites.write(probe.kind, point, control)
        stub = self._stub(
            point.isa, start, StubPlaces(point.address, at, self._enter, self._resumes[index], self._has_gates)
        )
        room.rewrite_code(start, stub.code)
        for frame in stub.frames:
            room.add_frame(frame)
        room.add_symbol(f"markpatch_probe_{probe.name.replace(':', '_')}", start | stubs.isa.mode_bit, len(stub.code))
        return PlacedStub(start, stub)
