"""The values that a probe reports. Each is a field with a name, a type and a location."""

from collections.abc import Sequence
from typing import Any

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.layouts import dispatcher
from markpatch.layouts import probe as layout

MOST_FIELDS = dispatcher.MOST_OPERANDS  # at a patched point; a compiled marker can have more
MOST_VALUES = dispatcher.MOST_VALUES  # the same for a point that only a trace can have, such as a function's
MOST_ARGUMENTS = MOST_FIELDS - 1  # of a function, by position
_LONGEST_PATH = 32
RESULT, FRAME = "ret", "frame"  # the names of a function's result, and of the stack pointer that its call began with


class TypeKind(enums.IntEnum):
    """What sort of value a field holds. c_src/shared/probe.h describes each."""

    UNKNOWN = layout.TYPE_UNKNOWN
    SIGNED = layout.TYPE_SIGNED
    UNSIGNED = layout.TYPE_UNSIGNED
    POINTER = layout.TYPE_POINTER
    ERRNO = layout.TYPE_ERRNO
    DOUBLE = layout.TYPE_DOUBLE
    LONG_DOUBLE = layout.TYPE_LONG_DOUBLE
    STRING = layout.TYPE_STRING
    WIDE_STRING = layout.TYPE_WIDE_STRING
    UNTYPED = layout.TYPE_UNTYPED


class FieldType(NamedTuple):
    """How a field's value is passed, recorded and compared.

    A string need not end with a zero. No more of it is read than the largest of `limit` and the values of the fields
    whose indexes are in `limiters`.
    """

    kind: TypeKind
    size: int  # in bytes; a string has the size of its pointer
    limit: int = 0
    limiters: frozenset[int] = frozenset()

    @property
    def is_integer(self) -> bool:
        """Whether it is an integer, or a pointer that is not followed."""
        return self.kind in (TypeKind.SIGNED, TypeKind.UNSIGNED, TypeKind.POINTER, TypeKind.UNTYPED)


UNKNOWN = FieldType(TypeKind.UNKNOWN, 0)
INT = FieldType(TypeKind.SIGNED, 4)
DOUBLE = FieldType(TypeKind.DOUBLE, 8)


class Location(NamedTuple):
    """Where the dispatcher finds a value at a hit.

    `base + scaled * scale + displacement` is the value, or with OPERAND_MEMORY its address. A register is given by its
    offset among those that the dispatcher has saved.
    """

    size: int  # how many bytes are read, which the field's type may widen
    base: int = dispatcher.NO_REGISTER
    scaled: int = dispatcher.NO_REGISTER  # the index register
    scale: int = 0
    displacement: int = 0  # with OPERAND_RELATIVE, a link-time address
    flags: int = 0  # the OPERAND_ bits of c_src/dispatcher/dispatcher.h
    offsets: tuple[int, ...] = ()  # Before OPERAND_MEMORY applies, a pointer is loaded and each of these is added.
    bit_offset: int = 0
    bit_size: int = 0  # If this is not 0, the value is just those bits of what is read.

    @property
    def has_path(self) -> bool:
        """Whether it takes a struct value_path."""
        return bool(self.offsets or self.bit_size)


Path = tuple[str | int, ...]  # a VALUE as the user wrote it, and then the members and the indexes within that
Labels = tuple[tuple[int, str], ...]  # the values of an enumeration, with their names


class Field(NamedTuple):
    """One value that a probe reports."""

    name: str
    type: FieldType
    location: Location | None = None  # None if nothing has to be read: a marker passes it, or its type is UNKNOWN
    is_argument: bool = True  # It is among an event's `args`. Those come first, and a function's frame is not one.
    path: Path = ()  # where it is among an event's `fields`, if it is a named value or a part of one
    labels: Labels = ()
    number: int = 0  # by which the recorder finds it for --where, or 0


def argument_name(index: int) -> str:
    """Return the name of a field that is known only by its position."""
    return f"arg{index}"


def describe_field(field: Field) -> list[Any]:
    """Return as JSON data what the reader of events has to know of a field, apart from its type."""
    if field.is_argument and not field.path:
        return [field.name]
    return [field.name, field.is_argument, field.path, field.labels]


def described_field(field_type: FieldType, described: Sequence[Any]) -> Field:
    """Read what `describe_field` gave. Raises TypeError or ValueError if it is damaged."""
    if len(described) == 1:
        described = [described[0], True, (), ()]
    name, is_argument, path, labels = described
    texts = [name, *(step for step in path if type(step) is not int), *(text for _, text in labels)]
    "".join(texts).encode(errors="surrogateescape")
    if len(path) > _LONGEST_PATH or any(type(value) is not int for value, _ in labels):
        raise ValueError("a field is damaged")
    if path and not isinstance(path[0], str):
        raise ValueError("a field has no name")
    return Field(name, field_type, None, bool(is_argument), tuple(path), tuple(map(tuple, labels)))
