"""The values that a probe reports. Each is a field with a name, a type and a location."""

import enum

from markpatch.classes import NamedTuple
from markpatch.layouts import dispatcher
from markpatch.layouts import probe as layout

MOST_FIELDS = dispatcher.MOST_OPERANDS  # at a patched point; a compiled marker can have more
RESULT, FRAME = "ret", "frame"  # the names of a function's result, and of the stack pointer that its call began with


class TypeKind(enum.IntEnum):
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
        return self.kind in (TypeKind.SIGNED, TypeKind.UNSIGNED, TypeKind.POINTER)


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


class Field(NamedTuple):
    """One value that a probe reports."""

    name: str
    type: FieldType
    location: Location | None = None  # None if nothing has to be read: a marker passes it, or its type is UNKNOWN


def argument_name(index: int) -> str:
    """Return the name of a field that is known only by its position."""
    return f"arg{index}"
