"""Checks the field of `stat --sum`, and reads a row's sum."""

import struct

from markpatch.errors import MarkpatchError
from markpatch.layouts.drain import RowStruct32, RowStruct64
from markpatch.tracing.events.fields import EventField, field_named


def summed_field(name: str) -> EventField:
    """Return the field that --sum names. Raises MarkpatchError."""
    field = field_named(name)
    if not field.is_value and field.argument is None and field.name not in ("ret", "duration"):
        raise MarkpatchError(f"--sum cannot add up {field.name}; give a variable, argN, ret or duration")
    return field


def sum_in(row: RowStruct32 | RowStruct64) -> int | float | None:
    """Return a row's sum, or None if it has had no number."""
    whole = int.from_bytes(struct.pack("<QQ", row.sum_low, row.sum_high), "little", signed=True)
    if row.floats:
        return whole + float(struct.unpack("<d", struct.pack("<Q", row.float_sum))[0])
    return whole if row.integers else None
