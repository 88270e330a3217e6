"""Rows for added code in an architecture's own unwind index, by which its programs unwind in place of .eh_frame.

Such rows can only pop the stack. So a trampoline's row pops what the trampoline has pushed, and then does what the row
of the function that it stands for does, handlers included. The rows of our compiled C come from its DWARF rules.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.arch.cfi import FrameRules, StandIn
from markpatch.arch.code import disassemble
from markpatch.arch.interface import AddedRow, Architecture, IndexRow, IndexRules, SavedAt
from markpatch.elf.exception_tables import read_call_sites
from markpatch.elf.file import ElfFile
from markpatch.elf.frame_rules import FrameInterpreter, frame_instructions
from markpatch.elf.unwind import Frame


class _IndexEntry(NamedTuple):
    """All that an entry says."""

    rules: IndexRules
    function: Frame | None = None  # whose handlers apply, if the rules have a personality routine
    original: int = 0  # the instruction for which they apply


class IndexWriter:
    """Gathers the rows for some added code, and the entries that they point at."""

    def __init__(self, architecture: Architecture, elf: ElfFile | None, address: int) -> None:
        """`entries` are for `address`. `elf` is what the trampolines stand for, if there are any."""
        assert architecture.unwind_index
        self._index, self._word = architecture.unwind_index, architecture.word
        self._stack = architecture.columns.stack
        self._elf, self._address = elf, address
        own = elf.segment_of_type(self._index.segment_type) if elf else None
        self.own_table = range(own.address, own.address + own.file_size) if own else range(0)
        self.entries = bytearray()
        self._placed: dict[_IndexEntry, int] = {}
        self._rows: dict[int, int | None] = {}  # the address of an entry, by the start of its code

    def add(self, frame: FrameRules, skips_stub: bool = False) -> None:
        """Cover some code. With `skips_stub` it is markpatch_enter, and leads straight to the site where it can."""
        lag = self._index.lookup_lag
        entries = self._inherited(frame) if frame.stand_ins else self._translated(frame, skips_stub)
        for entry, run in itertools.groupby(entries, key=lambda pair: pair[1]):
            self._rows[next(run)[0] - lag] = self._place(entry) if entry else None
        self._rows.setdefault(frame.end - lag, None)

    def alone(self, address: int) -> bytes:
        """Return a table of the added rows, for an address."""
        return self._index.extended(b"", 0, address, self._sorted_rows())

    def after_own(self, address: int) -> bytes:
        """Return a copy of the file's table with the added rows, for an address."""
        assert self._elf
        table = self._elf.read_up_to(self.own_table.start, len(self.own_table))
        return self._index.extended(table, self.own_table.start, address, self._sorted_rows())

    def _sorted_rows(self) -> list[AddedRow]:
        return [AddedRow(start, self._rows[start]) for start in sorted(self._rows)]

    def _place(self, entry: _IndexEntry) -> int:
        if entry not in self._placed:
            self._placed[entry] = self._address + len(self.entries)
            self.entries += self._index.entry(entry.rules, self._placed[entry])
            if self._elf and entry.function:
                sites = read_call_sites(self._elf, entry.function)
                self.entries += sites.for_copy_of(entry.original, self._address + len(self.entries), self._word)
                self.entries += bytes(-len(self.entries) % 4)
        return self._placed[entry]

    def _translated(self, frame: FrameRules, skips_stub: bool) -> Iterator[tuple[int, _IndexEntry | None]]:
        interpreter = FrameInterpreter(frame.data_unit or -self._word)
        instructions = frame_instructions(frame.rules, frame.start, frame.code_unit)
        for address, row in itertools.groupby(instructions, key=lambda instruction: instruction.address):
            for instruction in row:
                interpreter.run(instruction)
            base, size, offsets = interpreter.state
            assert base is not None  # our C has no frame of a variable size
            saved = [SavedAt(register, size + offset) for register, offset in offsets.items() if offset is not None]
            shortcut = self._index.past_the_stub(base) if skips_stub else None
            yield address, _IndexEntry(IndexRules(shortcut or self._index.popping(base, size, saved)))

    def _inherited(self, frame: FrameRules) -> Iterator[tuple[int, _IndexEntry | None]]:
        """The row that a return address finds is that of the instruction after the call."""
        for before, stand_in in itertools.pairwise([frame.stand_ins[0], *frame.stand_ins]):
            yield (
                stand_in.address,
                self._standing_for(before.original if before.is_call else stand_in.original, stand_in),
            )

    def _standing_for(self, original: int, stand_in: StandIn) -> _IndexEntry | None:
        position = bisect.bisect(self._own_rows, original, key=lambda row: row.start) - 1
        if not self._elf or position < 0 or not (row := self._own_rows[position]).can_unwind:
            return None
        popping = self._index.popping(self._stack, stand_in.pushed, stand_in.saved)
        if (exact := self._outside_the_body(self._elf, original)) is not None:
            return _IndexEntry(IndexRules(popping + exact))
        instructions, personality = self._index.rules_of(self._elf.read_up_to, row)
        rules = IndexRules(popping + instructions, personality)
        if row.handlers is None:
            return _IndexEntry(rules)
        return _IndexEntry(rules, Frame(row.start, row.start, row.address, row.handlers), original)

    def _outside_the_body(self, elf: ElfFile, address: int) -> bytes | None:
        """Return instructions for a function's entry or return, where its own row does not hold but hits take place."""
        function = elf.symbols.function_at(address)
        if function and function.start == address and ".cold" not in (function.name or ""):
            return b""
        for line in disassemble(elf.isa_at(address), elf.read_up_to(address, 4), address)[:1]:
            return self._index.before_return(line.mnemonic, line.operands)
        return None

    @functools.cached_property
    def _own_rows(self) -> list[IndexRow]:
        if self._elf is None:
            return []
        return list(self._index.rows(self._elf.read_up_to, self.own_table.start, len(self.own_table)))
