"""Writes events as lines of text, or as JSON Lines."""

import codecs
import functools
import json
import math
import os
from collections.abc import Iterator
from json.encoder import encode_basestring_ascii as _quote
from typing import TextIO

from markpatch.names import printable
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.text import CutString, EventValue, EventValues, Lines

SCHEMA = 1


class Writer:
    """The base class of the output formats. It takes events in time order, and never closes its stream."""

    def __init__(self, stream: TextIO, has_stacks: bool = False) -> None:
        self._stream, self._has_stacks = stream, has_stacks

    def write(self, batch: Batch) -> None:
        """Write the events and flush."""
        raise NotImplementedError

    def rest(self) -> None:
        """Write what has been waiting for the next event, as there is none for now."""

    def close(self, dropped: int) -> None:
        """Finish the output. Only a timeline has a place for the number of events that were lost."""
        self._stream.flush()

    def _send_text(self, text: str) -> None:
        """Write text with escapes for the characters that the stream's encoding lacks."""
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        if not text.isascii() and codecs.lookup(encoding).name != "utf-8":
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        self._send(text)

    def _send(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


class TextWriter(Writer):
    """Writes a line for each event, and then one for each function on its stack."""

    def write(self, batch: Batch) -> None:
        if self._has_stacks:
            heads = (lines.line(index) for lines in batch.lines(has_heads=True) for index in range(len(lines.ends)))
            stacks = (stack_text(event.stack) for event in batch.events())
            text = "".join(f"{printable(head)}{stack}\n" for head, stack in zip(heads, stacks, strict=True))
        else:
            text = "".join(piece for lines in batch.lines(has_heads=True) for piece in _escaped(lines))
        self._send_text(text)


def _escaped(lines: Lines) -> Iterator[str]:
    """Yield the text of some lines in pieces, with escapes for the characters that are not printable."""
    done = 0
    for index in lines.odd:
        yield lines.data[done : lines.ends[index - 1] if index else 0].decode()
        yield printable(lines.line(index)) + "\n"
        done = lines.ends[index]
    yield lines.data[done:].decode()


@functools.lru_cache(maxsize=1024)
def stack_text(stack: tuple[StackFrame, ...]) -> str:
    """Return an indented line for each frame, each with a newline before it."""
    lines = []
    for frame in stack:
        place = f"{os.path.basename(frame.module)}+{frame.address:#x}" if frame.module else hex(frame.address)
        source = f" at {frame.file}:{frame.line}" if frame.file else ""
        lines.append("\n" + printable(f"    {frame.function or '?'} ({place}){source}"))
    return "".join(lines)


@functools.lru_cache(maxsize=1024)
def stack_json(stack: tuple[StackFrame, ...]) -> str:
    """Return a stack as a JSON array."""
    return json.dumps([frame._asdict() for frame in stack], separators=(",", ":"))


def json_value(value: EventValue) -> str:
    """Return one argument of an event as JSON."""
    if isinstance(value, bytes):
        return _quote(value.decode(errors="backslashreplace"))
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{value}"'
    return "null" if value is None else repr(value)


def _items(args: EventValues) -> str:
    items = []
    for value in args:
        items.append(f"{value}" if type(value) is int else json_value(value))
    return ",".join(items)


def fields_json(value: object) -> str:
    """Return an event's `fields`, or any part of them, as JSON."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_quote(str(name))}:{fields_json(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(fields_json, value)) + "]"
    if isinstance(value, CutString):
        value += b"...(cut)"
    return json_value(value) if value is None or isinstance(value, int | float | bytes) else _quote(str(value))


class JsonWriter(Writer):
    """Writes each event as a JSON object on a line of its own."""

    def write(self, batch: Batch) -> None:
        start = f'{{"schema":{SCHEMA},"time_ns":'
        lines = []
        for event, text in zip(batch.events(), batch.texts(), strict=True):
            time, pid, tid, marker, _, args = event
            cut = f',"cut":[{_items(event.cut)}]' if CutString in map(type, args) else ""
            stack = f',"stack":{stack_json(event.stack)}' if self._has_stacks else ""
            fields = f',"fields":{fields_json(named)}' if (named := event.fields) else ""
            lines.append(
                f'{start}{time},"pid":{pid},"tid":{tid},"marker":{_quote(marker)},'
                f'"args":[{_items(args)}],"text":{_quote(text)}{fields}{cut}{stack}}}\n'
            )
        self._send("".join(lines))
