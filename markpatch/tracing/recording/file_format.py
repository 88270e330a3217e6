"""The file that `record` writes (docs/formats.md): a header, and then blocks that each have a checksum."""

import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.errors import BadFileError
from markpatch.native.drain import address_of, drain, output_buffer
from markpatch.tracing.events.rounds import LARGEST_PIECE, Piece, Producer

MAGIC, VERSION = b"markpatch record", 2
HEADER = struct.Struct("<16sI")
# The start of a piece's block: the ring, pid and tid of its Producer, and then the `size` and `continues` of the Piece.
PIECE = struct.Struct("<5I")
ROUND = struct.Struct("<QQ")  # the time up to which all events have come, and how many have been dropped

_BLOCK = struct.Struct("<3I")  # kind, size, and the CRC-32 of the contents
_MOST_AT_ONCE = 16 << 20  # bytes that are read at once, so that a damaged size takes no more memory than the file has
_LONGEST_NOTES = 256 << 20
_MOST_WORDS = 2 * LARGEST_PIECE // 8  # of a piece


class BlockKind(enums.IntEnum):
    """What a block holds."""

    NOTES = 1  # compressed JSON
    PIECE = 2  # a PIECE, and then bytes of a ring
    ROUND = 3
    END = 4
    PACKED_PIECE = 5  # a PIECE, and then the bytes as c_src/drain/packing.c packs them


class RecordedBlock(NamedTuple):
    """One block of a recording. A reader passes over a kind that it does not know."""

    kind: int
    contents: bytes

    @property
    def is_piece(self) -> bool:
        """Whether it holds a piece of a ring, packed or not."""
        return self.kind in (BlockKind.PIECE, BlockKind.PACKED_PIECE)


class BrokenRecordingError(Exception):
    """The rest of a recording cannot be read. The message says why."""


def notes_block(notes: dict[str, Any]) -> RecordedBlock:
    """Return the block that holds some notes."""
    return RecordedBlock(BlockKind.NOTES, zlib.compress(json.dumps(notes, separators=(",", ":")).encode(), 1))


def notes_in(block: RecordedBlock) -> Any:
    """Return the notes that a block holds. Raises zlib.error, ValueError or RecursionError."""
    return json.loads(zlib.decompressobj().decompress(block.contents, _LONGEST_NOTES))


def piece_block(producer: Producer, piece: Piece) -> RecordedBlock:
    """Return the block that holds a piece of a ring."""
    return RecordedBlock(BlockKind.PIECE, PIECE.pack(*producer, piece.size, piece.continues) + piece.data)


def producer_of(block: RecordedBlock) -> Producer:
    """Return the thread that wrote the piece in a block. Raises struct.error."""
    ring, pid, tid, _size, _continues = PIECE.unpack_from(block.contents)
    return Producer(ring, pid, tid)


def piece_in(block: RecordedBlock) -> Piece:
    """Return the piece that a block holds, without copying it. Raises struct.error."""
    *_producer, size, continues = PIECE.unpack_from(block.contents)
    return Piece(memoryview(block.contents)[PIECE.size :], size, bool(continues))


def round_block(horizon_ns: int, dropped: int) -> RecordedBlock:
    """Return the block that ends a round."""
    return RecordedBlock(BlockKind.ROUND, ROUND.pack(horizon_ns, dropped % 2**64))


def packed(block: RecordedBlock) -> RecordedBlock:
    """Compress a piece of whole 8-byte words to about a sixth of its size. Return any other block as it is."""
    words, odd = divmod(len(block.contents) - PIECE.size, 8)
    if block.kind != BlockKind.PIECE or odd or not 0 < words <= _MOST_WORDS:
        return block
    space = output_buffer(9 * words)
    size = drain().drain_pack(address_of(block.contents) + PIECE.size, words, space)
    return RecordedBlock(BlockKind.PACKED_PIECE, block.contents[: PIECE.size] + memoryview(space)[:size])


def unpacked(block: RecordedBlock) -> RecordedBlock:
    """Unpack a packed piece, as far as it goes if it is cut short. Return any other block as it is."""
    if block.kind != BlockKind.PACKED_PIECE:
        return block
    head, data, space = block.contents[: PIECE.size], block.contents[PIECE.size :], output_buffer(8 * _MOST_WORDS)
    words = drain().drain_unpack(data, len(data), _MOST_WORDS, space)
    return RecordedBlock(BlockKind.PIECE, head + memoryview(space)[: 8 * words])


def write_header(file: BinaryIO) -> None:
    """Write the header that begins a recording."""
    file.write(HEADER.pack(MAGIC, VERSION))


def write_block(file: BinaryIO, block: RecordedBlock) -> None:
    """Append a block to a recording, packed if it is a piece."""
    block = packed(block)
    file.write(_BLOCK.pack(block.kind, len(block.contents), zlib.crc32(block.contents)))
    file.write(block.contents)


def check_header(path: str, file: BinaryIO) -> int:
    """Read the header of a recording, and return its version. Raises BadFileError unless that can be read."""
    header = file.read(HEADER.size)
    if len(header) < HEADER.size and MAGIC.startswith(header[: len(MAGIC)]):
        raise BadFileError(f"{path}: is {'cut short inside its header' if header else 'empty'}, so it holds no events")
    if not header.startswith(MAGIC):
        raise BadFileError(f"{path}: is not a recording; `markpatch record` makes one")
    if not 1 <= (version := HEADER.unpack(header)[1]) <= VERSION:
        raise BadFileError(
            f"{path}: is a recording of format {version}, and this reads format {VERSION}; upgrade markpatch"
        )
    return int(version)


def read_blocks(file: BinaryIO) -> Iterator[RecordedBlock]:
    """Yield the blocks after the header. Pieces stay packed.

    Raises BrokenRecordingError, after yielding what there is of a last piece that is cut short.
    """
    while len(head := file.read(_BLOCK.size)) == _BLOCK.size:
        kind, size, checksum = _BLOCK.unpack(head)
        contents = b"".join(_read(file, size))
        is_whole = len(contents) == size
        if is_whole and zlib.crc32(contents) != checksum:
            raise BrokenRecordingError("is damaged")
        block = RecordedBlock(kind, contents)
        if not is_whole:
            if block.is_piece and len(contents) > PIECE.size:
                yield block
            break
        if kind == BlockKind.END:
            if file.read(1):
                raise BrokenRecordingError("has other bytes after its end")
            return
        yield block
    raise BrokenRecordingError("is truncated")


def _read(file: BinaryIO, size: int) -> Iterator[bytes]:
    while size and (data := file.read(min(size, _MOST_AT_ONCE))):
        size -= len(data)
        yield data
