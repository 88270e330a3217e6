"""Events as lines of text, as JSON Lines, or as a timeline in Chrome's trace format."""

import codecs
import functools
import math
from collections.abc import Callable, Sequence
from json.encoder import encode_basestring_ascii as _quote
from typing import Literal, NamedTuple, TextIO

from markpatch.names import printable
from markpatch.tracing.events import Event
from markpatch.tracing.text import CutString, EventValue, EventValues, renderer

SCHEMA = 1
DEEPEST = 128  # slices open in one thread
MOST_THREADS = 4096  # whose open slices are remembered


class Writer:
    """Takes events in time order. The stream stays the caller's to close."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, events: Sequence[Event]) -> None:
        """Write the events and flush."""
        raise NotImplementedError

    def close(self, dropped: int) -> None:
        """Finish the output. Only a timeline has a place for the number of events that were lost."""
        self._stream.flush()

    def _send(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()


def writer(kind: Literal["text", "json", "perfetto"], stream: TextIO) -> Writer:
    """The one for a kind of output."""
    return {"text": _Text, "json": _JsonLines, "perfetto": _Timeline}[kind](stream)


class _Text(Writer):
    def write(self, events: Sequence[Event]) -> None:
        lines = []
        for time, pid, tid, marker, format, args in events:
            digits = str(time).zfill(10)
            line = f"{digits[:-9]}.{digits[-9:]} {pid}/{tid} {marker}: {renderer(format)(args)}"
            lines.append(line if line.isprintable() else printable(line))
        text = "\n".join([*lines, ""])
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        if not text.isascii() and codecs.lookup(encoding).name != "utf-8":
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        self._send(text)


def _json(value: EventValue) -> str:
    if isinstance(value, bytes):
        return _quote(value.decode(errors="backslashreplace"))
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{value}"'
    return "null" if value is None else repr(value)


def _items(args: EventValues) -> str:
    items = []
    for value in args:
        items.append(f"{value}" if type(value) is int else _json(value))
    return ",".join(items)


class _JsonLines(Writer):
    def write(self, events: Sequence[Event]) -> None:
        start = f'{{"schema":{SCHEMA},"time_ns":'
        lines = []
        for event in events:
            time, pid, tid, marker, format, args = event
            cut = f',"cut":[{_items(event.cut)}]' if CutString in map(type, args) else ""
            lines.append(
                f'{start}{time},"pid":{pid},"tid":{tid},"marker":{_quote(marker)},'
                f'"args":[{_items(args)}],"text":{_quote(renderer(format)(args))}{cut}}}\n'
            )
        self._send("".join(lines))


class _MarkerStyle(NamedTuple):
    """What the events of one marker have in common. The names are quoted."""

    role: Literal["begin", "end", "instant"]
    marker: str
    slice: str
    render: Callable[[EventValues], str]


@functools.lru_cache(maxsize=1024)
def _shape(marker: str, format: str) -> _MarkerStyle:
    stem, _, suffix = marker.rpartition("_")
    role: Literal["begin", "end", "instant"] = "instant"
    if stem and suffix in ("begin", "end"):
        role = "begin" if suffix == "begin" else "end"
    return _MarkerStyle(role, _quote(marker), _quote(stem), renderer(format))


def _microseconds(time_ns: int) -> str:
    """In decimal, since a float would lose the nanoseconds of a machine that has been up for months."""
    digits = str(time_ns).zfill(4 + (time_ns < 0))
    return f"{digits[:-3]}.{digits[-3:]}"


class _Thread:
    def __init__(self, pid: int, tid: int) -> None:
        self.place = f',\n{{"pid":{pid},"tid":{tid},'  # how each of its records starts
        self.slices: list[str] = []
        self.time = 0

    def cut(self, depth: int, reason: str) -> str:
        """Records that end the slices from a depth on, ahead of their own ends."""
        start = f'{self.place}"ts":{_microseconds(self.time)},"ph":"E"'
        names = self.slices[depth:]
        del self.slices[depth:]
        return "".join(f'{start},"name":{name},"args":{{"{reason}":true}}}}' for name in reversed(names))


class _Timeline(Writer):
    """The slices of a track must nest, so one that outlives the slice around it is cut there and continued."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._threads: dict[tuple[int, int], _Thread] = {}
        self._started = False

    def write(self, events: Sequence[Event]) -> None:
        records: list[str] = []
        threads = self._threads
        for time, pid, tid, marker, format, args in events:
            thread = threads.get((pid, tid)) or self._add(pid, tid, records)
            thread.time = time
            role, name, stem, render = _shape(marker, format)
            start = f'{thread.place}"ts":{_microseconds(time)}'
            text, items, slices = _quote(render(args)), _items(args), thread.slices
            if role == "begin":
                if len(slices) == DEEPEST:
                    records.append(thread.cut(0, "unfinished"))
                slices.append(stem)
                records.append(f'{start},"ph":"B","name":{stem},"args":{{"text":{text},"args":[{items}]}}}}')
            elif role == "end" and stem in slices:
                # A viewer merges the arguments of both ends, so these have other keys.
                end = f'{start},"ph":"E","name":{stem},"args":{{"end_text":{text},"end_args":[{items}]}}}}'
                if slices[-1] == stem:
                    slices.pop()
                    records.append(end)
                    continue
                depth = len(slices) - slices[::-1].index(stem)
                inner = slices[depth:]
                records += thread.cut(depth, "interrupted"), end
                records += (f'{start},"ph":"B","name":{other},"args":{{"continued":true}}}}' for other in inner)
                slices[-1:] = inner
            else:
                records.append(f'{start},"ph":"i","s":"t","name":{name},"args":{{"text":{text},"args":[{items}]}}}}')
        self._append("".join(records))

    def close(self, dropped: int) -> None:
        self._append("".join(thread.cut(0, "unfinished") for thread in self._threads.values()))
        start = "" if self._started else '{"traceEvents":['
        self._send(f'{start}\n],"displayTimeUnit":"ns","metadata":{{"schema":{SCHEMA},"dropped":{dropped}}}}}\n')

    def _add(self, pid: int, tid: int, records: list[str]) -> _Thread:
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
