"""Lets `disable` take the print guard out of a file again, so that it gives back the original byte for byte.

The undo record is appended to the extended file. It holds the original's difference from that file, which is mostly
zeros once the sections that have moved are put back in their places.
"""

import struct
import zlib

from markpatch.classes import NamedTuple
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.headers import SHT_NOBITS

_MAGIC = b"markpatch undo 1"
# The record ends with the hashes of the extended file and of the original, the number of moves, and its own size.
_END = struct.Struct("<32s32sQQ16s")
_MOVE = struct.Struct("<QQQ")


class _MovedPart(NamedTuple):
    """Some bytes that lie at another offset in the extended file."""

    original: int
    extended: int
    size: int


def undo_record(original: ElfFile, extended: ElfFile) -> bytes:
    """Return the record from which `restored` makes the one file out of the other."""
    moves = [
        _MovedPart(old.offset, new.offset, min(old.size, new.size))
        for old, new in zip(original.sections, extended.sections, strict=False)
        if old.offset != new.offset and old.type != SHT_NOBITS
    ]
    difference = _xor(bytes(original.data), _moved_back(bytes(extended.data), moves, len(original.data)))
    body = b"".join(_MOVE.pack(*move) for move in moves) + zlib.compress(difference)
    return body + _END.pack(_hash(extended.data), _hash(original.data), len(moves), len(body) + _END.size, _MAGIC)


def record_at_end(data: Contents) -> bytes:
    """Return the undo record with which a file ends, or no bytes if it has none."""
    if len(data) < _END.size or data[-len(_MAGIC) :] != _MAGIC:
        return b""
    *_, size, _ = _END.unpack(data[-_END.size :])
    return bytes(data[-size:]) if _END.size <= size < len(data) else b""


def restored(extended: bytes, record: bytes) -> bytes | None:
    """Return the original, or None if the file differs from the one that the record was made for."""
    extended_hash, original_hash, count, _, _ = _END.unpack(record[-_END.size :])
    if _hash(extended) != extended_hash:
        return None
    try:
        moves = [_MovedPart(*fields) for fields in _MOVE.iter_unpack(record[: count * _MOVE.size])]
        difference = zlib.decompressobj().decompress(record[count * _MOVE.size : -_END.size], len(extended))
    except (struct.error, zlib.error):
        return None
    if sum(move.size for move in moves) > len(extended):
        return None
    original = _xor(difference, _moved_back(extended, moves, len(difference)))
    return original if _hash(original) == original_hash else None


def _moved_back(extended: bytes, moves: list[_MovedPart], size: int) -> bytes:
    """Return the first `size` bytes of the extended file, with some parts at their original offsets."""
    result = bytearray(extended[:size].ljust(size, b"\0"))
    for move in moves:
        part = extended[move.extended : move.extended + move.size][: max(size - move.original, 0)]
        result[move.original : move.original + len(part)] = part
    return bytes(result)


def _xor(left: bytes, right: bytes) -> bytes:
    return (int.from_bytes(left, "little") ^ int.from_bytes(right, "little")).to_bytes(len(left), "little")


def _hash(data: Contents) -> bytes:
    import hashlib

    return hashlib.sha256(data).digest()
