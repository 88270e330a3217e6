"""Formats for probes, which have none of their own."""

from collections.abc import Sequence

from markpatch.model import Operand, size_text
from markpatch.printf import Conversion, conversions

_INTEGER_SIZES = {"hh": 1, "h": 2, "": 4, "l": 8, "ll": 8, "j": 8, "z": 8, "t": 8}
_WIDEST = 9999


class UnpatchableError(Exception):
    """A probe cannot be switched on. The message says why."""


def default_formats(sites: Sequence[Sequence[Operand]]) -> list[str]:
    """Numbers by size and sign: one format for all the sites, where one can show all their values."""
    if len({len(operands) for operands in sites}) == 1:
        shared = [_covering(column) for column in zip(*sites, strict=True)]
        if all(shared):
            return [" ".join(shared)] * len(sites)
    return [" ".join(_covering([operand]) for operand in operands) for operands in sites]


def _covering(operands: Sequence[Operand]) -> str:
    size = max(operand.size or 0 for operand in operands)
    if any(operand.is_float for operand in operands):
        return ("%.17g" if size == 8 else "%.9g") if all(operand.is_float for operand in operands) else ""
    if not any(operand.signed for operand in operands):
        return "%lu" if size == 8 else "%u"
    unsigned = max((operand.size or 0 for operand in operands if not operand.signed), default=0)
    return "" if unsigned == 8 else "%ld" if size == 8 or unsigned == 4 else "%d"


def string_operands(text: str, operands: Sequence[Operand]) -> set[int]:
    """Which operands the format prints as strings, if it fits them all."""
    takers: list[tuple[Conversion, bool]] = []
    for conversion in conversions(text):
        _check_supported(conversion)
        takers += [(conversion, True)] * conversion.stars + [(conversion, False)]
    if "\0" in text or len(takers) != len(operands):
        raise UnpatchableError(f"the format takes {len(takers)} values, and the probe has {len(operands)}")
    for number, ((conversion, is_star), operand) in enumerate(zip(takers, operands, strict=True), 1):
        if not _fits("c" if is_star else conversion.letter, conversion.length, operand):
            size = size_text(operand.size, operand.signed, operand.is_float)
            raise UnpatchableError(
                f"'{conversion.text}' does not fit operand {number}, of size {size}; try {_covering([operand])}"
            )
    return {index for index, (conversion, is_star) in enumerate(takers) if conversion.letter == "s" and not is_star}


def _check_supported(conversion: Conversion) -> None:
    letter, length = conversion.letter, conversion.length
    lengths = _INTEGER_SIZES if letter in "diouxX" else ("", "l") if letter in "fFeEgG" else ("",)
    amounts = (int(amount[:8]) for amount in (conversion.width, conversion.precision) if amount and amount != "*")
    known = letter and letter in "diouxXfFeEgGcsp" and length in lengths and "'" not in conversion.flags
    if not known or any(amount > _WIDEST for amount in amounts):
        raise UnpatchableError(f"the conversion '{conversion.text}' is not supported")


def _fits(letter: str, length: str, operand: Operand) -> bool:
    size = operand.size or 0
    if operand.is_float or letter in "fFeEgG":
        return operand.is_float and letter in "fFeEgG"
    return size == 8 if letter in "sp" else size <= (4 if letter == "c" else _INTEGER_SIZES[length])
