"""The rows of `stat`: how many events and spans there were, and how long the spans took. Memory is bounded."""

import ctypes
import heapq
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from markpatch.classes import NamedTuple, dataclass
from markpatch.layouts.drain import (
    BY_DURATION,
    BY_PID,
    BY_RESULT,
    BY_STACK,
    BY_TID,
    BY_VALUES,
    DURATION_BITS,
    PER_OCTAVE,
    TALLIED,
    TALLY_ASKS,
    EventStruct,
    SumsStruct32,
    SumsStruct64,
)
from markpatch.native.drain import SumsStruct, TallyStateStruct, address_of, drain
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.event_types import DETAILED, EventType, EventTypes
from markpatch.tracing.events.fields import EventField, FieldValue, Subject
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.statistics.sums import Addend, addend_of, sum_in

MOST_KEYS = 20_000  # Beyond this many rows, new keys are folded: they share one row for each name.

_MOST_KEY_TEXT = 16 << 20  # characters of all the keys together


class Bucket(NamedTuple):
    """A bar of a histogram: how many spans took at least `low_ns`, and less than `high_ns`."""

    low_ns: int
    high_ns: int
    spans: int


@dataclass(frozen=True)
class StatRow:
    """The figures of a span, or of an event outside any span. The times are None if no such span has ended."""

    name: str
    key: tuple[FieldValue, ...]  # the values of `by`
    count: int  # for a span, those that ended
    total_ns: int | None  # A moment that a thread spends in several of the row's spans counts once.
    min_ns: int | None
    p50_ns: int | None
    p99_ns: int | None
    max_ns: int | None
    unfinished: int
    histogram: tuple[Bucket, ...]  # by powers of two
    is_folded: bool  # The row sums up all the keys that came after the limit. Its own key is all None.
    self_ns: int | None = None  # the part of the total that is in no other span inside these
    sum: int | float | None = None  # of the value that `sum` names; None if it was never a known number


@dataclass(frozen=True)
class Statistics:
    """What `stat` has found. The rows come by any sum, then by total time, and then by count."""

    rows: list[StatRow]
    by: tuple[str, ...]
    dropped: int  # events that could not be recorded
    folded: int  # spans and events that are in a row with `is_folded`
    omitted: int  # rows that `top` has left out
    notices: list[str]
    status: int | None  # the command's exit status, as in Trace.status
    sum: str | None = None  # the field that the rows add up


_RowName = tuple[str, tuple[FieldValue, ...] | None]  # None is the key of a folded row
_Sums = SumsStruct32 | SumsStruct64
_BY_BITS = {"ret": BY_RESULT, "pid": BY_PID, "tid": BY_TID, "duration": BY_DURATION, "stack": BY_STACK}


class Tally:
    """Takes a trace's events in order. c_src/drain/tally.c counts them, and asks this class which row a new key has."""

    def __init__(
        self,
        by: Sequence[EventField],
        traced_names: Callable[[], set[str]],
        summed: EventField | None = None,
        is_in_order: bool = True,
    ) -> None:
        """`summed` is the field of --sum, and `is_in_order` is as in Trace."""
        self._by, self._summed, self._pairer = by, summed, SpanPairer(traced_names, is_in_order)
        self._rows: dict[_RowName, _Sums] = {}
        self._key_text = 0  # how many characters the keys have
        self._event_types: EventTypes | None = None
        self._tally: int = drain().drain_new_tally(self._pairer.address)
        if not self._tally:
            raise MemoryError
        weakref.finalize(self, _free, self._tally, self._rows)
        self._state = TallyStateStruct.from_address(self._tally)
        self._state.by = sum({BY_VALUES if field.is_value else _BY_BITS.get(field.name, 0) for field in by})
        self._state.by_arguments = sum({1 << field.argument for field in by if field.argument is not None})

    def add(self, batch: Batch) -> None:
        """Count the next events of the trace."""
        if not batch:
            return
        self._event_types = batch.event_types
        if self._pairer.learn_roles(batch.event_types):
            drain().drain_forget_keys(self._tally)
        self._state.types = ctypes.addressof(batch.event_types.packed)
        self._state.next, self._state.left = address_of(batch.data), len(batch)
        self._run(drain().drain_tally)

    def finish(self) -> None:
        """Count the spans that are still open as unfinished."""
        self._run(drain().drain_finish)

    @property
    def unbegun(self) -> int:
        """How many spans have ended whose beginnings were not seen."""
        return self._state.unbegun

    @property
    def forgotten(self) -> int:
        """How many spans were given up because too many were open. They count as unfinished."""
        return self._pairer.forgotten

    @property
    def folded(self) -> int:
        """How many spans and events have a key that came after the limit."""
        return sum(sums.count + sums.unfinished for (_, key), sums in self._rows.items() if key is None)

    @property
    def unsummed(self) -> int:
        """How many spans and events had no number to add, among those of a name that has had one."""
        names = {name for (name, _), sums in self._rows.items() if sums.integers or sums.floats}
        rows = (sums for (name, _), sums in self._rows.items() if name in names)
        return sum(sums.count + sums.unfinished - sums.integers - sums.floats for sums in rows)

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, top: int | None) -> list[StatRow]:
        """Return the rows with the largest sum or else the most total time first: all of them, or the `top` few."""
        heaviest = heapq.nsmallest(
            len(self._rows) if top is None else top,
            self._rows.items(),
            key=self._rank,
        )
        return [self._row(name, key, sums) for (name, key), sums in heaviest]

    def _rank(self, row: tuple[_RowName, _Sums]) -> tuple[bool, float, int, int, int, str]:
        (name, key), sums = row
        summed = sum_in(sums) if self._summed else None
        by_sum = math.inf if summed is None or summed != summed else -summed
        return key is None, by_sum, -sums.total, -sums.count, -sums.unfinished, name

    def _run(self, step: Callable[[int], int]) -> None:
        """Call a function of the drain until it is done, and answer what it asks in between."""
        while (outcome := step(self._tally)) != TALLIED:
            if outcome != TALLY_ASKS:
                raise MemoryError
            if drain().drain_answer(self._tally, self._sums_asked_for(), *self._addend_asked_for()) != TALLIED:
                raise MemoryError

    def _type_at(self, address: int) -> EventType:
        assert self._event_types
        return self._event_types.by_entry[EventStruct.from_address(address).entry & ~DETAILED]

    def _addend_asked_for(self) -> Addend:
        if self._summed is None:
            return Addend()
        first, last = self._state.first, self._state.last
        return addend_of(self._summed, self._type_at(first), self._type_at(last) if last else None)

    def _event_at(self, address: int) -> Event:
        assert self._event_types
        packed = ctypes.string_at(address, EventStruct.from_address(address).size)
        return Batch(self._event_types, packed, 1).events()[0]

    def _sums_asked_for(self) -> _Sums:
        """Return the row that the drain asks for. A key that has a row keeps it, so the row's figures are exact."""
        first, last = self._event_at(self._state.first), self._event_at(self._state.last) if self._state.last else None
        role = self._pairer.roles[first.marker]
        name = role.span if role else first.marker
        values = [field.read(Subject(name, first, last)) for field in self._by]
        key: tuple[FieldValue, ...] | None = tuple(map(_key_item, values))
        if key and (name, key) not in self._rows:
            if len(self._rows) >= MOST_KEYS or self._key_text > _MOST_KEY_TEXT:
                key = None
            self._key_text += len(str(key)) if key else 0
        if (name, key) not in self._rows:
            self._rows[name, key] = SumsStruct()
        return self._rows[name, key]

    def _row(self, name: str, key: tuple[FieldValue, ...] | None, sums: _Sums) -> StatRow:
        shown = (None,) * len(self._by) if key is None else key
        is_folded, summed = key is None, sum_in(sums)
        if not (buckets := dict(_buckets(sums))):
            no_times = None, None, None, None, None
            return StatRow(name, shown, sums.count, *no_times, sums.unfinished, (), is_folded, None, summed)
        times = sums.total, sums.least, _percentile(sums, buckets, 50), _percentile(sums, buckets, 99), sums.most
        histogram = tuple(_histogram(buckets))
        return StatRow(name, shown, sums.count, *times, sums.unfinished, histogram, is_folded, sums.self, summed)


def _key_item(value: FieldValue) -> FieldValue:
    """Return a value as a row's key has it. A NaN is unequal to itself, and would get a new row each time."""
    if isinstance(value, int):
        return int(value)
    return "nan" if value != value else str(value) if isinstance(value, str) else value


def _free(tally: int, rows: dict[_RowName, _Sums]) -> None:
    drain().drain_free_tally(tally)
    for sums in rows.values():
        drain().drain_free_sums(sums)


def _buckets(sums: _Sums) -> Iterator[tuple[int, int]]:
    """Yield the lowest duration and the count of each bucket that is not empty, in order."""
    for octave, address in enumerate(sums.octaves):
        if not address:
            continue
        for step, count in enumerate((ctypes.c_uint64 * PER_OCTAVE).from_address(address)[:]):
            if count:
                yield (PER_OCTAVE + step) << (octave - 1) if octave else step, count


def _percentile(sums: _Sums, buckets: dict[int, int], percent: int) -> int:
    """Return a percentile by nearest rank, as the middle of its bucket."""
    rank = math.ceil(sums.count * percent / 100)
    reached = zip(buckets, itertools.accumulate(buckets.values()), strict=True)
    low = next((low for low, so_far in reached if so_far >= rank), max(buckets))
    middle = low + (1 << max(low.bit_length() - DURATION_BITS, 0)) // 2
    return int(min(max(middle, sums.least), sums.most))


def _histogram(buckets: dict[int, int]) -> Iterator[Bucket]:
    """Yield a bar for each power of two, from the shortest duration to the longest."""
    by_bits: Counter[int] = Counter()
    for low, count in buckets.items():
        by_bits[low.bit_length()] += count
    for bits in range(min(by_bits), max(by_bits) + 1):
        yield Bucket((1 << bits) // 2, 1 << bits, by_bits[bits])
