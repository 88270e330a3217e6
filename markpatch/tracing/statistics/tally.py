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
    DURATION_BITS,
    PER_OCTAVE,
    TALLIED,
    TALLY_ASKS,
    EventStruct,
    RowStruct32,
    RowStruct64,
)
from markpatch.native.drain import RowStruct, TallyStateStruct, address_of, check_memory, drain
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import DETAILED, EventType, EventTypes
from markpatch.tracing.events.fields import EventField, FieldValue
from markpatch.tracing.events.frame_texts import FrameTexts
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.statistics.keys import NumberedNames, key_in
from markpatch.tracing.statistics.plans import row_plan
from markpatch.tracing.statistics.sums import sum_in

MOST_KEYS = 20_000  # Beyond this many rows, new keys are folded: they share one row for each name.

_MOST_KEY_TEXT = 16 << 20  # bytes of all the keys together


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


_Row = RowStruct32 | RowStruct64


class Tally:
    """Takes a trace's events in order. c_src/drain/tally.c counts them, and asks about each new type of event."""

    def __init__(
        self,
        by: Sequence[EventField],
        traced_names: Callable[[], Sequence[str]],
        summed: EventField | None = None,
        is_in_order: bool = True,
    ) -> None:
        """`summed` is the field of --sum, and `is_in_order` is as in Trace."""
        self._by, self._summed, self._pairer = by, summed, SpanPairer(traced_names, is_in_order)
        self._names = NumberedNames()  # of the rows, and of the functions in their stacks
        self._event_types: EventTypes | None = None
        self._tally: int = drain().drain_new_tally(self._pairer.address)
        check_memory(self._tally)
        weakref.finalize(self, drain().drain_free_tally, self._tally)
        self._state = TallyStateStruct.from_address(self._tally)
        self._state.most_rows, self._state.most_key_text = MOST_KEYS, _MOST_KEY_TEXT
        self._frames = FrameTexts(self._names.of_frame) if any(field.name == "stack" for field in by) else None
        self._state.frames = self._frames.address if self._frames else 0

    def add(self, batch: Batch) -> None:
        """Count the next events of the trace."""
        if not batch:
            return
        self._event_types = batch.event_types
        self._pairer.learn_roles(batch.event_types)
        if self._frames:
            self._frames.learn(batch)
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
        return sum(row.count + row.unfinished for row in self._all_rows() if self._is_folded(row))

    @property
    def unsummed(self) -> int:
        """How many spans and events had no number to add, among those of a name that has had one."""
        rows = self._all_rows()
        names = {row.name for row in rows if row.integers or row.floats}
        return sum(row.count + row.unfinished - row.integers - row.floats for row in rows if row.name in names)

    def __len__(self) -> int:
        return self._state.row_count

    def rows(self, top: int | None) -> list[StatRow]:
        """Return the rows with the largest sum or else the most total time first: all of them, or the `top` few."""
        heaviest = heapq.nsmallest(len(self) if top is None else top, self._all_rows(), key=self._rank)
        return list(map(self._stat_row, heaviest))

    def _all_rows(self) -> list[_Row]:
        """Return the drain's own rows, in the order in which it has made them."""
        rows, address = [], self._state.rows
        while address:
            rows.append(row := RowStruct.from_address(address))
            address = row.next
        return rows

    def _is_folded(self, row: _Row) -> bool:
        return bool(self._by) and not row.items_size

    def _rank(self, row: _Row) -> tuple[bool, float, int, int, int, str]:
        summed = sum_in(row) if self._summed else None
        by_sum = math.inf if summed is None or summed != summed else -summed
        return self._is_folded(row), by_sum, -row.total, -row.count, -row.unfinished, self._names.by_number[row.name]

    def _run(self, step: Callable[[int], int]) -> None:
        """Call a function of the drain until it is done, and answer what it asks in between."""
        while (outcome := step(self._tally)) != TALLIED:
            check_memory(outcome == TALLY_ASKS)
            check_memory(drain().drain_add_plan(self._tally, self._plan_asked_for()) == TALLIED)

    def _type_at(self, address: int) -> EventType:
        assert self._event_types
        return self._event_types.by_entry[EventStruct.from_address(address).entry & ~DETAILED]

    def _plan_asked_for(self) -> bytes:
        first, last = self._type_at(self._state.first), self._type_at(self._state.last) if self._state.last else None
        role = self._pairer.roles[first.name]
        return row_plan(self._names.number_of(role.span if role else first.name), self._by, self._summed, first, last)

    def _stat_row(self, row: _Row) -> StatRow:
        name, is_folded, summed = self._names.by_number[row.name], self._is_folded(row), sum_in(row)
        items = ctypes.string_at(row.items, row.items_size)
        key = (None,) * len(self._by) if is_folded else key_in(items, name, self._names)
        if not (buckets := dict(_buckets(row))):
            no_times = None, None, None, None, None
            return StatRow(name, key, row.count, *no_times, row.unfinished, (), is_folded, None, summed)
        times = row.total, row.least, _percentile(row, buckets, 50), _percentile(row, buckets, 99), row.most
        histogram = tuple(_histogram(buckets))
        return StatRow(name, key, row.count, *times, row.unfinished, histogram, is_folded, row.self, summed)


def _buckets(row: _Row) -> Iterator[tuple[int, int]]:
    """Yield the lowest duration and the count of each bucket that is not empty, in order."""
    for octave, address in enumerate(row.octaves):
        if not address:
            continue
        for step, count in enumerate((ctypes.c_uint64 * PER_OCTAVE).from_address(address)[:]):
            if count:
                yield (PER_OCTAVE + step) << (octave - 1) if octave else step, count


def _percentile(row: _Row, buckets: dict[int, int], percent: int) -> int:
    """Return a percentile by nearest rank, as the middle of its bucket."""
    rank = math.ceil(row.count * percent / 100)
    reached = zip(buckets, itertools.accumulate(buckets.values()), strict=True)
    low = next((low for low, so_far in reached if so_far >= rank), max(buckets))
    middle = low + (1 << max(low.bit_length() - DURATION_BITS, 0)) // 2
    return int(min(max(middle, row.least), row.most))


def _histogram(buckets: dict[int, int]) -> Iterator[Bucket]:
    """Yield a bar for each power of two, from the shortest duration to the longest."""
    by_bits: Counter[int] = Counter()
    for low, count in buckets.items():
        by_bits[low.bit_length()] += count
    for bits in range(min(by_bits), max(by_bits) + 1):
        yield Bucket((1 << bits) // 2, 1 << bits, by_bits[bits])
