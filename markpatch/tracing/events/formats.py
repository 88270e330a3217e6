"""What a record holds for a printf format. c_src/recorder/format.c must agree with this."""

import functools
from typing import NamedTuple

from markpatch.printf import FLOAT_LETTERS, INTEGER_LETTERS, Argument, Conversion, conversions

MAX_VALUES = 64
STRING = "s"

_SIZES = {"b": 1, "h": 2, "i": 4, "q": 8}
_WORD = 8  # a record's values are this wide on every machine


class _Reading(NamedTuple):
    """One use of an argument."""

    argument: Argument
    code: str
    is_errno: bool = False


class UnrecordableError(ValueError):
    """Says why a format's arguments cannot be recorded."""


@functools.lru_cache(maxsize=1024)
def value_codes(text: str) -> str:
    """A `struct` code for each value, or STRING."""
    taken: list[_Reading] = []
    for conversion in conversions(text):
        *stars, value = conversion.arguments
        taken += [_Reading(star, "i") for star in stars]
        is_errno = conversion.letter == "m" and not conversion.length and not value.is_numbered
        taken.append(_Reading(value, "i" if is_errno else _code(conversion), is_errno))
    is_numbered = any(it.argument.is_numbered for it in taken)
    codes = _by_position(taken) if is_numbered else "".join(it.code for it in taken)
    if len(codes) > MAX_VALUES:
        raise UnrecordableError(f"it has more than {MAX_VALUES} arguments")
    return codes.replace("S", STRING).replace("D", "d")


def _code(conversion: Conversion) -> str:
    length, letter = conversion.length, conversion.letter
    if letter == "n":
        raise UnrecordableError(f"{conversion.text} writes to the program's memory")
    if letter in INTEGER_LETTERS:
        code = next(code for code, size in _SIZES.items() if size == conversion.integer_size(_WORD))
        return code if letter in "di" else code.upper()
    if letter in FLOAT_LETTERS and length in ("", "l", "L", "ll", "q"):
        return "d" if length in ("", "l") else "D"
    others = {"c": "i", "lc": "I", "C": "I", "s": "s", "ls": "S", "S": "S", "p": "Q"}
    if length + letter not in others:
        raise UnrecordableError(f"the type of the argument for {conversion.text} is not known")
    return others[length + letter]


def _by_position(taken: list[_Reading]) -> str:
    """An integer that is used twice is kept as the wider conversion has it."""
    codes: dict[int, str] = {}
    for argument, code, is_errno in taken:
        if is_errno:
            continue
        if not argument.is_numbered:
            raise UnrecordableError("it numbers only some of its arguments")
        place = argument.number + 1
        earlier = codes.setdefault(place, code)
        old, new = _SIZES.get(earlier.lower()), _SIZES.get(code.lower())
        if earlier != code and not (old and new and (old == 8) == (new == 8)):
            raise UnrecordableError(f"it gives argument {place} two types")
        if old and new and new > old:
            codes[place] = code
    if skipped := [place for place in range(1, len(codes) + 1) if place not in codes]:
        raise UnrecordableError(f"it skips argument {skipped[0]}, so the type of that is not known")
    return "".join(codes[place] for place in sorted(codes)) + "i" * sum(it.is_errno for it in taken)


def refusal(marker: str, text: str) -> str | None:
    """Why the marker cannot be traced, if it cannot."""
    try:
        value_codes(text)
    except UnrecordableError as error:
        return f"'{marker}' cannot be traced: in its format, {error}; change the format, or leave the marker out"
    return None
