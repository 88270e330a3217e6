"""Writes events as a tree of calls, for `trace --tree`."""

from collections.abc import Callable
from typing import TextIO

from markpatch.classes import NamedTuple, dataclass, field
from markpatch.layouts.drain import PID_BITS
from markpatch.names import printable
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.durations import duration_text
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.event_types import GAP
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.events.text import EVENT
from markpatch.tracing.output.lines import Writer, stack_text
from markpatch.tracing.output.nesting import Nested, depth_for, note_end

DEEPEST = 64  # Deeper spans are indented no further.
MOST_WAITING = 100_000  # events that wait to be sorted

_Ids = tuple[int, int]  # of a process, with the number of its namespace, and of a thread


class _Paired(NamedTuple):
    """An event, and what the pairer has said of it."""

    event: Event
    text: str | None  # None for a gap
    ids: _Ids
    span: int
    given_up: list[int]


@dataclass(slots=True)
class _Trunk:
    """What is drawn of one thread."""

    ids: _Ids
    spans: list[Nested] = field(default_factory=list)


class _Beginning(NamedTuple):
    """Where and when an open span has begun."""

    thread: _Trunk
    time_ns: int


class TreeWriter(Writer):
    """Indents each thread's events by the spans that they are in. A span with nothing inside it takes one line."""

    def __init__(
        self, stream: TextIO, has_stacks: bool, traced_names: Callable[[], set[str]], is_in_order: bool = True
    ) -> None:
        """Unless the events come in order, they wait until the end, or until there are many, and are then sorted."""
        super().__init__(stream, has_stacks)
        self._pairer, self._is_in_order = SpanPairer(traced_names), is_in_order
        self._waiting: list[_Paired] = []
        self._threads: dict[_Ids, _Trunk] = {}  # those with open spans
        self._beginnings: dict[int, _Beginning] = {}  # by the number of the span
        self._unwritten: tuple[int, str] | None = None  # the latest span and its call, until the next event is known
        self._lines: list[str] = []

    def write(self, batch: Batch) -> None:
        columns = batch.events(), batch.texts(), batch.each_packed(), self._pairer.pair(batch)
        for event, text, packed, (span, given_up) in zip(*columns, strict=True):
            _, entry, _, pid, tid = EVENT.unpack_from(packed)
            self._waiting.append(_Paired(event, None if entry == GAP else text, (pid, tid), span, [*given_up]))
        if self._is_in_order or len(self._waiting) >= MOST_WAITING:
            self._draw_waiting()
            self._flush()

    def rest(self) -> None:
        self._write_opening()  # So a call that hangs is seen.
        self._flush()

    def close(self, dropped: int) -> None:
        self._draw_waiting()
        for thread in list(self._threads.values()):
            self._cut(thread, 0)
        self._flush()

    def _draw_waiting(self) -> None:
        self._waiting.sort(key=lambda paired: paired.event.time_ns)
        for event, text, ids, span, given_up in self._waiting:
            for number in given_up:
                self._end(number, None, "")
            role = self._pairer.roles[event.marker]
            if text is None:
                continue
            if role and role.begins:
                self._begin(ids, Nested(span, role.span, getattr(event, "call", 0)), event, text)
            elif role and span in self._beginnings:
                self._end(span, event.time_ns, text)
            else:
                self._write_opening()
                self._add_line(self._threads.get(ids) or _Trunk(ids), "", f"{event.marker}: {text}", event)
        self._waiting.clear()

    def _begin(self, ids: _Ids, new: Nested, event: Event, text: str) -> None:
        thread = self._threads.get(ids) or _Trunk(ids)
        self._cut(thread, depth_for(thread.spans, new.call))
        self._write_opening()
        self._threads[ids], self._beginnings[new.number] = thread, _Beginning(thread, event.time_ns)
        if self._has_stacks:
            self._add_line(thread, "", f"{new.name}({text}) {{", event)
        else:
            self._unwritten = new.number, f"{new.name}({text})"
        thread.spans.append(new)

    def _end(self, number: int, time_ns: int | None, text: str) -> None:
        """End a span, after the calls inside it that can no longer return. With no time it is unfinished."""
        if (beginning := self._beginnings.get(number)) is None:
            return
        thread, spans = beginning.thread, beginning.thread.spans
        depth = next(depth for depth in reversed(range(len(spans))) if spans[depth].number == number)
        while len(spans) > depth + 1 and 0 < spans[-1].call <= spans[depth].call:
            self._close(thread, len(spans) - 1, None, "")
        self._close(thread, depth, None if time_ns is None else max(time_ns - beginning.time_ns, 0), text)

    def _cut(self, thread: _Trunk, depth: int) -> None:
        """Close the spans at this depth and deeper as unfinished."""
        while len(thread.spans) > depth:
            self._close(thread, len(thread.spans) - 1, None, "")

    def _close(self, thread: _Trunk, depth: int, duration_ns: int | None, text: str) -> None:
        old = thread.spans[depth]
        if self._unwritten and self._unwritten[0] == old.number:
            (_, start), self._unwritten = self._unwritten, None
        else:
            self._write_opening()
            start = f"}} {old.name}"
        del thread.spans[depth], self._beginnings[old.number]
        if duration_ns is None:
            self._add_line(thread, "?", f"{start} unfinished", depth=depth)
        else:
            result = f" = {text.removeprefix('ret=')}" if text else ""
            self._add_line(thread, duration_text(duration_ns), start + result, depth=depth)
            note_end(thread.spans, old.call)
        if not thread.spans:
            del self._threads[thread.ids]

    def _write_opening(self) -> None:
        """Write the first line of the latest span, if that is still to be done."""
        if self._unwritten:
            (number, call), self._unwritten = self._unwritten, None
            thread = self._beginnings[number].thread
            self._add_line(thread, "", f"{call} {{", depth=len(thread.spans) - 1)

    def _add_line(
        self, thread: _Trunk, duration: str, text: str, event: Event | None = None, depth: int | None = None
    ) -> None:
        """Add a line, and the stack of any event. The depth is that of the thread's next span, unless it is given."""
        (pid, tid), indent = thread.ids, "  " * min(len(thread.spans) if depth is None else depth, DEEPEST)
        head = f"{duration:>8}  {pid % (1 << PID_BITS)}/{tid}  {indent}"
        stack = stack_text(event.stack).replace("\n", "\n" + " " * len(head)) if event and self._has_stacks else ""
        self._lines.append(f"{head}{printable(text)}{stack}\n")

    def _flush(self) -> None:
        self._send_text("".join(self._lines))
        self._lines.clear()
