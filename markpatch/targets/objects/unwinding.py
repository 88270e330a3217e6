"""Rows for a trampoline in each unwind table that covers the code it stands for.

Each new row takes its relocation from the row that it follows, as the trampoline is in the same section.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.elf.objects import Link, ObjectFile
from markpatch.elf.references import ORC_PLACES
from markpatch.patching.target import FrameRules
from markpatch.targets.file.frames import frame_entries
from markpatch.targets.objects.changes import ObjectChanges

_ORC_STATES = ".orc_unwind"
_ORC_STATE = struct.Struct("<hhH")  # the frame's offset from its register; the frame pointer's; registers and flags
_ORC_FROM_STACK_POINTER = 5
_INDEX_ROW = 8
_CODE_FIELD = 8  # in an FDE


class _Row(NamedTuple):
    """A table's reference to the code from which something holds."""

    section: int
    link: Link
    start: int


def add_unwinding(changes: ObjectChanges, frame: FrameRules) -> None:
    """A table that says nothing of the original code says nothing of the trampoline either."""
    _add_orc(changes, frame)
    _add_index_row(changes, frame)
    _add_fde(changes, frame)


def _rows_up_to(elf: ObjectFile, sections: list[int], address: int) -> Iterator[_Row]:
    """Those that name code at or before an address, in its section."""
    kinds = elf.architecture.linking.kinds
    for index in sections:
        for link in elf.links(index):
            start = elf.code_address(elf.target_of(link))
            if link.type in kinds and start <= address and elf.keeps_distance(start, address):
                yield _Row(index, link, start)


def _named(elf: ObjectFile, name: str) -> list[int]:
    return [index for index, section in enumerate(elf.sections) if section.name == name]


def _link_to(row: _Row, offset: int, address: int) -> Link:
    return Link(offset, row.link.type, row.link.symbol, row.link.addend + address - row.start)


def _add_orc(changes: ObjectChanges, frame: FrameRules) -> None:
    """The kernel's own table: one section has the places, and another their states. It is sorted at load time."""
    elf = changes.elf
    places, states = _named(elf, ORC_PLACES), _named(elf, _ORC_STATES)
    if len(places) != 1 or len(states) != 1:
        return
    table = elf.contents(elf.sections[states[0]])

    def state_of(row: _Row) -> bytes:
        number = (row.link.address - elf.sections[row.section].address) // 4
        return table[number * _ORC_STATE.size :][: _ORC_STATE.size].ljust(_ORC_STATE.size, b"\0")

    rows = list(_rows_up_to(elf, places, max(it.original for it in frame.stand_ins)))
    latest, row = None, None
    for address, original, pushed in frame.stand_ins:
        # Where a function starts at the end of another, the row that ends that one has no state.
        row = max((it for it in rows if it.start <= original), key=lambda it: (it.start, state_of(it)), default=None)
        if row is None:
            return
        offset, frame_pointer, flags = _ORC_STATE.unpack(state_of(row))
        state = _ORC_STATE.pack(offset + pushed * (flags & 15 == _ORC_FROM_STACK_POINTER), frame_pointer, flags)
        if state != latest:
            changes.append(places[0], bytes(4), [_link_to(row, 0, address)])
            changes.append(states[0], latest := state)
    if row:
        changes.append(places[0], bytes(4), [_link_to(row, 0, frame.end)])
        changes.append(states[0], bytes(_ORC_STATE.size))


def _add_index_row(changes: ObjectChanges, frame: FrameRules) -> None:
    """A row holds up to the next, so without one of its own the trampoline would unwind as the last function does."""
    elf, index, original = changes.elf, changes.elf.architecture.unwind_index, frame.stand_ins[0].original
    if index is None:
        return
    home = elf.section_at(original)
    tables = [number for number, it in enumerate(elf.sections) if (it.type, it.link) == (index.segment_type, home)]
    rows = [row for row in _rows_up_to(elf, tables, original) if elf.public_address(row.link.address) % _INDEX_ROW == 0]
    if rows:
        row = max(rows, key=lambda row: row.start)
        start = row.link.address
        others = [Link(4, it.type, it.symbol, it.addend) for it in elf.links_in(start + 4, start + _INDEX_ROW)]
        changes.append(row.section, elf.read_stored(start, _INDEX_ROW), [_link_to(row, 0, frame.start), *others])


def _add_fde(changes: ObjectChanges, frame: FrameRules) -> None:
    """Only where the rules count from the program counter. Elsewhere they would need an absolute address."""
    elf = changes.elf
    rows = list(_rows_up_to(elf, _named(elf, ".eh_frame"), frame.stand_ins[0].original))
    kinds = elf.architecture.linking.kinds
    rows = [row for row in rows if kinds[row.link.type].is_distance and kinds[row.link.type].field.size == 4]
    if rows and elf.architecture.columns.pc_is_readable:
        row = max(rows, key=lambda row: row.start)
        common, entry = (it.data for it in frame_entries(frame, elf.word))
        changes.append(row.section, common + entry, [_link_to(row, len(common) + _CODE_FIELD, frame.start)])
