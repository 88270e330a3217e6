"""Reads the key of a row of `stat`, as c_src/drain/keys.h has built it."""

import struct

from markpatch.layouts.drain import ITEM_FLOAT, ITEM_NAME, ITEM_NATURAL, ITEM_NEGATIVE, ITEM_STACK, ITEM_TEXT
from markpatch.tracing.events.fields import FieldValue

_ITEM = struct.Struct("<II")  # its kind, and the size of what follows
_FRAME = struct.Struct("<QQ")  # the number of its name, or else 0 and its address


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
        return tuple([names.by_number[number] or hex(address) for number, address in _FRAME.iter_unpack(data)])
    return None
