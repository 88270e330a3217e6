"""Finds where a function's prologue ends, which is where gdb puts its breakpoint for `break NAME`."""

import contextlib
import functools

from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.lines import LineTable
from markpatch.elf.file import ElfFile

_MARKING_COMPILERS = b"clang", b"rustc"  # GCC marks no prologue's end, and gdb then goes by the instructions


class PrologueEnds:
    """The addresses that one file's line tables mark with `prologue_end`. Unreadable debug information has none."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf, comment = elf, elf.dwarf_file.contents_named(".comment")
        self._is_marked = elf.dwarf_file.has_debug_information and any(name in comment for name in _MARKING_COMPILERS)

    @functools.cached_property
    def _lines(self) -> LineTable:
        return LineTable(debug_info_of(self._elf))

    def has_any(self, addresses: range) -> bool:
        """Return whether a prologue ends at any of some addresses."""
        if self._is_marked:
            with contextlib.suppress(DebugInfoError):
                return any(row.ends_prologue for row in self._lines.rows_in(addresses))
        return False


def prologue_end(lines: LineTable, function: Entry) -> int | None:
    """Return where a function's own statements begin. Raises DebugInfoError.

    Where no row is marked, that is the second address in its line table.
    """
    code = function.ranges()[0]
    rows = [row for row in lines.rows_in(code) if not row.ends_sequence]
    marked = (row.address for row in rows if row.ends_prologue)
    return next(marked, None) or next((row.address for row in rows if row.address > code.start), None)
