"""Helpers for searching undecoded code for the places that may form an address."""

import bisect
from collections.abc import Iterable, Iterator

from markpatch.arch.decoder import Block

FIELD_REACH = 256  # how far before an address its structure may start
ANCHOR_REACH = 4200  # how far a section anchor may be from a variable, or a literal from its user


class Near:
    """The set of addresses that lie from `before` bytes below to `after` bytes above any of some given ones."""

    def __init__(self, addresses: Iterable[int], before: int, after: int) -> None:
        self._sorted = sorted(addresses)
        self._before, self._after = before, after
        self.low, self.high = self._sorted[0] - before, self._sorted[-1] + after

    def __contains__(self, address: int) -> bool:
        position = bisect.bisect_left(self._sorted, address - self._after)
        return position < len(self._sorted) and self._sorted[position] - self._before <= address


def words(code: bytes, phase: int) -> Iterable[int]:
    """Return some bytes as signed 32-bit words, from the offset `phase` on."""
    return memoryview(code)[phase : phase + (len(code) - phase) // 4 * 4].cast("i") if len(code) >= phase + 4 else ()


def fields_leading_near(block: Block, phases: Iterable[int], near: Near, origin: int | None) -> Iterator[int]:
    """Yield the address of each 32-bit field whose value, added to `origin`, is in `near`.

    With no origin, a field counts from its own end. `phases` are the byte offsets, modulo 4, at which fields may start.
    """
    start, code = block
    low, high = near.low, near.high
    for phase in phases:
        fields = zip(range(start + phase, start + len(code), 4), words(code, phase), strict=False)
        if origin is None:
            yield from (at for at, word in fields if low <= at + 4 + word <= high and at + 4 + word in near)
        else:
            yield from (at for at, word in fields if low <= origin + word <= high and origin + word in near)
