"""Finds fixed bytes in a large file without copying it. Copying and searching 20 MB of code takes Python 30 ms."""

import ctypes
from collections.abc import Iterator

from markpatch.elf.file import Contents, ElfFile, address_of_bytes
from markpatch.elf.objects import ObjectFile
from markpatch.native.code_index import index_library

_AT_ONCE = 256  # matches
_WORTH_A_CALL = 4 << 10  # Python searches fewer bytes than this in the time that it takes to call C.


def find_all(data: Contents, needle: bytes, start: int = 0, end: int | None = None) -> Iterator[int]:
    """Yield each offset at which some bytes lie wholly between `start` and `end`. Matches may overlap."""
    end = len(data) if end is None else min(end, len(data))
    base, found = address_of_bytes(data), (ctypes.c_uint64 * _AT_ONCE)()
    while 0 <= start < end:
        count = index_library().index_find(base + start, end - start, needle, len(needle), found, _AT_ONCE)
        yield from (start + offset for offset in found[:count])
        if count < _AT_ONCE:
            return
        start += found[-1] + 1


def contains(data: bytes, needle: bytes) -> bool:
    """Return whether some bytes lie anywhere in others."""
    if len(data) < _WORTH_A_CALL:
        return needle in data
    return bool(index_library().index_find(data, len(data), needle, len(needle), (ctypes.c_uint64 * 1)(), 1))


def find_in_code(elf: ElfFile, needle: bytes) -> Iterator[int]:
    """Yield each address at which some bytes lie in a file's code."""
    for start, end in elf.code_ranges:
        if isinstance(elf, ObjectFile):  # Its bytes have to be relocated.
            yield from (start + offset for offset in find_all(elf.read_up_to(start, end - start), needle))
        elif segment := elf.segment_at(start):
            shift, stored_end = segment.address - segment.offset, min(end, segment.address + segment.file_size)
            yield from (shift + offset for offset in find_all(elf.data, needle, start - shift, stored_end - shift))
