"""Writes what a trace gives to a file."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from markpatch.tracing.recording.encoder import ALWAYS_TRUE, EventEncoder
from markpatch.tracing.recording.file_format import BlockKind, RecordedBlock, write_block, write_header
from markpatch.tracing.recording.replay import Played, first_block
from markpatch.tracing.session import DrainedTrace


class Recorded(NamedTuple):
    """What `record` has done."""

    dropped: int
    notices: list[str]
    status: int | None  # as a Trace's


def save(trace: DrainedTrace, file: BinaryIO, between_rounds: Callable[[], None] = lambda: None) -> Recorded:
    """Write its recording until it ends. This raises OSError if the file is full, and what that has can be read."""
    write_header(file)
    if trace.query.condition:
        _save_selected(trace, file, between_rounds)
    else:
        _save_rings(trace, file, between_rounds)
    write_block(file, RecordedBlock(BlockKind.END, b""))
    file.flush()
    return Recorded(trace.dropped, trace.notices, trace.status)


def _save_rings(trace: DrainedTrace, file: BinaryIO, between_rounds: Callable[[], None]) -> None:
    """Copy all that the rings hold, without looking at each event."""

    def written() -> Iterator[RecordedBlock]:
        for blocks in itertools.chain([[first_block(None, trace.query)]], trace.rounds()):
            for block in blocks:
                write_block(file, block)
                yield block
            file.flush()
            between_rounds()

    blocks = written()
    if trace.query.count:  # only the events themselves show when there are enough
        deque(Played("the recording", blocks).packed_batches(), maxlen=0)
        trace.stop()
    deque(blocks, maxlen=0)


def _save_selected(trace: DrainedTrace, file: BinaryIO, between_rounds: Callable[[], None]) -> None:
    """Write only the events that pass --where. The rings also hold those that no hit could decide."""
    write_block(file, first_block(ALWAYS_TRUE, trace.query))
    encoder = EventEncoder(trace.recorded_names)
    for batch in trace.packed_batches():
        for block in encoder.blocks(batch, trace.dropped):
            write_block(file, block)
        file.flush()
        between_rounds()
