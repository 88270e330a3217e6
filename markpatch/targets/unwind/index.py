"""Writes rows for added code in an architecture's own unwind index, such as the exidx table.

Such rows can only pop the stack. So a trampoline's row pops what the trampoline has pushed, and then does what the
patched function's row does, handlers included. The rows for our compiled C are translated from its DWARF rules.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator

from markpatch.arch.cfi import FrameRules, StandIn
from markpatch.arch.code import lift
from markpatch.arch.interface import AddedRow, Architecture, IndexRow, IndexRules, SavedAt, UnwindIndex
from markpatch.arch.neutral import Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.exception_tables import CallSiteTable, read_call_sites
from markpatch.elf.file import ElfFile
from markpatch.elf.frame_rules import FrameInterpreter, frame_instructions
from markpatch.elf.unwind import Frame


def _call_sites(elf: ElfFile, row: IndexRow) -> CallSiteTable:
    return read_call_sites(elf, Frame(row.start, row.start, row.address, row.handlers))


class IndexEntry(NamedTuple):
    """An entry of the unwind index: its rules, and where its exception handlers come from."""

    rules: IndexRules
    function: IndexRow | None = None  # the row whose handlers apply, if the rules have a personality routine
    original: int = 0  # the address of the instruction whose handlers apply
    continues_function: bool = False  # whether it covers the function itself from `original` on, not added code

    def pack(self, elf: ElfFile | None, index: UnwindIndex, address: int) -> bytes:
        """Return the entry's bytes, to be stored at an address, followed by its language-specific data."""
        data = index.entry(self.rules, address)
        if elf and self.function:
            sites = _call_sites(elf, self.function)
            build_table = sites.for_code_from if self.continues_function else sites.for_copy_of
            data += build_table(self.original, address + len(data), elf.pointer_size)
        return data + bytes(-len(data) % 4)


class InheritedRows:
    """Derives the entries for trampolines and stubs from the rows of a file's own unwind index."""

    def __init__(self, elf: ElfFile, table: range) -> None:
        assert elf.architecture.unwind_index
        self._elf, self._index = elf, elf.architecture.unwind_index
        self._rows = list(self._index.rows(elf.read_up_to, table.start, len(table)))
        self._function_at = elf.symbols.function_at

    def entries(self, frame: FrameRules) -> Iterator[tuple[StandIn, IndexEntry | None]]:
        """Yield each point of some added code at which the entry changes, with None where it cannot be unwound."""
        latest: list[IndexEntry | None] = []
        stand_ins = frame.stand_ins
        for before, stand_in in itertools.pairwise([stand_ins[0], *stand_ins]):
            # The row that a return address finds is that of the instruction after the call.
            entry = self._standing_for(before.original if before.call_size else stand_in.original, stand_in)
            if latest != [entry]:
                yield stand_in, entry
            latest = [entry]

    def around_relay(self, relay: FrameRules) -> list[tuple[int, IndexEntry | None]]:
        """Return the start and the entry of the two rows that go among the file's own for a relay.

        A relay is one instruction, so the first row covers only the address that an unwinder looks up for it. The
        second continues the row that the first has cut short.
        """
        (stand_in,) = relay.stand_ins
        own = self._standing_for(stand_in.original, stand_in)
        return [(relay.start - self._index.lookup_lag, own), (relay.start, self._continuing_at(relay.start))]

    def _row_at(self, address: int) -> IndexRow | None:
        """Return the row that holds at an address, if there is one and it can unwind."""
        position = bisect.bisect(self._rows, address, key=lambda row: row.start) - 1
        row = self._rows[position] if position >= 0 else None
        is_in_reach = row and self._elf.segment_at(row.start) == self._elf.segment_at(address)
        return row if row and is_in_reach and row.can_unwind else None

    def _continuing_at(self, address: int) -> IndexEntry | None:
        """Return the entry for a new row at an address that unwinds the code there just as its present row does."""
        if (row := self._row_at(address)) is None:
            return None
        rules = self._index.rules_of(self._elf.read_up_to, row)
        return IndexEntry(rules) if row.handlers is None else IndexEntry(rules, row, address, continues_function=True)

    def _standing_for(self, original: int, stand_in: StandIn) -> IndexEntry | None:
        """Return the entry for added code that stands for the instruction at `original`, if it can be unwound."""
        if (row := self._row_at(original)) is None:
            return None
        popping = self._index.popping(self._elf.architecture.columns.stack, stand_in.pushed, stand_in.saved)
        if (exact := self._outside_the_body(original)) is not None:
            return IndexEntry(IndexRules(popping + exact))
        instructions, personality = self._index.rules_of(self._elf.read_up_to, row)
        rules = IndexRules(popping + instructions, personality)
        if row.handlers is None:
            return IndexEntry(rules)
        site = _call_sites(self._elf, row).site_at(original)
        if stand_in.pushed and site and site.landing_pad:  # which would be entered with those bytes still pushed
            return None
        return IndexEntry(rules, row, original)

    def _outside_the_body(self, address: int) -> bytes | None:
        """Return unwind instructions for a function's entry or exit point, or None for any other address.

        The function's own row does not hold at those points, but probes are hit there.
        """
        if self._starts_function(address):
            return b""
        decoded = lift(self._elf.isa_at(address), self._elf.read_up_to(address, 4), address)
        if not decoded:
            return None
        instruction = decoded[0]
        if instruction.transfer is Transfer.JUMP and isinstance(target := instruction.target, int):
            is_tail_call = self._starts_function(target) and self._function_at(target) != self._function_at(address)
            return b"" if is_tail_call and instruction.condition is None else None
        return self._index.before_return(instruction.mnemonic, instruction.operands)

    def _starts_function(self, address: int) -> bool:
        function = self._function_at(address)
        return function is not None and function.start == address and ".cold" not in (function.name or "")


class IndexWriter:
    """Collects the index rows for code that is added to a linked file or a process, and the entries they point at."""

    def __init__(self, architecture: Architecture, elf: ElfFile | None, address: int) -> None:
        """Start entries that are to be stored at `address`. `elf` is the patched file, if there are trampolines."""
        assert architecture.unwind_index
        self._index, self._pointer_size = architecture.unwind_index, architecture.pointer_size
        self._elf, self._address = elf, address
        own = elf.segment_of_type(self._index.segment_type) if elf else None
        self.own_table = range(own.address, own.address + own.file_size) if own else range(0)
        self._inherited = InheritedRows(elf, self.own_table) if elf else None
        self.entries = bytearray()
        self._placed: dict[IndexEntry, int] = {}
        self._rows: dict[int, int | None] = {}  # the address of an entry, by the start of its code

    def add(self, frame: FrameRules) -> None:
        """Add the rows for some added code."""
        lag = self._index.lookup_lag
        if frame.rows and self._inherited:
            for stand_in, entry in self._inherited.entries(frame):
                self._rows[stand_in.address - lag] = self._place(entry) if entry else None
        else:
            for address, instructions in translated_rows(self._index, frame, self._pointer_size):
                self._rows[address - lag] = self._place(IndexEntry(IndexRules(instructions)))
        self._rows.setdefault(frame.end - lag, None)

    def add_compiled(self, rows: Iterable[AddedRow]) -> None:
        """Add rows whose entries exist already, as those of a linked fix do."""
        for start, entry in rows:
            if entry is not None or start not in self._rows:
                self._rows[start] = entry

    def add_relay(self, relay: FrameRules) -> None:
        """Add the rows for a long jump among the file's own code. Only `after_own` gives a table that can hold them."""
        assert self._inherited
        for start, entry in self._inherited.around_relay(relay):
            self._rows[start] = self._place(entry) if entry else None

    def alone(self, address: int) -> bytes:
        """Return a table of only the added rows, to be stored at an address."""
        return self._index.extended(b"", 0, address, self._sorted_rows())

    def after_own(self, address: int) -> bytes:
        """Return a copy of the file's table with the added rows, to be stored at an address."""
        assert self._elf
        table = self._elf.read_up_to(self.own_table.start, len(self.own_table))
        return self._index.extended(table, self.own_table.start, address, self._sorted_rows())

    def _sorted_rows(self) -> list[AddedRow]:
        return [AddedRow(start, self._rows[start]) for start in sorted(self._rows)]

    def _place(self, entry: IndexEntry) -> int:
        """Return the address of an entry, and append it unless an equal one exists."""
        if entry not in self._placed:
            self._placed[entry] = self._address + len(self.entries)
            self.entries += entry.pack(self._elf, self._index, self._placed[entry])
        return self._placed[entry]


def translated_rows(index: UnwindIndex, frame: FrameRules, pointer_size: int) -> Iterator[tuple[int, bytes]]:
    """Yield the start of each row of some DWARF rules, and instructions that do the same."""
    interpreter = FrameInterpreter(frame.data_unit or -pointer_size)
    instructions = frame_instructions(frame.rules, frame.start, frame.code_unit)
    for address, row in itertools.groupby(instructions, key=lambda instruction: instruction.address):
        for instruction in row:
            interpreter.run(instruction)
        base, size, offsets = interpreter.state
        assert base is not None  # our C has no frame of a variable size
        saved = [SavedAt(register, size + offset) for register, offset in offsets.items() if offset is not None]
        shortcut = index.past_the_stub(base) if frame.is_dispatcher_entry else None
        yield address, shortcut or index.popping(base, size, saved)
