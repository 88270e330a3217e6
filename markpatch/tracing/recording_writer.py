"""Writes a live trace to a file, for `record`."""

import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import BinaryIO

from markpatch.classes import NamedTuple
from markpatch.tracing.events.event_types import FOR_EVER
from markpatch.tracing.events.reader import EventReader
from markpatch.tracing.events.rounds import NewRecords, Round
from markpatch.tracing.recording.file_format import (
    BlockKind,
    RecordedBlock,
    piece_block,
    round_block,
    write_block,
    write_header,
)
from markpatch.tracing.recording.notes import ALWAYS_TRUE, NotesEncoder, opening_notes
from markpatch.tracing.session import LiveTrace


class Recorded(NamedTuple):
    """The outcome of `record`."""

    dropped: int  # hits that could not be recorded
    notices: list[str]
    status: int | None  # the command's exit status, as in Trace.status


def save(trace: LiveTrace, file: BinaryIO, between_rounds: Callable[[], None] = lambda: None) -> Recorded:
    """Write a trace to a file until it ends. Raises OSError if the disk is full; the file so far can still be read."""
    write_header(file)
    write_block(file, opening_notes(ALWAYS_TRUE if trace.query.condition else None, trace.query))
    notes = NotesEncoder(trace.catalog, trace.recorded_names)
    for blocks in _selected_events(trace, notes) if trace.query.condition else _whole_rings(trace, notes):
        for block in chain(notes.new_blocks(), blocks):
            write_block(file, block)
        file.flush()
        between_rounds()
    write_block(file, RecordedBlock(BlockKind.END, b""))
    file.flush()
    return Recorded(trace.dropped, trace.notices, trace.status)


def _selected_events(trace: LiveTrace, notes: NotesEncoder) -> Iterator[Iterator[RecordedBlock]]:
    """Yield the blocks of each batch that has passed --where. Whole rings would also hold events that fail it."""
    from markpatch.tracing.recording.encoder import EventEncoder

    encoder, trace.keeps_gaps = EventEncoder(), True
    for batch in trace.packed_batches():
        if trace.query.stack:
            notes.add_stacks(batch)
        yield encoder.blocks(batch, trace.dropped)


def _whole_rings(trace: LiveTrace, notes: NotesEncoder) -> Iterator[Iterator[RecordedBlock]]:
    """Yield the blocks of each round. They are copies of the rings, which are read only for --count and --stack."""
    encoder, rounds = _RoundEncoder(), trace.rounds()
    if trace.query.stack:
        rounds = _noting_stacks(notes, trace, rounds)
    if trace.query.count:
        rounds = _stopping_after(trace.query.count, trace, rounds)
    for round in rounds:
        yield encoder.blocks(round, trace.dropped)
    yield iter([round_block(trace.ended_ns, trace.dropped)])  # This tells how long the unfinished spans have taken.


def _stopping_after(count: int, trace: LiveTrace, rounds: Iterator[Round]) -> Iterator[Round]:
    """Pass on all the rounds of a trace, and stop the trace once they have held enough events."""
    reader = EventReader(trace.catalog)
    for round in rounds:
        if count <= 0:
            yield round
            continue
        for_file, for_reader = _two_of(round)
        yield for_file
        count -= sum(len(batch.without_gaps()) for batch in reader.read(for_reader))
        if count <= 0:
            trace.stop()


def _noting_stacks(notes: NotesEncoder, trace: LiveTrace, rounds: Iterator[Round]) -> Iterator[Round]:
    """Pass on each round, once the notes have the stacks of the events that it releases."""
    reader = EventReader(trace.catalog)
    for round in rounds:
        for_file, for_reader = _two_of(round)
        for batch in reader.read(for_reader):
            notes.add_stacks(batch)
        yield for_file


def _two_of(round: Round) -> Iterator[Round]:
    """Yield two copies of a round, whose pieces can be taken only once."""
    pieces = {producer: list(own) for producer, own in round.records}
    for _ in range(2):
        yield Round([NewRecords(producer, iter(own)) for producer, own in pieces.items()], round.horizon_ns)


class _RoundEncoder:
    """Turns rounds into blocks. It leaves out rounds that say nothing new, so that an idle recording does not grow."""

    def __init__(self) -> None:
        self._written_horizon_ns = self._written_dropped = 0
        self._latest_records_ns = 0  # No event in the file is later than this.

    def blocks(self, round: Round, dropped: int) -> Iterator[RecordedBlock]:
        """Yield the pieces of a round, and then the block that ends it."""
        for producer, pieces in round.records:
            for piece in pieces:
                yield piece_block(producer, piece)
            self._latest_records_ns = time.monotonic_ns()
        has_events_to_release = self._written_horizon_ns < self._latest_records_ns
        if has_events_to_release or dropped != self._written_dropped or round.horizon_ns == FOR_EVER:
            self._written_horizon_ns, self._written_dropped = round.horizon_ns, dropped
            yield round_block(round.horizon_ns, dropped)
