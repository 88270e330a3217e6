"""Finds the source line of a stack frame. Anything here raises DebugInfoError if the information is damaged."""

from markpatch.dwarf.constants import Tag
from markpatch.dwarf.lines import LineTable, SourceLine, called_at


def frame_line(lines: LineTable, address: int) -> SourceLine | None:
    """Return the line that the function at an address has come to.

    A frame is named for the function that has the code. So in inlined code this is that function's call of it.
    """
    inlined = (scope for scope in lines.info.scopes_at(address) if scope.tag == Tag.INLINED_SUBROUTINE)
    outermost = next(inlined, None)
    return lines.find(address) if outermost is None else called_at(outermost)
