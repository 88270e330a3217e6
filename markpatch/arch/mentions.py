"""Finds, without decoding, the code that may form an address near some given ones.

This only chooses which functions are worth analysing, so it errs toward too many.
"""

import bisect
from collections.abc import Iterable, Iterator

from markpatch.model import IsaName

_FIELD = 256  # how far before an address its structure may start
_ANCHOR = 4200  # how far an Arm section anchor may be from a variable, or a literal from its user


class _Near:
    def __init__(self, addresses: Iterable[int], before: int, after: int) -> None:
        self._sorted = sorted(addresses)
        self._before, self._after = before, after
        self.low, self.high = self._sorted[0] - before, self._sorted[-1] + after

    def __contains__(self, address: int) -> bool:
        position = bisect.bisect_left(self._sorted, address - self._after)
        return position < len(self._sorted) and self._sorted[position] - self._before <= address


def _words(code: bytes, phase: int) -> Iterable[int]:
    return memoryview(code)[phase : phase + (len(code) - phase) // 4 * 4].cast("i") if len(code) >= phase + 4 else ()


def _offsets(code: bytes, start: int, phases: Iterable[int], near: _Near, origin: int | None) -> Iterator[int]:
    """Where a 32-bit field leads near, counted from `origin`, or with None, from the field's end."""
    low, high = near.low, near.high
    for phase in phases:
        fields = zip(range(start + phase, start + len(code), 4), _words(code, phase), strict=False)
        if origin is None:
            yield from (at for at, word in fields if low <= at + 4 + word <= high and at + 4 + word in near)
        else:
            yield from (at for at, word in fields if low <= origin + word <= high and origin + word in near)


def mentions(isa: IsaName, code: bytes, start: int, addresses: set[int], origins: Iterable[int]) -> Iterator[int]:
    """Places in `code`. `origins` are what fields may count from: 0 in a fixed-address file, and the GOT."""
    is_x86 = isa in ("x86-64", "i386")
    phases = range(4) if is_x86 else [-start % 4]
    near = _Near(addresses, _FIELD, 4) if is_x86 else _Near(addresses, _ANCHOR, _FIELD)
    for origin in origins:
        yield from _offsets(code, start, phases, near, origin)
        if origin == 0 and isa in ("arm", "thumb"):
            yield from _high_halves(code, start, {(a + step) >> 16 for a in addresses for step in (-_ANCHOR, _FIELD)})
    if is_x86:
        yield from _offsets(code, start, phases, near, None)
    elif isa == "aarch64":
        yield from _pages(code, start, _Near(addresses, _ANCHOR + 4096, _FIELD))
    else:
        yield from _offsets(code, start, phases, _Near(addresses, 2 * _ANCHOR, _ANCHOR), None)


def _pages(code: bytes, start: int, near: _Near) -> Iterator[int]:
    """adr and adrp."""
    for index, word in enumerate(_words(code, 0)):
        if word & 0x1F000000 == 0x10000000:
            at, field = start + 4 * index, (word >> 3 & 0x1FFFFC | word >> 29 & 3) - (word >> 3 & 0x100000) * 2
            if ((at & ~0xFFF) + (field << 12) if word < 0 else at + field) in near:
                yield at


def _high_halves(code: bytes, start: int, halves: set[int]) -> Iterator[int]:
    """movt, in both modes."""
    for phase in (0, 2):
        for index, word in enumerate(_words(code, phase)):
            arm = word >> 4 & 0xF000 | word & 0xFFF if word & 0x0FF00000 == 0x03400000 else None
            thumb = None
            if word & 0x8000FBF0 == 0xF2C0:
                thumb = (word & 15) << 12 | (word & 0x400) << 1 | word >> 20 & 0x700 | word >> 16 & 0xFF
            if arm in halves or thumb in halves:
                yield start + phase + 4 * index
