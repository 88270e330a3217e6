"""Writes symbols for added code, so that debuggers and profilers can name it."""

from collections.abc import Sequence
from typing import NamedTuple

from markpatch.elf.file import STRIPPED_MARK, ElfFile
from markpatch.elf.headers import SHF_EXECINSTR, Section
from markpatch.elf.symbols import ENTRY, GLOBAL, STT_FILE, STT_FUNC, pack_symbol

_SHN_ABS = 0xFFF1


class AddedSymbol(NamedTuple):
    """A function in the added code."""

    name: str
    pointer: int  # with its mode bit
    size: int


class SymbolSections(NamedTuple):
    """The contents of a symbol table and of its string table."""

    entries: bytes
    names: bytes
    local_count: int


def table_for_stripped(elf: ElfFile, dynamic: SymbolSections) -> SymbolSections:
    """Return a new .symtab for a stripped file.

    A tool that finds a .symtab may look no further, so the table has the dynamic symbols too.
    """
    size, names = ENTRY[elf.pointer_size].size, dynamic.names or b"\0"
    mark = pack_symbol(elf.pointer_size, len(names), STT_FILE, _SHN_ABS, 0, 0)
    entries = bytes(size) + mark + dynamic.entries[dynamic.local_count * size :]
    return SymbolSections(entries, names + STRIPPED_MARK.encode() + b"\0", 2)


def with_symbols(
    table: SymbolSections, symbols: Sequence[AddedSymbol], sections: Sequence[Section], pointer_size: int
) -> SymbolSections:
    """Return a symbol table with more symbols. They are global, so they go at the end and change no index."""
    entries, names = bytearray(table.entries), bytearray(table.names)
    code = [(index, section) for index, section in enumerate(sections) if section.flags & SHF_EXECINSTR]
    for symbol in symbols:
        home = next(index for index, section in reversed(code) if 0 <= symbol.pointer - section.address < section.size)
        entries += pack_symbol(pointer_size, len(names), GLOBAL | STT_FUNC, home, symbol.pointer, symbol.size)
        names += symbol.name.encode() + b"\0"
    return SymbolSections(bytes(entries), bytes(names), table.local_count)
