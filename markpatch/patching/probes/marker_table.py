"""Writes a plan's probes into a room, switched on, with a table that makes them ordinary markers."""

import functools
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.arch.code import STUBS
from markpatch.markers import records
from markpatch.markers.string_literals import spelling_of
from markpatch.patching.probes.dispatcher import add_dispatcher, find_errno
from markpatch.patching.probes.planner import ProbePlan
from markpatch.patching.probes.stubs import Anchor, Visit, write_stubs
from markpatch.patching.steps import SetBytes, Step
from markpatch.patching.target import ScratchRegion
from markpatch.probes.probe import Probe

CONTROL = {4: struct.Struct("<i12xiB3x"), 8: struct.Struct("<q24xiB3x")}  # of a markpatch_marker: call, name, wish

_PHASE, _STATE_CACHE, _MARKERS = 0, 16, 32  # in the room's data; what print.c remembers follows the state cache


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
    return _MARKERS + sum(_marker_size(probe, plan.elf.pointer_size) for probe in plan.probes.values()) + 15 & ~15


def write_probes(plan: ProbePlan, room: ScratchRegion, function: int | None) -> Written:
    """The probes call `function`, or with None they print."""
    elf, data, errno = plan.elf, room.data_address, find_errno(plan.elf)
    notices = []
    if function is not None and not any(errno):
        notices.append(f"{elf.path}: never uses errno, so it cannot be kept around the probe")
    enter = add_dispatcher(elf, room, data + _PHASE, data + _STATE_CACHE, errno)
    table: list[_NewRecord] = []
    visits, control = [], data + _MARKERS
    for name, probe in plan.probes.items():
        flags = write_control(room, elf.pointer_size, control, name, 0 if function is None else function - control)
        room.write_data(flags, b"\1" * len(probe.semaphores))
        for flag, semaphore in enumerate(probe.semaphores, flags):
            table.append(_NewRecord(records.SEMAPHORE, 0, 2, control, semaphore, flag, semaphore))
        visits += [Visit(probe, point, control, Anchor(point.address)) for point in probe.points]
        control += _marker_size(probe, elf.pointer_size)
    detoured, placed = write_stubs(plan.detours, plan.windows, room, enter, visits, has_gates=True)
    spelled = functools.cache(lambda text: room.add_code(spelling_of(text.encode(errors="surrogateescape")) + b"\0", 1))
    for visit, (_, stub) in zip(visits, placed, strict=True):
        control, point = visit.control, visit.point
        kinds, width = records.HAS_USDT | records.WAS_USDT | records.CAREFUL_PRINT, STUBS[point.isa].switch_width
        table.append(_NewRecord(records.NOP, kinds, width, control, stub.gate, stub.call_path, point.address))
        table.append(_NewRecord(records.USE, 0, 0, control, stub.call_path, spelled(point.format), spelled("")))
    _write_table(room, table)
    stubs = {visit.point.address: start for visit, (start, _) in zip(visits, placed, strict=True)}
    return Written([*detoured.steps, *_raise_semaphores(plan)], stubs, notices)


def write_control(
    room: ScratchRegion, pointer_size: int, address: int, name: str, call: int, wish: int = records.WISH_AS_SITES
) -> int:
    """Write a struct markpatch_marker, and return where it ends. With no relocations, `call` is a distance or 0."""
    to_name = room.add_code(name.encode() + b"\0", 1) - address - records.marker_field("name", pointer_size)
    room.write_data(address, CONTROL[pointer_size].pack(call, to_name, wish))
    return address + CONTROL[pointer_size].size


def _marker_size(probe: Probe, pointer_size: int) -> int:
    """A struct markpatch_marker, and a byte for each semaphore that says whether we have raised it."""
    return CONTROL[pointer_size].size + len(probe.semaphores) + 7 & ~7


def _raise_semaphores(plan: ProbePlan) -> Iterator[Step]:
    users: dict[int, list[str]] = defaultdict(list)
    for name, probe in plan.probes.items():
        for semaphore in probe.semaphores:
            users[semaphore].append(name)
    for address, names in users.items():
        old = plan.elf.read(address, 2)
        before = int.from_bytes(old, "little")
        after = before + len(names) & 0xFFFF
        yield SetBytes(f"{names[0]}: semaphore", address, old, after.to_bytes(2, "little"), str(before), str(after))


def _write_table(room: ScratchRegion, new_records: list[_NewRecord]) -> None:
    start, table = room.next_address(4), bytearray()
    for record in new_records:
        places = record.marker, record.code, record.target, record.detail
        fields = (place - (start + len(table) + 8 + 4 * index) for index, place in enumerate(places))
        table += records.RECORD.pack(record.kind, record.flags, record.width, 0, 0, *fields)
    room.add_code(bytes(table), 4)
    end, phase = start + len(table), room.data_address + _PHASE
    room.add_note(
        records.NOTE_MODULE,
        lambda at: records.MODULE.pack(records.FORMAT, start - at - 4, end - at - 8, phase - at - 12),
    )
