"""Indexes, by target, all the bytes in a file that could be long direct branches."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from markpatch.arch.decoder import Block, Decoder, FarBranch

_STRETCH = 1 << 14  # the size of the ranges of targets that are searched for at a time
_MOST_SEARCHES = 16  # after these, one look at every branch is quicker


class FarBranches:
    """Finds the long branches into a range. It searches lazily, since a few probes need only a few ranges."""

    def __init__(self, decoder: Decoder, blocks: list[Block]) -> None:
        self._decoder, self._blocks = decoder, blocks
        self._ends: dict[int, list[int]] = defaultdict(list)  # by target
        self._targets: list[int] = []
        self._searched: set[int] | None = set()  # None once all are known

    def targets_in(self, span: range) -> list[int]:
        """Return the possible branch targets within a range, in order."""
        for stretch in range(span.start // _STRETCH, (span.stop - 1) // _STRETCH + 1):
            self._search(stretch)
        return self._targets[
            bisect.bisect_left(self._targets, span.start) : bisect.bisect_left(self._targets, span.stop)
        ]

    def ends_of(self, target: int) -> list[int]:
        """Return the end address of each possible branch to a target."""
        self._search(target // _STRETCH)
        return self._ends.get(target, [])

    def _search(self, stretch: int) -> None:
        """Index the branches into one stretch of addresses, or all branches if that is quicker."""
        if self._searched is None or stretch in self._searched:
            return
        span = range(stretch * _STRETCH, (stretch + 1) * _STRETCH)
        searches = [self._decoder.far_branches_into(block, span) for block in self._blocks]
        self._searched.add(stretch)
        if None in searches or len(self._searched) > _MOST_SEARCHES:
            self._searched, self._ends = None, defaultdict(list)
            searches = list(map(self._decoder.far_branches, self._blocks))
        self._add(branch for search in searches for branch in search or ())

    def _add(self, branches: Iterable[FarBranch]) -> None:
        low, high = self._blocks[0].start, self._blocks[-1].start + len(self._blocks[-1].code)
        for end, target in branches:
            if low <= target < high:
                self._ends[target].append(end)
        self._targets = sorted(self._ends)
