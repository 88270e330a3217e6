"""Counts events and times spans, in bounded memory."""

import ctypes
import heapq
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from markpatch.native.drain import BITS, PER_OCTAVE, TALLIED, TALLY_ASKS, RoleCodes, RowSums, drain
from markpatch.tracing.buffers.shared_file import MAX_ENTRIES
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.event_types import EventTypes
from markpatch.tracing.events.fields import EventField, FieldValue, Subject
from markpatch.tracing.events.spans import MOST_OPEN, Roles

MOST_KEYS = 20_000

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


_RowName = tuple[str, tuple[FieldValue, ...] | None]  # None is the key of a folded row
_ALONE, _BEGINS, _ENDS = range(3)
_BY = {"ret": 1, "pid": 2, "tid": 4, "duration": 8, "stack": 16}


class Tally:
    """Takes a trace's events in order. c_src/drain/tally.c counts them, and asks which row a new key has."""

    def __init__(self, by: Sequence[EventField], names: Callable[[], set[str]]) -> None:
        self._by, self._roles = by, Roles(names)
        self._rows: dict[_RowName, RowSums] = {}
        self._stems: dict[str, int] = {}
        self._codes = (RoleCodes * MAX_ENTRIES)()
        self._coded = self._key_text = 0  # how many shapes have their codes
        self._event_types: EventTypes | None = None
        self._tally = drain().drain_new_tally()
        weakref.finalize(self, _free, self._tally, self._rows)
        state = self._state = self._tally.contents
        state.by = sum({_BY.get(field.name, 0) for field in by})
        state.by_arguments = sum({1 << field.argument for field in by if field.argument is not None})
        state.most_open, state.roles = MOST_OPEN, self._codes

    def add(self, batch: Batch) -> None:
        """Count these too."""
        if not batch:
            return
        self._event_types = batch.event_types
        self._learn_roles(batch.event_types)
        self._state.shapes, self._state.next, self._state.left = batch.event_types.packed, batch.data, len(batch)
        self._run(drain().drain_tally)

    def finish(self) -> None:
        """Count the spans that are still open as unfinished."""
        self._run(drain().drain_finish)

    @property
    def unbegun(self) -> int:
        """How many ends there were whose beginnings were not seen."""
        return int(self._state.unbegun)

    @property
    def forgotten(self) -> int:
        """How many open spans there was no room for. They count as unfinished."""
        return int(self._state.forgotten)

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

    def _learn_roles(self, event_types: EventTypes) -> None:
        if self._roles.refresh():
            drain().drain_forget_keys(self._tally)
            self._coded = 0
        for entry, shape in itertools.islice(event_types.by_entry.items(), self._coded, None):
            if role := self._roles[shape.name]:
                stem = self._stems.setdefault(role.stem, len(self._stems))
                self._codes[entry] = RoleCodes(_BEGINS if role.begins else _ENDS, stem)
        self._coded = len(event_types.by_entry)

    def _run(self, step: Callable[[Any], int]) -> None:
        while (outcome := step(self._tally)) != TALLIED:
            if outcome != TALLY_ASKS or drain().drain_answer(self._tally, self._sums_asked_for()) != TALLIED:
                raise MemoryError

    def _event_at(self, pointer: "ctypes._Pointer[ctypes.c_uint32]") -> Event:
        assert self._event_types
        return Batch(self._event_types, ctypes.string_at(pointer, pointer[0]), 1).events()[0]

    def _sums_asked_for(self) -> RowSums:
        """A key that has a row keeps it, so its figures are exact."""
        first, last = self._event_at(self._state.first), self._event_at(self._state.last) if self._state.last else None
        role = self._roles[first.marker]
        subject = Subject(name := role.span if role else first.marker, first, last)
        key: tuple[FieldValue, ...] | None
        key = tuple("nan" if (value := it.read(subject)) != value else value for it in self._by)
        if key and (name, key) not in self._rows:
            if len(self._rows) >= MOST_KEYS or self._key_text > _MOST_KEY_TEXT:
                key = None
            self._key_text += len(str(key)) if key else 0
        if (name, key) not in self._rows:
            self._rows[name, key] = RowSums()
        return self._rows[name, key]

    def _row(self, name: str, key: tuple[FieldValue, ...] | None, sums: RowSums) -> StatRow:
        shown = (None,) * len(self._by) if key is None else key
        if not (buckets := dict(_buckets(sums))):
            return StatRow(name, shown, sums.count, None, None, None, None, None, sums.unfinished, (), key is None)
        times = sums.total, sums.least, _percentile(sums, buckets, 50), _percentile(sums, buckets, 99), sums.most
        return StatRow(name, shown, sums.count, *times, sums.unfinished, tuple(_histogram(buckets)), key is None)


def _free(tally: object, rows: dict[_RowName, RowSums]) -> None:
    drain().drain_free_tally(tally)
    for sums in rows.values():
        drain().drain_free_sums(sums)


def _buckets(sums: RowSums) -> Iterator[tuple[int, int]]:
    """The lowest duration of each that is not empty, in order, and its count."""
    for octave, counts in enumerate(sums.octaves):
        for step, count in enumerate(counts[:PER_OCTAVE] if counts else ()):
            if count:
                yield (PER_OCTAVE + step) << octave - 1 if octave else step, count


def _percentile(sums: RowSums, buckets: dict[int, int], percent: int) -> int:
    """By nearest rank."""
    rank = math.ceil(sums.count * percent / 100)
    reached = zip(buckets, itertools.accumulate(buckets.values()), strict=True)
    low = next((low for low, so_far in reached if so_far >= rank), max(buckets))
    middle = low + (1 << max(low.bit_length() - BITS, 0)) // 2
    return int(min(max(middle, sums.least), sums.most))


def _histogram(buckets: dict[int, int]) -> Iterator[Bucket]:
    by_bits: Counter[int] = Counter()
    for low, count in buckets.items():
        by_bits[low.bit_length()] += count
    for bits in range(min(by_bits), max(by_bits) + 1):
        yield Bucket(1 << bits >> 1, 1 << bits, by_bits[bits])
