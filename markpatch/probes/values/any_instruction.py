"""Says where a function's variables are at an instruction that need not begin a statement.

Such an instruction may be in the prologue or in an epilogue, where a location for the whole function does not hold.
"""

import functools
from collections.abc import Callable, Sequence

from markpatch.arch.neutral import SP, Instruction, Transfer, bytes_pushed
from markpatch.arch.stubs import ProbeStubs
from markpatch.dwarf.constants import Operator
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.lines import LineTable
from markpatch.dwarf.prologues import prologue_end
from markpatch.probes.values.expressions import register_in
from markpatch.probes.values.frames import FrameInBody
from markpatch.probes.values.storage import Lost, Storage

_IN_PROLOGUE = Lost("the function's prologue may not have stored it yet; name the function or a source line")
_IN_EPILOGUE = Lost("the function may have given up its frame by then")


class FrameAtInstruction(FrameInBody):
    """The frame at any instruction."""

    def __init__(
        self,
        stubs: ProbeStubs,
        thread_offset: Callable[[int], int],
        lines: LineTable,
        function: Entry,
        code: Sequence[Instruction],
        position: int,
    ) -> None:
        """The instruction is at a position in `code`, which is its part of the function."""
        super().__init__(stubs, thread_offset, lines, function, code[position].address)
        self._code, self._position = code, position

    def storage_of(self, variable: Entry) -> Storage:
        if not variable.has_location_list() and self._needs_frame(variable):
            if self._function.ranges()[0].start <= self._address < (prologue_end(self._lines, self._function) or 0):
                return _IN_PROLOGUE
            if self._is_in_epilogue:
                return _IN_EPILOGUE
        return super().storage_of(variable)

    def _needs_frame(self, variable: Entry) -> bool:
        """Return whether a variable is in the frame, or depends on a register that the function saves and restores."""
        for operation in variable.location_at(self._address) or ():
            numbers = register_in(operation), operation.code - Operator.BREG0
            if operation.code == Operator.FBREG or not self._stubs.dwarf_preserved.isdisjoint(numbers):
                return True
        return False

    @functools.cached_property
    def _is_in_epilogue(self) -> bool:
        """Whether the instruction may lie between one that frees the frame and the function's exit."""
        code, extent = self._code, self._function.ranges()
        onward = (code[position] for position in range(self._position, len(code)))
        last = next((each for each in onward if each.transfer is not Transfer.NEXT), None)
        if last is None or last.transfer is Transfer.CALL:
            return False
        if isinstance(last.target, int) and any(last.target in span[1:] for span in extent):
            return False
        for position in range(self._position - 1, -1, -1):
            earlier = code[position]
            if earlier.transfer is not Transfer.NEXT:
                break
            if SP in dict(earlier.sets) and bytes_pushed(earlier) <= 0:
                return True
        return False
