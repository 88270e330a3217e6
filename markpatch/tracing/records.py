"""Turns the bytes of a ring into events. It does no I/O, and takes any bytes at all."""

import struct
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple, Protocol

from markpatch.patching.probes.edges import ENTRY, FRAME_MARK, RETURN
from markpatch.tracing.events import DetailedEvent, Event, StackFrame
from markpatch.tracing.formats import STRING, value_codes
from markpatch.tracing.text import CutString

MAX_STRING = 1024
CUT_STRING = 1 << 32  # added to the length of one that goes on
HEADER = struct.Struct("<IIQ")  # the record's size, its entry in the catalog, and the time
DETAILED = 1 << 31  # added to the entry of a record that ends in some frames and DETAILS
FRAME, DETAILS = struct.Struct("<QQ"), struct.Struct("<QQ")  # a module and an address; the true time, and a count
MOST_FRAMES = 64

_NULL = 2**64 - 1
_LONGEST_DETAILS = MOST_FRAMES * FRAME.size + DETAILS.size
_new: Callable[..., Any] = tuple.__new__  # skips the Python code in Event's own constructor


class Shape(NamedTuple):
    """The records of one marker and format."""

    marker: str
    format: str
    values: struct.Struct  # skips the header
    strings: tuple[int, ...]  # which values are the lengths of strings
    is_function: bool = False  # so its last value is no argument


class Legend(Protocol):
    """What the numbers in records stand for."""

    def __getitem__(self, entry: int) -> Shape | None: ...

    def stack(self, frames: bytes) -> tuple[StackFrame, ...]:
        """The names of some packed FRAMEs."""


class Parsed(NamedTuple):
    """What some bytes of a ring hold."""

    events: list[Event]
    size: int  # of the whole records
    damaged: bool  # what follows them is no record


def shape_of(marker: str, text: str) -> Shape:
    """Raises UnrecordableError if the format can have no records."""
    codes = value_codes(text)
    fields = "".join(f"{code}{8 - struct.calcsize(code)}x" for code in codes.replace(STRING, "Q"))
    strings = tuple(index for index, code in enumerate(codes) if code == STRING)
    shown, mark, _ = text.rpartition(FRAME_MARK)
    is_function = bool(mark) and marker.endswith((ENTRY, RETURN)) and codes.endswith("Q")
    return Shape(
        marker, shown if is_function else text, struct.Struct(f"<{HEADER.size}x{fields}"), strings, is_function
    )


def parse(data: bytes, starts_before: int, legend: Legend, pid: int, tid: int) -> Parsed:
    """The whole records that start before an offset."""
    if uniform := _parse_uniform(data, starts_before, legend, pid, tid):
        return uniform
    events: list[Event] = []
    at, end, header = 0, len(data), HEADER.unpack_from
    stop = min(starts_before, end - HEADER.size + 1)
    while at < stop:
        size, entry, time_ns = header(data, at)
        if (shape := legend[entry & ~DETAILED]) is None:
            return Parsed(events, at, True)
        marker, text, values, strings, is_function = shape
        spare = size - values.size
        if size % 8 or not 0 <= spare <= MAX_STRING * len(strings) + (_LONGEST_DETAILS if entry & DETAILED else 0):
            return Parsed(events, at, True)
        if at + size > end:
            break
        args: tuple[Any, ...] | None = values.unpack_from(data, at)
        if args and strings and (args := _with_strings(args, strings, data, at + values.size, at + size)) is None:
            return Parsed(events, at, True)
        if is_function and args:
            event = _new(DetailedEvent, (time_ns, pid, tid, marker, text, args[:-1]))
            event.call = args[-1]
        else:
            event = _new(DetailedEvent if entry & DETAILED else Event, (time_ns, pid, tid, marker, text, args))
        if entry & DETAILED and not _add_details(event, data[at + values.size : at + size], legend):
            return Parsed(events, at, True)
        events.append(event)
        at += size
    return Parsed(events, at, False)


def _add_details(event: DetailedEvent, data: bytes, legend: Legend) -> bool:
    """From the end of `data`. False if that is too short for them."""
    end = len(data) - DETAILS.size
    if end < 0:
        return False
    began_ns, count = DETAILS.unpack_from(data, end)
    if count > min(MOST_FRAMES, end // FRAME.size):
        return False
    event.began_ns, event.frames = min(began_ns, event.time_ns), legend.stack(data[end - count * FRAME.size : end])
    return True


def _with_strings(
    values: tuple[Any, ...], strings: tuple[int, ...], data: bytes, at: int, end: int
) -> tuple[Any, ...] | None:
    args = list(values)
    for index in strings:
        size = args[index]
        if size == _NULL:
            args[index] = None
            continue
        length = size & ~CUT_STRING
        if length > MAX_STRING or at + length > end:
            return None
        args[index] = data[at : at + length] if length == size else CutString(data[at : at + length])
        at += length
    return tuple(args)


def _parse_uniform(data: bytes, starts_before: int, legend: Legend, pid: int, tid: int) -> Parsed | None:
    """A hot loop fills its ring with records of one shape, and those need no loop in Python."""
    if len(data) < HEADER.size:
        return None
    size, entry, _ = HEADER.unpack_from(data)
    shape = None if entry & DETAILED else legend[entry]
    if shape is None or shape.strings or shape.is_function or size != shape.values.size:
        return None
    count = min(len(data) // size, -(-starts_before // size))
    if count < 2:
        return None
    whole = memoryview(data)[: count * size]
    words = whole.cast("Q")
    if words[:: size // 8].tobytes() != data[:8] * count:
        return None
    fields = zip(
        words[1 :: size // 8].tolist(),
        repeat(pid),
        repeat(tid),
        repeat(shape.marker),
        repeat(shape.format),
        shape.values.iter_unpack(whole),
    )
    return Parsed(list(map(_new, repeat(Event), fields)), count * size, False)
