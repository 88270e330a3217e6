"""Saves and recovers the original value of a slot, in a file of the 2006 convention.

The convention keeps no copy of a slot's first value, and a patched file may not grow. So the value goes in the st_size
of the slot's own symbol, which is not loaded and is otherwise 0 or the size of a pointer. docs/formats.md gives the
encoding.
"""

import weakref

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import Symbol
from markpatch.errors import BadFileError
from markpatch.model import Import, Pointer
from markpatch.names import whole_name

EMPTY_FUNCTION = "__mark_empty_function"
_VERSION = 1


class SavedKind(enums.IntEnum):
    """The ways in which a saved value is encoded."""

    NUMBER = 0  # such as the 1, 2, 3 of clang's -mretpoline
    ADDRESS = 1  # counted from the lowest loaded address
    SYMBOL = 2  # the index of the dynamic symbol that the slot's relocation named
    UNLINKED = 3  # saved in an object file, so it counts from something that the link keeps: see _Origin


class _Origin(enums.IntEnum):
    """What an UNLINKED value counts from, in its low two bits. The next bit is a distance's sign, the rest its size."""

    CURRENT = 0  # what the slot holds in the file
    FUNCTION = 1  # the start of the function that the slot leads into, if that has a part in another section
    EMPTY = 2  # the function that does nothing


class SavedPointer(NamedTuple):
    """A slot's original value, as it is saved in its symbol's size."""

    kind: SavedKind
    value: int
    size: int  # the symbol's true size


def _lowest_address(image: Image) -> int:
    return min((segment.address for segment in image.loads), default=0)


def load_saved(image: Image, symbol: Symbol) -> SavedPointer | None:
    """Decode the value that is saved in a slot's symbol, or return None if the slot has not been switched."""
    if (version := symbol.size & 3) > _VERSION and symbol.size > image.pointer_size:
        raise BadFileError(
            f"{image.path}: the first value of {symbol.name} is kept in format {version}, and this markpatch reads "
            f"format {_VERSION}; upgrade markpatch"
        )
    if version != _VERSION:
        return None
    kind = SavedKind(symbol.size >> 2 & 3)
    value = (symbol.size >> 5) + (_lowest_address(image) if kind == SavedKind.ADDRESS else 0)
    return SavedPointer(kind, value, 0 if symbol.size & 16 else image.pointer_size)


def pack_saved(image: Image, symbol: Symbol, value: int, is_symbol: bool) -> int | None:
    """Return the st_size that saves an address, a number or a symbol's index, or None if it does not fit."""
    kind = SavedKind.SYMBOL if is_symbol else SavedKind.ADDRESS if value >= _lowest_address(image) else SavedKind.NUMBER
    value -= _lowest_address(image) if kind == SavedKind.ADDRESS else 0
    return _packed(image, symbol, kind, value)


def pack_unlinked(elf: ObjectFile, symbol: Symbol, first: Pointer, current: Pointer) -> int | None:
    """Return the st_size that saves `first` for a slot of an object file, or None if that cannot be done.

    The slot is about to hold `current`.
    """
    if isinstance(first, int) and elf.segment_at(first) is None:
        return _packed(elf, symbol, SavedKind.NUMBER, first)
    for origin in reversed(_Origin):
        start = _start_of(elf, symbol, origin, current)
        if start == first:
            return _packed(elf, symbol, SavedKind.UNLINKED, origin)
        is_label = symbol.name.partition(".")[0].endswith("_jump_over") and origin is not _Origin.EMPTY
        if is_label and isinstance(start, int) and isinstance(first, int) and elf.keeps_distance(start, first):
            return _packed(elf, symbol, SavedKind.UNLINKED, abs(first - start) << 3 | (first < start) << 2 | origin)
    return None


def _packed(image: Image, symbol: Symbol, kind: SavedKind, value: int) -> int | None:
    """Encode a saved value as an st_size, or return None if it does not fit."""
    saved = load_saved(image, symbol)
    size = saved.size if saved else symbol.size
    packed = value << 5 | (size == 0) << 4 | kind << 2 | _VERSION
    return packed if size in (0, image.pointer_size) and packed < 1 << 8 * image.pointer_size else None


def _start_of(image: Image, slot: Symbol, origin: int, current: Pointer | None) -> Pointer | None:
    """Return the pointer that an UNLINKED value counts from."""
    if origin == _Origin.CURRENT:
        return current
    if origin == _Origin.EMPTY:
        return _function_named(image, EMPTY_FUNCTION, slot)
    part = image.symbols.function_at(image.code_address(current)) if isinstance(current, int) else None
    if part is None or whole_name(part.name or "") == part.name:
        return None
    return _function_named(image, whole_name(part.name or ""), slot)


def _function_named(image: Image, name: str, slot: Symbol) -> Pointer | None:
    """Return the function that a name refers to in the slot's source file."""
    symbols, source = image.symbols.named(name), image.symbols.source_file_index(slot)
    own = [symbol for symbol in symbols if symbol.is_local and image.symbols.source_file_index(symbol) == source]
    shared = [symbol for symbol in symbols if not symbol.is_local or symbol.is_hidden or len(symbols) == 1]
    symbol = next(iter(own or shared), None)
    if symbol is None:
        return None
    if symbol.is_defined:
        return symbol.value
    return Import(name) if isinstance(image, ObjectFile) else None


_slot_symbols: weakref.WeakKeyDictionary[Image, dict[int, Symbol]] = weakref.WeakKeyDictionary()


def slot_symbol(image: Image, address: int) -> Symbol | None:
    """Return the symbol of the slot at an address, whose size may hold a saved value."""
    if image not in _slot_symbols:
        symbols = image.symbols.starting_with(b"__mark_")
        _slot_symbols[image] = {symbol.value: symbol for symbol in symbols if symbol.is_defined}
    return _slot_symbols[image].get(address)


def first_pointer(image: Image, address: int) -> Pointer | None:
    """Return the value that a slot had when the file was linked, or None if that is lost."""
    symbol = slot_symbol(image, address)
    saved = load_saved(image, symbol) if symbol else None
    if symbol is None or saved is None:
        return image.stored_pointer(address)
    if saved.kind == SavedKind.UNLINKED:
        start = _start_of(image, symbol, saved.value & 3, image.stored_pointer(address))
        return start + (saved.value >> 3) * (-1 if saved.value & 4 else 1) if isinstance(start, int) else start
    return image.symbol_pointer(saved.value) if saved.kind == SavedKind.SYMBOL else saved.value
