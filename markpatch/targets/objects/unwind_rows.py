"""Adds rows for trampolines to an object file's unwind tables: .eh_frame, the exidx table, and the kernel's ORC."""

import contextlib
import functools
from collections import defaultdict

from markpatch.arch.cfi import FrameRules, StandIn
from markpatch.arch.interface import IndexRules
from markpatch.arch.linking import BitField, Formula, RelocationKind
from markpatch.elf.exception_tables import BASE_FIELD, read_call_sites
from markpatch.elf.objects import ObjectRelocation
from markpatch.elf.unwind import DamagedFramesError, Frame, FrameSearch, describe_frame
from markpatch.targets.objects.changes import ObjectChanges
from markpatch.targets.objects.orc_rows import OrcRows
from markpatch.targets.objects.table_rows import TableRow, row_at, rows_into, sections_named
from markpatch.targets.unwind.frames import common_entry, description_entry, with_rules
from markpatch.targets.unwind.index import IndexEntry, InheritedRows, translated_rows
from markpatch.targets.unwind.inherited import inherited_entry, runs_of
from markpatch.targets.unwind.relays import rules_with_relays

_INDEX_ROW = 8
_CODE_FIELD = 8  # in an FDE
_DISTANCE = RelocationKind(BitField.whole(4), Formula.RELATIVE)


class UnwindRows:
    """Adds unwind rows for the trampolines of one section, to those tables that already cover the section."""

    def __init__(self, changes: ObjectChanges, code: int) -> None:
        self._changes, self._elf, self._code = changes, changes.elf, code
        self._orc = OrcRows(changes, code)
        self._relays: dict[Frame, list[FrameRules]] = defaultdict(list)  # by the function that holds them
        self._replacements: dict[Frame, range] = {}  # the addresses of each such function's new FDE

    def add(self, frame: FrameRules) -> None:
        """Add rows for some added code to each table."""
        if frame.stand_ins:
            self._orc.add(frame)
            self._add_index_rows(frame)
        else:
            self._add_translated_index_rows(frame)
        holds_address = frame.stand_ins and not self._elf.architecture.columns.pc_is_readable
        if self._fde_rows and holds_address:  # An object file cannot have such rules.
            for code, stand_ins in runs_of(frame):
                with contextlib.suppress(DamagedFramesError):  # the function itself cannot be unwound either
                    self._add_inherited_entry(code, stand_ins)
        elif self._fde_rows:
            self._add_entry(frame)

    def add_relay(self, relay: FrameRules) -> None:
        """Add rows for a long jump that lies among the section's own code."""
        self._orc.add_relay(relay)
        if self._index_rows:
            self._add_relay_index_rows(relay)
        if not self._fde_rows or not self._elf.architecture.columns.pc_is_readable:
            return
        if function := self._frames.at(relay.start):
            self._relays[function].append(relay)
            with contextlib.suppress(DamagedFramesError):  # the function itself cannot be unwound either
                self._replace_entry(function)
        else:
            self._add_entry(relay)

    def _replace_entry(self, function: Frame) -> None:
        """Append an FDE for a function that has rows for its relays, in place of the FDE that it had.

        An FDE cannot grow where it is, and a linker rejects two for the same code. So the old one is overwritten by a
        CIE, which nothing uses.
        """
        elf, changes, section = self._elf, self._changes, self._elf.section_at(function.entry)
        assert section is not None  # The FDE was read from there.
        description = describe_frame(elf, function)
        rules = rules_with_relays(elf, description, function, sorted(self._relays[function]))
        data = with_rules(description, rules).data
        old = self._replacements.get(function, range(function.entry, function.entry + len(description.entry.data)))
        taken = changes.take_relocations(section, old)
        offset = old.start - elf.sections[section].address
        changes.section(section)[offset : offset + len(old)] = self._unused_cie(len(old))
        start = self._end_of(section)
        to_common = (start + 4 - description.common.address).to_bytes(4, "little")
        relocations = [relocation._replace(address=relocation.address - old.start) for relocation in taken]
        changes.append(section, data[:4] + to_common + data[8:], relocations)
        self._replacements[function] = range(start, start + len(data))

    def _unused_cie(self, size: int) -> bytes:
        """Return a CIE with no rules, padded to the size of an FDE. No FDE is shorter than such a CIE."""
        no_rules = FrameRules(0, 0, b"", self._elf.architecture.columns.return_address)
        common = common_entry(no_rules, self._elf.pointer_size)
        return (size - 4).to_bytes(4, "little") + common[4:size].ljust(size - 4, b"\0")

    def _add_entry(self, frame: FrameRules) -> None:
        """Append a CIE and an FDE with a frame's own rules to .eh_frame."""
        row = self._fde_rows[0]
        common = common_entry(frame, self._elf.pointer_size)
        entry = description_entry(frame, frame.start + len(common), frame.start)  # A relocation sets its address.
        self._changes.append(row.section, common + entry, [row.relocation_to(len(common) + _CODE_FIELD, frame.start)])

    @functools.cached_property
    def _fde_rows(self) -> list[TableRow]:
        return rows_into(self._elf, self._code, sections_named(self._elf, ".eh_frame"))

    @functools.cached_property
    def _index_rows(self) -> list[TableRow]:
        elf, index = self._elf, self._elf.architecture.unwind_index
        wanted = index.segment_type if index else None, self._code
        tables = [number for number, section in enumerate(elf.sections) if (section.type, section.link) == wanted]
        rows = rows_into(elf, self._code, tables)
        return sorted(row for row in rows if elf.public_address(row.relocation.address) % _INDEX_ROW == 0)

    @functools.cached_property
    def _frames(self) -> FrameSearch:
        return FrameSearch(self._elf)

    def _end_of(self, section: int) -> int:
        return self._elf.sections[section].address + len(self._changes.section(section))

    def _moved(self, relocation: ObjectRelocation, offset: int, target: int) -> ObjectRelocation:
        """Return a copy of a relocation, at an offset in new bytes, for another target in the same section."""
        return ObjectRelocation(
            offset, relocation.type, relocation.symbol, relocation.addend + target - self._elf.target_of(relocation)
        )

    def _base_relocation(self, row: TableRow, handlers: bytes, offset: int, address: int) -> ObjectRelocation:
        """Return the relocation for the base of a table of call sites, at `offset` in some bytes for `address`."""
        field = offset + BASE_FIELD
        base = address + field + int.from_bytes(handlers[field : field + 4], "little", signed=True)
        kinds = self._elf.architecture.linking.kinds
        distance_type = next(type for type, kind in kinds.items() if kind == _DISTANCE)
        return row.relocation_to(field, base)._replace(type=distance_type)

    def _add_inherited_entry(self, code: range, stand_ins: list[StandIn]) -> None:
        """Append an FDE that repeats the patched function's rules.

        It shares the function's CIE, and its call-site table goes in the same section as the function's.
        """
        elf, row, original = self._elf, self._fde_rows[0], stand_ins[0].original
        function = self._frames.at(original)
        if function is None or elf.section_at(function.entry) != row.section:
            return
        description = describe_frame(elf, function)
        entry = inherited_entry(description, elf.architecture.columns.stack, code, stand_ins)
        relocations = [row.relocation_to(_CODE_FIELD, code.start)]
        if function.handlers is not None and (section := elf.section_at(function.handlers)) is not None:
            at, field = self._end_of(section), entry.relative[1].offset
            table = read_call_sites(elf, function).for_copy_of(original, at, elf.pointer_size)
            self._changes.append(section, table, [self._base_relocation(row, table, 0, at)])
            relocations += [
                self._moved(old, field, at)
                for old in elf.relocations_in(entry.address + field, entry.address + field + 1)
            ]
        to_common = (self._end_of(row.section) + 4 - description.common.address).to_bytes(4, "little")
        self._changes.append(row.section, entry.data[:4] + to_common + entry.data[8:], relocations)

    @functools.cached_property
    def _inherited_rows(self) -> InheritedRows:
        table = self._elf.sections[self._index_rows[0].section]
        return InheritedRows(self._elf, range(table.address, table.address + table.size))

    def _add_index_rows(self, frame: FrameRules) -> None:
        """Append rows to the architecture's unwind index.

        A row holds up to the next, so without rows of its own the trampoline would unwind as the last function.
        """
        index, own_code = self._elf.architecture.unwind_index, self._elf.sections[self._code]
        if index is None or not self._index_rows:
            return
        for stand_in, entry in self._inherited_rows.entries(frame):
            start = max(stand_in.address - index.lookup_lag, own_code.address + own_code.size)
            self._add_index_row(start, entry, stand_in.original)

    def _add_translated_index_rows(self, frame: FrameRules) -> None:
        """Append index rows for code that has rules of its own, as a wrapper's thunk does."""
        index, own_code = self._elf.architecture.unwind_index, self._elf.sections[self._code]
        if index is None or not self._index_rows:
            return
        for address, instructions in translated_rows(index, frame, self._elf.pointer_size):
            start = max(address - index.lookup_lag, own_code.address + own_code.size)
            self._add_index_row(start, IndexEntry(IndexRules(instructions)), own_code.address)

    def _add_relay_index_rows(self, relay: FrameRules) -> None:
        """Insert the rows for a relay among those of the architecture's unwind index."""
        own, continuing = self._inherited_rows.around_relay(relay)
        self._add_index_row(*own, original=relay.stand_ins[0].original)
        self._add_index_row(*continuing, original=relay.start)
        self._sort_index(self._index_rows[0].section)

    def _add_index_row(self, start: int, entry: IndexEntry | None, original: int) -> None:
        """Append an index row for the code from `start` on, whose entry is derived from the row for `original`."""
        index = self._elf.architecture.unwind_index
        assert index is not None
        row = row_at(self._index_rows, original) or self._index_rows[0]
        relocations = [row.relocation_to(0, start)]
        data = index.whole_row(entry.rules if entry else None)
        if entry and data is None and (to_entry := self._add_index_entry(row, entry)):
            data, relocations = bytes(_INDEX_ROW), [*relocations, to_entry]
        self._changes.append(row.section, data or index.whole_row(None) or b"", relocations)

    def _sort_index(self, section: int) -> None:
        """Put the rows of an index section in the order of their code, which linkers do not do within a section."""
        elf, changes = self._elf, self._changes
        base, data = elf.sections[section].address, bytes(changes.section(section))
        rows: dict[int, list[ObjectRelocation]] = defaultdict(list)  # by offset; their addresses count from the row
        starts = {}
        for relocation in changes.take_relocations(section, range(base, base + len(data))):
            number, field = divmod(relocation.address - base, _INDEX_ROW)
            rows[number * _INDEX_ROW].append(relocation._replace(address=field))
            if field == 0:
                starts[number * _INDEX_ROW] = elf.code_address(elf.target_of(relocation))
        changes.section(section).clear()
        for offset in sorted(range(0, len(data), _INDEX_ROW), key=lambda offset: starts.get(offset, 0)):
            changes.append(section, data[offset : offset + _INDEX_ROW], rows[offset])

    def _add_index_entry(self, row: TableRow, entry: IndexEntry) -> ObjectRelocation | None:
        """Add an entry after the function's own, if it has one, and return a row's relocation for it."""
        elf, index = self._elf, self._elf.architecture.unwind_index
        if entry.function:
            row = next(other for other in self._index_rows if other.relocation.address == entry.function.address)
        for relocation in elf.relocations_in(row.relocation.address + 4, row.relocation.address + _INDEX_ROW):
            if index and (section := elf.section_at(own := elf.target_of(relocation))) is not None:
                self._changes.append(section, bytes(-self._end_of(section) % 4))
                at = self._end_of(section)
                data, relocations = entry.pack(elf, index, at), []
                if entry.function:
                    relocations = [old._replace(address=0, entry=None) for old in elf.relocations_in(own, own + 4)]
                    relocations.append(self._base_relocation(row, data, len(index.entry(entry.rules, at)), at))
                self._changes.append(section, data, relocations)
                return self._moved(relocation, 4, at)
        return None
