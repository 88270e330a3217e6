"""Writes a plan's probes into a room, switched on, with a table that makes them ordinary markers."""

import functools
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.arch.code import ENCODERS, STUBS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.stubs import Stub, StubPlaces, StubWriter
from markpatch.errors import RefusedError
from markpatch.markers import records
from markpatch.markers.spelling import spelling_of
from markpatch.model import IsaName
from markpatch.patching.probes.agent import add_agent, find_errno
from markpatch.patching.probes.operands import pack_operand
from markpatch.patching.probes.planning import PlannedPoint, ProbePlan
from markpatch.patching.steps import SetBytes, Step
from markpatch.patching.target import FrameRules, Room
from markpatch.patching.trampolines import Insertion, write_trampolines

SITE = struct.Struct("<iiII")
CONTROL = {4: struct.Struct("<i12xiB3x"), 8: struct.Struct("<q24xiB3x")}  # of a markpatch_marker: call, name, wish

_PHASE, _STATE_CACHE, _MARKERS = 0, 8, 16  # in the room's data


class Written(NamedTuple):
    """What remains to be done once the room is filled."""

    steps: list[Step]
    stubs: dict[int, int]  # by point: the nop at which its operands now are
    notices: list[str]


class _NewRecord(NamedTuple):
    """A struct markpatch_record, with addresses for its offsets."""

    kind: int
    flags: int
    width: int
    marker: int
    code: int
    target: int
    detail: int


def data_size(plan: ProbePlan) -> int:
    """The writable bytes that `write_probes` needs."""
    return _MARKERS + sum(_marker_size(points, plan.elf.word) for points in plan.probes.values()) + 15 & ~15


def write_probes(plan: ProbePlan, room: Room, function: int | None) -> Written:
    """The probes call `function`, or with None they print."""
    elf, data, errno = plan.elf, room.data_address, find_errno(plan.elf)
    notices = []
    if function is not None and not any(errno):
        notices.append(f"{elf.path}: never uses errno, so it cannot be kept around the probe")
    writer = _ProbeWriter(plan, room, add_agent(elf, room, data + _PHASE, data + _STATE_CACHE, errno))
    try:
        steps = writer.write_trampolines()
        control = data + _MARKERS
        for name, points in plan.probes.items():
            writer.write_marker(control, name, function)
            control += _marker_size(points, elf.word)
    except CannotEncodeError as why:
        raise RefusedError(f"{elf.path}: the added code cannot be joined to the file's own: {why}") from None
    writer.write_table()
    return Written([*steps, *_raise_semaphores(plan)], writer.stubs, notices)


def _semaphores(points: list[PlannedPoint]) -> list[int]:
    return sorted({planned.point.semaphore for planned in points if planned.point.semaphore})


def _marker_size(points: list[PlannedPoint], word: int) -> int:
    """A struct markpatch_marker, and a byte for each semaphore that says whether we have raised it."""
    return CONTROL[word].size + len(_semaphores(points)) + 7 & ~7


def _raise_semaphores(plan: ProbePlan) -> Iterator[Step]:
    users: dict[int, list[str]] = defaultdict(list)
    for name, points in plan.probes.items():
        for semaphore in _semaphores(points):
            users[semaphore].append(name)
    for address, names in users.items():
        old = plan.elf.read(address, 2)
        before = int.from_bytes(old, "little")
        after = before + len(names) & 0xFFFF
        yield SetBytes(f"{names[0]}: semaphore", address, old, after.to_bytes(2, "little"), str(before), str(after))


class _ProbeWriter:
    """A point's trampoline jumps to its stub, and the stub back. So the stubs get their places first."""

    def __init__(self, plan: ProbePlan, room: Room, enter: int) -> None:
        self._plan, self._room, self._enter = plan, room, enter
        self._records: list[_NewRecord] = []
        self._resumes: dict[int, int] = {}  # by point: where its stub goes back to
        self._constant = functools.cache(lambda data: room.add_code(data + b"\0", 1))
        self._stub_size = functools.cache(lambda isa: len(self._stub(isa, 0, StubPlaces(0, 0, 0, 0)).code))
        self.stubs: dict[int, int] = {}

    def _stub(self, isa: IsaName, at: int, places: StubPlaces) -> Stub:
        writer = StubWriter(ENCODERS[isa], at, places.site, self._plan.elf.is_position_independent)
        return STUBS[isa].write(writer, places)

    def write_trampolines(self) -> list[Step]:
        plan, owners = self._plan, self._plan.owners
        for points in plan.probes.values():
            for planned in points:
                self.stubs[planned.point.address] = self._room.add_code(bytes(self._stub_size(planned.point.isa)))
        insertions = {address: Insertion(functools.partial(self._to_stub, address)) for address in owners}
        windows = []
        for window in plan.windows:
            names = [owners[moved.address] for moved in window.instructions if moved.address in owners]
            windows.append((window, f"{names[0]}: site" if names else "branch to moved code"))
        return write_trampolines(plan.detours, self._room, insertions, windows)

    def _to_stub(self, point: int, isa: IsaName, at: int) -> bytes:
        jump = ENCODERS[isa].jump(at, self.stubs[point])
        self._resumes[point] = at + len(jump)
        return jump

    def write_marker(self, control: int, name: str, function: int | None) -> None:
        """No relocation covers it, so its probe is an offset from itself, and 0 is none."""
        points, word = self._plan.probes[name], self._plan.elf.word
        to_name = self._constant(name.encode()) - control - records.marker_field("name", word)
        data = CONTROL[word].pack(0 if function is None else function - control, to_name, records.WISH_AS_SITES)
        self._room.write_data(control, data + b"\1" * len(_semaphores(points)))
        for planned in points:
            self._write_site(control, name, planned)
        for flag, semaphore in enumerate(_semaphores(points), control + len(data)):
            self._records.append(_NewRecord(records.SEMAPHORE, 0, 2, control, semaphore, flag, semaphore))

    def _write_site(self, control: int, name: str, planned: PlannedPoint) -> None:
        room, point, stubs = self._room, planned.point, STUBS[planned.point.isa]
        text = planned.format.text.encode(errors="surrogateescape")
        format_at, spelled, no_file = map(self._constant, (text, spelling_of(text), b'""'))
        at = room.next_address(8)
        description = SITE.pack(control - at, format_at - at - 4, len(planned.operands), stubs.stack_pointer)
        for operand, use in zip(planned.operands, planned.format.uses, strict=True):
            description += pack_operand(operand, use, at + len(description))
        room.add_code(description, 8)
        start = self.stubs[point.address]
        stub = self._stub(point.isa, start, StubPlaces(point.address, at, self._enter, self._resumes[point.address]))
        room.rewrite_code(start, stub.code)
        room.add_frame(FrameRules(start, start + len(stub.code), stub.rules, stubs.isa.architecture.columns.pc))
        room.add_symbol(f"markpatch_probe_{name.replace(':', '_')}", start | stubs.isa.mode_bit, len(stub.code))
        flags = records.HAS_USDT | records.WAS_USDT
        self._records += [
            _NewRecord(records.NOP, flags, stubs.gate_width, control, stub.gate, stub.call_path, point.address),
            _NewRecord(records.USE, 0, 0, control, stub.call_path, spelled, no_file),
        ]

    def write_table(self) -> None:
        start, table = self._room.next_address(4), bytearray()
        for record in self._records:
            places = record.marker, record.code, record.target, record.detail
            fields = (place - (start + len(table) + 8 + 4 * index) for index, place in enumerate(places))
            table += records.RECORD.pack(record.kind, record.flags, record.width, 0, 0, *fields)
        self._room.add_code(bytes(table), 4)
        end, phase = start + len(table), self._room.data_address + _PHASE
        self._room.add_note(
            records.NOTE_MODULE,
            lambda at: records.MODULE.pack(records.FORMAT, start - at - 4, end - at - 8, phase - at - 12),
        )
