"""Reads symbol tables. An entry becomes a Python object only when it is asked for."""

import bisect
import functools
import io
import operator
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import compress, count, repeat

from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.elf.headers import TextBudget, text_at

STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_SECTION, STT_FILE, STT_TLS, STT_GNU_IFUNC = 0, 1, 2, 3, 4, 6, 10
GLOBAL = 1 << 4  # the binding STB_GLOBAL, as it is stored in st_info
_STB_WEAK = 2
WEAK = _STB_WEAK << 4  # as it is stored in st_info
ENTRY = {4: struct.Struct("<IIIBBH"), 8: struct.Struct("<IBBHQQ")}  # the layout of a symbol, by pointer size
SIZE_FIELD = {4: 8, 8: 16}  # the offset of st_size in a symbol, by pointer size
_TYPE_OF = bytes(info & 15 for info in range(256))
_IS_FILE = bytes(info == STT_FILE for info in range(256))
_IS_FUNCTION = bytes(info & 15 in (STT_FUNC, STT_GNU_IFUNC) for info in range(256))
_IS_LOCAL_FUNCTION = bytes(_IS_FUNCTION[info] and info < GLOBAL for info in range(256))
_IS_GLOBAL_FUNCTION = bytes(_IS_FUNCTION[info] and info >= GLOBAL for info in range(256))
_MAY_BE_FUNCTION = bytes(_IS_FUNCTION[info] or (info >= GLOBAL and info & 15 == STT_NOTYPE) for info in range(256))
_IS_BOUNDARY = bytes(_MAY_BE_FUNCTION[info] or info & 15 == STT_OBJECT for info in range(256))
_BLOCK_BITS = 14  # Functions are sorted lazily, in blocks of 16 KiB of addresses.
_FEW_BLOCKS = 32  # This many are picked out one by one, before all functions are grouped.
_MOST_ALIASES = 16  # This many symbols with one start are tried for an address.
_FEW_NAMES = 8  # This many are looked up by a search of the entries' bytes.

# Gives a symbol's address from (index, section, value). An object file's values count from their sections.
Locator = Callable[[int, int, int], int]


class Symbol(NamedTuple):
    """A symbol (ElfN_Sym), with its name."""

    name: str
    value: int  # with its mode bit
    size: int
    type: int
    is_local: bool
    section: int
    position: int  # its index in the table
    is_hidden: bool = False
    is_weak: bool = False
    is_protected: bool = False  # exported, but no other module's definition can take its place

    @property
    def is_defined(self) -> bool:
        """Whether this file defines the symbol, as opposed to importing it."""
        return self.section != 0


class FunctionSymbol(NamedTuple):
    """The code that a function symbol covers."""

    name: str | None
    start: int
    end: int
    mode_bit: int


def pack_symbol(pointer_size: int, name: int, info: int, section: int, value: int, size: int) -> bytes:
    """Return the bytes of a symbol. `name` is an offset in the string table."""
    fields = (name, info, 0, section, value, size) if pointer_size == 8 else (name, value, size, info, 0, section)
    return ENTRY[pointer_size].pack(*fields)


def pack_symbols(
    pointer_size: int, names: Iterable[int], info: int, sections: Iterable[int], values: list[int], sizes: list[int]
) -> bytes:
    """Do as `pack_symbol` for any number of symbols of one kind."""
    table = io.BytesIO()  # `join` would have all the entries in memory twice.
    if pointer_size == 8:
        table.writelines(map(ENTRY[8].pack, names, repeat(info), repeat(0), sections, values, sizes))
    else:
        table.writelines(map(ENTRY[4].pack, names, values, sizes, repeat(info), repeat(0), sections))
    return table.getvalue()


def _occurrences(data: bytes, needle: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(needle, at + 1)) >= 0:
        yield at


class SymbolTable:
    """A symbol table that can be searched by name and by address without unpacking all of it."""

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
        self.strings = names
        self._offset = offset
        self._locate = locate
        self._path = path
        self._functions: dict[int, FunctionSymbol] = {}
        self._by_start: dict[int, FunctionSymbol] = {}  # Most lookups are for a start, and each comes several times.
        self._sorted: dict[int, tuple[list[int], list[int]]] = {}
        self._nearest: tuple[range, list[int]] = range(0), []  # the latest nearest functions, and where they are that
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
        is_hidden, is_weak, is_protected = other & 3 in (1, 2), info >> 4 == _STB_WEAK, other & 3 == 3
        text = text_at(self.strings, name)
        return Symbol(text, value, size, info & 15, info < 16, section, index, is_hidden, is_weak, is_protected)

    def size_field_offset(self, symbol: Symbol) -> int:
        """Return the file offset of a symbol's st_size field."""
        return self._offset + symbol.position * self._layout.size + SIZE_FIELD[self._architecture.pointer_size]

    def starting_with(self, prefix: bytes) -> list[Symbol]:
        """Return the symbols whose names start with a prefix."""
        if prefix not in self._by_prefix:
            self._by_prefix[prefix] = list(self._within_budget(self._indexes_of(prefix)))
        return self._by_prefix[prefix]

    def starting_with_elsewhere(self, prefix: bytes, values: Collection[int]) -> Iterator[Symbol]:
        """Yield the symbols whose names start with a prefix, but for those that have one of some values."""
        return self._within_budget(index for index in self._indexes_of(prefix) if self._values[index] not in values)

    def _indexes_of(self, prefix: bytes) -> Iterable[int]:
        """Return the indexes of the symbols whose names start with a prefix.

        The string table is searched first, so that no Python code runs for each symbol.
        """
        if not prefix:
            return range(len(self))
        return self._indexes_named_at(set(_occurrences(self.strings, prefix)))

    def containing(self, text: bytes) -> Iterator[Symbol]:
        """Yield the symbols whose names contain some bytes."""
        offsets: set[int] = set()
        at = -1
        while (at := self.strings.find(text, earlier := at + 1)) >= 0:
            offsets.update(range(max(self.strings.rfind(b"\0", earlier, at) + 1, earlier), at + 1))
        return self._within_budget(self._indexes_named_at(offsets))

    def _indexes_named_at(self, offsets: set[int]) -> Iterable[int]:
        """Return the indexes of the symbols whose names start at any of these offsets in the string table."""
        if len(offsets) > _FEW_NAMES:
            return compress(count(), map(offsets.__contains__, self._column("I", 0)))
        places = (at for offset in offsets for at in _occurrences(self._name_column, offset.to_bytes(4, "little")))
        return sorted(at // 4 for at in places if at % 4 == 0)

    def named(self, name: str) -> list[Symbol]:
        """Return the symbols with exactly this name."""
        return self.starting_with(name.encode(errors="replace") + b"\0")

    def in_section(self, index: int) -> Iterator[Symbol]:
        """Yield the symbols that are defined in the section with this index."""
        if not 0 <= index < 1 << 16:
            return iter(())
        places = _occurrences(self._section_column, index.to_bytes(2, "little"))
        return self._within_budget(at // 2 for at in places if at % 2 == 0)

    def of_type(self, type: int) -> Iterator[Symbol]:
        """Yield the symbols of one type, such as STT_GNU_IFUNC."""
        return self._within_budget(_occurrences(self._infos.translate(_TYPE_OF), bytes([type])))

    def source_file_index(self, symbol: Symbol) -> int:
        """Return a number that the local symbols of one source file share, or -1 for a global symbol."""
        return bisect.bisect(self._file_indexes, symbol.position) if symbol.is_local else -1

    def source_file(self, symbol: Symbol) -> Symbol | None:
        """Return the STT_FILE symbol under which a local symbol is listed, if there is one."""
        position = self.source_file_index(symbol)
        return self[self._file_indexes[position - 1]] if position > 0 else None

    def is_global(self, function: FunctionSymbol) -> bool:
        """Return whether a function has a global symbol, under any name."""
        return function.start | function.mode_bit in self._global_functions

    def source_file_of(self, function: FunctionSymbol) -> Symbol | None:
        """Return the STT_FILE symbol under which a function's local symbol is listed, if there is one."""
        position = bisect.bisect(self._file_indexes, self._local_functions.get(function.start | function.mode_bit, 0))
        return self[self._file_indexes[position - 1]] if position else None

    def outside(self, spans: Sequence[range]) -> "SymbolTable":
        """Return a table without the symbols whose values are in some spans. It is in no file either."""
        size, values = self._layout.size, enumerate(self._values)
        kept = (index for index, value in values if not any(map(operator.contains, spans, repeat(value))))
        entries = b"".join([self._entries[index * size : (index + 1) * size] for index in kept])
        return SymbolTable(self._architecture, entries, self.strings, path=self._path)

    def followed_by(self, other: "SymbolTable") -> "SymbolTable":
        """Return a table of this one's symbols and then another's. It is in no file, so it has no offsets."""
        entries = bytearray(other._entries)
        words, step = memoryview(entries).cast("I"), self._layout.size // 4
        for at in range(0, len(words), step):
            words[at] = min(words[at], len(other.strings)) + len(self.strings)
        joined = bytes(self._entries) + entries
        return SymbolTable(self._architecture, joined, self.strings + other.strings, path=self._path)

    def function_at(self, address: int) -> FunctionSymbol | None:
        """Return the function that holds an address. Only the nearest start at or before the address is tried."""
        if known := self._by_start.get(address):
            return known
        for index in self._nearest_functions(address):
            if address < (function := self._functions.get(index) or self._function(index)).end:
                if address == function.start:
                    self._by_start[address] = function
                return function
        return None

    def functions_starting_at(self, address: int) -> list[Symbol]:
        """Return the symbols of the functions with a size that start at an address, which has no mode bit."""
        return [self[index] for index in self._nearest_functions(address) if self._function(index).start == address]

    def last_function_start(self, address: int) -> int | None:
        """Return the nearest start of a function with a size, at or before an address."""
        return next((self._function(index).start for index in self._nearest_functions(address)), None)

    def _nearest_functions(self, address: int) -> list[int]:
        """Return the indexes of the aliases of the function that starts last at or before an address."""
        span, nearest = self._nearest
        if address in span:
            return nearest
        block = address >> _BLOCK_BITS
        while True:
            starts, indexes = self._sorted.get(block) or self._functions_in(block)
            if position := bisect.bisect(starts, address):
                first = bisect.bisect_left(starts, starts[position - 1])
                nearest = indexes[first : position if position - first < _MOST_ALIASES else first + _MOST_ALIASES]
                stop = starts[position] if position < len(starts) else address + 1
                self._nearest = range(starts[first], stop), nearest
                return nearest
            if (lower := bisect.bisect_left(self._blocks, block)) == 0:
                return []
            block = self._blocks[lower - 1]

    def without_size(self) -> list[Symbol]:
        """Return the defined symbols that have no size, and are functions or else global labels without a type."""
        sizes, sections = self._sizes, self._sections
        indexes = compress(count(), self._infos.translate(_MAY_BE_FUNCTION))
        return list(self._within_budget(index for index in indexes if not sizes[index] and sections[index]))

    def boundaries(self) -> Iterator[int]:
        """Yield the value of each symbol that begins a function or some data, as a local label does not."""
        return compress(self._values, self._infos.translate(_IS_BOUNDARY))

    def functions(self) -> Iterator[FunctionSymbol]:
        """Yield every function that has a size, in order of address, including aliases."""
        found = self._sized_in_order(compress(count(), self._infos.translate(_IS_FUNCTION)))
        values, sizes, names = self._values, self._sizes, self._column("I", 0)
        budget = self._budget()
        for start, index in zip(*found, strict=True):
            budget.spend(len(name := text_at(self.strings, names[index])))
            function = FunctionSymbol(name, start, start + sizes[index], values[index] - start)
            self._by_start.setdefault(start, function)
            yield function

    def addresses(self) -> Iterable[int]:
        """Return the value of every symbol other than the mapping symbols."""
        if not self._architecture.mappings:
            return self._values
        mappings = {symbol.position for symbol in self.starting_with(b"$")}
        return (value for index, value in enumerate(self._values) if index not in mappings)

    def function_starts(self) -> Iterator[int]:
        """Yield the value of each function symbol, in no order."""
        return compress(self._values, self._infos.translate(_IS_FUNCTION))

    def mapping_at(self, address: int) -> str | None:
        """Return the letter of the mapping symbol in force at an address, such as "d" for data."""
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

    def _budget(self) -> TextBudget:
        return TextBudget(self._path, "its symbols' names", len(self.strings) + len(self._entries))

    def _within_budget(self, indexes: Iterable[int]) -> Iterator[Symbol]:
        """Yield the symbols at some indexes, and raise BadFileError if their names are implausibly long in total."""
        budget = self._budget()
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
        """Return one field of every entry, given its `struct` code and its offset, without unpacking the others."""
        width = struct.calcsize(code)
        view: Sequence[int] = self._entries.cast(code)  # type: ignore[call-overload]
        return view[byte // width :: self._layout.size // width]

    @functools.cached_property
    def _name_column(self) -> bytes:
        return bytes(self._column("I", 0))

    @functools.cached_property
    def _section_column(self) -> bytes:
        return bytes(self._sections)

    @functools.cached_property
    def _address_plane(self) -> bytes:
        """The third byte of each symbol's value, which tells its 64 KiB of addresses from those near it."""
        return bytes(self._column("B", 10 if self._architecture.pointer_size == 8 else 6))

    @property
    def _sections(self) -> Sequence[int]:
        return self._column("H", 6 if self._architecture.pointer_size == 8 else 14)

    @property
    def _sizes(self) -> Sequence[int]:
        return self._column("Q", 16) if self._architecture.pointer_size == 8 else self._column("I", 8)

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
    def _global_functions(self) -> set[int]:
        """The values of the global function symbols."""
        return set(compress(self._values, self._infos.translate(_IS_GLOBAL_FUNCTION)))

    @functools.cached_property
    def _local_functions(self) -> dict[int, int]:
        """The index of a local function symbol for each value."""
        return dict(compress(zip(self._values, count()), self._infos.translate(_IS_LOCAL_FUNCTION)))

    @functools.cached_property
    def _unsorted(self) -> dict[int, list[int]]:
        """The indexes of the functions, by block of addresses.

        Sorting all would take longer than the rest of `list`.
        """
        groups: dict[int, list[int]] = defaultdict(list)
        for index, value in compress(enumerate(self._values), self._infos.translate(_IS_FUNCTION)):
            groups[value >> _BLOCK_BITS].append(index)
        return groups

    @functools.cached_property
    def _blocks(self) -> list[int]:
        return sorted(set(map(operator.rshift, self.function_starts(), repeat(_BLOCK_BITS))))

    def _members(self, block: int) -> list[int]:
        """Return the indexes of the functions that start in a block.

        For the first few blocks they are picked out by one byte of their addresses, which is quicker than grouping all
        functions.
        """
        if self._locate or len(self._sorted) >= _FEW_BLOCKS:
            return self._unsorted.get(block, [])
        wanted, values, infos = block << _BLOCK_BITS >> 16 & 0xFF, self._values, self._infos
        near = _occurrences(self._address_plane, bytes([wanted]))
        return [index for index in near if values[index] >> _BLOCK_BITS == block and _IS_FUNCTION[infos[index]]]

    def _functions_in(self, block: int) -> tuple[list[int], list[int]]:
        """Return the sorted starts, and the indexes, of a block's functions that have a size.

        Among aliases, the global symbols come first.
        """
        if block not in self._sorted:
            self._sorted[block] = self._sized_in_order(self._members(block))
        return self._sorted[block]

    def _sized_in_order(self, indexes: Iterable[int]) -> tuple[list[int], list[int]]:
        """Return the sorted starts, and the indexes, of those of some functions that are defined and have a size."""
        values, sizes, mask = self._values, self._sizes, ~self._architecture.mode_mask
        sections = self._column("H", 6 if self._architecture.pointer_size == 8 else 14)
        found = sorted((values[index] & mask, -index) for index in indexes if sizes[index] and sections[index])
        return [start for start, _ in found], [-index for _, index in found]
