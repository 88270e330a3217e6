"""Where a file in the 2006 convention remembers what a slot held before it was switched.

The convention keeps no copy of a slot's first value, and a patched file may not grow. So the
value goes in the st_size of the slot's own symbol, which is not loaded and is otherwise 0 or
the size of a pointer. docs/formats.md gives the encoding.
"""

import enum
import weakref
from typing import NamedTuple

from markpatch.elf.image import Image
from markpatch.elf.symbols import Symbol
from markpatch.model import Pointer

_VERSION = 1


class SavedKind(enum.IntEnum):
    """What a saved value is."""

    NUMBER = 0  # such as the 1, 2, 3 of clang's -mretpoline
    ADDRESS = 1  # counted from the lowest loaded address
    SYMBOL = 2  # the index of the dynamic symbol that the slot's relocation named


class SavedPointer(NamedTuple):
    """A slot's first value, as its symbol keeps it."""

    kind: SavedKind
    value: int
    size: int  # the symbol's true size


def _base(image: Image) -> int:
    return min((segment.address for segment in image.loads), default=0)


def load_saved(image: Image, symbol: Symbol) -> SavedPointer | None:
    """What a slot's symbol keeps; None if the slot has not been switched."""
    if symbol.size & 3 != _VERSION or symbol.size >> 2 & 3 not in set(SavedKind):
        return None
    kind = SavedKind(symbol.size >> 2 & 3)
    value = (symbol.size >> 5) + (_base(image) if kind == SavedKind.ADDRESS else 0)
    return SavedPointer(kind, value, 0 if symbol.size & 16 else image.word)


def pack_saved(image: Image, symbol: Symbol, value: int, is_symbol: bool) -> int | None:
    """The st_size that remembers a value; None if it cannot be done."""
    kind = SavedKind.SYMBOL if is_symbol else SavedKind.ADDRESS if value >= _base(image) else SavedKind.NUMBER
    value -= _base(image) if kind == SavedKind.ADDRESS else 0
    packed = value << 5 | (symbol.size == 0) << 4 | kind << 2 | _VERSION
    return packed if symbol.size in (0, image.word) and packed < 1 << 8 * image.word else None


_slot_symbols: weakref.WeakKeyDictionary[Image, dict[int, Symbol]] = weakref.WeakKeyDictionary()


def slot_symbol(image: Image, address: int) -> Symbol | None:
    """The symbol whose size remembers for the slot at an address."""
    if image not in _slot_symbols:
        symbols = image.symbols.starting_with(b"__mark_")
        _slot_symbols[image] = {symbol.value: symbol for symbol in symbols if symbol.is_defined}
    return _slot_symbols[image].get(address)


def first_pointer(image: Image, address: int) -> Pointer | None:
    """What a slot held when the file was linked."""
    symbol = slot_symbol(image, address)
    saved = load_saved(image, symbol) if symbol else None
    if saved is None:
        return image.stored_pointer(address)
    return image.symbol_pointer(saved.value) if saved.kind == SavedKind.SYMBOL else saved.value
