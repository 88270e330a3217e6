"""Writes events as a timeline in Chrome's trace format."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from json.encoder import encode_basestring_ascii as _quote
from typing import TextIO

from markpatch.layouts.drain import PID_BITS
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import Event, StackFrame
from markpatch.tracing.events.event_types import GAP, TracedNames
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.events.text import EVENT, CutString, EventValue, EventValues
from markpatch.tracing.output.json_lines import SCHEMA, frame_json
from markpatch.tracing.output.lines import Writer
from markpatch.tracing.output.nesting import Nested, depth_for, note_end

DEEPEST = 512  # the most slices that are open in one thread
MOST_THREADS = 4096  # whose open slices are remembered


def _microseconds(time_ns: int) -> str:
    """Format a time in microseconds. A float would lose the nanoseconds on a machine that has been up for months."""
    digits = str(time_ns).zfill(4 + (time_ns < 0))
    return f"{digits[:-3]}.{digits[-3:]}"


@functools.lru_cache(maxsize=1024)
def _stack_json(stack: tuple[StackFrame, ...]) -> str:
    """Return a stack as a JSON array."""
    return f"[{b','.join(map(frame_json, stack)).decode()}]"


def _json_value(value: EventValue) -> str:
    """Return one argument of an event as JSON."""
    if isinstance(value, bytes):
        return _quote(value.decode(errors="backslashreplace"))
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{value}"'
    return "null" if value is None else repr(value)


def _fields_json(value: object) -> str:
    """Return an event's `fields`, or any part of them, as JSON."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_quote(str(name))}:{_fields_json(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_fields_json, value)) + "]"
    if isinstance(value, CutString):
        value += b"...(cut)"
    return _json_value(value) if value is None or isinstance(value, int | float | bytes) else _quote(str(value))


def _items(args: EventValues) -> str:
    """Format arguments as JSON items. An integer from 2^63 is given as text, as a viewer would show it as negative."""
    return ",".join(f'"{value}"' if type(value) is int and value >> 63 > 0 else _json_value(value) for value in args)


class _Thread:
    """The track of one thread. Its methods return JSON records, each with a comma before it."""

    def __init__(self, pid: int, tid: int, owners: dict[int, "_Thread"]) -> None:
        """It enters itself in `owners`, under the number of each span that is open on it."""
        self._owners = owners
        self.place = f',\n{{"pid":{pid},"tid":{tid},'  # how each of its records starts
        self.slices: list[Nested] = []  # Their names are quoted.
        self.time = 0

    @property
    def start(self) -> str:
        """The start of a record at the time of the thread's latest event."""
        return f'{self.place}"ts":{_microseconds(self.time)}'

    def cut(self, depth: int, reason: str) -> str:
        """End the slices at this depth and deeper early, and mark them with the reason."""
        slices = self.slices[depth:]
        del self.slices[depth:]
        for ended in slices:
            del self._owners[ended.number]
        return "".join(
            f'{self.start},"ph":"E","name":{ended.name},"args":{{"{reason}":true}}}}' for ended in reversed(slices)
        )

    def begin(self, new: Nested, details: str) -> Iterator[str]:
        """Begin a slice. First end the calls that an exception or a longjmp has left."""
        yield self.cut(depth_for(self.slices, new.call), "unfinished")
        if len(self.slices) == DEEPEST:
            yield self.cut(0, "unfinished")
        yield self._open(new, details)

    def end(self, number: int, details: str) -> Iterator[str]:
        """End an open slice. Those inside it are continued after it, except calls that can no longer return."""
        old, going_on = next(it for it in reversed(self.slices) if it.number == number), []
        while (inner := self.slices[-1]) is not old:
            is_over = 0 < inner.call <= old.call
            if not is_over:
                going_on.append(inner)
            yield self.cut(len(self.slices) - 1, "unfinished" if is_over else "interrupted")
        del self.slices[-1], self._owners[number]
        yield f'{self.start},"ph":"E","name":{old.name},"args":{{{details}}}}}'
        note_end(self.slices, old.call)
        for inner in reversed(going_on):
            yield self._open(inner, '"continued":true')

    def _open(self, new: Nested, details: str) -> str:
        self.slices.append(new)
        self._owners[new.number] = self
        return f'{self.start},"ph":"B","name":{new.name},"args":{{{details}}}}}'


class TimelineWriter(Writer):
    """Draws spans as slices. Those must nest, so one that outlives the slice around it is cut there and continued."""

    def __init__(
        self, stream: TextIO, has_stacks: bool = False, traced_names: Callable[[], Sequence[str]] = list
    ) -> None:
        super().__init__(stream, has_stacks)
        self._traced_names, self._traced_count, self._types_seen = traced_names, 0, 0
        self._names = TracedNames()  # by which events are paired
        self._pairer = SpanPairer(lambda: self._names)
        self._threads: dict[tuple[int, int], _Thread] = {}
        self._owners: dict[int, _Thread] = {}  # by the number of each span that has an open slice
        self._started = False

    def write(self, batch: Batch) -> None:
        records: list[str] = []
        self._learn_names(batch)
        columns = batch.events(), batch.texts(), batch.each_packed(), self._pairer.pair(batch)
        for event, text, packed, (span, given_up) in zip(*columns, strict=True):
            _, entry, _, pid, tid = EVENT.unpack_from(packed)
            thread = self._threads.get((pid, tid)) or self._add(pid, tid, records)
            thread.time = event.time_ns
            for number in reversed(given_up):
                if owner := self._owners.get(number):
                    records += owner.end(number, '"unfinished":true')
            role = self._pairer.roles[event.marker]
            if role and role.begins:
                new = Nested(span, _quote(role.span), getattr(event, "call", 0))
                records += thread.begin(new, self._details(event, text, ""))
            elif owner := self._owners.get(span):  # That is another thread if a fiber has moved.
                owner.time = event.time_ns
                records += owner.end(span, self._details(event, text, "end_"))  # A viewer merges both ends' args.
            elif entry != GAP:
                name, details = _quote(event.marker), self._details(event, text, "")
                records.append(f'{thread.start},"ph":"i","s":"t","name":{name},"args":{{{details}}}}}')
        self._append("".join(records))

    def _learn_names(self, batch: Batch) -> None:
        """Add new names to those by which events are paired. X_begin starts a slice even if X_end is not traced."""
        new = self._traced_names()[self._traced_count :]
        self._names.add_new(new)
        self._traced_count += len(new)
        for _, event_type in batch.event_types.learned_since(self._types_seen):
            stem, _, word = event_type.name.rpartition("_")
            if stem and word == "begin":
                self._names.add_new([event_type.name, f"{stem}_end"])
            self._types_seen += 1

    def _details(self, event: Event, text: str, prefix: str) -> str:
        stack = f',"stack":{_stack_json(event.stack)}' if self._has_stacks and not prefix else ""
        fields = f',"{prefix}fields":{_fields_json(named)}' if (named := event.fields) else ""
        return f'"{prefix}text":{_quote(text)},"{prefix}args":[{_items(event.args)}]{fields}{stack}'

    def close(self, dropped: int) -> None:
        self._append("".join(thread.cut(0, "unfinished") for thread in self._threads.values()))
        start = "" if self._started else '{"traceEvents":['
        self._send(f'{start}\n],"displayTimeUnit":"ns","metadata":{{"schema":{SCHEMA},"dropped":{dropped}}}}}\n')

    def _add(self, pid: int, tid: int, records: list[str]) -> _Thread:
        """Start the track of a new thread, and add the records for that."""
        threads = self._threads
        if len(threads) == MOST_THREADS:
            # Forget half at once, to sort rarely: first those with nothing open, then the longest silent.
            order = sorted(threads, key=lambda key: (bool(threads[key].slices), threads[key].time))
            records += (threads.pop(key).cut(0, "unfinished") for key in order[: MOST_THREADS // 2])
        thread = threads[pid, tid] = _Thread(pid, tid, self._owners)
        space, own_pid = divmod(pid, 1 << PID_BITS)
        if space:
            name = f"process {own_pid} of pid namespace {space + 1}"
            records.append(f'{thread.place}"ph":"M","name":"process_name","args":{{"name":"{name}"}}}}')
        name = "main" if own_pid == tid else "thread"
        records.append(f'{thread.place}"ph":"M","name":"thread_name","args":{{"name":"{name} {tid}"}}}}')
        return thread

    def _append(self, records: str) -> None:
        if records and not self._started:
            self._started = True
            records = '{"traceEvents":[' + records.removeprefix(",")
        self._send(records)
