"""Fills in many copies of a fixed-size record at once, one field at a time, with no loop in Python over the copies."""

import array
from collections.abc import Iterable, Mapping


def stamped(template: bytes, count: int, columns: Mapping[int, "array.array[int]"]) -> bytearray:
    """Return `count` copies of a template. `columns` has, by its offset, a field's value in each copy."""
    records = bytearray(template) * count
    for offset, values in columns.items():
        set_column(records, len(template), offset, values)
    return records


def set_column(records: bytearray, size: int, offset: int, values: "array.array[int]") -> None:
    """Set the field at an offset in each of some records of `size` bytes. The host must be little-endian."""
    data, width = values.tobytes(), values.itemsize
    for byte in range(width):
        records[offset + byte :: size] = data[byte::width]


def signed_words(values: Iterable[int]) -> "array.array[int]":
    """Return a column of signed 32-bit fields. Raises OverflowError if a value does not fit."""
    return array.array("i", values)


def wrapped_words(values: Iterable[int], width: int = 4) -> "array.array[int]":
    """Return a column of fields of 4 or 8 bytes, which hold the lowest bits of some values."""
    return array.array("I" if width == 4 else "Q", map(((1 << 8 * width) - 1).__and__, values))
