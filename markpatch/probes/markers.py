"""Compiled markers as a source of probes.

A MARK has its points in the program already, and passes its values as printf's arguments, so only its format tells its
fields. In a traced process c_src/recorder/format.c reads the format by the same rules.
"""

import functools

from markpatch.layouts.buffers import TRACE_MAX_VALUES
from markpatch.printf import conversions
from markpatch.probes.fields import INT, Field, FieldType, TypeKind, argument_name
from markpatch.probes.formats import common_type, type_of

RECORDED_POINTER_SIZE = 8  # a record holds a `long` or a pointer widened to this, whatever the machine

_ERRNO = FieldType(TypeKind.ERRNO, 4)


class UnrecordableError(ValueError):
    """A marker's arguments cannot be recorded. The message says why."""


@functools.lru_cache(maxsize=1024)
def marker_fields(format: str, pointer_size: int) -> tuple[Field, ...]:
    """Return a field for each value that a marker's format takes. Raises UnrecordableError."""
    in_order: list[FieldType] = []
    numbered: list[tuple[int, FieldType]] = []
    for conversion in conversions(format):
        *stars, value = conversion.arguments
        if conversion.letter == "n":
            raise UnrecordableError(f"{conversion.text} writes to the program's memory")
        is_errno = conversion.letter == "m" and not conversion.length and not value.is_numbered
        value_type = _ERRNO if is_errno else type_of(conversion, pointer_size)
        if value_type is None:
            raise UnrecordableError(f"the type of the argument for {conversion.text} is not known")
        for argument, argument_type in [*((star, INT) for star in stars), (value, value_type)]:
            if argument.is_numbered:
                numbered.append((argument.number, argument_type))
            else:
                in_order.append(argument_type)
    if numbered and any(field_type != _ERRNO for field_type in in_order):
        raise UnrecordableError("it numbers only some of its arguments")
    types = _by_number(numbered) + in_order  # so the value of each %m follows the numbered arguments
    if len(types) > TRACE_MAX_VALUES:
        raise UnrecordableError(f"it has more than {TRACE_MAX_VALUES} arguments")
    return tuple(Field(argument_name(index), field_type) for index, field_type in enumerate(types))


def marker_refusal(name: str, format: str) -> str | None:
    """Return why a marker with this format cannot be traced, or None if it can."""
    try:
        marker_fields(format, RECORDED_POINTER_SIZE)
    except UnrecordableError as error:
        return f"'{name}' cannot be traced: in its format, {error}; change the format, or leave the marker out"
    return None


def _by_number(uses: list[tuple[int, FieldType]]) -> list[FieldType]:
    """Return the types of numbered arguments in order, given the index and the type of each use of one."""
    types: dict[int, FieldType] = {}
    for index, used_as in uses:
        if (common := common_type(types.get(index, used_as), used_as, slot_size=INT.size)) is None:
            raise UnrecordableError(f"it gives argument {index + 1} two types")
        types[index] = common
    if skipped := [index for index in range(len(types)) if index not in types]:
        raise UnrecordableError(f"it skips argument {skipped[0] + 1}, so the type of that is not known")
    return [types[index] for index in sorted(types)]
