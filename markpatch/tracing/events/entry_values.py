"""Gives a function's return the named values of its entry, so that one line tells which call has ended, and how."""

import ctypes
from collections.abc import Callable, Sequence

from markpatch.layouts.buffers import TRACE_MAX_ENTRIES
from markpatch.layouts.drain import JOINED, JOINING_ASKS, NONE, JoinStruct
from markpatch.native.drain import GrowingBuffer, JoiningStruct, address_of, check_memory, drain
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import EventType, EventTypes
from markpatch.tracing.events.spans import SpanPairer


class EntryValues:
    """Takes each batch of a trace in turn. It does nothing until an entry has named values."""

    def __init__(self, traced_names: Callable[[], Sequence[str]]) -> None:
        self._traced_names = traced_names
        self._joiner: _Joiner | None = None
        self._types_seen = 0

    def added_to(self, batch: Batch) -> Batch:
        """Return the same events, with more fields in the returns."""
        if self._joiner is None:
            learned = batch.event_types.learned_since(self._types_seen)
            self._types_seen += len(learned)
            if any(_has_values_to_carry(event_type) for _, event_type in learned):
                self._joiner = _Joiner(self._traced_names)
        return self._joiner.joined(batch) if self._joiner and batch else batch


class _Joiner:
    """Runs c_src/drain/entry_values.c, and tells it what to do for each pair of event types that it meets."""

    def __init__(self, traced_names: Callable[[], Sequence[str]]) -> None:
        self._pairer, self._output = SpanPairer(traced_names), GrowingBuffer()
        self._lists: dict[int, bytes] = {}  # by the entry of a return, its list of struct join
        self._joins = (ctypes.c_char_p * TRACE_MAX_ENTRIES)()  # the same, as the drain reads it

    def joined(self, batch: Batch) -> Batch:
        """Return the next events of the trace, with more fields in the returns."""
        event_types, start = batch.event_types, address_of(batch.data)
        self._pairer.learn_roles(event_types)
        job = JoiningStruct(pairing=self._pairer.address, next=start, end=start + len(batch.data))
        job.types, job.joins, job.out = map(ctypes.addressof, [event_types.packed, self._joins, self._output.struct])
        while (outcome := drain().drain_join(job)) == JOINING_ASKS:
            others = self._lists.get(job.last_entry, bytes(JoinStruct(first_entry=NONE)))
            self._lists[job.last_entry] = bytes(_join_types(event_types, job.first_entry, job.last_entry)) + others
            self._joins[job.last_entry] = self._lists[job.last_entry]
        check_memory(outcome == JOINED)
        return Batch(event_types, *self._output.take())


def _has_values_to_carry(event_type: EventType) -> bool:
    return event_type.kind is ProbeKind.FUNCTION_ENTRY and bool(event_type.named)


def _join_types(event_types: EventTypes, first_entry: int, last_entry: int) -> JoinStruct:
    """Add the type of a return with those of its entry's values that it does not read anew, if there are any."""
    first, last = event_types.by_entry[first_entry], event_types.by_entry[last_entry]
    own = {last.fields[index].path[0] for index in last.named}
    carried = [index for index in first.named if first.fields[index].path[0] not in own]
    unchanged = JoinStruct(first_entry=first_entry)
    if not carried or not _has_values_to_carry(first) or last.kind is not ProbeKind.FUNCTION_RETURN:
        return unchanged
    fields = [*last.fields[:-1], *(first.fields[index]._replace(is_argument=False) for index in carried)]
    try:
        entry = event_types.add(EventType.of(last.kind, last.name, last.format, [*fields, last.fields[-1]]))
    except ValueError:  # Only a damaged recording has so many fields.
        return unchanged
    return unchanged if entry is None else JoinStruct(sum(1 << index for index in carried), first_entry, entry)
