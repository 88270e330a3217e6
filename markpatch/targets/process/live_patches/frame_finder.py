"""Finds the unwind rules for an address of a file: in .eh_frame, or else in its code or its unwind index."""

import bisect
import functools

from markpatch.analysis.frame_layouts import frame_layouts
from markpatch.analysis.program import Program
from markpatch.arch.interface import IndexRow
from markpatch.elf.file import ElfFile
from markpatch.elf.frame_rules import FrameState
from markpatch.elf.unwind import FrameSearch, describe_frame
from markpatch.elf.unwind_rows import UnwindRow, row_at, row_of


class FrameFinder:
    """The unwind rules of one file."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf, self._search, self._columns = elf, FrameSearch(elf), elf.architecture.columns
        self._layouts = functools.cache(lambda function: frame_layouts(self._program, function))

    def row_at(self, address: int, is_in_body: bool) -> UnwindRow | None:
        """Return the rules at an address, if they are known. Raises DamagedFramesError or BadFileError.

        `is_in_body` says that the instruction is a call or a system call, and so in no prologue or epilogue.
        """
        if frame := self._search.at(address):
            return row_at(describe_frame(self._elf, frame), address - frame.start)
        if self._columns.return_address == self._columns.pc or not self._elf.is_code(address):
            return None
        state = (self._from_index(address) if is_in_body else None) or self._from_code(address)
        return row_of(state, self._columns.return_address) if state else None

    def _from_code(self, address: int) -> FrameState | None:
        has_symbol = self._elf.symbols.function_at(address) is not None
        function = self._program.function_containing(address) if has_symbol else None
        return self._layouts(function).get(address) if function else None

    def _from_index(self, address: int) -> FrameState | None:
        index = self._elf.architecture.unwind_index
        position = bisect.bisect(self._index_rows, address, key=lambda row: row.start) - 1
        if index is None or position < 0 or not self._index_rows[position].can_unwind:
            return None
        frame = index.popped_by(index.rules_of(self._elf.read_up_to, self._index_rows[position]).instructions)
        if frame is None:
            return None
        return FrameState(frame.base, frame.size, {number: offset - frame.size for number, offset in frame.saved})

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._elf)

    @functools.cached_property
    def _index_rows(self) -> list[IndexRow]:
        index = self._elf.architecture.unwind_index
        table = self._elf.segment_of_type(index.segment_type) if index else None
        return list(index.rows(self._elf.read_up_to, table.address, table.file_size)) if index and table else []
