"""Lays out the added bytes in a linked file, and writes the headers that describe them.

They follow the last loaded byte, and what is not loaded moves up. At the end of the file they would break qemu 7.2,
which takes the lowest (address - offset) of any segment for the image's base.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import cast

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Section, Segment
from markpatch.elf.symbols import ENTRY
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.targets.file.header_table import HeaderSpace
from markpatch.targets.file.symbols import AddedSymbols, SymbolSections, table_for_stripped, with_symbols

DATA_SECTION = ".markpatch.data"
# A copy of the file's unwind entries takes the usual names. Added entries alone take the others.
FRAMES_SECTION, TABLE_SECTION = ".eh_frame", ".eh_frame_hdr"
OWN_FRAMES_SECTION, OWN_TABLE_SECTION = ".markpatch.eh_frame", ".markpatch.eh_frame_hdr"
INDEX_SECTION = ".markpatch.unwind_index"
RETIRED_PREFIX = ".markpatch.old"
_LARGEST_ALIGNMENT = 1 << 16
# The dynamic linker's tables that a copy can replace: the name, the type of the linked table, and
# the size of an entry with 4-byte and 8-byte words.
DYNAMIC_TABLES = {
    headers.SHT_DYNAMIC: (".dynamic", headers.SHT_STRTAB, {4: 8, 8: 16}),
    headers.SHT_STRTAB: (".dynstr", None, {4: 0, 8: 0}),
    headers.SHT_DYNSYM: (".dynsym", headers.SHT_STRTAB, {4: 16, 8: 24}),
    headers.SHT_GNU_VERSYM: (".gnu.version", headers.SHT_DYNSYM, {4: 2, 8: 2}),
    headers.SHT_GNU_VERNEED: (".gnu.version_r", headers.SHT_STRTAB, {4: 0, 8: 0}),
    headers.SHT_RELA: (".rela.dyn", headers.SHT_DYNSYM, {4: 12, 8: 24}),
    headers.SHT_REL: (".rel.dyn", headers.SHT_DYNSYM, {4: 8, 8: 16}),
}


class AddedSection(NamedTuple):
    """A section header to create over some added bytes. GNU strip drops the bytes that no section covers."""

    name: str
    flags: int
    address: int
    size: int


class DynamicTable(NamedTuple):
    """A table of the dynamic linker's that replaces an earlier one."""

    type: int  # of its section
    address: int
    size: int
    earlier: int | None  # the address of the table that it replaces
    kept: int  # how many of its first bytes are those of the earlier one
    entries: int = 0  # how many it has, if its section's header must give that


class AddedData(NamedTuple):
    """Data that goes after the .bss of a writable segment."""

    segment: Segment
    address: int
    data: bytes


def around(start: int, end: int, tables: Iterable[DynamicTable]) -> list[tuple[int, int]]:
    """Return the parts of a range that none of the tables occupies."""
    parts = []
    for table in sorted(tables, key=lambda table: table.address):
        if start <= table.address < end:
            parts.append((start, table.address))
            start = table.address + table.size
    return [(first, last) for first, last in [*parts, (start, end)] if first < last]


def round_up(value: int, align: int) -> int:
    """Round a value up to a multiple of `align`."""
    return value + -value % align


def own_loads(elf: ElfFile) -> list[Segment]:
    """Return the PT_LOAD segments that the linker made, without markpatch's."""
    return [load for load in elf.loads if not elf.added_header or load != elf.added_header.segment]


def loaded_end(elf: ElfFile) -> int:
    """Return the file offset after the last byte that the linker's segments load. All that follows may move."""
    return max((load.offset + load.file_size for load in own_loads(elf) if load.file_size), default=0)


def appended_size(elf: ElfFile) -> int:
    """Return how many bytes follow all that a file's headers describe, or 0 if those are only zeros."""
    header = elf.header
    ends = [header.phoff + header.phnum * header.phentsize, header.shoff + len(elf.sections) * header.shentsize]
    ends += [segment.offset + segment.file_size for segment in elf.segments]
    ends += [section.offset + section.size for section in elf.sections if section.type not in (0, headers.SHT_NOBITS)]
    appended = elf.data[max(ends) :]
    return len(appended) if appended.strip(b"\0") else 0


def check_nothing_appended(elf: ElfFile) -> None:
    """Raise RefusedError if a file has data appended to it.

    A program may find such data from the file's end or by its offset, and adding code breaks one of the two.
    """
    if size := appended_size(elf):
        raise RefusedError(
            f"{elf.path}: has {size} bytes of data appended, which added code would move; "
            "patch the file before the data is appended"
        )


class FileLayout:
    """Rebuilds a file from `loaded_end` on, together with its program and section headers."""

    def __init__(self, elf: ElfFile, space: HeaderSpace, others: Iterable[Edit]) -> None:
        self._elf = elf
        self._header_space = space
        self._segments = list(space.segments)
        self._sections = list(elf.sections)
        self._loaded_end = loaded_end(elf)
        if elf.header.phoff + elf.header.phnum * elf.header.phentsize > self._loaded_end:
            raise RefusedError(f"{elf.path}: its program headers are not loaded, so code cannot be added")
        self._old = bytearray(elf.data[self._loaded_end :])
        self._new: list[bytes | bytearray] = []  # what is to follow the loaded bytes, in parts
        self._end = self._loaded_end  # the offset after those
        self._edits: list[Edit] = []
        self._replaced: dict[int, bytes] = {}  # the new contents of sections that are not loaded, by index
        for edit in others:
            at = edit.offset - self._loaded_end
            if at + len(edit.new) <= 0:
                self._edits.append(edit)
            elif at >= 0 and len(edit.old) == len(edit.new) and self._old[at : at + len(edit.old)] == edit.old:
                self._old[at : at + len(edit.old)] = edit.new
            else:
                raise RefusedError(f"{elf.path}: the bytes at offset {edit.offset:#x} are not those expected")
        self._grow_code_sections()

    def _grow_code_sections(self) -> None:
        """Grow each section of code over the bytes that a patch has used after it, which `strip` would drop."""
        for index, section in enumerate(self._sections):
            if section.flags & headers.SHF_EXECINSTR:
                end = section.offset + section.size
                ends = (edit.offset + len(edit.new) for edit in self._edits if section.offset <= edit.offset < end)
                self._sections[index] = section._replace(size=max([end, *ends]) - section.offset)

    def earlier_contents(self) -> bytes:
        """Return the contents of the file's added segment, if an earlier run made one."""
        if self._elf.added_header is None:
            return b""
        segment = self._elf.added_header.segment
        if segment.offset < self._loaded_end:
            raise RefusedError(f"{self._elf.path}: another tool has put a segment after markpatch's")
        return bytes(self._old[segment.offset - self._loaded_end :][: segment.file_size])

    def _append(self, data: bytes | bytearray, align: int = 1, remainder: int = 0) -> int:
        """Append bytes at an offset that is `remainder` modulo `align`, and return that offset."""
        padding = bytes((remainder - self._end) % align)
        self._new += padding, data
        self._end += len(padding) + len(data)
        return self._end - len(data)

    def _add_section(self, piece: AddedSection, segment: Segment) -> None:
        """Add a section header for part of a segment. A new copy of an unwind table takes the name of the old one."""
        offset = segment.offset + piece.address - segment.address
        flags, align = headers.SHF_ALLOC | piece.flags, 4 if piece.address % 4 == 0 else 1
        new = Section(0, headers.SHT_PROGBITS, flags, piece.address, offset, piece.size, 0, 0, align, 0, piece.name)
        if not self._sections or not piece.size:
            return
        for index, old in enumerate(self._sections):
            if old.name != piece.name or piece.name not in (FRAMES_SECTION, TABLE_SECTION):
                continue
            if old.address >= segment.address:  # an earlier copy
                self._sections[index] = new._replace(name_offset=old.name_offset)
                return
            self._sections[index] = old._replace(name=RETIRED_PREFIX + old.name, type=headers.SHT_PROGBITS)
        self._sections.append(new)

    def add_data(self, growth: AddedData, tables: Iterable[DynamicTable]) -> None:
        """Extend a writable segment with added data. Its .bss then has to be stored in the file."""
        old = growth.segment
        added = bytes(growth.address - old.address - old.file_size) + growth.data
        if old.file_size:
            offset = self._append(added) - old.file_size
        else:
            offset = self._append(added, max(old.align, self._elf.architecture.largest_page), old.address)
        size = old.file_size + len(added)
        new = self._segments[self._segments.index(old)] = old._replace(offset=offset, file_size=size, size=size)
        for index, section in enumerate(self._sections):
            is_bss = section.type == headers.SHT_NOBITS and not section.flags & headers.SHF_TLS
            is_taken_in = not section.size and section.address > old.end
            is_inside = section.flags & headers.SHF_ALLOC and old.address <= section.address <= growth.address
            if is_inside and (is_bss or is_taken_in):
                kind = headers.SHT_PROGBITS if is_bss else section.type
                self._sections[index] = section._replace(type=kind, offset=offset + section.address - old.address)
        for start, end in around(growth.address, growth.address + len(growth.data), tables):
            self._add_section(AddedSection(DATA_SECTION, headers.SHF_WRITE, start, end - start), new)

    def add_segment(self, address: int, parts: Sequence[bytes | bytearray], pieces: list[AddedSection]) -> None:
        """Add the executable segment, whose bytes come in parts, with a section header for each piece."""
        page, size = self._elf.architecture.largest_page, sum(map(len, parts))
        offset = self._append(b"", page, address)
        for part in parts:
            self._append(part)
        new = Segment(headers.PT_LOAD, headers.PF_R | headers.PF_X, offset, address, address, size, size, page)
        last = max(index for index, segment in enumerate(self._segments) if segment.type == headers.PT_LOAD)
        self._segments.insert(last + 1, new)
        for index, section in enumerate(self._sections):
            if section.flags & headers.SHF_ALLOC and address <= section.address < new.end:
                self._sections[index] = section._replace(offset=offset + section.address - address)
        for piece in pieces:
            self._add_section(piece, new)
        own_index = self._elf.architecture.unwind_index
        types = dict.fromkeys([TABLE_SECTION, OWN_TABLE_SECTION], headers.PT_GNU_EH_FRAME)
        types |= {INDEX_SECTION: own_index.segment_type} if own_index else {}
        tables = {types[piece.name]: piece for piece in pieces if piece.name in types}
        for index, segment in enumerate(self._segments):
            if table := tables.get(segment.type):
                at = table.address
                segment = segment._replace(address=at, physical=at, file_size=table.size, size=table.size)
            if segment.file_size and address <= segment.address < new.end:
                self._segments[index] = segment._replace(offset=offset + segment.address - address)

    def _load_at(self, address: int) -> Segment:
        loads = (segment for segment in self._segments if segment.type == headers.PT_LOAD)
        return next(load for load in loads if load.address <= address < load.end)

    def replace_table(self, table: DynamicTable) -> None:
        """Point the headers at a table in the added bytes."""
        at = table.address
        load = self._load_at(at)
        offset = load.offset + at - load.address
        for index, segment in enumerate(self._segments):
            if (segment.type, table.type) == (headers.PT_DYNAMIC, headers.SHT_DYNAMIC):
                self._segments[index] = segment._replace(
                    flags=load.flags, offset=offset, address=at, physical=at, file_size=table.size, size=table.size
                )
        if self._sections:
            self._replace_section(table, offset, headers.SHF_WRITE if load.flags & headers.PF_W else 0)

    def _replace_section(self, table: DynamicTable, offset: int, flags: int) -> None:
        """Add a section for a copied table, which takes its name and its type from the old section."""
        sections, pointer_size = self._sections, self._elf.pointer_size
        name, linked, entry_sizes = DYNAMIC_TABLES[table.type]
        loaded = [(index, section) for index, section in enumerate(sections) if section.flags & headers.SHF_ALLOC]
        link, info = next((index for index, section in loaded if section.type == linked), 0), table.entries
        for index, old in loaded:
            is_copied = table.kept or table.type in (headers.SHT_DYNAMIC, headers.SHT_GNU_VERNEED) or not old.size
            if is_copied and (old.type, old.address) == (table.type, table.earlier):
                info = old.info if table.type == headers.SHT_DYNSYM else info
                self._retire(index, len(sections))
        place = table.address, offset, table.size
        sections.append(
            Section(
                0,
                table.type,
                headers.SHF_ALLOC | flags,
                *place,
                link,
                info,
                pointer_size,
                entry_sizes[pointer_size],
                name,
            )
        )

    def add_symbols(self, symbols: AddedSymbols) -> None:
        """Add symbols for the added code. This must come after all sections are added.

        A file gets none if it has no section headers, or too many for a symbol to name.
        """
        elf, sections = self._elf, self._sections
        if not symbols or not 0 < len(sections) < headers.SHN_LORESERVE - 2:
            return
        index = self._index_of(headers.SHT_SYMTAB)
        if index is None:
            dynamic = self._index_of(headers.SHT_DYNSYM, elf.sections)
            table = table_for_stripped(elf, SymbolSections(b"", b"", 0) if dynamic is None else self._symbols(dynamic))
            index, size = len(sections), ENTRY[elf.pointer_size].size
            sections.append(Section(0, headers.SHT_SYMTAB, 0, 0, 0, 0, index + 1, 2, elf.pointer_size, size, ".symtab"))
            sections.append(Section(0, headers.SHT_STRTAB, 0, 0, 0, 0, 0, 0, 1, 0, ".strtab"))
        else:
            table = self._symbols(index)
        table = with_symbols(table, symbols, sections, elf.pointer_size)
        self._replaced |= {index: table.entries, sections[index].link: table.names}

    def _index_of(self, kind: int, sections: Sequence[Section] | None = None) -> int | None:
        return next((index for index, section in enumerate(sections or self._sections) if section.type == kind), None)

    def _symbols(self, index: int) -> SymbolSections:
        section = self._elf.sections[index]
        return SymbolSections(self._contents(index), self._contents(section.link), section.info)

    def _contents(self, index: int) -> bytes:
        """Return the contents of one of the file's own sections, with the changes so far."""
        if index in self._replaced:
            return self._replaced[index]
        section = self._elf.sections[index]
        if section.offset >= self._loaded_end:
            size = 0 if section.type == headers.SHT_NOBITS else section.size
            return bytes(self._old[section.offset - self._loaded_end : section.offset - self._loaded_end + size])
        data = bytearray(self._elf.contents(section))
        for edit in self._edits:
            if 0 <= (at := edit.offset - section.offset) <= len(data) - len(edit.new):
                data[at : at + len(edit.new)] = edit.new
        return bytes(data)

    def _move_unloaded(self) -> None:
        """Put the sections that are not loaded after the added bytes."""
        for index, section in enumerate(self._sections):
            is_in_the_way = (
                section.type and not section.flags & headers.SHF_ALLOC and section.offset >= self._loaded_end
            )
            if is_in_the_way or index in self._replaced:
                data = self._contents(index)
                size = section.size if section.type == headers.SHT_NOBITS else len(data)
                offset = self._append(data, min(max(section.align, 1), _LARGEST_ALIGNMENT))
                self._sections[index] = section._replace(offset=offset, size=size)

    def _follow_moves(self) -> None:
        """Update the headers of the sections that moved out of the way of the program header table.

        patchelf takes the first sections to be in order of address, and overwrites any that it misses that way. So a
        section that leaves the first page gets a new header at the end, and its old header stays in place, empty.
        """
        sections, header = self._sections, self._elf.header
        free = header.phoff + len(self._segments) * header.phentsize  # the offset after what is in place so far
        for index, section in list(enumerate(sections)):
            address = self._header_space.moved(section.address)
            if not section.flags & headers.SHF_ALLOC or not section.size or address == section.address:
                continue
            load = self._load_at(address)
            moved = sections[index]._replace(address=address, offset=load.offset + address - load.address)
            if load == self._load_at(section.address):
                sections[index], free = moved, moved.offset + moved.size
                continue
            if moved.name.startswith(RETIRED_PREFIX):  # patchelf 0.18 aborts if the old header has the same name.
                moved = moved._replace(name=moved.name + ".moved")
            sections.append(moved)
            self._retire(index, len(sections) - 1)
            at = section.address + free - section.offset
            sections[index] = sections[index]._replace(address=at, offset=free, size=0, align=1)

    def _retire(self, index: int, successor: int) -> None:
        """Hide a section that has been replaced, and point links to it at its successor.

        Tools find a section by its name or its type, so it loses both.
        """
        sections, old = self._sections, self._sections[index]
        name = RETIRED_PREFIX + old.name.removeprefix(RETIRED_PREFIX)
        sections[index] = old._replace(name=name, type=headers.SHT_PROGBITS, link=0, info=0, entry_size=0)
        sections[:] = [
            other._replace(link=successor) if other.type and other.link == index else other for other in sections
        ]

    def _unlink_symbol_table(self) -> None:
        """Clear the links from loaded relocation sections to .symtab.

        GNU ld links a static file's .rela.plt to .symtab, which it does not use; llvm-strip rejects that.
        """
        tables = {index for index, section in enumerate(self._sections) if section.type == headers.SHT_SYMTAB}
        for index, section in enumerate(self._sections):
            is_relocations = section.type in (headers.SHT_REL, headers.SHT_RELA)
            if is_relocations and section.flags & headers.SHF_ALLOC and section.link in tables:
                self._sections[index] = section._replace(link=0)

    def _name_sections(self) -> None:
        """Add the names of new and renamed sections to the table of section names."""
        elf, sections = self._elf, self._sections
        if not sections:
            return
        names_index = sections[0].link if elf.header.shstrndx == headers.SHN_XINDEX else elf.header.shstrndx
        if not names_index:
            return
        names = self._contents(names_index)
        for index, section in enumerate(sections):
            if index >= len(elf.sections) or section.name != elf.sections[index].name:
                name = section.name.encode() + b"\0"
                names += b"" if name in names else name
                sections[index] = section._replace(name_offset=names.index(name))
        self._replaced[names_index] = names

    def _write_section_headers(self) -> headers.Header:
        """Append the section header table, and return an ELF header that points to it."""
        elf, sections = self._elf, self._sections
        if not sections:
            return elf.header
        many = len(sections) >= headers.SHN_LORESERVE
        sections[0] = sections[0]._replace(size=len(sections) if many else 0)
        table = b"".join(headers.SECTION[elf.pointer_size].pack(*section[:-1]) for section in sections)
        return elf.header._replace(shoff=self._append(table, 8), shnum=0 if many else len(sections))

    def finish(self) -> list[Edit]:
        """Return all the edits of the file, including those that were given to the constructor."""
        elf = self._elf
        self._follow_moves()
        self._name_sections()
        self._move_unloaded()
        self._unlink_symbol_table()
        header = headers.HEADER[elf.pointer_size].pack(
            *self._write_section_headers()._replace(phnum=len(self._segments))
        )
        table = b"".join(headers.pack_segment(segment, elf.pointer_size) for segment in self._segments)
        table += self._header_space.shifted
        self._append(bytes(max(len(elf.data) - self._end, 0)))
        parts = [("ELF header", 0, header), ("program headers", elf.header.phoff, table)]
        offsets = itertools.accumulate(map(len, self._new), initial=self._loaded_end)
        for offset, new in zip(offsets, self._new, strict=False):
            if new:  # These edits are only written, for which a bytearray does as well as bytes.
                parts.append(("file end", offset, cast(bytes, new)))
        return self._edits + [
            Edit(subject, None, offset, elf.data[offset : offset + len(new)], new, "as it was", "extended")
            for subject, offset, new in parts
        ]
