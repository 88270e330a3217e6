"""The file that `record` writes (docs/formats.md): a header, and then blocks that each have a checksum."""

import enum
import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from markpatch.errors import BadFileError
from markpatch.native.drain import address_of, drain, room_for

MAGIC, VERSION = b"markpatch record", 1
HEADER = struct.Struct("<16sI")
# A piece's ring, pid and tid; the offset before which its records start; and whether it goes on from the last.
PIECE = struct.Struct("<5I")
LARGEST_PIECE = 1 << 20  # bytes in which its records start
ROUND = struct.Struct("<QQ")  # the time up to which all events have come, and how many have been dropped

_BLOCK = struct.Struct("<3I")  # kind, size, and the CRC-32 of the contents
_MOST_AT_ONCE = 16 << 20  # so that a damaged size takes no more memory than the file has
_LONGEST_NOTES = 256 << 20
_MOST_WORDS = 2 * LARGEST_PIECE // 8  # of a piece


class BlockKind(enum.IntEnum):
    """What a block holds."""

    NOTES = 1  # compressed JSON
    PIECE = 2  # a PIECE, and then bytes of a ring
    ROUND = 3
    END = 4
    PACKED_PIECE = 5  # the same, with the bytes as c_src/drain/packing.c makes them


class RecordedBlock(NamedTuple):
    """A reader passes over a kind that it does not know."""

    kind: int
    contents: bytes


class BrokenRecordingError(Exception):
    """The rest of a recording cannot be read. The message says why."""


def notes_block(notes: dict[str, Any]) -> RecordedBlock:
    """The block that holds these."""
    return RecordedBlock(BlockKind.NOTES, zlib.compress(json.dumps(notes, separators=(",", ":")).encode(), 1))


def notes_in(block: RecordedBlock) -> Any:
    """Raises zlib.error, ValueError or RecursionError."""
    return json.loads(zlib.decompressobj().decompress(block.contents, _LONGEST_NOTES))


def packed(block: RecordedBlock) -> RecordedBlock:
    """A piece of whole words shrinks to about a sixth. Any other block stays as it is."""
    words, odd = divmod(len(block.contents) - PIECE.size, 8)
    if block.kind != BlockKind.PIECE or odd or not 0 < words <= _MOST_WORDS:
        return block
    room = room_for(9 * words)
    size = drain().drain_pack(address_of(block.contents) + PIECE.size, words, room)
    return RecordedBlock(BlockKind.PACKED_PIECE, block.contents[: PIECE.size] + memoryview(room)[:size])


def unpacked(block: RecordedBlock) -> RecordedBlock:
    """The reverse. Of a piece that is cut short, what there is."""
    if block.kind != BlockKind.PACKED_PIECE:
        return block
    head, data, room = block.contents[: PIECE.size], block.contents[PIECE.size :], room_for(8 * _MOST_WORDS)
    words = drain().drain_unpack(data, len(data), _MOST_WORDS, room)
    return RecordedBlock(BlockKind.PIECE, head + memoryview(room)[: 8 * words])


def write_header(file: BinaryIO) -> None:
    """Begin a recording."""
    file.write(HEADER.pack(MAGIC, VERSION))


def write_block(file: BinaryIO, block: RecordedBlock) -> None:
    """Add to a recording."""
    block = packed(block)
    file.write(_BLOCK.pack(block.kind, len(block.contents), zlib.crc32(block.contents)))
    file.write(block.contents)


def check_header(path: str, file: BinaryIO) -> None:
    """Read it, or raise BadFileError."""
    header = file.read(HEADER.size)
    if len(header) < HEADER.size and MAGIC.startswith(header[: len(MAGIC)]):
        raise BadFileError(f"{path}: is {'cut short inside its header' if header else 'empty'}, so it holds no events")
    if not header.startswith(MAGIC):
        raise BadFileError(f"{path}: is not a recording; `markpatch record` makes one")
    if (version := HEADER.unpack(header)[1]) != VERSION:
        raise BadFileError(
            f"{path}: is a recording of format {version}, and this reads format {VERSION}; upgrade markpatch"
        )


def read_blocks(file: BinaryIO) -> Iterator[RecordedBlock]:
    """Those after the header. Raises BrokenRecordingError, after what there is of a last piece that is cut short."""
    while len(head := file.read(_BLOCK.size)) == _BLOCK.size:
        kind, size, checksum = _BLOCK.unpack(head)
        contents = b"".join(_read(file, size))
        is_whole = len(contents) == size
        if is_whole and zlib.crc32(contents) != checksum:
            raise BrokenRecordingError("is damaged")
        kind, contents = unpacked(RecordedBlock(kind, contents))
        if not is_whole:
            if kind == BlockKind.PIECE and len(contents) > PIECE.size:
                yield RecordedBlock(kind, contents)
            break
        if kind == BlockKind.END:
            if file.read(1):
                raise BrokenRecordingError("has other bytes after its end")
            return
        yield RecordedBlock(kind, contents)
    raise BrokenRecordingError("is truncated")


def _read(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size and (data := file.read(min(size, _MOST_AT_ONCE))):
        size -= len(data)
        yield data
