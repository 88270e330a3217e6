"""Writes what a trace gives to a file."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from markpatch.errors import WriteError
from markpatch.tracing.recording import BlockKind, RecordedBlock, write_block, write_header
from markpatch.tracing.replay import Played, first_block
from markpatch.tracing.session import DrainedTrace


class Recorded(NamedTuple):
    """What `record` has done."""

    dropped: int
    notices: list[str]
    status: int | None  # as a Trace's


class OutputFile(contextlib.ExitStack):
    """Opened before the trace, so that a bad path starts nothing; emptied after, so that a refusal loses nothing."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path, self._is_new = path, not os.path.lexists(path)
        try:
            self._file = open(path, "ab")  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from error
        self.push(self._explain)
        self.enter_context(self._file)

    def begin(self) -> BinaryIO:
        """Empty it, and give it."""
        self._is_new = False
        if os.path.isfile(self._path):
            self._file.truncate(0)
        return self._file

    def _explain(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._is_new:
            os.unlink(self._path)
        if isinstance(error, OSError):
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> WriteError:
        return WriteError(f"{self._path}: cannot write the trace: {error.strerror}")


def save(trace: DrainedTrace, file: BinaryIO, between_rounds: Callable[[], None] = lambda: None) -> Recorded:
    """Write its recording until it ends. This raises OSError if the file is full, and what that has can be read."""

    def written() -> Iterator[RecordedBlock]:
        for blocks in itertools.chain([[first_block(trace.query)]], trace.rounds()):
            for block in blocks:
                write_block(file, block)
                yield block
            file.flush()
            between_rounds()

    write_header(file)
    blocks = written()
    if trace.query.count:  # only the events themselves show when there are enough
        deque(Played("the recording", blocks).packed_batches(), maxlen=0)
        trace.stop()
    deque(blocks, maxlen=0)
    write_block(file, RecordedBlock(BlockKind.END, b""))
    file.flush()
    return Recorded(trace.dropped, trace.notices, trace.status)
