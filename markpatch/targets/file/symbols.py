"""Writes symbols for added code, so that debuggers and profilers can name it."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import STRIPPED_MARK, ElfFile
from markpatch.elf.headers import SHF_EXECINSTR, Section
from markpatch.elf.symbols import ENTRY, GLOBAL, STT_FILE, STT_FUNC, pack_symbol, pack_symbols

_SHN_ABS = 0xFFF1


class AddedSymbols:
    """The functions in some added code. There can be so many that they are kept by column."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self.pointers: list[int] = []  # with their mode bits
        self._sizes: list[int] = []

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[tuple[str, int, int]]:
        return zip(self._names, self.pointers, self._sizes, strict=True)

    def extend(self, names: Iterable[str], pointers: Iterable[int], sizes: Iterable[int]) -> None:
        """Add some functions."""
        self._names += names
        self.pointers += pointers
        self._sizes += sizes

    def pack(self, pointer_size: int, names_at: int, sections: Iterable[int], bias: int = 0) -> tuple[bytes, bytes]:
        """Return their entries for a symbol table, and their names for the offset `names_at` of its string table.

        `sections` gives the index of each one's section.
        """
        names = "\0".join([*self._names, ""]).encode("utf-8", "surrogateescape")
        lengths = map(len, self._names) if names.isascii() else map(len, names.split(b"\0"))
        sizes = map(operator.add, lengths, itertools.repeat(1))
        offsets = itertools.accumulate(sizes, initial=names_at)
        values = [pointer + bias for pointer in self.pointers]
        return pack_symbols(pointer_size, offsets, GLOBAL | STT_FUNC, sections, values, self._sizes), names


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
    table: SymbolSections, symbols: AddedSymbols, sections: Sequence[Section], pointer_size: int
) -> SymbolSections:
    """Return a symbol table with more symbols. They are global, so they go at the end and change no index."""
    code = sorted((section.address, index) for index, section in enumerate(sections) if _has_code(section))
    starts = [address for address, _ in code]
    homes = [code[bisect.bisect(starts, pointer) - 1][1] for pointer in symbols.pointers]
    entries, names = symbols.pack(pointer_size, len(table.names), homes)
    return SymbolSections(table.entries + entries, table.names + names, table.local_count)


def _has_code(section: Section) -> bool:
    return bool(section.flags & SHF_EXECINSTR and section.size)
