"""Events as lines of text, or as JSON Lines."""

import codecs
import functools
import json
import math
import os
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as _quote
from typing import TextIO

from markpatch.names import printable
from markpatch.tracing.events import Event, StackFrame
from markpatch.tracing.text import CutString, EventValue, EventValues, renderer

SCHEMA = 1


class Writer:
    """Takes events in time order. The stream stays the caller's to close."""

    def __init__(self, stream: TextIO, has_stacks: bool = False) -> None:
        self._stream, self._has_stacks = stream, has_stacks

    def write(self, events: Sequence[Event]) -> None:
        """Write the events and flush."""
        raise NotImplementedError

    def close(self, dropped: int) -> None:
        """Finish the output. Only a timeline has a place for the number of events that were lost."""
        self._stream.flush()

    def _send(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


class TextWriter(Writer):
    """A line for each event, and then one for each function on its stack."""

    def write(self, events: Sequence[Event]) -> None:
        lines = []
        for time, pid, tid, marker, format, args in events:
            digits = str(time).zfill(10)
            line = f"{digits[:-9]}.{digits[-9:]} {pid}/{tid} {marker}: {renderer(format)(args)}"
            lines.append(line if line.isprintable() else printable(line))
        if self._has_stacks:
            lines = [line + _stack_text(event.stack) for line, event in zip(lines, events, strict=True)]
        text = "\n".join([*lines, ""])
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        if not text.isascii() and codecs.lookup(encoding).name != "utf-8":
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        self._send(text)


@functools.lru_cache(maxsize=1024)
def _stack_text(stack: tuple[StackFrame, ...]) -> str:
    places = (f"{os.path.basename(it.module)}+{it.address:#x}" if it.module else hex(it.address) for it in stack)
    return "".join(
        "\n" + printable(f"    {it.function or '?'} ({place})") for it, place in zip(stack, places, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def stack_json(stack: tuple[StackFrame, ...]) -> str:
    """A JSON array."""
    return json.dumps([frame._asdict() for frame in stack], separators=(",", ":"))


def json_value(value: EventValue) -> str:
    """One argument, as JSON."""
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


class JsonWriter(Writer):
    """An object on a line for each event."""

    def write(self, events: Sequence[Event]) -> None:
        start = f'{{"schema":{SCHEMA},"time_ns":'
        lines = []
        for event in events:
            time, pid, tid, marker, format, args = event
            cut = f',"cut":[{_items(event.cut)}]' if CutString in map(type, args) else ""
            stack = f',"stack":{stack_json(event.stack)}' if self._has_stacks else ""
            lines.append(
                f'{start}{time},"pid":{pid},"tid":{tid},"marker":{_quote(marker)},'
                f'"args":[{_items(args)}],"text":{_quote(renderer(format)(args))}{cut}{stack}}}\n'
            )
        self._send("".join(lines))
