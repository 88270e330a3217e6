"""Tells the drain where events of some types have the fields of `stat --by` and `--sum`."""

import ctypes
from collections.abc import Sequence

from markpatch.classes import NamedTuple
from markpatch.layouts.drain import (
    FROM_DURATION,
    FROM_FIRST,
    FROM_LAST,
    FROM_NAME,
    FROM_NOTHING,
    FROM_PID,
    FROM_STACK,
    FROM_TID,
    LabelStruct,
    RowPlanStruct,
    ValueSourceStruct,
)
from markpatch.probes.fields import Labels
from markpatch.tracing.events.event_types import EventType
from markpatch.tracing.events.fields import EventField

_ALWAYS_THERE = {"name": FROM_NAME, "pid": FROM_PID, "tid": FROM_TID, "stack": FROM_STACK}


class _ValueSource(NamedTuple):
    """Where a span or an event has a field."""

    kind: int = FROM_NOTHING
    value_index: int = 0  # in the first or the last event
    labels: Labels = ()  # by the 64 bits of each value, and in order of those


def row_plan(
    name: int, by: Sequence[EventField], summed: EventField | None, first: EventType, last: EventType | None
) -> bytes:
    """Return the struct row_plan for spans that have these types of event, or for an event that has no `last`."""
    added = _source_of(summed, first, last) if summed else _ValueSource()
    sources = [_source_of(field, first, last) for field in by]
    labels_at = ctypes.sizeof(RowPlanStruct) + len(sources) * ctypes.sizeof(ValueSourceStruct)
    texts_at = labels_at + sum(len(source.labels) for source in sources) * ctypes.sizeof(LabelStruct)
    packed_sources, labels, texts = bytearray(), bytearray(), bytearray()
    for kind, index, own_labels in sources:
        packed_sources += bytes(ValueSourceStruct(kind, index, labels_at + len(labels), len(own_labels)))
        for value, label in own_labels:
            text = label.encode(errors="surrogatepass")
            labels += bytes(LabelStruct(value % 2**32, value >> 32, texts_at + len(texts), len(text)))
            texts += text
    head = RowPlanStruct(texts_at + len(texts), name, len(sources), ValueSourceStruct(added.kind, added.value_index))
    return b"".join([bytes(head), packed_sources, labels, texts])


def _source_of(field: EventField, first: EventType, last: EventType | None) -> _ValueSource:
    """Find a field. A named value is the first event's, or else the last one's."""
    if field.name in _ALWAYS_THERE:
        return _ValueSource(_ALWAYS_THERE[field.name])
    if field.name == "duration":
        return _ValueSource(FROM_DURATION) if last else _ValueSource()
    if field.name != "ret" and (index := field.index_in(first)) is not None:
        return _ValueSource(FROM_FIRST, index, _labels_of(first, index) if field.is_value else ())
    if last and field.argument is None and (index := field.index_in(last)) is not None:
        return _ValueSource(FROM_LAST, index, _labels_of(last, index) if field.is_value else ())
    return _ValueSource()


def _labels_of(event_type: EventType, index: int) -> Labels:
    """Return the first label of each value that a field can have, as _ValueSource has them."""
    labels, least = event_type.fields[index].labels, -(2**63) if event_type.codes[index].islower() else 0
    possible = {value % 2**64: label for value, label in reversed(labels) if least <= value < least + 2**64}
    return tuple(sorted(possible.items()))
