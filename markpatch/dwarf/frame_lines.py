"""Finds the source line of a stack frame. Anything here raises DebugInfoError if the information is damaged."""

from ctypes import byref, c_size_t, c_void_p

from markpatch.dwarf.constants import At, Tag
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.libdw import checked, libdw
from markpatch.dwarf.lines import LineTable, SourceLine, source_path


def frame_line(lines: LineTable, address: int) -> SourceLine | None:
    """Return the line that the function at an address has come to.

    A frame is named for the function that has the code. So in inlined code this is that function's call of it.
    """
    inlined = (scope for scope in lines.info.scopes_at(address) if scope.tag == Tag.INLINED_SUBROUTINE)
    outermost = next(inlined, None)
    return lines.find(address) if outermost is None else _called_at(outermost)


def _called_at(inlined: Entry) -> SourceLine | None:
    index, line = inlined.number(At.CALL_FILE), inlined.number(At.CALL_LINE)
    return SourceLine(path, line) if index is not None and line and (path := _file(inlined.unit, index)) else None


def _file(unit: Entry, index: int) -> str | None:
    files, count = c_void_p(), c_size_t()
    checked(libdw().dwarf_getsrcfiles(byref(unit.die), byref(files), byref(count)))
    stored = libdw().dwarf_filesrc(files, index, None, None) if 0 <= index < count.value else None
    return source_path(unit, stored) if stored else None
