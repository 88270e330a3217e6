"""Merges an object of our own compiled C into a user's object file, where it replaces a function.

Our object may have any code, data and relocations. Its symbols become local, and its sections form a COMDAT group. The
replaced function's symbol moves into that group and stops being weak. So a linker prefers it to the weak copies in
other files, and keeps one copy if several files have been changed.
"""

import struct
from collections.abc import Sequence

from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Section
from markpatch.elf.objects import ObjectFile
from markpatch.elf.relocations import RelocationTable, join_info, word_code
from markpatch.elf.symbols import ENTRY, GLOBAL, STT_FUNC, Symbol, pack_symbol
from markpatch.errors import RefusedError
from markpatch.targets.objects.changes import NewSymbol, ObjectChanges
from markpatch.targets.objects.tables import NewSection, new_sections

_GRP_COMDAT, SHF_LINK_ORDER, _STV_HIDDEN = 1, 0x80, 2
_VISIBILITY_FIELD = {4: 13, 8: 5}  # the offset of st_other in a symbol, by pointer size
_FRAMES = ".eh_frame"  # As from a compiler, this is in no group. A linker drops the entries of discarded code.
_KEEP_THEIR_NAMES = (_FRAMES, ".init_array")
_ALIGNMENT = 16  # No section needs more in the file.


def with_function_replaced(elf: ObjectFile, name: str, ours: ElfFile, replacement: str) -> bytes:
    """Return an object file in which a function's name leads to the function `replacement` of `ours`."""
    merger = _Merger(elf, ours)
    merger.replace(elf.own_symbols.named(name), ours.symbols.named(replacement)[0])
    return with_sections_appended(elf, merger.sections)


class _Merger:
    """Makes the list of the merged file's sections: the user's, the group, our loaded ones, and their relocations."""

    def __init__(self, elf: ObjectFile, ours: ElfFile) -> None:
        self._elf, self._ours = elf, ours
        loaded = [
            index
            for index, section in enumerate(ours.sections)
            if section.flags & headers.SHF_ALLOC and section.type != headers.SHT_NOTE
        ]
        if elf.section_count + 1 + 2 * len(loaded) >= headers.SHN_LORESERVE:
            raise RefusedError(f"{elf.path}: cannot be rewritten: it has too many sections; change the linked file")
        self._group = elf.section_count
        self._section_numbers = {index: self._group + 1 + rank for rank, index in enumerate(loaded)}
        self._table = next(n for n, section in enumerate(elf.sections) if section.type == headers.SHT_SYMTAB)
        self._changes = ObjectChanges(elf)
        self._symbol_numbers = self._add_symbols()
        self.sections = new_sections(self._changes, elf)

    def replace(self, old: Sequence[Symbol], new: Symbol) -> None:
        """Add our sections, and give the `old` symbols the place of the `new` one."""
        # A local function has no copies to compete with, and its group would be discarded from under its callers.
        group_flags = 0 if any(symbol.is_local for symbol in old) else _GRP_COMDAT
        signature = self._symbol_numbers[new.position]
        self._add(".group", Section(0, headers.SHT_GROUP, 0, 0, 0, 0, self._table, signature, 4, 4), b"")
        for index in self._section_numbers:
            self._add_loaded(self._ours.sections[index])
        for section in self._ours.sections:
            if section.type in (headers.SHT_REL, headers.SHT_RELA) and section.info in self._section_numbers:
                self._add_relocations(section)
        added = range(self._group + 1, len(self.sections))
        members = [index for index in added if self.sections[index].header.flags & headers.SHF_GROUP]
        self._append(self._group, struct.pack(f"<{1 + len(members)}I", group_flags, *members))
        for symbol in old:
            self._move_symbol(symbol, new)

    def _add_symbols(self) -> dict[int, int]:
        """Add our symbols to the changes. Returns their indexes in the merged file, by their indexes in ours."""
        symbols = [self._ours.symbols[index] for index in range(1, len(self._ours.symbols))]
        numbers = {}
        for symbol in symbols:
            if section := self._section_numbers.get(symbol.section):
                numbers[symbol.position] = self._elf.sections[self._table].info + len(self._changes.symbols)
                self._changes.symbols.append(NewSymbol(symbol.name, section, symbol.value, symbol.size, symbol.type))
        used = {
            relocation.symbol
            for section in self._ours.sections
            if section.type in (headers.SHT_REL, headers.SHT_RELA)
            for relocation in self._relocations_in(section)
            if relocation.type
        }
        for symbol in symbols:
            if not symbol.is_defined and symbol.position in used:
                own = [other.position for other in self._elf.own_symbols.named(symbol.name) if not other.is_local]
                index = own[0] if own else self._changes.imported(symbol.name)
                numbers[symbol.position] = index + len(self._changes.symbols)
        return numbers

    def _relocations_in(self, section: Section) -> RelocationTable:
        contents = self._ours.contents(section)
        return RelocationTable(contents, 0, self._ours.pointer_size, section.type == headers.SHT_RELA)

    def _add_loaded(self, section: Section) -> None:
        name = section.name if section.name.startswith(_KEEP_THEIR_NAMES) else f"{section.name}.markpatch"
        flags = section.flags | (0 if name == _FRAMES else headers.SHF_GROUP)
        link = self._section_numbers[section.link] if flags & SHF_LINK_ORDER else 0
        contents = b"" if section.type == headers.SHT_NOBITS else self._ours.contents(section)
        self._add(name, section._replace(flags=flags, link=link), contents)

    def _add_relocations(self, section: Section) -> None:
        """Add one of our relocation tables. An entry of type 0 would only make a linker pull in an unwinder."""
        pointer_size, has_addends = self._elf.pointer_size, section.type == headers.SHT_RELA
        code, entries = word_code(pointer_size), []
        for relocation in self._relocations_in(section):
            if relocation.type:
                info = join_info(pointer_size, relocation.type, self._symbol_numbers[relocation.symbol])
                entries.append(struct.pack(f"<2{code}", relocation.address, info))
                entries.append(struct.pack(f"<{code.lower()}", relocation.addend) if has_addends else b"")
        target = self._section_numbers[section.info]
        owner = self.sections[target].header
        flags = headers.SHF_INFO_LINK | owner.flags & headers.SHF_GROUP
        name = (".rela" if has_addends else ".rel") + owner.name
        self._add(name, section._replace(flags=flags, link=self._table, info=target), b"".join(entries))

    def _add(self, name: str, header: Section, contents: bytes) -> None:
        name_offset = self._append(self._elf.header.shstrndx, name.encode() + b"\0")
        self.sections.append(NewSection(header._replace(name_offset=name_offset, name=name), contents))

    def _append(self, index: int, data: bytes) -> int:
        """Append bytes to a section, and return their offset in it."""
        old = self.sections[index]
        self.sections[index] = old._replace(contents=old.contents + data)
        return len(old.contents)

    def _move_symbol(self, old: Symbol, new: Symbol) -> None:
        """Give one of the user's symbols the place of one of ours. Unless it is local, it becomes strong and hidden."""
        pointer_size, table = self._elf.pointer_size, bytearray(self.sections[self._table].contents)
        start = (old.position + (0 if old.is_local else len(self._changes.symbols))) * ENTRY[pointer_size].size
        name = int.from_bytes(table[start : start + 4], "little")
        info, section = STT_FUNC | (0 if old.is_local else GLOBAL), self._section_numbers[new.section]
        entry = pack_symbol(pointer_size, name, info, section, new.value, new.size)
        table[start : start + len(entry)] = entry
        table[start + _VISIBILITY_FIELD[pointer_size]] = _STV_HIDDEN
        self.sections[self._table] = self.sections[self._table]._replace(contents=bytes(table))


def with_sections_appended(elf: ObjectFile, sections: list[NewSection]) -> bytes:
    """Return the file with these sections. A section keeps its place if it keeps its size, or else goes to the end."""
    data, table = bytearray(elf.data), bytearray()
    for index, (header, contents) in enumerate(sections):
        size = header.size if header.type in (0, headers.SHT_NOBITS) else len(contents)
        if index >= elf.section_count or size != header.size:
            data += bytes(-len(data) % _ALIGNMENT)
            header = header._replace(offset=len(data), size=size)
        data[header.offset : header.offset + len(contents)] = contents
        table += headers.SECTION[elf.pointer_size].pack(*header[:-1])
    data += bytes(-len(data) % _ALIGNMENT)
    file_header = headers.HEADER[elf.pointer_size].pack(*elf.header._replace(shoff=len(data), shnum=len(sections)))
    data[: len(file_header)] = file_header
    return bytes(data + table)
