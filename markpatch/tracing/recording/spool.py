"""Holds the records that the reader has not got to yet, so that a burst of events need not wait in the rings."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

from markpatch.classes import NamedTuple
from markpatch.tracing.events.rounds import LARGEST_PIECE, NewRecords, Piece, Producer, Round
from markpatch.tracing.recording.file_format import RecordedBlock, packed, piece_block, piece_in, unpacked

# The spool packs new pieces once it holds _UNPACKED bytes, and writes them to a file once it holds _IN_MEMORY bytes.
# It is full when that file reaches _ON_DISK bytes.
_UNPACKED, _IN_MEMORY, _ON_DISK = 4 << 20, 32 << 20, 2 << 30


class _BlockOnDisk(NamedTuple):
    """Where the contents of a block are in the temporary file."""

    kind: int
    offset: int
    size: int


_StoredPiece = Piece | RecordedBlock | _BlockOnDisk


class Spool:
    """Keeps pieces in memory at first, then packed, and then in a temporary file that has no name."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._bytes_in_memory = self._file_size = self._blocks_on_disk = 0
        self._has_write_failed = False

    @property
    def is_full(self) -> bool:
        """Whether records should be left in the rings for now."""
        return self._bytes_in_memory > _IN_MEMORY and (self._has_write_failed or self._file_size > _ON_DISK)

    def store(self, round: Round, has_ended: Callable[[], bool] = lambda: False) -> Round:
        """Take all the pieces of a round now, even if the spool is full. Return a round that gets them from here.

        In a long round it asks whether recording `has_ended`. If so, the rings need no space, and it leaves the rest.
        """
        records, is_needed = [], True
        for producer, pieces in round.records:
            stored = deque[_StoredPiece]()
            while is_needed and (piece := next(pieces, None)):
                stored.append(self._put(producer, piece))
                is_needed = piece.size < LARGEST_PIECE or not has_ended()
            records.append(NewRecords(producer, itertools.chain(self._take_each(stored), pieces)))
        return Round(records, round.horizon_ns)

    def close(self) -> None:
        """Release the temporary file."""
        if self._file:
            self._file.close()
        self._file, self._file_size, self._has_write_failed = None, 0, False

    def _put(self, producer: Producer, piece: Piece) -> _StoredPiece:
        if self._bytes_in_memory <= _UNPACKED:
            self._bytes_in_memory += len(piece.data)
            return piece
        block = packed(piece_block(producer, piece))
        if self._bytes_in_memory > _IN_MEMORY and not self.is_full and (on_disk := self._write(block)):
            return on_disk
        self._bytes_in_memory += len(block.contents)
        return block

    def _write(self, block: RecordedBlock) -> _BlockOnDisk | None:
        """Append a block to the temporary file. Return None if that fails, as on a full disk."""
        import tempfile

        place = _BlockOnDisk(block.kind, self._file_size, len(block.contents))
        with contextlib.suppress(OSError):
            self._file = self._file or tempfile.TemporaryFile(prefix="markpatch-")  # noqa: SIM115
            if os.pwrite(self._file.fileno(), block.contents, place.offset) == place.size:
                self._file_size += place.size
                self._blocks_on_disk += 1
                return place
        self._has_write_failed = True
        return None

    def _take_each(self, stored: deque[_StoredPiece]) -> Iterator[Piece]:
        while stored:
            yield self._take(stored.popleft())

    def _take(self, stored: _StoredPiece) -> Piece:
        if isinstance(stored, Piece):
            self._bytes_in_memory -= len(stored.data)
            return stored
        if isinstance(stored, RecordedBlock):
            self._bytes_in_memory -= len(stored.contents)
            return piece_in(unpacked(stored))
        assert self._file
        block = RecordedBlock(stored.kind, os.pread(self._file.fileno(), stored.size, stored.offset))
        self._blocks_on_disk -= 1
        if not self._blocks_on_disk:
            self.close()
        return piece_in(unpacked(block))
