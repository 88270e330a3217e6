"""Tells the tally where the value of `stat --sum` is in a span or an event, and reads the sum."""

import struct

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError
from markpatch.layouts.drain import (
    ADDEND_DURATION,
    ADDEND_NONE,
    ADDEND_OF_FIRST,
    ADDEND_OF_LAST,
    SumsStruct32,
    SumsStruct64,
)
from markpatch.tracing.events.event_types import EventType
from markpatch.tracing.events.fields import EventField, field_named


class Addend(NamedTuple):
    """Where the number to add is."""

    source: int = ADDEND_NONE
    value_index: int = 0  # in that event


def summed_field(name: str) -> EventField:
    """Return the field that --sum names. Raises MarkpatchError."""
    field = field_named(name)
    if not field.is_value and field.argument is None and field.name not in ("ret", "duration"):
        raise MarkpatchError(f"--sum cannot add up {field.name}; give a variable, argN, ret or duration")
    return field


def addend_of(field: EventField, first: EventType, last: EventType | None) -> Addend:
    """Return where events of these types have a field, if they have it and it is a number."""
    if field.name == "duration":
        return Addend(ADDEND_DURATION) if last else Addend()
    for source, event_type in (ADDEND_OF_FIRST, first), (ADDEND_OF_LAST, last):
        if event_type is None:
            break
        if field.is_value:
            from markpatch.probes.values.syntax import spelling_of

            indexes = [index for index in event_type.named if event_type.fields[index].name == spelling_of(field.name)]
        elif (source == ADDEND_OF_LAST) == (field.name == "ret"):
            indexes = [index for index in range(event_type.argument_count) if index == (field.argument or 0)]
        else:
            continue
        if indexes:
            return Addend() if indexes[0] in event_type.strings else Addend(source, indexes[0])
    return Addend()


def sum_in(sums: SumsStruct32 | SumsStruct64) -> int | float | None:
    """Return a row's sum, or None if it has had no number."""
    whole = int.from_bytes(struct.pack("<QQ", sums.sum_low, sums.sum_high), "little", signed=True)
    if sums.floats:
        return whole + float(struct.unpack("<d", struct.pack("<Q", sums.float_sum))[0])
    return whole if sums.integers else None
