"""Events as they pass through the tool: packed, until somebody wants them as Python's objects."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from markpatch.native.drain import Sieve, drain, room_for
from markpatch.tracing.events.event import DetailedEvent, Event
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FOR_EVER, FRAME, EventTypes
from markpatch.tracing.events.text import CUT_STRING, EVENT, NULL_STRING, CutString, Lines, rendered

_new: Callable[..., Any] = tuple.__new__  # skips the Python code in Event's own constructor


class Batch:
    """Some events, each a struct event that `parse` has checked."""

    def __init__(self, event_types: EventTypes, data: bytes = b"", count: int = 0) -> None:
        self.event_types, self.data, self._count = event_types, data, count

    def __len__(self) -> int:
        return self._count

    @property
    def first_time(self) -> int:
        """For one that is not empty."""
        return int(EVENT.unpack_from(self.data)[2])

    def events(self) -> list[Event]:
        """New objects for them all."""
        events, data, event_types, at = [], self.data, self.event_types.by_entry, 0
        for _ in range(self._count):
            size, entry, time_ns, pid, tid = EVENT.unpack_from(data, at)
            _kind, name, format, _fields, _codes, values, strings, is_function = event_types[entry & ~DETAILED]
            args = values.unpack_from(data, at)
            if strings:
                args = _with_strings(args, strings, data, at + values.size)
            if is_function:
                event = _new(DetailedEvent, (time_ns, pid, tid, name, format, args[:-1]))
                event.call = args[-1]
            else:
                event = _new(DetailedEvent if entry & DETAILED else Event, (time_ns, pid, tid, name, format, args))
            at += size
            if entry & DETAILED:
                self._add_details(event, at - DETAILS.size)
            events.append(event)
        return events

    def each_packed(self) -> Iterator[bytes]:
        """The bytes of each."""
        at = 0
        for _ in range(self._count):
            start, at = at, at + EVENT.unpack_from(self.data, at)[0]
            yield self.data[start:at]

    def lines(self, has_heads: bool) -> Iterator[Lines]:
        """Their texts; with `has_heads`, each after its time, its thread and its name."""
        return rendered(self.data, self._count, self.event_types.packed, has_heads)

    def texts(self) -> list[str]:
        """The `text` of each."""
        return [lines.line(index) for lines in self.lines(has_heads=False) for index in range(len(lines.ends))]

    def sifted(self, unwanted: bytes | None = None, until_ns: int = FOR_EVER, most: int = FOR_EVER) -> "Sifted":
        """`unwanted` has a byte for each entry."""
        sieve, room = Sieve(until_ns, most), room_for(len(self.data))
        size = drain().drain_sift(sieve, unwanted, self.data, self._count, room)
        return Sifted(Batch(self.event_types, ctypes.string_at(room, size), sieve.count), bool(sieve.is_late))

    def _add_details(self, event: DetailedEvent, at: int) -> None:
        began_ns, count = DETAILS.unpack_from(self.data, at)
        event.began_ns = min(began_ns, event.time_ns)
        event.frames = self.event_types.stack(self.data[at - count * FRAME.size : at])


class Sifted(NamedTuple):
    """What is left of a batch."""

    batch: Batch
    is_late: bool  # some of it came after the time


def _with_strings(values: tuple[Any, ...], strings: tuple[int, ...], data: bytes, at: int) -> tuple[Any, ...]:
    args = list(values)
    for index in strings:
        size = args[index]
        if size == NULL_STRING:
            args[index] = None
            continue
        start, at = at, at + (size & ~CUT_STRING)
        args[index] = CutString(data[start:at]) if size & CUT_STRING else data[start:at]
    return tuple(args)
