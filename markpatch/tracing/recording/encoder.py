"""Turns the events that have passed --where back into the blocks of a recording (docs/formats.md)."""

import ctypes
from collections.abc import Iterator

from markpatch.layouts.drain import ThreadRecordsStruct
from markpatch.native.drain import EncodingStruct, address_of, check_memory, drain, output_buffer, struct_of
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.rounds import LARGEST_PIECE, Piece, Producer
from markpatch.tracing.recording.file_format import RecordedBlock, piece_block, round_block

_THREAD_RECORDS = struct_of(ThreadRecordsStruct)  # a pid, a tid, and the size of the records that follow


class EventEncoder:
    """Encodes the batches of one trace, so that a replay gives the same events in the same order."""

    def __init__(self) -> None:
        self._job = EncodingStruct(capacity=LARGEST_PIECE)
        self._dropped_sent = 0

    def blocks(self, batch: Batch, dropped: int) -> Iterator[RecordedBlock]:
        """Yield the events of a batch, and a round that lets a reader release them."""
        job, start = self._job, address_of(batch.data)
        job.next, job.end = start, start + len(batch.data)
        while job.next != job.end:
            output = output_buffer(job.capacity)
            check_memory(drain().drain_encode(job, batch.event_types.packed, output))
            yield from _pieces_in(ctypes.string_at(output, job.written))
        if batch or dropped != self._dropped_sent:
            self._dropped_sent = dropped
            yield round_block(job.latest, dropped)


def _pieces_in(output: bytes) -> Iterator[RecordedBlock]:
    """Yield a block for each thread that the drain has written records of."""
    at = 0
    while at < len(output):
        pid, tid, size = _THREAD_RECORDS.unpack_from(output, at)
        at += _THREAD_RECORDS.size + size
        yield piece_block(Producer(0, pid, tid), Piece(output[at - size : at], size, continues=False))
