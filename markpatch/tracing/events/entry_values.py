"""Gives a function's return the named values of its entry, so that one line tells which call has ended, and how."""

from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FRAME, EventType, EventTypes
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.events.text import CUT_STRING, EVENT, NULL_STRING

_WORD = 8


class _Unpacked(NamedTuple):
    """The parts of a packed event."""

    entry: int  # in the catalog
    values: list[bytes]  # a word for each field
    strings: list[bytes]  # the text of each field, which is empty unless it is a string
    details: bytes  # its stack and its true time, if it has those


class _Joined(NamedTuple):
    """The type of a return that has some of its entry's fields too."""

    entry: int  # in the catalog
    carried: list[int]  # the indexes of those fields in the entry's type


class EntryValues:
    """Takes each batch of a trace in turn. It does nothing until an entry has named values."""

    def __init__(self, traced_names: Callable[[], set[str]]) -> None:
        self._traced_names = traced_names
        self._pairer: SpanPairer | None = None
        self._types_seen = 0
        self._open: dict[int, bytes] = {}  # the entries of the calls that have not returned, by span
        self._joined: dict[tuple[int, int], _Joined | None] = {}  # by the types of the entry and of the return

    def added_to(self, batch: Batch) -> Batch:
        """Return the same events, with more fields in the returns."""
        event_types = batch.event_types
        if self._pairer is None and len(event_types.by_entry) > self._types_seen:
            self._types_seen = len(event_types.by_entry)
            if any(map(_has_values_to_carry, event_types.by_entry.values())):
                self._pairer = SpanPairer(self._traced_names)
        if self._pairer is None or not batch:
            return batch
        events = []
        for packed, (span, given_up) in zip(batch.each_packed(), self._pairer.pair(batch), strict=True):
            for number in given_up:
                self._open.pop(number, None)
            if entry := self._open.pop(span, None):
                events.append(self._joined_event(event_types, entry, packed))
                continue
            if span and _has_values_to_carry(event_types.by_entry[EVENT.unpack_from(packed)[1] & ~DETAILED]):
                self._open[span] = packed
            events.append(packed)
        return Batch(event_types, b"".join(events), len(events))

    def _joined_event(self, event_types: EventTypes, packed_entry: bytes, packed_return: bytes) -> bytes:
        """Return a packed return with its entry's named values, which go before the frame."""
        first, last = _unpacked(event_types, packed_entry), _unpacked(event_types, packed_return)
        if (first.entry, last.entry) not in self._joined:
            self._joined[first.entry, last.entry] = _join_types(event_types, first.entry, last.entry)
        if (joined := self._joined[first.entry, last.entry]) is None:
            return packed_return
        values = [*last.values[:-1], *(first.values[index] for index in joined.carried), last.values[-1]]
        body = b"".join([*values, *last.strings, *(first.strings[index] for index in joined.carried)])
        body += bytes(-len(body) % _WORD) + last.details
        _, _, *time_and_thread = EVENT.unpack_from(packed_return)
        entry = joined.entry | (DETAILED if last.details else 0)
        return EVENT.pack(EVENT.size + len(body), entry, *time_and_thread) + body


def _has_values_to_carry(event_type: EventType) -> bool:
    return event_type.kind is ProbeKind.FUNCTION_ENTRY and bool(event_type.named)


def _join_types(event_types: EventTypes, first_entry: int, last_entry: int) -> _Joined | None:
    """Add the type of a return with those of its entry's values that it does not read anew, if there are any."""
    first, last = event_types.by_entry[first_entry], event_types.by_entry[last_entry]
    own = {last.fields[index].path[0] for index in last.named}
    carried = [index for index in first.named if first.fields[index].path[0] not in own]
    if not carried or last.kind is not ProbeKind.FUNCTION_RETURN:
        return None
    fields = [*last.fields[:-1], *(first.fields[index]._replace(is_argument=False) for index in carried)]
    try:
        entry = event_types.add(EventType.of(last.kind, last.name, last.format, [*fields, last.fields[-1]]))
    except ValueError:  # Only a damaged recording has so many fields.
        return None
    return None if entry is None else _Joined(entry, carried)


def _unpacked(event_types: EventTypes, packed: bytes) -> _Unpacked:
    entry = EVENT.unpack_from(packed)[1]
    event_type = event_types.by_entry[entry & ~DETAILED]
    at = EVENT.size + _WORD * len(event_type.fields)
    values = [packed[start : start + _WORD] for start in range(EVENT.size, at, _WORD)]
    strings = [b""] * len(values)
    for index in event_type.strings:
        if (size := int.from_bytes(values[index], "little")) != NULL_STRING:
            strings[index] = packed[at : at + (size & ~CUT_STRING)]
            at += len(strings[index])
    details = b""
    if entry & DETAILED:
        _, frame_count = DETAILS.unpack_from(packed, len(packed) - DETAILS.size)
        details = packed[-DETAILS.size - frame_count * FRAME.size :]
    return _Unpacked(entry & ~DETAILED, values, strings, details)
