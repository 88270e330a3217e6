"""Turns the events that have passed --where back into the blocks of a recording (docs/formats.md)."""

import itertools
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FRAME, HEADER, EventType
from markpatch.tracing.events.rounds import LARGEST_PIECE, Piece, Producer
from markpatch.tracing.events.text import CUT_STRING, EVENT, NULL_STRING
from markpatch.tracing.recording.file_format import RecordedBlock, piece_block, round_block

# A replay restores the true time of a held-back event only while it applies a condition, so the file stores this one.
# The user's own condition is not stored, as it may quote the very text that was to be left out.
ALWAYS_TRUE = "pid >= 0"


class _Selected(NamedTuple):
    """An event that has passed: the fields of its struct event, and all its bytes."""

    size: int
    entry: int
    time_ns: int
    pid: int
    tid: int
    packed: bytes


class EventEncoder:
    """Encodes the batches of one trace, so that a replay gives the same events in the same order."""

    def __init__(self) -> None:
        self._dropped_sent = self._latest_ns = 0

    def blocks(self, batch: Batch, dropped: int) -> Iterator[RecordedBlock]:
        """Yield the events of a batch, and a round that lets a reader release them."""
        records: dict[tuple[int, int], bytearray] = {}
        events = [_Selected._make((*EVENT.unpack_from(packed), packed)) for packed in batch.each_packed()]
        for event, following in itertools.zip_longest(events, events[1:]):
            thread = event.pid, event.tid
            own = records.setdefault(thread, bytearray())
            own += _record(
                event, batch.event_types.by_entry[event.entry & ~DETAILED], self._place_in_time(event, following)
            )
            if len(own) > LARGEST_PIECE // 2:
                yield _piece(*thread, records.pop(thread))
        for thread, own in records.items():
            yield _piece(*thread, own)
        if events or dropped != self._dropped_sent:
            self._dropped_sent = dropped
            yield round_block(self._latest_ns, dropped)

    def _place_in_time(self, event: _Selected, following: _Selected | None) -> int:
        """Return the time by which a reader is to sort an event.

        The first event of a span may have waited for the verdict on its last, and then goes just before that one.
        """
        if event.time_ns >= self._latest_ns:
            self._latest_ns = event.time_ns
        elif following and (following.pid, following.tid) == (event.pid, event.tid):
            self._latest_ns = max(self._latest_ns, following.time_ns)
        return self._latest_ns


def _piece(pid: int, tid: int, records: bytearray) -> RecordedBlock:
    return piece_block(Producer(0, pid, tid), Piece(bytes(records), len(records), continues=False))


def _record(event: _Selected, event_type: EventType, time_ns: int) -> bytes:
    """Return a ring's record for an event. The padding is zeroed, since it may hold bytes of rejected events."""
    end = event_type.values.size
    if event_type.strings:
        values = event_type.values.unpack_from(event.packed)
        end += sum(values[index] & ~CUT_STRING for index in event_type.strings if values[index] != NULL_STRING)
    body, entry = event.packed[EVENT.size : end] + bytes(-end % 8), event.entry
    if entry & DETAILED or time_ns != event.time_ns:
        details_at = event.size - DETAILS.size
        frame_count = DETAILS.unpack_from(event.packed, details_at)[1] if entry & DETAILED else 0
        body += event.packed[details_at - frame_count * FRAME.size : details_at]
        body += DETAILS.pack(event.time_ns if time_ns != event.time_ns else 0, frame_count)
        entry |= DETAILED
    return HEADER.pack(HEADER.size + len(body), entry, time_ns) + body
