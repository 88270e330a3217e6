"""Turns the bytes of a ring into packed events. It does no I/O, and takes any bytes at all."""

import abc
import ctypes
import struct
from typing import NamedTuple

from markpatch.native.drain import TAKEN, TAKING_UNKNOWN_ENTRY, RingTaking, drain, room_for
from markpatch.probes.functions import ENTRY, RETURN
from markpatch.tracing.buffers.shared_file import MAX_ENTRIES
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.formats import STRING, value_codes
from markpatch.tracing.events.text import EVENT, packed_shape

FRAME_MARK = "\x1f"
MAX_STRING = 1024
HEADER = struct.Struct("<IIQ")  # the record's size, its entry in the catalog, and the time
DETAILED = 1 << 31  # added to the entry of a record that ends in some frames and DETAILS
FRAME, DETAILS = struct.Struct("<QQ"), struct.Struct("<QQ")  # a module and an address; the true time, and a count
MOST_FRAMES = 64
FOR_EVER = 2**64 - 1


class EventType(NamedTuple):
    """The events of one marker and format."""

    marker: str
    format: str
    codes: str  # as `value_codes` gives them
    values: struct.Struct  # skips the EVENT
    strings: tuple[int, ...]  # which values are the lengths of strings
    is_function: bool = False  # so its last value is no argument


class EventTypes(abc.ABC):
    """What the numbers in records stand for."""

    def __init__(self) -> None:
        drain()  # so that a trace which could not be read is refused before it starts
        self.shapes: dict[int, EventType] = {}  # by entry, those that some record has had, in that order
        self.packed = (ctypes.c_char_p * MAX_ENTRIES)()  # the same for the drain

    @abc.abstractmethod
    def look_up(self, entry: int) -> EventType | None:
        """None if it has none."""

    @abc.abstractmethod
    def stack(self, frames: bytes) -> tuple[StackFrame, ...]:
        """The names of some packed FRAMEs."""

    def learn(self, entry: int) -> bool:
        """Add one to `shapes`, if there is such an entry."""
        if shape := self.look_up(entry):
            self.shapes[entry] = shape
            self.packed[entry] = packed_shape(
                shape.marker, shape.format, shape.codes, len(shape.codes) - shape.is_function
            )
        return shape is not None


class Parsed(NamedTuple):
    """What some bytes of a ring hold."""

    events: bytes  # each a struct event
    event_count: int
    latest: int  # the time of the last
    size: int  # of the whole records
    damaged: bool  # what follows them is no record


def shape_of(marker: str, text: str) -> EventType:
    """Raises UnrecordableError if the format can have no records."""
    codes = value_codes(text)
    fields = "".join(f"{code}{8 - struct.calcsize(code)}x" for code in codes.replace(STRING, "Q"))
    strings = tuple(index for index, code in enumerate(codes) if code == STRING)
    shown, mark, _ = text.rpartition(FRAME_MARK)
    is_function = bool(mark) and marker.endswith((ENTRY, RETURN)) and codes.endswith("Q")
    values = struct.Struct(f"<{EVENT.size}x{fields}")
    return EventType(marker, shown if is_function else text, codes, values, strings, is_function)


def parse(
    data: bytes,
    starts_before: int,
    event_types: EventTypes,
    pid: int,
    tid: int,
    earliest: int = 0,
    latest: int = FOR_EVER,
) -> Parsed:
    """The whole records that start before an offset. A time that is out of order, or out of those bounds, is moved."""
    job, room = RingTaking(earliest, latest, len(data), starts_before, pid, tid), room_for(len(data) * 3 // 2)
    outcome = drain().drain_take(job, event_types.packed, data, room)
    while outcome == TAKING_UNKNOWN_ENTRY and event_types.learn(job.entry):
        outcome = drain().drain_take(job, event_types.packed, data, room)
    return Parsed(ctypes.string_at(room, job.written), job.count, job.earliest, job.taken, outcome != TAKEN)
