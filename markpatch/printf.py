"""The conversions of a printf format."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

_POSITION = r"[1-9]\d{0,8}\$"
_CONVERSION = re.compile(
    rf"%(?P<position>{_POSITION})?(?P<flags>[-+ #0']*)(?P<width>\*(?:{_POSITION})?|\d*)"
    rf"(?:\.(?P<precision>\*(?:{_POSITION})?|\d*))?(?P<length>hh|ll|[hljztLq]?)(?P<letter>.?)",
    re.DOTALL | re.ASCII,
)


class Argument(NamedTuple):
    """One that a conversion takes."""

    number: int  # from 0
    is_numbered: bool  # as in %2$d


class Conversion(NamedTuple):
    text: str
    start: int  # in the format
    flags: str
    width: int | Argument | None
    precision: int | Argument | None
    length: str
    letter: str  # empty if the format ends first
    value: Argument

    @property
    def arguments(self) -> list[Argument]:
        """In the order in which printf takes them."""
        return [part for part in (self.width, self.precision, self.value) if isinstance(part, Argument)]


def conversions(text: str) -> Iterator[Conversion]:
    """All but `%%`."""
    unnumbered = itertools.count()

    def argument(position: str | None) -> Argument:
        return Argument(int(position[:-1]) - 1, True) if position else Argument(next(unnumbered), False)

    def amount(digits: str) -> int | Argument:
        return argument(digits[1:]) if digits.startswith("*") else int(digits.lstrip("0")[:9] or 0)

    for match in _CONVERSION.finditer(text):
        if match[0] == "%%":
            continue
        width = amount(match["width"]) if match["width"] else None
        precision = None if match["precision"] is None else amount(match["precision"])
        value = argument(match["position"])
        yield Conversion(
            match[0], match.start(), match["flags"], width, precision, match["length"], match["letter"], value
        )
