"""The conversions of a printf format."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_CONVERSION = re.compile(r"%([-+ #0']*)(\*|\d*)(?:\.(\*|\d*))?(hh|ll|[hljztLq]?)(.?)", re.DOTALL)


class Conversion(NamedTuple):
    text: str
    flags: str
    width: str
    precision: str | None
    length: str
    letter: str  # empty if the format ends first

    @property
    def stars(self) -> int:
        """How many int arguments come before its own."""
        return (self.width == "*") + (self.precision == "*")


def conversions(text: str) -> Iterator[Conversion]:
    """All but `%%`."""
    return (Conversion(match[0], *match.groups()) for match in _CONVERSION.finditer(text) if match[0] != "%%")
