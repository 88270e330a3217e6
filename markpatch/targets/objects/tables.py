"""Rewrites the relocation and symbol tables of a changed object file.

Local symbols must come before the others. So a new one changes the index of every global symbol, wherever that is
stored.
"""

import bisect
import io
import struct
from collections.abc import Iterable

from elftools.common.construct_utils import ULEB128

from markpatch.arch.cfi import uleb
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.headers import Section
from markpatch.elf.objects import ObjectFile
from markpatch.elf.relocations import Relocation, join_info, word_code
from markpatch.elf.symbols import ENTRY, GLOBAL, pack_symbol
from markpatch.errors import RefusedError
from markpatch.targets.objects.changes import ObjectChanges

SHT_LLVM_ADDRSIG = 0x6FFF4C03  # the indexes of the symbols whose addresses matter
_SHT_LLVM_CALL_GRAPH = 0x6FFF4C09  # it names its symbols by relocations


class NewSection(NamedTuple):
    """A section's new contents, with a header whose offset and size are not yet set."""

    header: Section
    contents: bytes


def new_sections(changes: ObjectChanges, elf: ObjectFile) -> list[NewSection]:
    """Return every section of the changed file. `elf` is the file with its data edits already applied."""
    stored = headers.read_sections(elf.path, elf.header, elf.bytes_at)
    sections = [NewSection(section, elf.contents(section) if section.type else b"") for section in stored]
    for index, contents in changes.contents.items():
        sections[index] = sections[index]._replace(contents=bytes(contents))
    writer = _TableWriter(changes, elf, sections)
    writer.write_relocations()
    writer.write_symbols()
    return sections


def packed_relocations(elf: ObjectFile, rows: Iterable[Relocation]) -> bytes:
    """Return the contents of a relocation table for a file. Raises RefusedError."""
    size, has_addends = elf.pointer_size, elf.architecture.linking.has_addends
    layout, entries = struct.Struct("<" + word_code(size) * 2 + word_code(size).lower() * has_addends), []
    for row in rows:
        fields = row.address, join_info(size, row.type, row.symbol), row.addend
        try:
            entries.append(layout.pack(*fields[: 2 + has_addends]))
        except struct.error:
            why = f"the relocation at {row.address:#x} is out of range"
            raise RefusedError(f"{elf.path}: cannot be rewritten: {why}; change the linked file") from None
    return b"".join(entries)


class _TableWriter:
    """Updates, in a list of sections, the relocation tables, the symbol table and all that refers to symbols."""

    def __init__(self, changes: ObjectChanges, elf: ObjectFile, sections: list[NewSection]) -> None:
        self._changes, self._elf, self._sections = changes, elf, sections
        self._symbols = next((n for n, section in enumerate(sections) if section.header.type == headers.SHT_SYMTAB), 0)
        self._first_global = sections[self._symbols].header.info
        self._has_addends = elf.architecture.linking.has_addends
        if not self._symbols or len(sections) + len(changes.relocations) >= headers.SHN_LORESERVE:
            raise self._refuse("it has no symbol table" if not self._symbols else "it has too many sections")

    def _refuse(self, why: str) -> RefusedError:
        return RefusedError(f"{self._elf.path}: cannot be rewritten: {why}; change the linked file")

    def _append(self, index: int, data: bytes) -> int:
        """Append bytes to a section, and return their offset in it."""
        old = self._sections[index]
        self._sections[index] = old._replace(contents=old.contents + data)
        return len(old.contents)

    def write_relocations(self) -> None:
        """Rewrite every relocation table with the new entries and symbol indexes, and without the dropped entries."""
        elf, changes = self._elf, self._changes
        with_new_entries = {index for index, new in changes.relocations.items() if new}
        for target in sorted(elf.relocation_sections.keys() | with_new_entries):
            sources = elf.relocation_sections.get(target, [])
            tables = {source: list(elf.relocation_table(source)) for source in sources} or {self._add_table(target): []}
            rows = next(iter(tables.values()))
            for relocation in changes.relocations.get(target, ()):
                offset = relocation.address - elf.sections[target].address
                addend = relocation.addend if self._has_addends else None
                new_row = Relocation(offset, relocation.type, relocation.symbol, addend, -1)
                bisect.insort(rows, new_row, key=lambda row: row.address)
            for source, rows in tables.items():
                self._write_table(source, [row for row in rows if row.entry not in changes.dropped])

    def _write_table(self, index: int, rows: list[Relocation]) -> None:
        header = self._sections[index].header
        if header.type != (headers.SHT_RELA if self._has_addends else headers.SHT_REL):
            raise self._refuse(f"{header.name} is not of the type that this architecture's relocations have")
        renumbered = (Relocation(*row[:2], self._changes.renumbered(row.symbol), *row[3:]) for row in rows)
        self._sections[index] = NewSection(header, packed_relocations(self._elf, renumbered))

    def _add_table(self, target: int) -> int:
        """Add a relocation section for a section that had none, and return its index."""
        index, pointer_size, owner = len(self._sections), self._elf.pointer_size, self._sections[target].header
        type, prefix = (headers.SHT_RELA, ".rela") if self._has_addends else (headers.SHT_REL, ".rel")
        name = prefix + headers.text_at(self._sections[self._elf.header.shstrndx].contents, owner.name_offset)
        name_offset = self._append(self._elf.header.shstrndx, name.encode() + b"\0")
        flags, size = headers.SHF_INFO_LINK | owner.flags & headers.SHF_GROUP, pointer_size * (2 + self._has_addends)
        header = Section(name_offset, type, flags, 0, 0, 0, self._symbols, target, pointer_size, size, name)
        self._sections.append(NewSection(header, b""))
        for number, (other, contents) in enumerate(self._sections):
            if other.type == headers.SHT_GROUP and target in memoryview(contents[4 : len(contents) & ~3]).cast("I"):
                self._append(number, index.to_bytes(4, "little"))
        return index

    def write_symbols(self) -> None:
        """Add the new local and undefined symbols, and update the sections that hold symbol indexes."""
        changes, pointer_size = self._changes, self._elf.pointer_size
        header, old = self._sections[self._symbols]
        if not changes.symbols and not changes.imports:
            return
        if not 0 < header.link < len(self._sections):
            raise self._refuse("its symbols have no names")

        def name_of(name: str) -> int:
            return self._append(header.link, name.encode() + b"\0")

        added = [
            pack_symbol(pointer_size, name_of(symbol.name), symbol.type, symbol.section, symbol.offset, symbol.size)
            for symbol in changes.symbols
        ]
        imports = [
            pack_symbol(pointer_size, name_of(name), GLOBAL, headers.SHN_UNDEF, 0, 0) for name in changes.imports
        ]
        size, first = ENTRY[pointer_size].size, self._first_global
        kept = (old[n * size : (n + 1) * size] for n in range(first, len(old) // size) if n not in changes.replaced)
        contents = b"".join([old[: first * size], *added, *kept, *imports])
        self._sections[self._symbols] = NewSection(header._replace(info=self._first_global + len(added)), contents)
        for index, section in enumerate(self._sections):
            if section.header.link == self._symbols:
                self._sections[index] = self._with_new_numbers(section)

    def _with_new_numbers(self, section: NewSection) -> NewSection:
        """Return a section that refers to the symbol table, with its symbol indexes updated."""
        header = section.header
        if header.type == headers.SHT_GROUP:
            return section._replace(header=header._replace(info=self._changes.renumbered(header.info)))
        if header.type == SHT_LLVM_ADDRSIG:
            numbers = map(self._changes.renumbered, significant_symbols(section.contents))
            return section._replace(contents=b"".join(map(uleb, numbers)))
        if header.type not in (headers.SHT_REL, headers.SHT_RELA, _SHT_LLVM_CALL_GRAPH):
            raise self._refuse(f"its section {header.name} refers to symbols in a way that markpatch does not know")
        return section


def significant_symbols(contents: bytes) -> list[int]:
    """Return the symbol indexes in an LLVM address-significance table."""
    stream = io.BytesIO(contents)
    return [ULEB128("index").parse_stream(stream) for byte in contents if byte < 0x80]
