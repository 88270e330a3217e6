"""Batches of events. They stay packed as they pass through the tool, until somebody wants Python objects."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from markpatch.classes import NamedTuple
from markpatch.layouts.drain import PID_BITS, SieveStruct
from markpatch.native.drain import drain, output_buffer
from markpatch.tracing.events.event import DetailedEvent, Event
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FOR_EVER, FRAME, GAP, EventTypes
from markpatch.tracing.events.text import CUT_STRING, EVENT, NULL_STRING, CutString, texts_of

_PIDS = 1 << PID_BITS  # A packed event's pid has the number of its namespace above this.
_new: Callable[..., Any] = tuple.__new__  # skips the Python code in Event's own constructor


class Batch:
    """Consecutive events of a trace. `data` has a struct event for each, which the drain has checked."""

    def __init__(self, event_types: EventTypes, data: bytes = b"", count: int = 0) -> None:
        self.event_types, self.data, self._count = event_types, data, count

    def __len__(self) -> int:
        return self._count

    @property
    def first_time(self) -> int:
        """The time of the first event. The batch must not be empty."""
        return int(EVENT.unpack_from(self.data)[2])

    def events(self) -> list[Event]:
        """Return a new object for each event."""
        events, data, event_types, at = [], self.data, self.event_types.by_entry, 0
        for _ in range(self._count):
            size, entry, time_ns, pid, tid = EVENT.unpack_from(data, at)
            event_type, pid = event_types[entry & ~DETAILED], pid % _PIDS
            _kind, name, format, _fields, _codes, values, strings, is_function, argument_count, named = event_type
            args = values.unpack_from(data, at)
            if strings:
                args = _with_strings(args, strings, data, at + values.size)
            if is_function or named:
                event = _new(DetailedEvent, (time_ns, pid, tid, name, format, args[:argument_count]))
                event.call, event.event_type, event.values = args[-1] if is_function else 0, event_type, args
            else:
                event = _new(DetailedEvent if entry & DETAILED else Event, (time_ns, pid, tid, name, format, args))
            at += size
            if entry & DETAILED:
                self._add_details(event, at - DETAILS.size)
            events.append(event)
        return events

    def each_packed(self) -> Iterator[bytes]:
        """Yield the bytes of each event."""
        at = 0
        for _ in range(self._count):
            start, at = at, at + EVENT.unpack_from(self.data, at)[0]
            yield self.data[start:at]

    def texts(self) -> list[str]:
        """Return the `text` of each event."""
        return texts_of(self.data, self._count, self.event_types.packed)

    def sifted(self, unwanted: bytes | None = None, until_ns: int = FOR_EVER, most: int = FOR_EVER) -> "Sifted":
        """Keep the first `most` events up to a time, and the gaps among them.

        `unwanted` has a byte for each catalog entry, which is set to leave it out.
        """
        sieve, output = SieveStruct(until_ns, most), output_buffer(len(self.data))
        size = drain().drain_sift(sieve, unwanted, self.data, self._count, output)
        return Sifted(
            Batch(self.event_types, ctypes.string_at(output, size), sieve.count), bool(sieve.is_late), sieve.gaps
        )

    def without_gaps(self) -> "Batch":
        """Return the batch without its gaps, which only those who pair events have a use for."""
        return self.sifted(bytes(GAP) + b"\1").batch if self and GAP in self.event_types.by_entry else self

    def _add_details(self, event: DetailedEvent, at: int) -> None:
        """Give an event its stack and its true time, from the struct trace_details at an offset of `data`."""
        began_ns, count = DETAILS.unpack_from(self.data, at)
        event.began_ns = min(began_ns, event.time_ns)
        event.frames = self.event_types.stack(self.data[at - count * FRAME.size : at])


class Sifted(NamedTuple):
    """The events of a batch that `Batch.sifted` has kept."""

    batch: Batch
    is_late: bool  # Some event came after the time.
    gap_count: int


def _with_strings(values: tuple[Any, ...], strings: tuple[int, ...], data: bytes, at: int) -> tuple[Any, ...]:
    """Return an event's values with the length of each string replaced by its bytes, which start at `at`."""
    args = list(values)
    for index in strings:
        size = args[index]
        if size == NULL_STRING:
            args[index] = None
            continue
        start, at = at, at + (size & ~CUT_STRING)
        args[index] = CutString(data[start:at]) if size & CUT_STRING else data[start:at]
    return tuple(args)
