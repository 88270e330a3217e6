"""Symbol tables. Entries become objects only when they are asked for."""

import bisect
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, count
from typing import NamedTuple

from markpatch.arch.interface import Architecture
from markpatch.elf.headers import TextBudget, text_at

STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_SECTION, STT_FILE, STT_TLS, STT_GNU_IFUNC = 0, 1, 2, 3, 4, 6, 10
GLOBAL = 1 << 4  # in a symbol's info, beside its type
_STB_WEAK = 2
ENTRY = {4: struct.Struct("<IIIBBH"), 8: struct.Struct("<IBBHQQ")}
SIZE_FIELD = {4: 8, 8: 16}
_IS_FILE = bytes(info == STT_FILE for info in range(256))
_IS_FUNCTION = bytes(info & 15 in (STT_FUNC, STT_GNU_IFUNC) for info in range(256))
_BLOCK_BITS = 14
_FEW_BLOCKS = 4

# (index, section, value) to an address: an object file's values count from their sections.
Locator = Callable[[int, int, int], int]


class Symbol(NamedTuple):
    """An ElfN_Sym, and its name."""

    name: str
    value: int  # with its mode bit
    size: int
    type: int
    is_local: bool
    section: int
    position: int  # in its table
    is_hidden: bool = False
    is_weak: bool = False

    @property
    def is_defined(self) -> bool:
        """Whether this file has it, as opposed to importing it."""
        return self.section != 0


class FunctionSymbol(NamedTuple):
    """The code that a function symbol covers."""

    name: str | None
    start: int
    end: int
    mode_bit: int


def pack_symbol(pointer_size: int, name: int, info: int, section: int, value: int, size: int) -> bytes:
    """An ElfN_Sym's bytes. `name` is an offset in the table of names."""
    fields = (name, info, 0, section, value, size) if pointer_size == 8 else (name, value, size, info, 0, section)
    return ENTRY[pointer_size].pack(*fields)


class SymbolTable:
    """A table that can be searched by name and by address without unpacking all of it."""

    def __init__(
        self,
        architecture: Architecture,
        entries: bytes = b"",
        names: bytes = b"",
        offset: int = 0,
        locate: Locator | None = None,
        path: str = "",
    ) -> None:
        self._architecture = architecture
        self._layout = ENTRY[architecture.pointer_size]
        self._entries = memoryview(entries)[: len(entries) - len(entries) % self._layout.size]
        self._names = names
        self._offset = offset
        self._locate = locate
        self._path = path
        self._functions: dict[int, FunctionSymbol] = {}
        self._sorted: dict[int, tuple[list[int], list[int]]] = {}
        self._by_prefix: dict[bytes, list[Symbol]] = {}

    def __len__(self) -> int:
        return len(self._entries) // self._layout.size

    def __getitem__(self, index: int) -> Symbol:
        if not 0 <= index < len(self):
            raise IndexError(index)
        row = self._layout.unpack_from(self._entries, index * self._layout.size)
        if self._architecture.pointer_size == 8:
            name, info, other, section, value, size = row
        else:
            name, value, size, info, other, section = row
        if self._locate:
            value = self._locate(index, section, value)
        is_hidden, is_weak = other & 3 in (1, 2), info >> 4 == _STB_WEAK
        return Symbol(text_at(self._names, name), value, size, info & 15, info < 16, section, index, is_hidden, is_weak)

    def size_field_offset(self, symbol: Symbol) -> int:
        """Where in the file a symbol's st_size is."""
        return self._offset + symbol.position * self._layout.size + SIZE_FIELD[self._architecture.pointer_size]

    def starting_with(self, prefix: bytes) -> list[Symbol]:
        """Those whose names start with these bytes."""
        if prefix not in self._by_prefix:
            self._by_prefix[prefix] = list(self._within_budget(self._indexes_of(prefix)))
        return self._by_prefix[prefix]

    def _indexes_of(self, prefix: bytes) -> Iterable[int]:
        """The names are searched first, so that no Python code runs for each symbol."""
        if not prefix:
            return range(len(self))
        offsets, at = set(), -1
        while (at := self._names.find(prefix, at + 1)) >= 0:
            offsets.add(at)
        return self._indexes_named_at(offsets)

    def containing(self, text: bytes) -> Iterator[Symbol]:
        """Those whose names have these bytes anywhere."""
        offsets: set[int] = set()
        at = -1
        while (at := self._names.find(text, earlier := at + 1)) >= 0:
            offsets.update(range(max(self._names.rfind(b"\0", earlier, at) + 1, earlier), at + 1))
        return self._within_budget(self._indexes_named_at(offsets))

    def _indexes_named_at(self, offsets: set[int]) -> Iterable[int]:
        return compress(count(), map(offsets.__contains__, self._column("I", 0))) if offsets else ()

    def named(self, name: str) -> list[Symbol]:
        """Those of exactly this name."""
        return self.starting_with(name.encode(errors="replace") + b"\0")

    def in_section(self, index: int) -> Iterator[Symbol]:
        """Those that a section holds."""
        sections = self._column("H", 6 if self._architecture.pointer_size == 8 else 14)
        return self._within_budget(compress(count(), map(index.__eq__, sections)))

    def of_type(self, type: int) -> Iterator[Symbol]:
        """Those that are, for one, STT_GNU_IFUNC."""
        return self._within_budget(index for index, info in enumerate(self._infos) if info & 15 == type)

    def source_file_index(self, symbol: Symbol) -> int:
        """A number that the local symbols of one source file share."""
        return bisect.bisect(self._file_indexes, symbol.position) if symbol.is_local else -1

    def function_at(self, address: int) -> FunctionSymbol | None:
        """The function that starts last before an address, or an alias of it, if that reaches the address."""
        for block in self._blocks_down_from(address >> _BLOCK_BITS):
            starts, indexes = self._functions_in(block)
            if (position := bisect.bisect(starts, address)) > 0:
                first = bisect.bisect_left(starts, starts[position - 1])
                aliases = map(self._function, indexes[first : min(position, first + 16)])
                return next((function for function in aliases if address < function.end), None)
        return None

    def functions(self) -> Iterator[FunctionSymbol]:
        """Every function that has a size, by address; aliases too."""
        indexes = (index for block in self._blocks for index in self._functions_in(block)[1])
        return map(self._as_function, self._within_budget(indexes))

    def addresses(self) -> list[int]:
        """The value of every symbol but the mapping symbols, whatever its kind."""
        mappings = {symbol.position for symbol in self.starting_with(b"$")}
        return [value for index, value in enumerate(self._values) if index not in mappings]

    def mapping_at(self, address: int) -> str | None:
        """The letter of the mapping symbol, such as $d for data, that holds at an address."""
        position = bisect.bisect(self.mappings, (address, "z")) - 1
        return self.mappings[position][1] if position >= 0 else None

    @functools.cached_property
    def mappings(self) -> list[tuple[int, str]]:
        """The address and the letter of each mapping symbol, in order."""
        if not self._architecture.mappings:
            return []
        found = (
            (symbol.value, symbol.name[1])
            for symbol in self.starting_with(b"$")
            if symbol.name[1:2] in ("d", *self._architecture.mappings)
            and symbol.name[2:3] in ("", ".")
            # Sections that are not loaded, and thread-local ones, count from 0 as well.
            and (symbol.name[1] != "d" or symbol.section in self._code_sections)
        )
        # Where data and code share an address, the data is empty: code sorts last and wins.
        return sorted(found, key=lambda mapping: (mapping[0], mapping[1] != "d"))

    @functools.cached_property
    def _code_sections(self) -> set[int]:
        return {symbol.section for symbol in self.starting_with(b"$") if symbol.name[1:2] != "d"}

    def _within_budget(self, indexes: Iterable[int]) -> Iterator[Symbol]:
        budget = TextBudget(self._path, "its symbols' names", len(self._names) + len(self._entries))
        for symbol in map(self.__getitem__, indexes):
            budget.spend(len(symbol.name))
            yield symbol

    def _function(self, index: int) -> FunctionSymbol:
        if index not in self._functions:  # so that the sites of one function share its name
            self._functions[index] = self._as_function(self[index])
        return self._functions[index]

    def _as_function(self, symbol: Symbol) -> FunctionSymbol:
        mode_bit = symbol.value & self._architecture.mode_mask
        start = symbol.value - mode_bit
        return FunctionSymbol(symbol.name, start, start + symbol.size, mode_bit)

    def _column(self, code: str, byte: int) -> Sequence[int]:
        """One field of every entry, without unpacking the others."""
        width = struct.calcsize(code)
        view: Sequence[int] = self._entries.cast(code)  # type: ignore[call-overload]
        return view[byte // width :: self._layout.size // width]

    @functools.cached_property
    def _infos(self) -> bytes:
        return bytes(self._column("B", 4 if self._architecture.pointer_size == 8 else 12))

    @functools.cached_property
    def _values(self) -> Sequence[int]:
        if self._locate:
            return [symbol.value for symbol in self._within_budget(range(len(self)))]
        return self._column("Q", 8) if self._architecture.pointer_size == 8 else self._column("I", 4)

    @functools.cached_property
    def _file_indexes(self) -> list[int]:
        return list(compress(count(), self._infos.translate(_IS_FILE)))

    @functools.cached_property
    def _unsorted(self) -> dict[int, list[int]]:
        """The functions by block of addresses. Sorting them all would take longer than the rest of `list`."""
        groups: dict[int, list[int]] = defaultdict(list)
        for index, value in compress(enumerate(self._values), self._infos.translate(_IS_FUNCTION)):
            groups[value >> _BLOCK_BITS].append(index)
        return groups

    @functools.cached_property
    def _blocks(self) -> list[int]:
        return sorted(self._unsorted)

    def _blocks_down_from(self, top: int) -> Iterator[int]:
        yield top
        yield from (self._blocks[at] for at in reversed(range(bisect.bisect_left(self._blocks, top))))

    def _members(self, block: int) -> list[int]:
        """The first few blocks are picked out by one byte of their addresses, which is quicker than grouping all."""
        if self._locate or len(self._sorted) >= _FEW_BLOCKS:
            return self._unsorted.get(block, [])
        wanted, values, infos = block << _BLOCK_BITS >> 16 & 0xFF, self._values, self._infos
        plane = bytes(self._column("B", 10 if self._architecture.pointer_size == 8 else 6))
        near = compress(count(), plane.translate(bytes(byte == wanted for byte in range(256))))
        return [index for index in near if values[index] >> _BLOCK_BITS == block and _IS_FUNCTION[infos[index]]]

    def _functions_in(self, block: int) -> tuple[list[int], list[int]]:
        """The starts and indexes of those with a size. Among aliases, globals come first."""
        if block not in self._sorted:
            wide, mask = self._architecture.pointer_size == 8, ~self._architecture.mode_mask
            sizes, sections = (
                self._column("Q", 16) if wide else self._column("I", 8),
                self._column("H", 6 if wide else 14),
            )
            found = sorted((self._values[i] & mask, -i) for i in self._members(block) if sizes[i] and sections[i])
            self._sorted[block] = [start for start, _ in found], [-index for _, index in found]
        return self._sorted[block]
