"""Reads the types that a printf format implies, and makes formats that display a probe's fields.

A format is how a user states types, as in `-f 'open=%s %x'`. It is read here, once; everything later goes by the types.
"""

from collections.abc import Collection, Sequence

from markpatch.classes import NamedTuple
from markpatch.layouts.dispatcher import NO_LIMIT
from markpatch.model import Operand, size_text
from markpatch.printf import FLOAT_LETTERS, INTEGER_LETTERS, Argument, Conversion, conversions
from markpatch.probes.fields import DOUBLE, INT, UNKNOWN, FieldType, TypeKind
from markpatch.probes.probe import UnpatchableError

# What c_src/dispatcher/print.c can print.
_INTEGER_LENGTHS = ("hh", "h", "", "l", "ll", "j", "z", "t")
_FLOATS = "fFeEgG"
_WIDEST = 9999


class TypedFormat(NamedTuple):
    """A format, and the type of each value that it takes."""

    text: str
    types: tuple[FieldType, ...]  # a value that the text does not show is UNKNOWN, and is passed as a null pointer


def type_of(conversion: Conversion, pointer_size: int) -> FieldType | None:
    """Return the type of the value that a conversion shows, or None if that is not known."""
    length, letter = conversion.length, conversion.letter
    if letter in INTEGER_LETTERS:
        kind = TypeKind.SIGNED if letter in "di" else TypeKind.UNSIGNED
        return FieldType(kind, conversion.integer_size(pointer_size))
    if letter in FLOAT_LETTERS and length in ("", "l"):
        return DOUBLE
    if letter in FLOAT_LETTERS and length in ("L", "ll", "q"):
        return FieldType(TypeKind.LONG_DOUBLE, DOUBLE.size)
    if length + letter in ("s", "ls", "S"):
        kind = TypeKind.STRING if length + letter == "s" else TypeKind.WIDE_STRING
        if isinstance(conversion.precision, Argument):
            return FieldType(kind, pointer_size, limiters=frozenset([conversion.precision.number]))
        return FieldType(kind, pointer_size, NO_LIMIT if conversion.precision is None else conversion.precision)
    if length + letter in ("lc", "C"):
        return FieldType(TypeKind.UNSIGNED, INT.size)
    return {"c": INT, "p": FieldType(TypeKind.POINTER, pointer_size)}.get(length + letter)


def common_type(first: FieldType, second: FieldType, slot_size: int) -> FieldType | None:
    """Return the type of an argument that two conversions show, or None if they disagree.

    Two integers agree if both fit in `slot_size` bytes or neither does, and then the wider one decides.
    """
    if first.is_integer and second.is_integer:
        if (first.size > slot_size) != (second.size > slot_size):
            return None
        return second if second.size > first.size else first
    if first.kind != second.kind:
        return None
    return first._replace(limit=max(first.limit, second.limit), limiters=first.limiters | second.limiters)


def default_formats(sites: Sequence[Sequence[Operand]], pointer_size: int) -> list[str]:
    """Return a format for each site that shows its operands as numbers. The sites share one where that is possible."""
    if len({len(operands) for operands in sites}) == 1:
        shared = [covering_conversion(column, pointer_size) for column in zip(*sites, strict=True)]
        if all(shared):
            return [" ".join(shared)] * len(sites)
    return [" ".join(covering_conversion([operand], pointer_size) for operand in operands) for operands in sites]


def covering_conversion(operands: Sequence[Operand], pointer_size: int) -> str:
    """Return a conversion that shows every value of all these operands, or an empty string if there is none."""
    longest = "%l" if pointer_size == 8 else "%ll"
    size = min(max(operand.size or 8 for operand in operands), 8)
    if any(operand.is_float for operand in operands):
        if not all(operand.is_float for operand in operands):
            return ""
        return "%.17g" if size == 8 else "%.9g"
    if not any(operand.signed for operand in operands):
        return f"{longest}u" if size == 8 else "%u"
    widest_unsigned = max((operand.size or 0 for operand in operands if not operand.signed), default=0)
    if widest_unsigned == 8:
        return ""
    return f"{longest}d" if size == 8 or widest_unsigned == 4 else "%d"


def read_format(text: str, pointer_size: int, most_values: int) -> TypedFormat | None:
    """Return a user's format with its types, or None if it takes too many values. Raises UnpatchableError."""
    found = _supported_conversions(text)
    count = _value_count(found)
    return TypedFormat(text, _types_of(found, count, pointer_size)) if count <= most_values else None


def fit_format(text: str, operands: Sequence[Operand], pointer_size: int, unknown: Collection[int] = ()) -> TypedFormat:
    """Check a format against a site's operands, of which those at the `unknown` indexes cannot be read.

    A conversion that needs one of those becomes `?`. It still takes its arguments, each as a null string with `%.0s`,
    so that any printf prints the rest rightly. Raises UnpatchableError.
    """
    found = _supported_conversions(text)
    count = _value_count(found)
    is_numbered = any(conversion.value.is_numbered for conversion in found)
    if is_numbered and count > len(operands):
        raise UnpatchableError(f"the format takes value {count}, and the probe has {len(operands)}")
    if "\0" in text or (not is_numbered and count != len(operands)):
        raise UnpatchableError(
            f"the format takes {count} values, and the probe has {len(operands)}; to skip some, write %1$d and so on"
        )
    shown = [
        conversion for conversion in found if not any(argument.number in unknown for argument in conversion.arguments)
    ]
    for conversion in shown:
        _check_fit(conversion, operands, pointer_size)
    types = _types_of(shown, count, pointer_size)
    for conversion in reversed([other for other in found if other not in shown]):
        unknown_text = "?" if is_numbered else "?" + "%.0s" * len(conversion.arguments)
        text = text[: conversion.start] + unknown_text + text[conversion.end :]
    if is_numbered:  # printf may leave out the last arguments, but no others
        text += "".join(f"%{index + 1}$.0s" for index, field_type in enumerate(types) if field_type == UNKNOWN)
    return TypedFormat(text, types)


def _supported_conversions(text: str) -> list[Conversion]:
    """Return a format's conversions, or raise UnpatchableError if a patched probe cannot have that format."""
    found = list(conversions(text))
    for conversion in found:
        letter, length = conversion.letter, conversion.length
        lengths = _INTEGER_LENGTHS if letter in "diouxX" else ("", "l") if letter in _FLOATS else ("",)
        amounts = (amount for amount in (conversion.width, conversion.precision) if isinstance(amount, int))
        known = letter and letter in "diouxXfFeEgGcsp" and length in lengths and not set("'I") & set(conversion.flags)
        if not known or any(amount > _WIDEST for amount in amounts):
            raise UnpatchableError(f"the conversion '{conversion.text}' is not supported")
    if len({argument.is_numbered for conversion in found for argument in conversion.arguments}) > 1:
        raise UnpatchableError("the format numbers only some of its values, as in %1$d")
    return found


def _value_count(found: Sequence[Conversion]) -> int:
    return max((argument.number + 1 for conversion in found for argument in conversion.arguments), default=0)


def _types_of(shown: Sequence[Conversion], count: int, pointer_size: int) -> tuple[FieldType, ...]:
    """Return the types of `count` values. A value that none of the conversions takes is UNKNOWN."""
    types: dict[int, FieldType] = {}
    for conversion in shown:
        *stars, value = conversion.arguments
        for argument, used_as in [*((star, INT) for star in stars), (value, type_of(conversion, pointer_size))]:
            assert used_as is not None  # every supported conversion has a type
            if (common := common_type(types.get(argument.number, used_as), used_as, pointer_size)) is None:
                raise UnpatchableError(f"the format gives operand {argument.number + 1} two types")
            types[argument.number] = common
    return tuple(types.get(index, UNKNOWN) for index in range(count))


def _check_fit(conversion: Conversion, operands: Sequence[Operand], pointer_size: int) -> None:
    """Raise UnpatchableError unless a conversion can show every value of the operands that it takes."""
    *stars, value = conversion.arguments
    misfits = [star.number for star in stars if operands[star.number].is_float]
    if not _fits(conversion, operands[value.number], pointer_size):
        misfits.append(value.number)
    if misfits:
        operand = operands[misfits[0]]
        size = size_text(operand.size, operand.signed, operand.is_float)
        raise UnpatchableError(
            f"'{conversion.text}' does not fit operand {misfits[0] + 1}, of size {size}; "
            f"try {covering_conversion([operand], pointer_size)}"
        )


def _fits(conversion: Conversion, operand: Operand, pointer_size: int) -> bool:
    """Return whether a conversion can show every value that an operand can have."""
    letter, size = conversion.letter, operand.size or 0
    if letter in _FLOATS:
        return operand.is_float or size == 8  # several USDT headers describe a double as 8 plain bytes
    if operand.is_float:
        return False
    return size == pointer_size if letter in "sp" else size <= conversion.integer_size(pointer_size)
