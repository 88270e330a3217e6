"""Reads the dynamic section and the relocation tables that it lists."""

import functools
import operator
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

from markpatch.classes import NamedTuple
from markpatch.elf.headers import PT_DYNAMIC
from markpatch.elf.image import Image
from markpatch.errors import RefusedError

DT_NEEDED, DT_PLTRELSZ, DT_PLTGOT, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ = 1, 2, 3, 5, 6, 7, 8
DT_STRSZ, DT_INIT, DT_FINI, DT_REL, DT_RELSZ, DT_PLTREL, DT_JMPREL = 10, 12, 13, 17, 18, 20, 23
DT_HASH, DT_RELAENT, DT_RELENT, DT_DEBUG, DT_FLAGS, DT_RELRSZ, DT_RELR = 4, 9, 19, 21, 30, 35, 36
DT_SONAME, DT_GNU_HASH, DT_VERSYM, DT_FLAGS_1 = 14, 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFB
DT_VERDEF, DT_VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
DT_VERNEEDNUM, DT_INIT_ARRAY, DT_FINI_ARRAY, DT_INIT_ARRAYSZ, DT_FINI_ARRAYSZ = 0x6FFFFFFF, 25, 26, 27, 28
DT_RPATH, DT_RUNPATH, DT_AUXILIARY, DT_FILTER = 15, 29, 0x7FFFFFFD, 0x7FFFFFFF
_DT_CREL = 0x40000026
_DT_ANDROID_PACKED = (0x6000000F, 0x60000011)
_FEW_LOOKUPS = 32  # So many searches of a table take about as long as indexing it.


class Relocation(NamedTuple):
    """An entry of a REL or a RELA table."""

    address: int
    type: int
    symbol: int
    addend: int | None  # None for REL, where the word itself holds it
    entry: int  # the address or file offset of the relocation itself


def word_code(pointer_size: int) -> str:
    """Return the `struct` format code of an unsigned integer of a pointer's size."""
    return "Q" if pointer_size == 8 else "I"


def split_info(pointer_size: int, info: int) -> tuple[int, int]:
    """Split a relocation's r_info into (type, symbol index)."""
    return (info & 0xFFFFFFFF, info >> 32) if pointer_size == 8 else (info & 0xFF, info >> 8)


def join_info(pointer_size: int, kind: int, symbol: int) -> int:
    """Build a relocation's r_info from a type and a symbol index."""
    return symbol << (32 if pointer_size == 8 else 8) | kind


class RelocationTable:
    """A REL or RELA table, whose entries are unpacked on demand."""

    def __init__(self, data: bytes, start: int, pointer_size: int, has_addends: bool) -> None:
        code = word_code(pointer_size)
        self._layout = struct.Struct("<" + code * 2 + (code.lower() if has_addends else ""))
        self._data = data[: len(data) - len(data) % self._layout.size]
        self.has_addends = has_addends
        self._start = start
        self._pointer_size = pointer_size
        self._index: dict[int, int] | None = None
        self._lookups = 0
        self._leading_counts: dict[int, int] = {}  # by type

    def __iter__(self) -> Iterator[Relocation]:
        return (self._entry(at) for at in range(0, len(self._data), self._layout.size))

    def except_beyond(self, relative: int, limit: int) -> Iterator[Relocation]:
        """Yield the relocations, except those of the type `relative` whose addend is at least `limit`.

        In a large file that leaves out most of them, without unpacking them into objects.
        """
        for index, (_, info, *addend) in enumerate(self._layout.iter_unpack(self._data)):
            if info != relative or not addend or addend[0] < limit:
                yield self._entry(index * self._layout.size)

    def column(self, field: int) -> Sequence[int]:
        """Return one field of every entry, as unsigned numbers: 0 is the address, 1 the info and 2 the addend."""
        words: Sequence[int] = memoryview(self._data).cast(word_code(self._pointer_size))  # type: ignore[call-overload]
        return words[field :: self._layout.size // self._pointer_size]

    def relative_values(self, relative: int) -> Iterable[int]:
        """Return the addend of each relocation of the type `relative`, or in a REL table its address."""
        values = self.column(2 if self.has_addends else 0)
        if count := self._leading_count(relative):
            return values[:count]
        return compress(values, map(relative.__eq__, self.column(1)))

    def _leading_count(self, relative: int) -> int:
        """Return how many relocations have the type `relative` if they all come first, as linkers put them, or 0."""
        if relative not in self._leading_counts:
            infos, info = bytes(self.column(1)), relative.to_bytes(self._pointer_size, "little")
            count = infos.count(info)
            self._leading_counts[relative] = count if infos.startswith(info * count) else 0
        return self._leading_counts[relative]

    def with_own_addends(self, relative: int) -> Iterator[Relocation]:
        """Yield the relocations against symbols that may add something to the symbol's value."""
        first = self._leading_count(relative)
        wanted = map(relative.__ne__, self.column(1)[first:])
        if self.has_addends:
            wanted = map(operator.and_, wanted, map(bool, self.column(2)[first:]))
        return map(self._entry, compress(range(0, len(self._data), self._layout.size)[first:], wanted))

    def at(self, address: int) -> Relocation | None:
        """Return the relocation of the word at an address."""
        self._lookups += 1
        if self._index is None and self._lookups > _FEW_LOOKUPS:
            self._index = dict(zip(self.column(0), range(0, len(self._data), self._layout.size), strict=True))
        at = self._search(address) if self._index is None else self._index.get(address)
        return None if at is None else self._entry(at)

    @functools.cached_property
    def _addresses(self) -> bytes:
        return bytes(self.column(0))

    def _search(self, address: int) -> int | None:
        """Return the offset of the last entry for an address, without an index."""
        size = self._pointer_size
        if not 0 <= address < 1 << 8 * size:
            return None
        wanted, end = address.to_bytes(size, "little"), len(self._addresses)
        while (at := self._addresses.rfind(wanted, 0, end)) > 0 and at % size:
            end = at + size - 1
        return None if at < 0 else at // size * self._layout.size

    def _entry(self, at: int) -> Relocation:
        address, info, *addend = self._layout.unpack_from(self._data, at)
        return Relocation(
            address, *split_info(self._pointer_size, info), addend[0] if addend else None, self._start + at
        )


def read_dynamic(image: Image) -> list[tuple[int, int]]:
    """Return the (tag, value) pairs of the dynamic section, up to its terminator."""
    entries = []
    layout = struct.Struct("<" + word_code(image.pointer_size) * 2)
    for segment in image.segments:
        if segment.type == PT_DYNAMIC and segment.file_size:
            data = image.read(segment.address, segment.file_size - segment.file_size % layout.size)
            for tag, value in layout.iter_unpack(data):
                if not tag:
                    break
                entries.append((tag, value))
            break
    return entries


class DynamicRelocations:
    """The relocations that the dynamic linker, or a static PIE's start-up code, applies to an image."""

    def __init__(self, image: Image, tags: dict[int, int]) -> None:
        if any(tag in tags for tag in _DT_ANDROID_PACKED):
            raise image.corrupt("its relocations are packed in Android's format, which is not supported")
        if _DT_CREL in tags:
            raise RefusedError(
                f"{image.path}: its dynamic relocations are compact (DT_CREL), which markpatch cannot read; "
                "link it without -z crel"
            )
        self._image = image
        self._tags = tags
        self._packed: set[int] | None = None
        listed = (
            (DT_RELA, DT_RELASZ, True),
            (DT_REL, DT_RELSZ, False),
            (DT_JMPREL, DT_PLTRELSZ, tags.get(DT_PLTREL) == DT_RELA),
        )
        self.tables = [
            RelocationTable(image.read(tags[start], tags[size]), tags[start], image.pointer_size, has_addends)
            for start, size, has_addends in listed
            if start in tags and tags.get(size)
        ]

    def __iter__(self) -> Iterator[Relocation]:
        return (relocation for table in self.tables for relocation in table)

    def except_beyond(self, relative: int, limit: int) -> Iterator[Relocation]:
        """Yield the relocations, except those of the type `relative` whose addend is at least `limit`."""
        return (relocation for table in self.tables for relocation in table.except_beyond(relative, limit))

    def at(self, address: int) -> Relocation | None:
        """Return the relocation of the word at an address, from any of the tables."""
        for table in self.tables:
            if (relocation := table.at(address)) and relocation.type:
                return relocation
        return None

    def packed(self) -> set[int]:
        """Return the addresses in the RELR table. The words at those addresses hold link-time addresses."""
        if self._packed is None:
            self._packed = set(self._unpack())
        return self._packed

    def _unpack(self) -> Iterator[int]:
        """Decode the RELR table, in which an even entry is an address and an odd one a bitmap of the next words."""
        pointer_size, size = self._image.pointer_size, self._tags.get(DT_RELRSZ, 0)
        if DT_RELR not in self._tags or size < pointer_size:
            return
        data = self._image.read(self._tags[DT_RELR], size - size % pointer_size)
        address = 0
        for (entry,) in struct.iter_unpack("<" + word_code(pointer_size), data):
            if entry & 1:
                yield from (address + bit * pointer_size for bit in range(pointer_size * 8 - 1) if entry >> bit + 1 & 1)
                address += (pointer_size * 8 - 1) * pointer_size
            else:
                yield entry
                address = entry + pointer_size
