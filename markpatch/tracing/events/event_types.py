"""Event types, which say what the records in a ring hold, and the parsing of those records into packed events.

This does no I/O, and takes any bytes at all.
"""

import abc
import ctypes
import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Self

from markpatch.classes import NamedTuple
from markpatch.layouts import buffers as layout
from markpatch.layouts.drain import TAKEN, TAKING_UNKNOWN_ENTRY, TakingStruct
from markpatch.native.drain import drain, output_buffer, struct_of
from markpatch.probes.fields import Field, FieldType, TypeKind
from markpatch.probes.markers import RECORDED_POINTER_SIZE, marker_fields
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.events.display import named_format, with_unknowns
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.text import EVENT, NamedText, packed_event_type

HEADER = struct_of(layout.TraceRecordStruct)  # the record's size, its entry in the catalog, and the time
DETAILED = layout.TRACE_DETAILED  # added to the entry of a record that ends in some frames and DETAILS
FRAME = struct_of(layout.TraceFrameStruct)  # a module and an address
DETAILS = struct_of(layout.TraceDetailsStruct)  # the true time, and the count of frames
GAP = layout.TRACE_GAP  # the entry of a record which says that events of some spans are missing; no user sees it
FOR_EVER = 2**64 - 1

_SIGNED_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}


class EventType(NamedTuple):
    """What all the events of one probe have in common. Make one with `of` or `of_marker`."""

    kind: ProbeKind
    name: str
    format: str  # displays the fields
    fields: tuple[Field, ...]  # in the order of a record's values
    # The rest follows from the above, and is kept because it is needed for every event.
    codes: str  # for each field, a letter of the `struct` module, or "s" for a string
    values: struct.Struct  # unpacks the values from a packed event; that of a string is its length
    strings: tuple[int, ...]  # the indexes of the fields that are recorded as strings
    is_function: bool  # If so, the last field is the call's initial stack pointer, which is not among `args`.
    argument_count: int  # how many of the first fields are its `args`
    named: tuple[int, ...]  # the indexes of the fields that are among its `fields`

    @classmethod
    def of(cls, kind: ProbeKind, name: str, format: str, fields: Sequence[Field]) -> Self:
        """Return the type of a probe's events. Raises ValueError if no record can hold such fields."""
        if len(fields) > layout.TRACE_MAX_VALUES:
            raise ValueError("too many fields")
        if kind.is_function and not (fields and fields[-1].type.is_integer):
            raise ValueError("a function's event has no frame")
        codes = "".join(_code_of(field.type) for field in fields)
        strings = tuple(index for index, code in enumerate(codes) if code == "s")
        own = fields[: len(fields) - kind.is_function]
        argument_count = next((index for index, field in enumerate(own) if not field.is_argument), len(own))
        named = tuple(index for index, field in enumerate(own) if field.path)
        if kind is not ProbeKind.MARKER:
            format = with_unknowns(format, fields)
        values = _values_struct(codes)
        return cls(kind, name, format, tuple(fields), codes, values, strings, kind.is_function, argument_count, named)

    @property
    def named_text(self) -> NamedText:
        """How its named values are shown, after what its format gives."""
        if not self.named:
            return NamedText()
        shown = named_format(self.fields[: len(self.fields) - self.is_function])
        labels = tuple((index, self.fields[index].labels) for index in self.named if self.fields[index].labels)
        return NamedText(f" {shown}" if self.format else shown, labels)

    @classmethod
    def of_marker(cls, name: str, format: str) -> Self:
        """Return the type of a marker's events, where only its format is known. Raises UnrecordableError."""
        return cls.of(ProbeKind.MARKER, name, format, marker_fields(format, RECORDED_POINTER_SIZE))


def _code_of(field_type: FieldType) -> str:
    """Return the `struct` letter by which a field's value is unpacked, or "s" for a string."""
    if field_type.kind in (TypeKind.STRING, TypeKind.WIDE_STRING, TypeKind.UNKNOWN):
        return "s"
    if field_type.kind in (TypeKind.DOUBLE, TypeKind.LONG_DOUBLE):
        return "d"
    if field_type.size not in _SIGNED_CODES:
        raise ValueError(f"an integer of {field_type.size} bytes")
    code = _SIGNED_CODES[field_type.size]
    return code if field_type.kind in (TypeKind.SIGNED, TypeKind.ERRNO, TypeKind.UNTYPED) else code.upper()


@functools.lru_cache(maxsize=1024)
def _values_struct(codes: str) -> struct.Struct:
    """Return the struct that skips a packed event's header and unpacks its values, which take 8 bytes each."""
    values = "".join(f"{code}{8 - struct.calcsize(code)}x" for code in codes.replace("s", "Q"))
    return struct.Struct(f"<{EVENT.size}x{values}")


class EventTypes(abc.ABC):
    """Tells what the entry number and the stack frames in a record stand for."""

    def __init__(self) -> None:
        drain()  # so that a trace which could not be read is refused before it starts
        self.by_entry: dict[int, EventType] = {}  # the types that records have referred to, in order of first use
        self.packed = (ctypes.c_char_p * layout.TRACE_MAX_ENTRIES)()  # each of those as the C drain reads it
        self._learned: list[tuple[int, EventType]] = []  # the items of `by_entry`
        self._lowest_added = GAP

    @abc.abstractmethod
    def look_up(self, entry: int) -> EventType | None:
        """Return the event type with this entry number, or None if there is none."""

    @abc.abstractmethod
    def stack(self, frames: bytes) -> tuple[StackFrame, ...]:
        """Return the named frames for some packed struct trace_frame."""

    def learn(self, entry: int) -> bool:
        """Add an entry's event type to `by_entry` and `packed`. Return False if there is no such entry."""
        if event_type := EventType.of_marker("", "%llu %llu %llu") if entry == GAP else self.look_up(entry):
            self._put(entry, event_type)
        return event_type is not None

    def learned_since(self, count: int) -> list[tuple[int, EventType]]:
        """Return the items of `by_entry` that follow the first `count`, in a time that does not depend on those."""
        return self._learned[count:]

    def add(self, event_type: EventType) -> int | None:
        """Give an entry number to a type that the tool itself has made. Returns None if none is left.

        These numbers count down from that of a gap, and the recorders' count up.
        """
        if self._lowest_added == layout.TRACE_MAX_ENTRIES // 2 or self.look_up(self._lowest_added - 1):
            return None
        self._lowest_added -= 1
        self._put(self._lowest_added, event_type)
        return self._lowest_added

    def _put(self, entry: int, event_type: EventType) -> None:
        self.by_entry[entry] = event_type
        self._learned.append((entry, event_type))
        name, codes, count = event_type.name, event_type.codes, len(event_type.fields) - event_type.is_function
        self.packed[entry] = packed_event_type(name, event_type.format, codes, count, event_type.named_text)


class TracedNames(list[str]):
    """The names of a trace's events, as they become known. A reader finds the new ones after those it has counted.

    A program that keeps opening libraries brings names all the time, so nobody is to go through all of them each time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: set[str] = set()

    def add_new(self, names: Iterable[str]) -> None:
        """Add those of some names that it does not have. Two threads may do so at once, and may then repeat a name."""
        new = [name for name in dict.fromkeys(names) if name not in self._known]
        self._known.update(new)
        self.extend(new)


class Parsed(NamedTuple):
    """The events that some bytes of a ring hold."""

    events: bytes  # one struct event after another
    event_count: int
    latest: int  # the time of the last event
    size: int  # how many bytes the whole records took
    damaged: bool  # what follows those bytes is not a record


def parse(
    data: bytes,
    starts_before: int,
    event_types: EventTypes,
    pid: int,
    tid: int,
    earliest: int = 0,
    latest: int = FOR_EVER,
) -> Parsed:
    """Make events of the whole records that start before an offset. Times are clamped to be in order and in bounds."""
    job = TakingStruct(earliest, latest, len(data), starts_before, pid, tid)
    output = output_buffer(len(data) * 3 // 2)
    outcome = drain().drain_take(job, event_types.packed, data, output)
    while outcome == TAKING_UNKNOWN_ENTRY and event_types.learn(job.entry):
        outcome = drain().drain_take(job, event_types.packed, data, output)
    return Parsed(ctypes.string_at(output, job.written), job.count, job.earliest, job.taken, outcome != TAKEN)
