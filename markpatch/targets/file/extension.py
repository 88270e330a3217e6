"""Adds code and data to a linked file, without changing any address in it (docs/segments.md).

LIEF is not used because it moves the code of most files and breaks some. That page has the figures.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from markpatch.arch.cfi import FrameRules, FrameSeries
from markpatch.classes import NamedTuple
from markpatch.elf import added, headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PF_W, PF_X
from markpatch.elf.relocations import read_dynamic
from markpatch.elf.unwind import UnwindEntry
from markpatch.errors import RefusedError
from markpatch.markers import records
from markpatch.model import Edit
from markpatch.targets.file.header_table import HeaderSpace, make_header_space
from markpatch.targets.file.layout import (
    FRAMES_SECTION,
    INDEX_SECTION,
    OWN_FRAMES_SECTION,
    OWN_TABLE_SECTION,
    TABLE_SECTION,
    AddedData,
    AddedSection,
    DynamicTable,
    FileLayout,
    around,
    check_nothing_appended,
    loaded_end,
    own_loads,
    round_up,
)
from markpatch.targets.file.movable_sections import TABLE_TAGS, moved_contents
from markpatch.targets.file.registered_frames import lead_into_copy, move_index_bounds
from markpatch.targets.file.symbols import AddedSymbols
from markpatch.targets.unwind.frames import AddedFrames, FrameSection, SearchTable
from markpatch.targets.unwind.inherited import InheritedFrames
from markpatch.targets.unwind.relays import with_relays
from markpatch.targets.unwind.stored_frames import own_entries, own_outline, read_search_table

if TYPE_CHECKING:
    from markpatch.targets.unwind.index import IndexWriter

DATA_SLACK = 16 << 10  # addresses left free below the added segment, for the data of later extensions
MOST_DATA = 256 << 20  # with the .bss, which comes to be stored in the file
_REACH = 1 << 31  # of the 32-bit offsets in notes and unwind tables


class _NewNote(NamedTuple):
    """A note to add, whose contents depend on where it is put."""

    owner: bytes
    type: int
    contents: Callable[[int], bytes]  # from their address


class Extension:
    """The code and data that one run adds to a file. An address is final as soon as it is given out."""

    def __init__(self, elf: ElfFile, data_size: int = 0, data_slack: int = DATA_SLACK) -> None:
        if elf.header.type == headers.ET_REL:
            raise RefusedError(f"{elf.path}: is an object file; code can be added only after linking")
        check_nothing_appended(elf)
        self._elf = elf
        self._frames = AddedFrames()
        self._relays: list[FrameRules] = []
        self._symbols = AddedSymbols()
        self._table = read_search_table(elf)
        self._rewrites_frames = False
        self._frame_edits: list[Edit] = []
        self._code = bytearray()
        self._dynamic_tables: list[DynamicTable] = []
        self._top = max(own_loads(elf), key=lambda load: load.end)
        protected = (segment.end for segment in elf.segments if segment.type == headers.PT_GNU_RELRO)
        # lld leaves an empty .data and .bss past the last segment.
        empty = (section.address for section in elf.sections if section.flags & headers.SHF_WRITE and not section.size)
        self.data_address = round_up(max([self._top.end, *protected, *empty]), 16)
        if earlier := elf.added_header:
            self._header_space = HeaderSpace([segment for segment in elf.segments if segment != earlier.segment])
            self._base, self._start = earlier.segment.address, round_up(self._end_of_kept(earlier.segment), 16)
            if self._top.end > self._base:
                raise RefusedError(
                    f"{elf.path}: another tool, such as patchelf, has put a segment after markpatch's, which so "
                    "cannot grow; add all the code before that tool runs, or all of it after"
                )
        else:
            self._base = round_up(self.data_address + data_size + data_slack, elf.architecture.largest_page)
            self._header_space = make_header_space(elf, self._base + added.HEADER_SIZE)
            self._start = round_up(self._base + added.HEADER_SIZE + len(self._header_space.evicted), 16)
        self.notices = list(self._header_space.notices)
        self._notes = [
            _NewNote(note.owner, note.type, functools.partial(moved_contents, elf, note))
            for note in self._header_space.unlisted
        ]
        if data_size:
            self._check_data_fits(data_size)
        self._check_reach(self._start)
        self._data = bytearray(data_size)

    @functools.cached_property
    def _own_frames(self) -> list[UnwindEntry] | None:
        return own_entries(self._elf)

    def _end_of_kept(self, segment: headers.Segment) -> int:
        """Return the end of the part of an earlier added segment that stays as it is.

        A copy of the unwind entries at its end is dropped, and written again after the new code.
        """
        copy = self._elf.section_named(FRAMES_SECTION)
        is_copy = copy is not None and segment.address < copy.address < segment.end
        self._rewrites_frames = is_copy and bool(own_outline(self._elf) or self._own_frames)
        return copy.address if copy and self._rewrites_frames else segment.end

    def _check_data_fits(self, size: int) -> None:
        """Raise RefusedError unless `size` bytes of data can be added to the file's last segment."""
        path, top = self._elf.path, self._top
        if top.flags & (PF_W | PF_X) != PF_W or (top.file_size and top.offset + top.file_size != loaded_end(self._elf)):
            raise RefusedError(f"{path}: its last segment is not one of writable data, so data cannot be added")
        stored = self.data_address + size - top.address - top.file_size
        if stored > MOST_DATA:
            raise RefusedError(
                f"{path}: its .bss and the added data would take {stored} bytes in the file; the limit is {MOST_DATA}"
            )
        if self.data_address + size > self._base:
            raise RefusedError(
                f"{path}: has room for {self._base - self.data_address} more bytes of added data, and {size} are "
                "needed; make all the changes at once, starting from the original file"
            )

    def _check_reach(self, end: int) -> None:
        """Raise RefusedError if added code that ends at `end` would be out of reach of 32-bit offsets."""
        if end - min(load.address for load in self._elf.loads) >= _REACH or end >= 1 << 8 * self._elf.pointer_size:
            raise RefusedError(f"{self._elf.path}: added code would be at {end:#x}, too far from the file's own")

    def write_data(self, address: int, data: bytes) -> None:
        """Set the initial contents of some of the reserved data."""
        at = address - self.data_address
        if not 0 <= at <= len(self._data) - len(data):
            raise RefusedError(f"{self._elf.path}: {len(data)} bytes at {address:#x} are outside the reserved data")
        self._data[at : at + len(data)] = data

    def next_address(self, align: int = 16) -> int:
        """Return the address at which `add_code` would put its next bytes."""
        return round_up(self._start + len(self._code), align)

    @property
    def new_addresses(self) -> range:
        """The addresses of all that has been given to `add_code` so far."""
        return range(self._start, self.next_address(1))

    def add_code(self, data: bytes, align: int = 16) -> int:
        """Add bytes that can be read and executed. Returns their address."""
        address = self.next_address(align)
        self._code += bytes(address - self.next_address(1))
        self._code += data
        return address

    def code_at(self, address: int, size: int) -> bytes:
        """Return bytes that were given to `add_code`."""
        return bytes(self._code[address - self._start : address - self._start + size])

    def rewrite_code(self, address: int, data: bytes) -> None:
        """Overwrite bytes that were given to add_code."""
        at = address - self._start
        if not 0 <= at <= len(self._code) - len(data):
            raise RefusedError(f"{self._elf.path}: {len(data)} bytes at {address:#x} are outside the added code")
        self._code[at : at + len(data)] = data

    def grow_table(self, type: int, earlier: int | None, kept: int, more: bytes, count: int = 0) -> int:
        """Copy a read-only table of the dynamic linker's, with its first `kept` bytes and then `more`.

        `earlier` is the address of the table that is replaced, and `count` is for the section's header. Returns the
        address of the copy.
        """
        data = (self._elf.read(earlier, kept) if earlier is not None and kept else b"") + more
        address = self.add_code(data, self._elf.pointer_size)
        self._dynamic_tables.append(DynamicTable(type, address, len(data), earlier, kept, count))
        return address

    def replace_dynamic(self, address: int, data: bytes) -> None:
        """Put a new dynamic section in the reserved data."""
        self.write_data(address, data)
        earlier = next(segment.address for segment in self._elf.segments if segment.type == headers.PT_DYNAMIC)
        self._dynamic_tables.append(DynamicTable(headers.SHT_DYNAMIC, address, len(data), earlier, 0))

    def add_note(self, type: int, contents: Callable[[int], bytes]) -> None:
        """Add a markpatch note, whose contents are computed from their address.

        They must start with the format number, which markpatch_next_note reads.
        """
        self._notes.append(_NewNote(records.NOTE_OWNER, type, contents))

    def add_frame(self, frame: FrameRules) -> None:
        """Add the unwind rules for some added code."""
        self._frames.single.append(frame)

    def add_frames(self, series: Iterable[FrameSeries]) -> None:
        """Add the unwind rules for many pieces of added code."""
        self._frames.series += series

    def add_relay(self, frame: FrameRules, code: bytes) -> None:
        """Add the unwind rules for a relay: a long jump that is placed among the file's own code."""
        self._relays.append(frame)

    def add_symbol(self, name: str, pointer: int, size: int) -> None:
        """Name a function in the added code. `pointer` has its mode bit."""
        self._symbols.extend([name], [pointer], [size])

    def add_symbols(self, names: Sequence[str], pointers: Sequence[int], sizes: Sequence[int]) -> None:
        """Name many functions in the added code."""
        self._symbols.extend(names, pointers, sizes)

    def added_symbols(self) -> Iterable[tuple[str, int, int]]:
        """Return the name, the pointer and the size of each added function."""
        return self._symbols

    def edits(self, others: Iterable[Edit] = ()) -> list[Edit]:
        """Return all the edits of the file, including `others`.

        Earlier added code and whatever is not loaded move in the file, so edits of those must come through `others`.
        Edits of the file's own segments may also be applied separately, except those of a table that has grown, which
        are repeated in its copy.
        """
        others = list(others)
        self._repeat_in_copies(others)
        layout = FileLayout(self._elf, self._header_space, [*others, *self._follow_moved_tables(others)])
        if self._data:
            layout.add_data(AddedData(self._top, self.data_address, bytes(self._data)), self._dynamic_tables)
        layout.add_segment(self._base, *self._contents(layout.earlier_contents()))
        for table in self._dynamic_tables:
            layout.replace_table(table)
        layout.add_symbols(self._symbols)
        return [*self._frame_edits, *layout.finish()]

    def dynamic_entries(self) -> list[tuple[int, int]]:
        """Return the (tag, value) pairs of the dynamic section, with the new addresses of any tables that moved."""
        tags = TABLE_TAGS.values()
        return [
            (tag, self._header_space.moved(value) if tag in tags else value) for tag, value in read_dynamic(self._elf)
        ]

    def _follow_moved_tables(self, others: list[Edit]) -> Iterator[Edit]:
        """Yield the edits that point the dynamic section at moved tables, unless one of `others` rewrites it whole."""
        elf = self._elf
        start = next((segment.address for segment in elf.segments if segment.type == headers.PT_DYNAMIC), 0)
        if any(edit.address == start for edit in others):
            return
        for index, (_, value) in enumerate(self.dynamic_entries()):
            address = start + (2 * index + 1) * elf.pointer_size
            old, new = elf.read(address, elf.pointer_size), value.to_bytes(elf.pointer_size, "little")
            if old != new:
                yield Edit("dynamic section", address, elf.offset_of(address), old, new, "as it was", "moved")

    def _repeat_in_copies(self, edits: list[Edit]) -> None:
        """Apply the edits of any table that has grown to its copy as well."""
        for table in self._dynamic_tables:
            if table.earlier is not None and table.kept:
                start = self._elf.offset_of(table.earlier)
                for edit in edits:
                    if 0 <= edit.offset - start <= table.kept - len(edit.new):
                        self.rewrite_code(table.address + edit.offset - start, edit.new)

    def _code_ranges(self) -> list[tuple[int, int]]:
        """Return the ranges of added code, without the tables among it and the padding before those."""
        tables = self._dynamic_tables
        ends = {table.address + table.size for table in tables}
        parts = around(self._start, self.next_address(1), tables)
        return [
            (start, end)
            for start, end in parts
            if start not in ends or any(self._code[start - self._start : end - self._start])
        ]

    def _contents(self, earlier: bytes) -> tuple[list[bytes | bytearray], list[AddedSection]]:
        """Return the bytes of the whole added segment in parts, and the sections that are new in it."""
        elf, base = self._elf, self._base
        start = earlier or bytes(added.HEADER_SIZE) + self._header_space.evicted
        head = bytearray(start[: self._start - base].ljust(self._start - base, b"\0"))
        tail = bytearray()
        tables: list[bytes] = []  # for unwinding; they come last

        def size() -> int:
            return len(head) + len(self._code) + len(tail) + sum(map(len, tables))

        def aligned(align: int) -> int:
            tail.extend(bytes(-size() % align))
            return size()

        pieces = [] if earlier else [AddedSection(".markpatch.header", 0, base, added.HEADER_SIZE)]
        code = self._code_ranges()
        pieces += [AddedSection(".markpatch.text", headers.SHF_EXECINSTR, start, end - start) for start, end in code]
        ranges = elf.added_ranges + code
        ranges_at = aligned(8)
        tail += b"".join(added.RANGE.pack(start - base, end - base) for start, end in ranges)
        last_note = elf.added_header.last_note if elf.added_header else 0
        for owner, kind, make in self._notes:
            name = owner.ljust(round_up(len(owner) + 1, 4), b"\0")
            at = size()
            contents = make(base + at + added.NOTE_LINK.size + len(name))
            tail += added.NOTE_LINK.pack(last_note, len(owner) + 1, len(contents), kind) + name + contents
            last_note = at
            aligned(4)
        index = self._index_rows(base + size())
        tail += index.entries if index else b""
        inherited = InheritedFrames(elf, base + size(), self._frames.for_debuggers())
        tail += inherited.contents
        pieces.append(AddedSection(".markpatch.rodata", 0, base + ranges_at, aligned(4) - ranges_at))
        if index:
            at, table = base + size(), index.after_own(base + size())
            pieces.append(AddedSection(INDEX_SECTION, 0, at, len(table)))
            tail += table
            self._frame_edits = move_index_bounds(elf, index.own_table, range(at, at + len(table)))
        if self._frames or self._rewrites_frames:
            for section, data in self._unwind_tables(base + aligned(8), inherited):
                pieces.append(AddedSection(section, 0, base + size(), len(data)))
                tables.append(data)
        self._check_reach(base + size())
        head[: added.HEADER_SIZE] = added.pack_header(last_note, ranges_at, len(ranges))
        return [head, self._code, tail, *tables], pieces

    def _index_rows(self, address: int) -> IndexWriter | None:
        """Describe the added code for the architecture's own unwind index, if the file has one."""
        index = self._elf.architecture.unwind_index
        if not (index and self._frames and self._elf.segment_of_type(index.segment_type)):
            return None
        from markpatch.targets.unwind.index import IndexWriter

        writer = IndexWriter(self._elf.architecture, self._elf, address)
        for frame in self._frames.each():
            writer.add(frame)
        writer.add_compiled(self._frames.compiled_rows)
        for relay in self._relays:
            writer.add_relay(relay)
        return writer

    def _unwind_tables(self, address: int, inherited: InheritedFrames) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the contents of the new .eh_frame, and then of the new .eh_frame_hdr if there is one."""
        outline = None if self._relays else own_outline(self._elf)
        if outline is None or self._table is None:
            yield from self._rebuilt_unwind_tables(address, inherited)
            return
        section = FrameSection(address + len(outline.addresses))
        rows = [
            row for row in section.add_rules(self._frames, self._elf.pointer_size) if row[0] not in inherited.starts
        ]
        contents, moved = b"".join([outline.copy_for(address), section.contents()]), outline.addresses
        del section  # It takes megabytes for thousands of stubs.
        yield FRAMES_SECTION, contents
        yield TABLE_SECTION, self._table.pack_copy(address + len(contents), moved, address, [*inherited.rows, *rows])

    def _rebuilt_unwind_tables(self, address: int, inherited: InheritedFrames) -> Iterator[tuple[str, bytes]]:
        """Do as `_unwind_tables`, entry by entry, which lets an entry grow for a relay and needs no search table."""
        is_copied = self._own_frames is not None
        if not is_copied and self._elf.sections:
            self.notices.append(f"{self._elf.path}: its .eh_frame cannot be copied, so debuggers stop at added code")
        section = FrameSection(address)
        own_frames, relays_in_gaps = with_relays(self._elf, self._own_frames or [], self._relays)
        copies = section.add(own_frames)
        rows = [(code, copies.get(fde, fde)) for code, fde in self._table.rows] if self._table else []
        rows += inherited.rows
        frames = AddedFrames([*self._frames.single, *relays_in_gaps], self._frames.series, self._frames.compiled)
        new_rows = section.add_rules(frames, self._elf.pointer_size)
        rows += [row for row in new_rows if row[0] not in inherited.starts]
        contents = section.contents()
        yield FRAMES_SECTION if is_copied else OWN_FRAMES_SECTION, contents
        if self._table:
            table = SearchTable(address if is_copied else self._table.eh_frame, rows)
            yield TABLE_SECTION if is_copied else OWN_TABLE_SECTION, table.pack(address + len(contents))
        elif not self._elf.architecture.unwind_index:
            pairs = zip(self._own_frames or (), own_frames, strict=True)
            changed = {new.frame.start for old, new in pairs if new.frame and new is not old}
            self._frame_edits = lead_into_copy(self._elf, own_frames, copies, changed)
            if not self._frame_edits and not self._elf.sections:
                self.notices.append(f"{self._elf.path}: has no .eh_frame_hdr, so its own backtraces stop at added code")
