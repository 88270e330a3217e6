"""Decodes the entries that recorders publish in the shared catalog. A traced process can write any bytes there."""

import ctypes
import json

from markpatch.classes import NamedTuple
from markpatch.layouts import buffers as layout
from markpatch.layouts.buffers import TraceEventTypeStruct
from markpatch.layouts.probe import FieldTypeStruct
from markpatch.probes.fields import FieldType, TypeKind, argument_name, described_field
from markpatch.probes.markers import marker_refusal
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.events.event_types import EventType


class CatalogEntry(NamedTuple):
    """An entry of the catalog: the type of a probe's events, or the reason why the probe gives none."""

    name: str
    event_type: EventType | None = None
    problem: str | None = None
    text_size: int = 0  # how many characters of text were read for it

    @classmethod
    def of(cls, event_type: EventType) -> "CatalogEntry":
        """Return the entry for an event type."""
        texts = event_type.name, event_type.format, *(field.name for field in event_type.fields)
        labels = (text for field in event_type.fields for _, text in field.labels)
        return cls(event_type.name, event_type, None, sum(map(len, (*texts, *labels))))


DAMAGED = CatalogEntry("")


def decode_entry(data: bytes) -> CatalogEntry | None:
    """Return the entry that starts these bytes, or None if it goes on past their end."""
    *texts, rest = data[1:].split(b"\0", 2)
    if len(texts) < 2:
        return None
    name, text = map(_decoded, texts)
    if data[0] == layout.ENTRY_FAILURE:
        problem = f"cannot switch on '{name}': {text}; where code cannot be written, use MARK_SLOTS"
        return CatalogEntry(name, None, problem, len(name) + len(text))
    if data[0] == layout.ENTRY_FORMAT:
        refusal = marker_refusal(name, text)
        return CatalogEntry(name, None if refusal else EventType.of_marker(name, text), refusal, len(name) + len(text))
    if data[0] != layout.ENTRY_EVENT_TYPE:
        return DAMAGED
    try:
        event_type = _event_type(name, text, rest)
    except (ValueError, TypeError, KeyError, RecursionError):
        return DAMAGED
    return event_type and CatalogEntry.of(event_type)


def _event_type(name: str, format: str, data: bytes) -> EventType | None:
    """Read the field names and the struct trace_event_type that follow a format. Return None if they are cut short."""
    listed_names, _, data = data.partition(b"\0")
    if len(data) < ctypes.sizeof(TraceEventTypeStruct):
        return None
    header = TraceEventTypeStruct.from_buffer_copy(data)
    if len(data) < TraceEventTypeStruct.fields.offset + header.count * ctypes.sizeof(FieldTypeStruct):
        return None
    types = (FieldTypeStruct * header.count).from_buffer_copy(data, TraceEventTypeStruct.fields.offset)
    names = json.loads(listed_names) if listed_names else [[argument_name(index)] for index in range(header.count)]
    fields = [
        described_field(FieldType(TypeKind(field_type.kind), field_type.size), described)
        for described, field_type in zip(names, types, strict=True)
    ]
    return EventType.of(ProbeKind(header.kind), name, format, fields)


def _decoded(text: bytes) -> str:
    return text.decode(errors="surrogateescape")
