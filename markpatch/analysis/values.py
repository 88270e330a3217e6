"""The abstract values of the data-flow analysis.

A register or stack slot holds a `Value`: a set of possible values, one for each way in which it can have been set.
"""

import operator
from collections.abc import Callable, Iterable

from markpatch import enums
from markpatch.classes import NamedTuple

FOLD: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "shl": lambda value, bits: value << bits % 64,
    "or": operator.or_,
    "and": operator.and_,
    "xor": operator.xor,
}


class Slot(NamedTuple):
    """A pointer through which a marker jumps or calls. One that a loader looks up by name has no address."""

    marker: str
    role: str  # jump_over, jump_call, jump_inline, jump_off or call
    address: int | None


class Read(NamedTuple):
    """A load from a slot."""

    slot: Slot
    at: int  # the address of the instruction


class JumpTable(NamedTuple):
    """An entry of a jump table, on its way to being a target: (entry << shift) + origin."""

    base: int
    size: int  # 0 if the index itself is the entry, as in a row of branches
    signed: bool
    shift: int = 0
    origin: int = 0


class Kind(enums.IntEnum):
    """The kinds of possible value. Each comment says what the `value` field then holds."""

    NUMBER = enums.auto()  # an int; addresses are link-time ones
    STACK = enums.auto()  # an int: the offset from the stack pointer at the function's entry
    INDEXED = enums.auto()  # an int, plus an unknown index
    ENTRY = enums.auto()  # a JumpTable
    NAMED_SLOT = enums.auto()  # the address of a Slot that was looked up by name
    CONTENT = enums.auto()  # what a Read gave
    CONTENT_WITH_MODE_BIT = enums.auto()  # a CONTENT with bit 0 set
    IMPORT = enums.auto()  # a str: another module's symbol
    UNKNOWN = enums.auto()
    MANY = enums.auto()  # unknown, and so varied that constants are no longer kept
    LOST = enums.auto()  # one of so many slots, or their contents, that they are no longer kept either


class PossibleValue(NamedTuple):
    """One value that a register or stack slot may hold."""

    kind: Kind
    value: int | str | Slot | Read | JumpTable | None = None
    depends: frozenset[Read] = frozenset()  # the loads that it was computed from


Value = frozenset[PossibleValue]
Values = dict[str | int, Value]  # by register name or stack offset; what is absent is unknown

UNKNOWN_VALUE = PossibleValue(Kind.UNKNOWN)
UNKNOWN: Value = frozenset([UNKNOWN_VALUE])
LOST = PossibleValue(Kind.LOST)
_MOST_CONSTANTS = 4
_MOST_SLOTS = 24
_MOST_DEPENDENCIES = 16
_COUNTED = (Kind.NUMBER, Kind.STACK, Kind.INDEXED, Kind.ENTRY, Kind.IMPORT)


def constant(number: int) -> Value:
    """Return the value that is exactly one number."""
    return frozenset([PossibleValue(Kind.NUMBER, number)])


def dependencies(value: Iterable[PossibleValue]) -> frozenset[Read]:
    """Return the loads of slots that any of these possible values was computed from."""
    return frozenset().union(*(candidate.depends for candidate in value))


def unknown(depends: frozenset[Read]) -> Value:
    """Return a value of which nothing is known but the loads that it depends on."""
    return frozenset([PossibleValue(Kind.UNKNOWN, None, depends)]) if depends else UNKNOWN


def numbers(value: Value, kind: Kind = Kind.NUMBER) -> list[int]:
    """Return the integers among a value's possibilities of one kind."""
    return [candidate.value for candidate in value if candidate.kind is kind and isinstance(candidate.value, int)]


def contents(value: Value) -> list[Read]:
    """Return the loads of slots whose result a value may be, unchanged except for a mode bit."""
    return [candidate.value for candidate in value if isinstance(candidate.value, Read)]


def widen(candidates: Value, is_address: Callable[[int], bool], is_slot: Callable[[int], bool]) -> Value:
    """Bound a growing set of possible values, so that loops converge. Those that concern a slot are dropped last."""
    if len(candidates) <= 1:
        return candidates
    if LOST in candidates or len(candidates) > _MOST_SLOTS:
        return frozenset([LOST])
    kept, counted, vague = [], [], []
    for candidate in candidates:
        number = candidate.value if candidate.kind is Kind.NUMBER and isinstance(candidate.value, int) else None
        if candidate.kind in (Kind.UNKNOWN, Kind.MANY) or (number is not None and not is_address(number)):
            vague.append(candidate)
        elif candidate.kind in _COUNTED and not (number is not None and is_slot(number)):
            counted.append(candidate)
        else:
            kept.append(candidate)
    many = len(counted) > _MOST_CONSTANTS or any(candidate.kind is Kind.MANY for candidate in vague)
    vague, kept = (vague + counted, kept) if many else (vague, kept + counted)
    if vague:
        depends = frozenset(sorted(dependencies(vague), key=lambda read: read.at)[:_MOST_DEPENDENCIES])
        kept.append(PossibleValue(Kind.MANY if many else Kind.UNKNOWN, None, depends))
    return frozenset(kept)
