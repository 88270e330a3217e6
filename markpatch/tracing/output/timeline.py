"""Writes events as a timeline in Chrome's trace format."""

from collections.abc import Callable, Iterator
from json.encoder import encode_basestring_ascii as _quote
from typing import TextIO

from markpatch.classes import NamedTuple
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.spans import SpanRole, SpanRoles
from markpatch.tracing.events.text import EventValues
from markpatch.tracing.output.lines import SCHEMA, Writer, fields_json, json_value, stack_json

DEEPEST = 512  # the most slices that are open in one thread
MOST_THREADS = 4096  # whose open slices are remembered


class _Slice(NamedTuple):
    """A span that is drawn on a thread's track, and has not ended yet."""

    name: str  # quoted
    call: int  # for a function, the stack pointer that it began with


def _microseconds(time_ns: int) -> str:
    """Format a time in microseconds. A float would lose the nanoseconds on a machine that has been up for months."""
    digits = str(time_ns).zfill(4 + (time_ns < 0))
    return f"{digits[:-3]}.{digits[-3:]}"


def _items(args: EventValues) -> str:
    """Format arguments as JSON items. An integer from 2^63 is given as text, as a viewer would show it as negative."""
    return ",".join(f'"{value}"' if type(value) is int and value >> 63 > 0 else json_value(value) for value in args)


class _Thread:
    """The track of one thread. Its methods return JSON records, each with a comma before it."""

    def __init__(self, pid: int, tid: int) -> None:
        self.place = f',\n{{"pid":{pid},"tid":{tid},'  # how each of its records starts
        self.slices: list[_Slice] = []
        self.time = 0

    @property
    def start(self) -> str:
        """The start of a record at the time of the thread's latest event."""
        return f'{self.place}"ts":{_microseconds(self.time)}'

    def cut(self, depth: int, reason: str) -> str:
        """End the slices at this depth and deeper early, and mark them with the reason."""
        slices = self.slices[depth:]
        del self.slices[depth:]
        return "".join(
            f'{self.start},"ph":"E","name":{ended.name},"args":{{"{reason}":true}}}}' for ended in reversed(slices)
        )

    def begin(self, new: _Slice, details: str) -> Iterator[str]:
        """Begin a slice. First end the calls at its stack pointer or below, which an exception or longjmp has left."""
        while new.call and self.slices and 0 < self.slices[-1].call <= new.call:
            yield self.cut(len(self.slices) - 1, "unfinished")
        if len(self.slices) == DEEPEST:
            yield self.cut(0, "unfinished")
        self.slices.append(new)
        yield f'{self.start},"ph":"B","name":{new.name},"args":{{{details}}}}}'

    def end(self, old: _Slice, details: str) -> Iterator[str]:
        """End an open slice. Those inside it are continued after it, except calls that can no longer return."""
        depth, going_on = len(self.slices), []
        while (inner := self.slices[depth - 1]) != old:
            depth -= 1
            is_over = 0 < inner.call < old.call
            if not is_over:
                going_on.append(inner)
            yield self.cut(depth, "unfinished" if is_over else "interrupted")
        yield f'{self.start},"ph":"E","name":{old.name},"args":{{{details}}}}}'
        self.slices[-1:] = reversed(going_on)
        for inner in reversed(going_on):
            yield f'{self.start},"ph":"B","name":{inner.name},"args":{{"continued":true}}}}'


class TimelineWriter(Writer):
    """Draws spans as slices. Those must nest, so one that outlives the slice around it is cut there and continued."""

    def __init__(self, stream: TextIO, has_stacks: bool = False, traced_names: Callable[[], set[str]] = set) -> None:
        super().__init__(stream, has_stacks)
        self._roles = SpanRoles(traced_names)
        self._threads: dict[tuple[int, int], _Thread] = {}
        self._started = False

    def write(self, batch: Batch) -> None:
        records: list[str] = []
        self._roles.refresh()
        for event, text in zip(batch.events(), batch.texts(), strict=True):
            thread = self._threads.get((event.pid, event.tid)) or self._add(event.pid, event.tid, records)
            thread.time = event.time_ns
            role = self._roles[event.marker] or _role_alone(event.marker)
            slice = _Slice(_quote(role.span), getattr(event, "call", 0)) if role else None
            if role and slice and role.begins:
                records += thread.begin(slice, self._details(event, text, ""))
            elif slice and slice in reversed(thread.slices):
                records += thread.end(slice, self._details(event, text, "end_"))  # A viewer merges both ends' args.
            else:
                name, details = _quote(event.marker), self._details(event, text, "")
                records.append(f'{thread.start},"ph":"i","s":"t","name":{name},"args":{{{details}}}}}')
        self._append("".join(records))

    def _details(self, event: Event, text: str, prefix: str) -> str:
        stack = f',"stack":{stack_json(event.stack)}' if self._has_stacks and not prefix else ""
        fields = f',"{prefix}fields":{fields_json(named)}' if (named := event.fields) else ""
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
        thread = threads[pid, tid] = _Thread(pid, tid)
        name = "main" if pid == tid else "thread"
        records.append(f'{thread.place}"ph":"M","name":"thread_name","args":{{"name":"{name} {tid}"}}}}')
        return thread

    def _append(self, records: str) -> None:
        if records and not self._started:
            self._started = True
            records = '{"traceEvents":[' + records.removeprefix(",")
        self._send(records)


def _role_alone(name: str) -> SpanRole | None:
    """Return the role of a name whose partner is not traced. X_begin starts a slice even without X_end."""
    stem, _, word = name.rpartition("_")
    return SpanRole(stem.rstrip("_:") or stem, stem, word == "begin") if stem and word in ("begin", "end") else None
