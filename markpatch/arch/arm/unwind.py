""".ARM.exidx, by which Arm programs unwind. A row is two words: where code starts, and how to unwind it."""

import struct
from collections.abc import Iterator, Sequence

from markpatch.arch.interface import IndexRow, Reader, UnwindIndex

_ROW = struct.Struct("<II")
_CANNOT_UNWIND = 1
_IS_INLINE = 1 << 31  # otherwise the second word is the distance to the instructions
# Set the stack pointer from r11, then pop r4 to r15: c_src/agent/arch/arm.S keeps the site's registers there.
_AS_IF_CALLED_BY_THE_SITE = 0x809B8FFF


def _follow(address: int, word: int) -> int:
    """Where the 31-bit distance in the word at an address leads."""
    return address + (word & 0x3FFFFFFF) - (word & 0x40000000)


def _distance(address: int, target: int) -> int:
    return target - address & 0x7FFFFFFF


def _handlers(read: Reader, table: int) -> int | None:
    """A personality routine's data follows its address and the unwinding instructions."""
    head = read(table, 8)
    return None if len(head) < 8 or head[3] & 0x80 else table + 8 + 4 * head[7]


class ExceptionIndex(UnwindIndex):
    """Linkers merge equal neighbours, so one row may span several functions."""

    segment_type = 0x70000001

    def rows(self, read: Reader, address: int, size: int) -> Iterator[IndexRow]:
        data = read(address, size)
        for at, (code, how) in enumerate(_ROW.iter_unpack(data[: len(data) & ~7])):
            row = address + _ROW.size * at
            is_apart = how != _CANNOT_UNWIND and not how & _IS_INLINE
            handlers = _handlers(read, _follow(row + 4, how)) if is_apart else None
            yield IndexRow(_follow(row, code) & ~1, row, how != _CANNOT_UNWIND, handlers)

    def extended(self, table: bytes, old_address: int, new_address: int, entries: Sequence[range]) -> bytes:
        copy = bytearray()
        for code, how in _ROW.iter_unpack(table[: len(table) & ~7]):
            old, new = old_address + len(copy), new_address + len(copy)
            if how != _CANNOT_UNWIND and not how & _IS_INLINE:
                how = _distance(new + 4, _follow(old + 4, how))
            copy += _ROW.pack(_distance(new, _follow(old, code)), how)
        for entry in entries:
            copy += _ROW.pack(_distance(new_address + len(copy), entry.start), _AS_IF_CALLED_BY_THE_SITE)
            copy += _ROW.pack(_distance(new_address + len(copy), entry.stop), _CANNOT_UNWIND)
        return bytes(copy)
