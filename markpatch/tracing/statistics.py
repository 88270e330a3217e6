"""Counts events and times spans, in bounded memory."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from markpatch.tracing.events import Event
from markpatch.tracing.fields import EventField, FieldValue, Subject
from markpatch.tracing.spans import OpenSpans, Roles

MOST_KEYS = 20_000

_BITS = 6  # of a duration that its bucket keeps, so the middle of one is within 1.6% of all that is in it
_MOST_KEY_TEXT = 16 << 20  # characters


class Bucket(NamedTuple):
    """How many spans took from one time up to, but not, another."""

    low_ns: int
    high_ns: int
    spans: int


@dataclass(frozen=True)
class StatRow:
    """A span, or an event that is in none. Its times are None if no span of it has ended."""

    name: str
    key: tuple[FieldValue, ...]  # the values of `by`
    count: int  # for a span, those that ended
    total_ns: int | None
    min_ns: int | None
    p50_ns: int | None
    p99_ns: int | None
    max_ns: int | None
    unfinished: int
    histogram: tuple[Bucket, ...]  # by powers of two
    is_folded: bool  # it has all the keys for which there was no room, and its own is all None


@dataclass(frozen=True)
class Statistics:
    """What `stat` has found. The rows come by total time, and then by count."""

    rows: list[StatRow]
    by: tuple[str, ...]
    dropped: int  # events that could not be recorded
    folded: int  # spans and events that are in a row with `is_folded`
    omitted: int  # rows that `top` has left out
    notices: list[str]
    status: int | None  # as a Trace's


@dataclass(slots=True)
class _Sums:
    count: int = 0
    unfinished: int = 0
    total: int = 0
    least: int = 2**64
    most: int = 0
    buckets: Counter[int] = field(default_factory=Counter)  # by their lowest durations

    def add(self, duration: int) -> None:
        self.count += 1
        self.total += duration
        if duration < self.least:
            self.least = duration
        if duration > self.most:
            self.most = duration
        spare = duration.bit_length() - _BITS
        self.buckets[duration >> spare << spare if spare > 0 else duration] += 1

    def percentile(self, percent: int) -> int:
        """By nearest rank."""
        left = math.ceil(self.count * percent / 100)
        for low in sorted(self.buckets):
            if (left := left - self.buckets[low]) <= 0:
                break
        middle = low + (1 << max(low.bit_length() - _BITS, 0)) // 2
        return min(max(middle, self.least), self.most)

    def histogram(self) -> Iterator[Bucket]:
        by_bits: Counter[int] = Counter()
        for low, count in self.buckets.items():
            by_bits[low.bit_length()] += count
        for bits in range(min(by_bits), max(by_bits) + 1):
            yield Bucket(1 << bits >> 1, 1 << bits, by_bits[bits])


_RowName = tuple[str, tuple[FieldValue, ...] | None]  # None is the key of a folded row


class Tally:
    """Takes a trace's events in order."""

    def __init__(self, by: Sequence[EventField], names: Callable[[], set[str]]) -> None:
        self._by, self._roles = by, Roles(names)
        self._rows: dict[_RowName, _Sums] = {}
        self._open = OpenSpans[Event](self._count_unfinished)
        self._key_text = 0
        self.unbegun = 0  # ends whose beginnings were not seen

    def add(self, events: Sequence[Event]) -> None:
        """Count these too."""
        roles, begin, end = self._roles, self._open.begin, self._open.end
        roles.refresh()
        for event in events:
            role = roles[event.marker]
            if role is None:
                self._sums_for(event.marker, event, None).count += 1
            elif role.begins:
                begin(event, role, event)
            elif first := end(event, role):
                self._sums_for(role.span, first, event).add(max(event.time_ns - first.time_ns, 0))
            else:
                self.unbegun += 1

    def finish(self) -> None:
        """Count the spans that are still open as unfinished."""
        for first in self._open.still_open():
            self._count_unfinished(first)

    @property
    def forgotten(self) -> int:
        """How many open spans there was no room for. They count as unfinished."""
        return self._open.forgotten

    @property
    def folded(self) -> int:
        """How many spans and events have a key for which there was no room."""
        return sum(sums.count + sums.unfinished for (_, key), sums in self._rows.items() if key is None)

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, top: int | None) -> list[StatRow]:
        """The first so many."""
        heaviest = heapq.nsmallest(
            len(self._rows) if top is None else top,
            self._rows.items(),
            key=lambda item: (item[0][1] is None, -item[1].total, -item[1].count, -item[1].unfinished, item[0][0]),
        )
        return [self._row(name, key, sums) for (name, key), sums in heaviest]

    def _count_unfinished(self, first: Event) -> None:
        role = self._roles[first.marker]
        self._sums_for(role.span if role else first.marker, first, None).unfinished += 1

    def _sums_for(self, name: str, first: Event, last: Event | None) -> _Sums:
        """A key that has a row keeps it, so its figures are exact."""
        key: tuple[FieldValue, ...] | None = ()
        if self._by:
            subject = Subject(name, first, last)
            key = tuple("nan" if (value := it.read(subject)) != value else value for it in self._by)
        if (sums := self._rows.get((name, key))) is None:
            if key and (len(self._rows) >= MOST_KEYS or self._key_text > _MOST_KEY_TEXT):
                key = None
            self._key_text += len(str(key)) if key else 0
            sums = self._rows.setdefault((name, key), _Sums())
        return sums

    def _row(self, name: str, key: tuple[FieldValue, ...] | None, sums: _Sums) -> StatRow:
        shown = (None,) * len(self._by) if key is None else key
        if not sums.buckets:
            return StatRow(name, shown, sums.count, None, None, None, None, None, sums.unfinished, (), key is None)
        times = sums.total, sums.least, sums.percentile(50), sums.percentile(99), sums.most
        return StatRow(name, shown, sums.count, *times, sums.unfinished, tuple(sums.histogram()), key is None)
