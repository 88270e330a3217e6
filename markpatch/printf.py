"""Parses printf formats. c_src/shared/conversion.h does the same in C, and both are tested on one table of cases."""

import itertools
import re
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.regexes import regex

INTEGER_LETTERS = frozenset("diuoxXbB")
FLOAT_LETTERS = frozenset("eEfFgGaA")
LARGEST_NUMBER = 999_999_999  # a larger width, precision or position is read as this

_LETTERS = INTEGER_LETTERS | FLOAT_LETTERS | frozenset("cCsSpmn")
_POSITION = r"0*[1-9]\d*\$"
_CONVERSION = regex(
    rf"%(?P<position>{_POSITION})?(?P<flags>[-+ #0'I]*)(?P<width>\*(?:{_POSITION})?|\d*)"
    rf"(?:\.(?P<precision>\*(?:{_POSITION})?|\d*))?(?P<length>hh|ll|[hljzZtLq]?)(?P<letter>.?)",
    re.DOTALL | re.ASCII,
)


class Argument(NamedTuple):
    """An argument that a conversion takes. If a format numbers some arguments, the others come after those."""

    number: int  # from 0
    is_numbered: bool  # as in %2$d


class Conversion(NamedTuple):
    """One conversion of a format, such as `%-8ld`."""

    text: str
    start: int  # in the format
    flags: str
    width: int | Argument | None
    precision: int | Argument | None
    length: str
    letter: str  # empty if the format ends first
    value: Argument  # %m takes one too, for errno. An unknown letter takes none, and has the number -1.

    @property
    def end(self) -> int:
        """The index in the format just after this conversion."""
        return self.start + len(self.text)

    @property
    def is_known(self) -> bool:
        """Whether glibc knows the conversion's letter."""
        return self.letter in _LETTERS

    @property
    def arguments(self) -> list[Argument]:
        """The arguments for the width, the precision and the value, in the order in which printf takes them."""
        return [part for part in (self.width, self.precision, self.value) if isinstance(part, Argument)]

    def integer_size(self, pointer_size: int) -> int:
        """Return how many bytes of its argument an integer conversion prints, if a long has `pointer_size` bytes."""
        if self.letter == "p" or self.length in ("l", "z", "Z", "t"):
            return pointer_size
        return {"hh": 1, "h": 2, "": 4}.get(self.length, 8)


def conversions(text: str) -> Iterator[Conversion]:
    """Yield every conversion of a format, other than `%%`."""
    matches = [match for match in _CONVERSION.finditer(text) if match[0] != "%%"]
    parts = (match[name] or "" for match in matches for name in ("position", "width", "precision"))
    unnumbered = itertools.count(max((_number(part) for part in parts if part.endswith("$")), default=0))

    def argument(position: str | None) -> Argument:
        return Argument(_number(position) - 1, True) if position else Argument(next(unnumbered), False)

    def amount(digits: str) -> int | Argument:
        return argument(digits[1:]) if digits.startswith("*") else _number(digits)

    for match in matches:
        width = amount(match["width"]) if match["width"] else None
        precision = None if match["precision"] is None else amount(match["precision"])
        value = argument(match["position"]) if match["letter"] in _LETTERS or match["position"] else Argument(-1, False)
        yield Conversion(
            match[0], match.start(), match["flags"], width, precision, match["length"], match["letter"], value
        )


def _number(digits: str) -> int:
    """Parse a width, a precision or a position, and cap it at LARGEST_NUMBER."""
    return min(int(digits.strip("*$").lstrip("0")[:10] or 0), LARGEST_NUMBER)
