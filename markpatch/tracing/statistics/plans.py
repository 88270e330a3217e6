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
    if field.is_value:
        return _named_source(field.name, first, last)
    if field.argument is not None:
        return _ValueSource(FROM_FIRST, field.argument) if field.argument < first.argument_count else _ValueSource()
    if field.name == "ret":
        return _ValueSource(FROM_LAST) if last and last.argument_count else _ValueSource()
    if field.name == "duration":
        return _ValueSource(FROM_DURATION) if last else _ValueSource()
    return _ValueSource(_ALWAYS_THERE[field.name])


def _named_source(value: str, first: EventType, last: EventType | None) -> _ValueSource:
    """Find a named value in the first event, or else in the last."""
    from markpatch.probes.values.syntax import spelling_of

    name = spelling_of(value)
    for kind, event_type in (FROM_FIRST, first), (FROM_LAST, last):
        if event_type is None:
            break
        for index in event_type.named:
            if event_type.fields[index].name == name:
                is_signed = event_type.codes[index].islower()
                return _ValueSource(kind, index, _by_bits(event_type.fields[index].labels, is_signed))
    return _ValueSource()


def _by_bits(labels: Labels, is_signed: bool) -> Labels:
    """Return the first label of each value that a field can have, as _ValueSource has them."""
    least = -(2**63) if is_signed else 0
    possible = {value % 2**64: label for value, label in reversed(labels) if least <= value < least + 2**64}
    return tuple(sorted(possible.items()))
