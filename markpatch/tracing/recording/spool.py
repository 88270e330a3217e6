"""Blocks that wait to be played, so that a burst of events need not wait for Python."""

import contextlib
import os
import tempfile
from collections import deque
from typing import IO, NamedTuple

from markpatch.tracing.recording.file_format import RecordedBlock, packed, unpacked

_UNPACKED, _IN_MEMORY, _ON_DISK = 4 << 20, 32 << 20, 2 << 30  # bytes


class _Spilled(NamedTuple):
    kind: int
    offset: int
    size: int


class Spool:
    """A queue. Once it is long its blocks are packed, and then they go to a temporary file with no name."""

    def __init__(self) -> None:
        self._queue: deque[RecordedBlock | _Spilled] = deque()
        self._file: IO[bytes] | None = None
        self._in_memory = self._end = self._stored = 0
        self._has_failed = False

    def __bool__(self) -> bool:
        return bool(self._queue)

    @property
    def is_full(self) -> bool:
        """Whether to leave events in the rings for now."""
        return self._in_memory > _IN_MEMORY and (self._has_failed or self._end > _ON_DISK)

    def put(self, block: RecordedBlock) -> None:
        """It is kept even if the spool is full."""
        block = packed(block) if self._in_memory > _UNPACKED else block
        if self._in_memory > _IN_MEMORY and not self.is_full:
            with contextlib.suppress(OSError):
                self._file = self._file or tempfile.TemporaryFile(prefix="markpatch-")  # noqa: SIM115
                if os.pwrite(self._file.fileno(), block.contents, self._end) == len(block.contents):
                    self._queue.append(_Spilled(block.kind, self._end, len(block.contents)))
                    self._end, self._stored = self._end + len(block.contents), self._stored + 1
                    return
            self._has_failed = True
        self._queue.append(block)
        self._in_memory += len(block.contents)

    def take(self) -> RecordedBlock:
        """The oldest."""
        oldest = self._queue.popleft()
        if isinstance(oldest, RecordedBlock):
            self._in_memory -= len(oldest.contents)
            return unpacked(oldest)
        assert self._file
        block = RecordedBlock(oldest.kind, os.pread(self._file.fileno(), oldest.size, oldest.offset))
        self._stored -= 1
        if not self._stored:
            self.close()
        return unpacked(block)

    def close(self) -> None:
        """Let go of the file."""
        if self._file:
            self._file.close()
        self._file, self._end, self._has_failed = None, 0, False
