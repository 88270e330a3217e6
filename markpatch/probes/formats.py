"""Formats for probes, which have none of their own."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markpatch.arch import ISAS
from markpatch.model import Operand, Site, size_text
from markpatch.printf import Argument, Conversion, conversions

_INTEGER_LENGTHS = ("hh", "h", "", "l", "ll", "j", "z", "t")
_FLOATS = "fFeEgG"
_WIDEST = 9999
NO_LIMIT = 0xFFFF


class UnpatchableError(Exception):
    """A probe cannot be switched on. The message says why."""


@dataclass(frozen=True)
class OperandUse:
    """What a format does with one operand."""

    is_float: bool = False
    is_string: bool = False
    is_wide: bool = False  # it is passed as two words
    limit: int = 0  # a string's largest fixed precision
    limiters: frozenset[int] = frozenset()  # the operands that are precisions of the string


class Fitted(NamedTuple):
    """A format as one site gives it to its probes."""

    text: str
    uses: list[OperandUse | None]  # None passes an operand as a null pointer, of which the text prints nothing


def default_formats(sites: Sequence[Sequence[Operand]], pointer_size: int) -> list[str]:
    """Numbers by size and sign: one format for all the sites, where one can show all their values."""
    if len({len(operands) for operands in sites}) == 1:
        shared = [covering_conversion(column, pointer_size) for column in zip(*sites, strict=True)]
        if all(shared):
            return [" ".join(shared)] * len(sites)
    return [" ".join(covering_conversion([operand], pointer_size) for operand in operands) for operands in sites]


def covering_conversion(operands: Sequence[Operand], pointer_size: int) -> str:
    """One that shows every value of all these operands; empty if there is none."""
    longest = "%l" if pointer_size == 8 else "%ll"
    size = min(max(operand.size or 8 for operand in operands), 8)
    if any(operand.is_float for operand in operands):
        return ("%.17g" if size == 8 else "%.9g") if all(operand.is_float for operand in operands) else ""
    if not any(operand.signed for operand in operands):
        return f"{longest}u" if size == 8 else "%u"
    unsigned = max((operand.size or 0 for operand in operands if not operand.signed), default=0)
    return "" if unsigned == 8 else f"{longest}d" if size == 8 or unsigned == 4 else "%d"


def fit_format(text: str, operands: Sequence[Operand], pointer_size: int, unknown: Collection[int] = ()) -> Fitted:
    """Check a format against a site's operands, of which those at the `unknown` indexes cannot be read.

    A conversion that needs one of those becomes `?`. It still takes its arguments, each as a null
    string with `%.0s`, so any printf prints the rest rightly and a trace records them as null.
    """
    found = list(conversions(text))
    _check_arguments(text, found, len(operands))
    kept = [it for it in found if not any(argument.number in unknown for argument in it.arguments)]
    uses: list[OperandUse | None] = [None] * len(operands)
    for conversion in kept:
        _note_uses(conversion, operands, pointer_size, uses)
    is_numbered = any(conversion.value.is_numbered for conversion in found)
    for conversion in reversed([it for it in found if it not in kept]):
        unknown_text = "?" if is_numbered else "?" + "%.0s" * len(conversion.arguments)
        text = text[: conversion.start] + unknown_text + text[conversion.end :]
    if is_numbered:  # printf may leave out the last arguments, but no others
        named = max(argument.number for conversion in found for argument in conversion.arguments)
        text += "".join(f"%{index + 1}$.0s" for index in range(named + 1) if uses[index] is None)
    return Fitted(text, uses)


def was_patched_with(site: Site, text: str) -> bool:
    """Whether a patched site has this format, but for what `fit_format` did about its unknown operands."""
    if site.format == text or site.format is None or site.usdt is None:
        return site.format == text
    hidden = {it.value.number for it in conversions(site.format) if (it.precision, it.letter) == (0, "s")}
    try:
        return fit_format(text, site.usdt.operands, ISAS[site.isa].pointer_size, hidden).text == site.format
    except UnpatchableError:
        return False


def _check_arguments(text: str, found: Sequence[Conversion], count: int) -> None:
    for conversion in found:
        _check_supported(conversion)
    arguments = [argument for conversion in found for argument in conversion.arguments]
    numbered = [argument.number for argument in arguments if argument.is_numbered]
    if numbered and len(numbered) != len(arguments):
        raise UnpatchableError("the format numbers only some of its values, as in %1$d")
    if numbered and max(numbered) >= count:
        raise UnpatchableError(f"the format takes value {max(numbered) + 1}, and the probe has {count}")
    if "\0" in text or (not numbered and len(arguments) != count):
        raise UnpatchableError(
            f"the format takes {len(arguments)} values, and the probe has {count}; to skip some, write %1$d and so on"
        )


def _check_supported(conversion: Conversion) -> None:
    letter, length = conversion.letter, conversion.length
    lengths = _INTEGER_LENGTHS if letter in "diouxX" else ("", "l") if letter in _FLOATS else ("",)
    amounts = (amount for amount in (conversion.width, conversion.precision) if isinstance(amount, int))
    known = letter and letter in "diouxXfFeEgGcsp" and length in lengths and not set("'I") & set(conversion.flags)
    if not known or any(amount > _WIDEST for amount in amounts):
        raise UnpatchableError(f"the conversion '{conversion.text}' is not supported")


def _note_uses(
    conversion: Conversion, operands: Sequence[Operand], pointer_size: int, uses: list[OperandUse | None]
) -> None:
    *stars, value = conversion.arguments
    wanted = [(star, OperandUse(), not operands[star.number].is_float) for star in stars]
    wanted.append((value, _use_of(conversion, pointer_size), _fits(conversion, operands[value.number], pointer_size)))
    for argument, use, fits in wanted:
        operand, earlier = operands[argument.number], uses[argument.number] or use
        if not fits:
            size = size_text(operand.size, operand.signed, operand.is_float)
            raise UnpatchableError(
                f"'{conversion.text}' does not fit operand {argument.number + 1}, of size {size}; "
                f"try {covering_conversion([operand], pointer_size)}"
            )
        if (earlier.is_float, earlier.is_string, earlier.is_wide) != (use.is_float, use.is_string, use.is_wide):
            raise UnpatchableError(f"the format gives operand {argument.number + 1} two types")
        uses[argument.number] = dataclasses.replace(
            use, limit=max(earlier.limit, use.limit), limiters=earlier.limiters | use.limiters
        )


def _use_of(conversion: Conversion, pointer_size: int) -> OperandUse:
    if conversion.letter in _FLOATS:
        return OperandUse(is_float=True, is_wide=pointer_size < 8)
    if conversion.letter != "s":
        return OperandUse(is_wide=conversion.integer_size(pointer_size) > pointer_size)
    if isinstance(conversion.precision, Argument):
        return OperandUse(is_string=True, limiters=frozenset([conversion.precision.number]))
    return OperandUse(is_string=True, limit=NO_LIMIT if conversion.precision is None else conversion.precision)


def _fits(conversion: Conversion, operand: Operand, pointer_size: int) -> bool:
    """Several USDT headers describe a double as 8 plain bytes."""
    letter, size = conversion.letter, operand.size or 0
    if letter in _FLOATS:
        return operand.is_float or size == 8
    if operand.is_float:
        return False
    return size == pointer_size if letter in "sp" else size <= conversion.integer_size(pointer_size)
