"""Reads the key of a row of `stat`, as c_src/drain/keys.h has built it."""

import struct

from markpatch.layouts.drain import (
    ITEM_FLOAT,
    ITEM_NAME,
    ITEM_NATURAL,
    ITEM_NEGATIVE,
    ITEM_STACK,
    ITEM_TEXT,
    FrameNameStruct,
)
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.fields import FieldValue

_ITEM = struct.Struct("<II")  # its kind, and the size of what follows


class NumberedNames:
    """The names of rows and of functions. The drain knows each by a number, from 1."""

    def __init__(self) -> None:
        self.by_number = [""]
        self._numbers: dict[str, int] = {}

    def number_of(self, name: str) -> int:
        """Return the number of a name, which gets one if it is new."""
        if name not in self._numbers:
            self._numbers[name] = len(self.by_number)
            self.by_number.append(name)
        return self._numbers[name]

    def of_frame(self, frame: StackFrame) -> bytes:
        """Return the struct frame_name for a frame of a stack."""
        name = frame.function or hex(frame.address)
        return bytes(FrameNameStruct(self.number_of(name), len(name)))


def key_in(items: bytes, row_name: str, names: NumberedNames) -> tuple[FieldValue, ...]:
    """Return the values that a row's items stand for."""
    key, at = [], 0
    while at < len(items):
        kind, size = _ITEM.unpack_from(items, at)
        at += _ITEM.size
        key.append(row_name if kind == ITEM_NAME else _value(kind, items[at : at + size], names))
        at += size + -size % 8
    return tuple(key)


def _value(kind: int, data: bytes, names: NumberedNames) -> FieldValue:
    if kind == ITEM_NATURAL:
        return int.from_bytes(data, "little")
    if kind == ITEM_NEGATIVE:
        return -int.from_bytes(data, "little")
    if kind == ITEM_FLOAT:
        return float(struct.unpack("<d", data)[0])
    if kind == ITEM_TEXT:
        return data.decode(errors="surrogatepass")  # A label may have those.
    if kind == ITEM_STACK:
        return tuple(map(names.by_number.__getitem__, memoryview(data).cast("Q")))
    return None
