"""Object files, laid out and relocated just enough to be read like a linked file."""

import bisect
import functools
import struct
from collections.abc import Iterator

from markpatch.elf import headers
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.headers import Section, Segment
from markpatch.elf.image import Note, parse_notes
from markpatch.elf.relocations import RelocationTable
from markpatch.elf.symbols import SymbolTable
from markpatch.model import Import, Pointer

_FIRST_ADDRESS = 0x1000


class ObjectFile(ElfFile):
    """Each section gets a made-up address and a segment of its own."""

    def __init__(self, path: str, data: Contents) -> None:
        super().__init__(path, data)
        self.segments = []
        self._placed: list[int] = []
        self._linked: dict[int, bytes] = {}
        self._imports: dict[int, Import] = {}
        address = _FIRST_ADDRESS
        for index, section in enumerate(self.sections):
            if section.flags & headers.SHF_ALLOC:
                self.sections[index] = section._replace(address=address)
                self.segments.append(_segment_for(self.sections[index]))
                self._placed.append(index)
                address += section.size + 16 & ~15
        self._starts = [segment.address for segment in self.segments]

    def segment_at(self, address: int) -> Segment | None:
        position = bisect.bisect(self._starts, address) - 1
        return self.segments[position] if position >= 0 and address < self.segments[position].end else None

    def is_code(self, address: int, size: int = 1) -> bool:
        return self.holds(address, size, headers.PF_X)

    def public_address(self, address: int) -> int:
        segment = self.segment_at(address)
        return address - segment.address if segment else 0

    def read(self, address: int, size: int) -> bytes:
        self.offset_of(address, size)
        position = bisect.bisect(self._starts, address) - 1
        start = address - self._starts[position]
        return self._link(self._placed[position])[start : start + size]

    def pointer(self, address: int) -> Pointer:
        value = self.word_at(address)
        return self._imports.get(address, value)

    def loaded_notes(self) -> Iterator[Note]:
        for index in self._placed:
            section = self.sections[index]
            if section.type == headers.SHT_NOTE:
                yield from parse_notes(self._link(index), section.address)

    def section_notes(self, name: str) -> Iterator[Note]:
        for index, section in enumerate(self.sections):
            if section.name == name:
                yield from parse_notes(self._link(index), section.offset)

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        return self._symbol_section(headers.SHT_SYMTAB, self._locate) or SymbolTable(self.architecture)

    @functools.cached_property
    def _large_indexes(self) -> bytes:
        return b"".join(self.contents(s) for s in self.sections if s.type == headers.SHT_SYMTAB_SHNDX)

    def _locate(self, index: int, section: int, value: int) -> int:
        if section == headers.SHN_XINDEX:
            section = int.from_bytes(self._large_indexes[index * 4 : index * 4 + 4], "little")
        elif section >= headers.SHN_LORESERVE:
            return value
        return value + self.sections[section].address if section < len(self.sections) else value

    @functools.cached_property
    def _relocation_sections(self) -> dict[int, Section]:
        return {s.info: s for s in self.sections if s.type in (headers.SHT_REL, headers.SHT_RELA)}

    def _link(self, index: int) -> bytes:
        """A section's bytes, with its pointers and 32-bit offsets filled in."""
        if index in self._linked:
            return self._linked[index]
        section = self.sections[index]
        data = bytearray(self.contents(section))
        if source := self._relocation_sections.get(index):
            table = RelocationTable(self.contents(source), 0, self.word, source.type == headers.SHT_RELA)
            for at, kind, number, addend, _ in table:
                relative = kind in self.architecture.offset_relocations
                if not relative and kind != self.architecture.relocations.absolute:
                    continue
                size = 4 if relative else self.word
                if at + size > len(data) or number >= len(self.symbols):
                    raise self.corrupt(f"a relocation in {source.name} is out of range")
                symbol = self.symbols[number]
                if not symbol.is_defined:
                    self._imports[section.address + at] = Import(symbol.name)
                value = symbol.value + (struct.unpack_from("<i", data, at)[0] if addend is None else addend)
                value -= section.address + at if relative else 0
                data[at : at + size] = (value % (1 << 8 * size)).to_bytes(size, "little")
        self._linked[index] = bytes(data)
        return self._linked[index]


def _segment_for(section: Section) -> Segment:
    flags = headers.PF_R
    flags |= headers.PF_W if section.flags & headers.SHF_WRITE else 0
    flags |= headers.PF_X if section.flags & headers.SHF_EXECINSTR else 0
    file_size = 0 if section.type == headers.SHT_NOBITS else section.size
    return Segment(headers.PT_LOAD, flags, section.offset, section.address, 0, file_size, section.size, 1)
