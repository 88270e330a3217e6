"""Turns the events that have passed --where back into the blocks of a recording (docs/formats.md)."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FRAME, HEADER, EventType
from markpatch.tracing.events.text import CUT_STRING, EVENT, NULL_STRING
from markpatch.tracing.recording.file_format import LARGEST_PIECE, PIECE, ROUND, BlockKind, RecordedBlock, notes_block

# A reader gives a late event its true time as it applies a condition, so the file needs one. It is not the user's,
# which may quote the very text that was to be left out.
ALWAYS_TRUE = "pid >= 0"


class _Selected(NamedTuple):
    """A struct event, with the fields of its header."""

    size: int
    entry: int
    time_ns: int
    pid: int
    tid: int
    packed: bytes


class EventEncoder:
    """Encodes the batches of one trace, so that a replay gives the same events in the same order."""

    def __init__(self, names: Callable[[], set[str]]) -> None:
        """`names` gives those of the events that are being recorded."""
        self._names = names
        self._names_sent: set[str] = set()
        self._modules_sent: set[int] = set()
        self._formats_sent = self._dropped_sent = self._latest_ns = 0

    def blocks(self, batch: Batch, dropped: int) -> Iterator[RecordedBlock]:
        """Yield the notes that are new, the events of a batch, and a round that lets a reader release them."""
        assert isinstance(batch.event_types, Catalog)
        if notes := self._new_notes(batch.event_types):
            yield notes_block(notes)
        records: dict[tuple[int, int], bytearray] = {}
        events = [_Selected._make((*EVENT.unpack_from(packed), packed)) for packed in batch.each_packed()]
        for event, following in itertools.zip_longest(events, events[1:]):
            thread = event.pid, event.tid
            own = records.setdefault(thread, bytearray())
            own += _record(
                event, batch.event_types.shapes[event.entry & ~DETAILED], self._place_in_time(event, following)
            )
            if len(own) > LARGEST_PIECE // 2:
                yield _piece(*thread, records.pop(thread))
        for thread, own in records.items():
            yield _piece(*thread, own)
        if events or dropped != self._dropped_sent:
            self._dropped_sent = dropped
            yield RecordedBlock(BlockKind.ROUND, ROUND.pack(self._latest_ns, dropped % 2**64))

    def _place_in_time(self, event: _Selected, following: _Selected | None) -> int:
        """Return the time by which a reader is to sort an event.

        The first event of a span may have waited for the verdict on its last, and then goes just before that one.
        """
        if event.time_ns >= self._latest_ns:
            self._latest_ns = event.time_ns
        elif following and (following.pid, following.tid) == (event.pid, event.tid):
            self._latest_ns = max(self._latest_ns, following.time_ns)
        return self._latest_ns

    def _new_notes(self, catalog: Catalog) -> dict[str, Any]:
        notes: dict[str, Any] = {}
        if formats := catalog.formats[self._formats_sent :]:
            notes["formats"], self._formats_sent = formats, len(catalog.formats)
        if len(self._names()) != len(self._names_sent):
            notes["names"] = sorted(self._names() - self._names_sent)
            self._names_sent.update(notes["names"])
        if numbers := catalog.stacks.modules.keys() - self._modules_sent:
            notes["modules"] = [(number, *catalog.stacks.modules[number]()) for number in numbers]
            self._modules_sent |= numbers
        return notes


def _piece(pid: int, tid: int, records: bytearray) -> RecordedBlock:
    return RecordedBlock(BlockKind.PIECE, PIECE.pack(0, pid, tid, len(records), False) + records)


def _record(event: _Selected, shape: EventType, time_ns: int) -> bytes:
    """Return a ring's record for an event. Its padding is cleared, as in a ring that holds bytes of older events."""
    end = shape.values.size
    if shape.strings:
        values = shape.values.unpack_from(event.packed)
        end += sum(values[index] & ~CUT_STRING for index in shape.strings if values[index] != NULL_STRING)
    body, entry = event.packed[EVENT.size : end] + bytes(-end % 8), event.entry
    if entry & DETAILED or time_ns != event.time_ns:
        details_at = event.size - DETAILS.size
        frame_count = DETAILS.unpack_from(event.packed, details_at)[1] if entry & DETAILED else 0
        body += event.packed[details_at - frame_count * FRAME.size : details_at]
        body += DETAILS.pack(event.time_ns if time_ns != event.time_ns else 0, frame_count)
        entry |= DETAILED
    return HEADER.pack(HEADER.size + len(body), entry, time_ns) + body
