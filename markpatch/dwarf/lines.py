"""Finds source lines from DWARF. Only the compilation units that are asked about are decoded."""

import bisect
import contextlib
import functools
import io
import mmap
import posixpath
from collections.abc import Iterator
from typing import Any

from markpatch.classes import NamedTuple


class SourceLine(NamedTuple):
    """A line of a source file."""

    file: str
    line: int


class _Row(NamedTuple):
    """The range of code that one row of a line table covers."""

    start: int
    end: int
    source: SourceLine


class _Unit(NamedTuple):
    """One range of a compilation unit's code."""

    start: int
    end: int
    unit: Any


class LineTable:
    """Looks up source lines by address. Damaged or unfamiliar DWARF gives no line and no error.

    pyelftools has no single exception for bad input, so the handlers here catch everything.
    """

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._stream = io.BytesIO(data) if isinstance(data, bytes) else data
        self._rows: dict[int, list[_Row]] = {}

    def unit_at(self, address: int) -> Any:
        """Return the compilation unit that an address belongs to, or None."""
        with contextlib.suppress(Exception):  # .debug_aranges is far quicker, where the file has it
            if (offset := self._index.cu_offset_at_addr(address)) is not None:
                return self._dwarf.get_CU_at(offset)
        position = bisect.bisect(self._units, address, key=lambda unit: unit.start) - 1
        return self._units[position].unit if position >= 0 and address < self._units[position].end else None

    def find(self, address: int) -> SourceLine | None:
        """Return the source line of the code at an address, if it is known."""
        if (unit := self.unit_at(address)) is None:
            return None
        rows = self._rows_of(unit)
        position = bisect.bisect(rows, address, key=lambda row: row.start) - 1
        if position < 0 or address >= rows[position].end or not rows[position].source.line:
            return None
        return rows[position].source

    @functools.cached_property
    def _dwarf(self) -> Any:
        from markpatch.dwarf.reader import read_dwarf

        with contextlib.suppress(Exception):
            return read_dwarf(self._stream)
        return None

    @functools.cached_property
    def _index(self) -> Any:
        """The file's .debug_aranges, or None."""
        with contextlib.suppress(Exception):
            return self._dwarf.get_aranges()
        return None

    @functools.cached_property
    def _units(self) -> list[_Unit]:
        """The code ranges of all the compilation units, in order of address."""
        # Each unit's own ranges are read, as clang writes no .debug_aranges.
        try:
            found = [
                _Unit(start, end, unit)
                for unit in self._dwarf.iter_CUs()
                for start, end in address_ranges(unit.get_top_DIE())
            ]
        except Exception:
            return []
        return sorted((unit for unit in found if unit.start < unit.end), key=lambda unit: unit.start)

    def _rows_of(self, unit: Any) -> list[_Row]:
        if unit.cu_offset not in self._rows:
            try:
                self._rows[unit.cu_offset] = sorted(_rows(unit))
            except Exception:
                self._rows[unit.cu_offset] = []
        return self._rows[unit.cu_offset]


def _low_pc(entry: Any) -> int:
    return entry.attributes["DW_AT_low_pc"].value if "DW_AT_low_pc" in entry.attributes else 0


def address_ranges(owner: Any) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) ranges of code that the DIE of a unit or a function covers."""
    unit, attributes = owner.cu, owner.attributes
    if "DW_AT_ranges" in attributes:
        base = _low_pc(unit.get_top_DIE())
        lists = unit.dwarfinfo.range_lists()
        for entry in lists.get_range_list_at_offset(attributes["DW_AT_ranges"].value, cu=unit):
            if hasattr(entry, "base_address"):
                base = entry.base_address
            else:
                origin = 0 if entry.is_absolute else base
                yield origin + entry.begin_offset, origin + entry.end_offset
    elif high := attributes.get("DW_AT_high_pc"):
        base = _low_pc(owner)
        yield base, high.value + (0 if high.form.startswith("DW_FORM_addr") else base)


def _rows(unit: Any) -> Iterator[_Row]:
    """Run a unit's line program, and yield its rows."""
    program = unit.dwarfinfo.line_program_for_CU(unit)
    first = 0 if program["version"] >= 5 else 1  # the number of the first file and directory
    names = {}
    for number, entry in enumerate(program["file_entry"], first):
        directory = program["include_directory"][entry.dir_index - first] if entry.dir_index else b""
        names[number] = posixpath.join(directory, entry.name).decode(errors="replace")
    previous = None
    for entry in program.get_entries():
        if state := entry.state:
            if previous and previous.address < state.address and previous.file in names:
                yield _Row(previous.address, state.address, SourceLine(names[previous.file], previous.line))
            previous = None if state.end_sequence else state
