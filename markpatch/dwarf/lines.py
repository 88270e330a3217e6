"""Reads the line tables of debug information. Every method raises DebugInfoError if what it reads is damaged."""

import bisect
import functools
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p

from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import At
from markpatch.dwarf.debug_info import DebugInfo
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.libdw import checked, damage, libdw, number_from, text_of

_NO_FILE = b"???"  # libdw gives this for file 0, which before DWARF 5 is none


class SourceLine(NamedTuple):
    """A line of a source file. The path counts from the directory of the compilation, if it is below that."""

    file: str
    line: int


class LineRow(NamedTuple):
    """A row of a line table, which holds from its address up to the next row's."""

    address: int
    source: SourceLine  # Its line is 0 for code that belongs to none.
    is_statement: bool  # whether the compiler recommends the address for a breakpoint
    ends_prologue: bool  # whether it is marked as the place for a function's breakpoint; gcc marks none
    ends_sequence: bool  # whether it only says where the code of the row before it ends


class Statement(NamedTuple):
    """A row that the compiler recommends for a breakpoint."""

    address: int
    source: SourceLine
    column: int
    view: int  # how many rows have the same address and come before it
    is_last_at_address: bool  # whether the instruction there is its own, and not that of a statement on another line


class UnitLines:
    """The line table of one compilation unit, whose rows are in order of address."""

    def __init__(self, unit: Entry) -> None:
        self._unit, self._rows, count = unit, c_void_p(), c_size_t()
        if unit.has(At.STMT_LIST):
            checked(libdw().dwarf_getsrclines(byref(unit.die), byref(self._rows), byref(count)))
        self._positions = range(count.value)
        self._path = functools.cache(functools.partial(source_path, unit))

    def _handle(self, position: int) -> int:
        handle: int = libdw().dwarf_onesrcline(self._rows, position)
        return handle

    def _address(self, position: int) -> int:
        return number_from(libdw().dwarf_lineaddr, self._handle(position))

    def _row(self, position: int) -> LineRow:
        library, handle = libdw(), self._handle(position)
        if (path := library.dwarf_linesrc(handle, None, None)) is None:
            raise damage()
        flags = library.dwarf_linebeginstatement, library.dwarf_lineprologueend, library.dwarf_lineendsequence
        source = SourceLine(self._path(path), number_from(library.dwarf_lineno, handle))
        is_statement, ends_prologue, ends_sequence = (number_from(flag, handle) != 0 for flag in flags)
        return LineRow(self._address(position), source, is_statement, ends_prologue, ends_sequence)

    def rows(self) -> Iterator[LineRow]:
        """Yield every row."""
        return map(self._row, self._positions)

    def statements_of(self, line: int) -> Iterator[Statement]:
        """Yield the statements with a line number, from any source file."""
        library = libdw()
        for position in self._positions:
            if number_from(library.dwarf_lineno, handle := self._handle(position)) != line:
                continue
            if (row := self._row(position)).is_statement and not row.ends_sequence:
                first = bisect.bisect_left(self._positions, row.address, hi=position, key=self._address)
                neighbours = list(self.rows_in(range(row.address, row.address + 1)))
                view = sum(not earlier.ends_sequence for earlier in neighbours[: position - first])
                later = [each.source for each in neighbours[position - first :] if each.is_statement]
                column = number_from(library.dwarf_linecol, handle)
                yield Statement(row.address, row.source, column, view, later[-1] == row.source)

    def rows_in(self, span: range) -> Iterator[LineRow]:
        """Yield the rows whose addresses are in a range."""
        first = bisect.bisect_left(self._positions, span.start, key=self._address)
        return map(self._row, range(first, bisect.bisect_left(self._positions, span.stop, first, key=self._address)))

    def row_over(self, address: int) -> LineRow | None:
        """Return the row that holds for the code at an address."""
        position = bisect.bisect(self._positions, address, key=self._address) - 1
        row = self._row(position) if position >= 0 else None
        return None if row is None or row.ends_sequence else row


class LineTable:
    """Looks up the rows of all the units of a file."""

    def __init__(self, info: DebugInfo) -> None:
        self.info = info
        self.of_unit = functools.cache(UnitLines)

    def paths_of(self, unit: Entry) -> set[str]:
        """Return the source files that a unit's rows may name."""
        library, files, count = libdw(), c_void_p(), c_size_t()
        if unit.has(At.STMT_LIST):
            checked(library.dwarf_getsrcfiles(byref(unit.die), byref(files), byref(count)))
        return {source_path(unit, library.dwarf_filesrc(files, at, None, None) or b"") for at in range(count.value)}

    def find(self, address: int) -> SourceLine | None:
        """Return the source line of the code at an address, if it has one."""
        unit = self.info.unit_at(address)
        row = self.of_unit(unit).row_over(address) if unit else None
        return row.source if row and row.source.line else None

    def rows_in(self, span: range) -> Iterator[LineRow]:
        """Yield the rows whose addresses are in a range of one unit's code."""
        unit = self.info.unit_at(span.start)
        return self.of_unit(unit).rows_in(span) if unit else iter(())


def declared_at(entry: Entry) -> SourceLine | None:
    """Return where a function, a type or a variable is in the source."""
    return _source_of(entry, At.DECL_FILE, At.DECL_LINE)


def called_at(inlined: Entry) -> SourceLine | None:
    """Return where the call is that an inlined copy of a function stands for."""
    return _source_of(inlined, At.CALL_FILE, At.CALL_LINE)


def _source_of(entry: Entry, file_attribute: int, line_attribute: int) -> SourceLine | None:
    """Return the line that two attributes give. libdw's dwarf_decl_file would abort on some split DWARF."""
    index, line = entry.number(file_attribute), entry.number(line_attribute)
    unit = entry.unit_of_attribute(file_attribute)
    if index is None or not line or unit is None:
        return None
    files, count = c_void_p(), c_size_t()
    checked(libdw().dwarf_getsrcfiles(byref(unit.die), byref(files), byref(count)))
    path = libdw().dwarf_filesrc(files, index, None, None) if 0 <= index < count.value else None
    return SourceLine(source_path(entry.unit, path), line) if path and path != _NO_FILE else None


def source_path(unit: Entry, stored: bytes) -> str:
    """Return a path from a unit's line table as `SourceLine` has it."""
    directory, path = unit.text(At.COMP_DIR), text_of(stored)
    return path.removeprefix(directory.rstrip("/") + "/") if directory else path
