"""Where the bits of an object are at a hit, and the `Location` that reads some of them.

A *sum* is a number that a hit computes, such as an address. It is a `Location` without a size.
"""

from markpatch.classes import NamedTuple
from markpatch.layouts.dispatcher import NO_REGISTER, OPERAND_MEMORY, OPERAND_PAIR, OPERAND_SIGNED
from markpatch.probes.fields import Location

_MOST_LOADS = 40


class UnknownValueError(Exception):
    """A value exists, and cannot be read for certain at some instruction. The message says why."""


class InMemory(NamedTuple):
    """The object is at an address."""

    address: Location


class Computed(NamedTuple):
    """The object is the low bits of a sum, which is most often just a register."""

    value: Location
    bit_count: int  # how many of those bits can be had
    skipped: int = 0  # how many lower bits are not the object's


class Constant(NamedTuple):
    """The object always has one value."""

    value: int


class Pieces(NamedTuple):
    """The object is in several parts, from its lowest bits up."""

    parts: tuple[tuple[int, "Storage"], ...]  # each with its size in bits


class Lost(NamedTuple):
    """The object cannot be found."""

    why: str


Storage = InMemory | Computed | Constant | Pieces | Lost

OPTIMIZED_OUT = Lost("the compiler has optimized it out")


def constant(number: int) -> Location:
    """Return the sum that is a fixed number."""
    return Location(0, displacement=_wrapped(number))


def plus(sum: Location, number: int) -> Location:
    """Return a sum with a number added."""
    if sum.offsets:
        return sum._replace(offsets=(*sum.offsets[:-1], _wrapped(sum.offsets[-1] + number)))
    return sum._replace(displacement=_wrapped(sum.displacement + number))


def loaded(sum: Location) -> Location:
    """Return the sum that is the pointer stored at another. Raises UnknownValueError."""
    if len(sum.offsets) == _MOST_LOADS:
        raise UnknownValueError(f"it takes more than {_MOST_LOADS} loads")
    return sum._replace(offsets=(*sum.offsets, 0))


def is_constant(sum: Location) -> bool:
    """Return whether a sum is a fixed number."""
    return sum == constant(sum.displacement)


def bits_in(storage: Storage, offset: int, count: int, is_signed: bool) -> Location:
    """Return the location of at most 64 bits of an object, as an integer. Raises UnknownValueError."""
    sign = OPERAND_SIGNED if is_signed else 0
    if isinstance(storage, Lost):
        raise UnknownValueError(storage.why)
    if isinstance(storage, Pieces):
        return _bits_in_pieces(storage, offset, count, is_signed)
    if isinstance(storage, Constant):
        storage, offset = Computed(constant(storage.value >> max(offset, 0)), 64), min(offset, 0)
    if isinstance(storage, InMemory):
        skipped, offset = divmod(offset, 8)
        found, available = plus(storage.address, skipped), 64
        found = found._replace(flags=found.flags | OPERAND_MEMORY)
    else:
        found, available = storage.value, storage.bit_count
        offset += storage.skipped if offset >= 0 else 0
    if not 0 <= offset <= available - count:
        raise UnknownValueError("it is not all in one word that can be read")
    found = found._replace(size=-(-(offset + count) // 8), flags=found.flags | sign)
    return found if offset == 0 and count % 8 == 0 else found._replace(bit_offset=offset, bit_size=count)


def _bits_in_pieces(whole: Pieces, offset: int, count: int, is_signed: bool) -> Location:
    """Do as `bits_in`. On a 32-bit machine, a number of 64 bits may be in two pieces."""
    start = 0
    for size, part in whole.parts:
        if start <= offset <= start + size - count:
            return bits_in(part, offset - start, count, is_signed)
        start += size
    if count == 64:
        return _joined(bits_in(whole, offset, 32, False), bits_in(whole, offset + 32, 32, False))
    raise UnknownValueError(OPTIMIZED_OUT.why)


def _joined(low: Location, high: Location) -> Location:
    """Return the location of 64 bits, given those of their halves. Raises UnknownValueError."""
    if low.flags & OPERAND_MEMORY and high == plus(low, 4):
        return low._replace(size=8)
    if is_constant(low._replace(size=0)) and is_constant(high._replace(size=0)):
        return constant(low.displacement % (1 << 32) | high.displacement << 32)._replace(size=8)
    if all(half.base != NO_REGISTER and half == Location(4, half.base) for half in (low, high)):
        return Location(8, low.base, high.base, flags=OPERAND_PAIR)
    raise UnknownValueError("its two halves are in different kinds of place")


def pointer_in(storage: Storage, offset: int, pointer_size: int) -> Location:
    """Return the sum that is the pointer at a bit offset of an object. Raises UnknownValueError."""
    found = bits_in(storage, offset, 8 * pointer_size, is_signed=False)
    if found.bit_size or found.flags & OPERAND_PAIR:
        raise UnknownValueError("its pointer is only a part of a register")
    sum = found._replace(size=0, flags=found.flags & ~OPERAND_MEMORY)
    return loaded(sum) if found.flags & OPERAND_MEMORY else sum


def address_of(storage: Storage, offset: int) -> Location:
    """Return the sum that is the address of what lies at a bit offset of an object. Raises UnknownValueError."""
    if isinstance(storage, InMemory):
        return plus(storage.address, offset // 8)
    raise UnknownValueError(storage.why if isinstance(storage, Lost) else "it is not in memory")


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
