"""Writes events as JSON Lines. This lays out the line of each event type once, and c_src/drain/json.c fills it in."""

import ctypes
import json
from collections.abc import Iterator
from typing import TextIO

from markpatch.layouts.buffers import TRACE_MAX_ENTRIES
from markpatch.layouts.drain import JSON_ARGUMENT, JSON_CUT, JSON_FIELD, JSON_HEAD, JSON_STACK, JSON_TEXT, PartStruct
from markpatch.native.drain import drain
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.display import nested
from markpatch.tracing.events.event import StackFrame, labels_by_value
from markpatch.tracing.events.event_types import EventType
from markpatch.tracing.events.text import FormatPart, packed_parts
from markpatch.tracing.output.lines import PrintingWriter

SCHEMA = 1

_Piece = str | FormatPart  # of a line: text that all events of the type have, or a place for what differs


class JsonWriter(PrintingWriter):
    """Writes each event as a JSON object on a line of its own."""

    def __init__(self, stream: TextIO, has_stacks: bool = False) -> None:
        super().__init__(stream, has_stacks, frame_json)
        self._layouts = (ctypes.c_char_p * TRACE_MAX_ENTRIES)()
        self._job.layouts = ctypes.addressof(self._layouts)
        self._types_seen = 0

    def write(self, batch: Batch) -> None:
        self._learn(batch)
        for entry, event_type in batch.event_types.learned_since(self._types_seen):
            self._layouts[entry] = _layout_of(event_type, self._has_stacks)
            self._types_seen += 1
        self._print(drain().drain_print_json, batch.data)


def frame_json(frame: StackFrame) -> bytes:
    """Return a frame as a JSON object."""
    return json.dumps(frame._asdict(), separators=(",", ":")).encode()


def _layout_of(event_type: EventType, has_stacks: bool) -> bytes:
    """Return the struct event_type that describes the lines of an event type."""
    parts, text = [], ""
    for piece in _line_pieces(event_type, has_stacks):
        if isinstance(piece, str):
            text += piece
        else:
            parts.append(piece._replace(text=text.encode()))
            text = ""
    return packed_parts(b"", event_type.codes, len(event_type.codes), [*parts, FormatPart(text.encode(), PartStruct())])


def _place(letter: int, value: int = 0) -> FormatPart:
    return FormatPart(b"", PartStruct(letter=letter, value=value))


def _line_pieces(event_type: EventType, has_stacks: bool) -> Iterator[_Piece]:
    yield from (f'{{"schema":{SCHEMA},"time_ns":', _place(JSON_HEAD))
    yield f',"marker":{json.dumps(event_type.name)},"args":'
    yield from _value_pieces([_place(JSON_ARGUMENT, index) for index in range(event_type.argument_count)])
    yield from (',"text":"', _place(JSON_TEXT), '"')
    if event_type.named:
        fields = nested((event_type.fields[index].path, _field_place(event_type, index)) for index in event_type.named)
        yield ',"fields":'
        yield from _value_pieces(fields)
    if event_type.strings:
        yield _place(JSON_CUT, event_type.argument_count)
    if has_stacks:
        yield from (',"stack":[', _place(JSON_STACK), "]")
    yield "}\n"


def _field_place(event_type: EventType, index: int) -> FormatPart:
    labels = labels_by_value(event_type.fields[index], event_type.codes[index])
    quoted = tuple((value, json.dumps(label).encode()) for value, label in labels.items() if label)
    return _place(JSON_FIELD, index)._replace(labels=quoted)


def _value_pieces(value: object) -> Iterator[_Piece]:
    """Yield the pieces of a JSON value, given as dictionaries and lists with a place for each value in them."""
    if isinstance(value, FormatPart):
        yield value
    elif isinstance(value, dict):
        yield "{"
        for index, (name, member) in enumerate(value.items()):
            yield f"{',' if index else ''}{json.dumps(str(name))}:"
            yield from _value_pieces(member)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _value_pieces(item)
        yield "]"
