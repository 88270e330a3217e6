"""What a record holds for a printf format. c_src/runtime/trace_format.c must agree with this."""

import re

MAX_VALUES = 64
STRING = "s"

_CONVERSION = re.compile(
    r"%%|%(?:(0*[1-9]\d{0,8})\$)?[-+ #0'I]*(?:(\*)(?:(0*[1-9]\d{0,8})\$)?|\d*)"
    r"(?:\.(?:(\*)(?:(0*[1-9]\d{0,8})\$)?|\d*))?(hh|ll|[hlqLjzZt]?)(.?)",
    re.DOTALL | re.ASCII,
)
_SIZES = {"b": 1, "h": 2, "i": 4, "q": 8}


class UnrecordableError(ValueError):
    """Says why a format's arguments cannot be recorded."""


def value_codes(text: str) -> str:
    """A `struct` code for each value, or STRING."""
    taken: list[tuple[int | None, str]] = []  # a position, which is 0 if there is none and None for %m
    for match in _CONVERSION.finditer(text):
        if match[0] == "%%":
            continue
        place, width, width_place, precision, precision_place, length, letter = match.groups()
        taken += [(int(at or 0), "i") for star, at in ((width, width_place), (precision, precision_place)) if star]
        if letter == "m" and not length and not place:
            taken.append((None, "i"))
        else:
            taken.append((int(place or 0), _code(match[0], length, letter)))
    codes = _by_position(taken) if any(place for place, _ in taken) else "".join(code for _, code in taken)
    if len(codes) > MAX_VALUES:
        raise UnrecordableError(f"it has more than {MAX_VALUES} arguments")
    return codes.replace("S", STRING).replace("D", "d")


def _code(conversion: str, length: str, letter: str) -> str:
    if letter == "n":
        raise UnrecordableError(f"{conversion} writes to the program's memory")
    if letter and letter in "diouxXbB":
        code = {"hh": "b", "h": "h", "": "i"}.get(length, "q")
        return code if letter in "di" else code.upper()
    if letter and letter in "aAeEfFgG" and length in ("", "l", "L", "ll", "q"):
        return "d" if length in ("", "l") else "D"
    others = {"c": "i", "lc": "I", "C": "I", "s": "s", "ls": "S", "S": "S", "p": "Q"}
    if length + letter not in others:
        raise UnrecordableError(f"the type of the argument for {conversion} is not known")
    return others[length + letter]


def _by_position(taken: list[tuple[int | None, str]]) -> str:
    """An integer that is used twice is kept as the wider conversion has it."""
    codes: dict[int, str] = {}
    for place, code in taken:
        if place == 0:
            raise UnrecordableError("it numbers only some of its arguments")
        if place is None:
            continue
        earlier = codes.setdefault(place, code)
        old, new = _SIZES.get(earlier.lower()), _SIZES.get(code.lower())
        if earlier != code and not (old and new and (old == 8) == (new == 8)):
            raise UnrecordableError(f"it gives argument {place} two types")
        if old and new and new > old:
            codes[place] = code
    if skipped := [place for place in range(1, len(codes) + 1) if place not in codes]:
        raise UnrecordableError(f"it skips argument {skipped[0]}, so the type of that is not known")
    return "".join(codes[place] for place in sorted(codes)) + "i" * sum(place is None for place, _ in taken)


def refusal(marker: str, text: str) -> str | None:
    """Why the marker cannot be traced, if it cannot."""
    try:
        value_codes(text)
    except UnrecordableError as error:
        return f"'{marker}' cannot be traced: in its format, {error}; change the format, or leave the marker out"
    return None
