"""Rows for a trampoline in each unwind table that covers the code it stands for.

Each new row takes its relocation from the row that it follows, as the trampoline is in the same section.
"""

import bisect
import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.arch.cfi import FrameRules
from markpatch.elf.objects import Link
from markpatch.elf.references import ORC_PLACES
from markpatch.targets.file.frames import frame_entries
from markpatch.targets.objects.changes import ObjectChanges

_ORC_STATES = ".orc_unwind"
_ORC_STATE = struct.Struct("<hhH")  # the frame's offset from its register; the frame pointer's; registers and flags
_ORC_FROM_STACK_POINTER = 5
_INDEX_ROW = 8
_CODE_FIELD = 8  # in an FDE


class _TableRow(NamedTuple):
    """A table's reference to the code from which something holds."""

    start: int
    section: int  # the table's
    link: Link

    def link_to(self, offset: int, address: int) -> Link:
        """The same relocation at an offset in a new row, for other code of the same section."""
        return Link(offset, self.link.type, self.link.symbol, self.link.addend + address - self.start)


def _row_at(rows: list[_TableRow], address: int) -> _TableRow | None:
    position = bisect.bisect(rows, address, key=lambda row: row.start) - 1
    return rows[position] if position >= 0 else None


class Unwinding:
    """For one section of code. A table that says nothing of that says nothing of its trampolines either."""

    def __init__(self, changes: ObjectChanges, code: int) -> None:
        self._changes, self._elf, self._code = changes, changes.elf, code

    def add(self, frame: FrameRules) -> None:
        """Let each table cover some added code."""
        if frame.stand_ins:
            self._add_orc(frame)
            self._add_index_row(frame)
        if self._fde_rows and self._elf.architecture.columns.pc_is_readable:  # else the rules need absolute addresses
            row = self._fde_rows[0]
            common, entry = (it.data for it in frame_entries(frame, self._elf.word))
            self._changes.append(row.section, common + entry, [row.link_to(len(common) + _CODE_FIELD, frame.start)])

    def _named(self, name: str) -> list[int]:
        return [index for index, section in enumerate(self._elf.sections) if section.name == name]

    def _rows_of(self, tables: list[int]) -> Iterator[_TableRow]:
        elf, kinds = self._elf, self._elf.architecture.linking.kinds
        for table in tables:
            for link in elf.links(table):
                start, kind = elf.code_address(elf.target_of(link)), kinds.get(link.type)
                if kind and kind.is_distance and kind.field.size == 4 and elf.section_at(start) == self._code:
                    yield _TableRow(start, table, link)

    @functools.cached_property
    def _fde_rows(self) -> list[_TableRow]:
        return list(self._rows_of(self._named(".eh_frame")))

    @functools.cached_property
    def _index_rows(self) -> list[_TableRow]:
        elf, index = self._elf, self._elf.architecture.unwind_index
        wanted = index.segment_type if index else None, self._code
        rows = self._rows_of([number for number, it in enumerate(elf.sections) if (it.type, it.link) == wanted])
        return sorted(row for row in rows if elf.public_address(row.link.address) % _INDEX_ROW == 0)

    def _add_index_row(self, frame: FrameRules) -> None:
        """A row holds up to the next, so without one of its own the trampoline would unwind as the last function."""
        if row := _row_at(self._index_rows, frame.stand_ins[0].original):
            elf, start = self._elf, row.link.address
            others = [Link(4, it.type, it.symbol, it.addend) for it in elf.links_in(start + 4, start + _INDEX_ROW)]
            self._changes.append(
                row.section, elf.read_stored(start, _INDEX_ROW), [row.link_to(0, frame.start), *others]
            )

    @functools.cached_property
    def _orc_rows(self) -> list[_TableRow]:
        """Where a function starts at the end of another, the row that ends that one has no state, and comes first."""
        rows = self._rows_of(self._named(ORC_PLACES)[:1]) if self._named(_ORC_STATES) else ()
        return sorted(rows, key=lambda row: (row.start, self._orc_state(row)))

    @functools.cached_property
    def _orc_states(self) -> bytes:
        return self._elf.contents_named(_ORC_STATES)

    def _orc_state(self, row: _TableRow) -> bytes:
        start = self._elf.public_address(row.link.address) // 4 * _ORC_STATE.size
        return self._orc_states[start : start + _ORC_STATE.size].ljust(_ORC_STATE.size, b"\0")

    def _add_orc(self, frame: FrameRules) -> None:
        """The kernel's own table: one section has the places, and another their states. It is sorted at load time."""
        latest = None
        for address, original, pushed, *_ in frame.stand_ins:
            if row := _row_at(self._orc_rows, original):
                offset, frame_pointer, flags = _ORC_STATE.unpack(self._orc_state(row))
                offset += pushed if flags & 15 == _ORC_FROM_STACK_POINTER else 0
                state = (
                    _ORC_STATE.pack(offset, frame_pointer, flags) if abs(offset) < 1 << 15 else bytes(_ORC_STATE.size)
                )
                if state != latest:
                    self._add_orc_row(address, latest := state)
        if latest:
            self._add_orc_row(frame.end, bytes(_ORC_STATE.size))

    def _add_orc_row(self, address: int, state: bytes) -> None:
        row = self._orc_rows[0]
        self._changes.append(row.section, bytes(4), [row.link_to(0, address)])
        self._changes.append(self._named(_ORC_STATES)[0], state)
