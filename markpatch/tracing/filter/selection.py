"""Applies --where in the tool, to the events that the recorder has let through."""

from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.regexes import regex
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.event_types import GAP
from markpatch.tracing.events.fields import Subject
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.events.text import EVENT, CutString
from markpatch.tracing.filter.conditions import Condition

_KNOWN_AT_THE_END = regex(r"\b(duration|ret|errno)\b")


class _OpenSpan(NamedTuple):
    """The first event of a span that has passed, or that may still pass."""

    name: str
    first: Event
    packed: bytes
    has_passed: bool


class Selection:
    """Keeps the spans for which a condition holds, and likewise the events that are not part of a span.

    If the verdict on a span depends on its result or its duration, both of its events are given when it ends. If it
    never does, `unfinished` gives its first.
    """

    def __init__(self, condition: Condition, traced_names: Callable[[], set[str]]) -> None:
        self._condition, self._pairer = condition, SpanPairer(traced_names)
        self._open: dict[int, _OpenSpan] = {}  # by the pairer's number
        self.has_doubted = False  # It has kept an event only because the rest of a cut string may pass.

    @property
    def forgotten(self) -> int:
        """How many spans were given up because too many were open."""
        return self._pairer.forgotten

    @property
    def may_hold_back(self) -> bool:
        """Whether the condition tests something that only the end of a span may have."""
        return any(_KNOWN_AT_THE_END.search(test.field.name) for test in self._condition.tests())

    def keep(self, batch: Batch) -> Batch:
        """Return the events that pass, of the next batch of a trace."""
        kept: list[bytes] = []
        numbers = self._pairer.pair(batch)
        for event, packed, (span, given_up) in zip(batch.events(), batch.each_packed(), numbers, strict=True):
            if began_ns := getattr(event, "began_ns", 0):  # The recorder held it back, so give it its true time.
                size, entry, _, pid, tid = EVENT.unpack_from(packed)
                packed = EVENT.pack(size, entry, began_ns, pid, tid) + packed[EVENT.size :]
                (event,) = Batch(batch.event_types, packed, 1).events()
            left = [begun for number in given_up if (begun := self._open.pop(number, None))] if given_up else ()
            if event.marker or EVENT.unpack_from(packed)[1] != GAP:
                kept += self._let_through(event, packed, span)
            elif any(begun.has_passed for begun in left):
                kept.append(packed)
        return Batch(batch.event_types, b"".join(kept), len(kept))

    def unfinished(self, ended_ns: int) -> list[bytes]:
        """At the end of a trace, return the first events that are held back and pass by the time taken so far."""
        held = sorted((begun for begun in self._open.values() if not begun.has_passed), key=lambda it: it.first.time_ns)
        self._open.clear()
        return [
            begun.packed
            for begun in held
            if self._verdict(Subject(begun.name, begun.first, running_ns=ended_ns - begun.first.time_ns))
        ]

    def _verdict(self, subject: Subject) -> bool | None:
        """Judge a subject. One with a value of no known type passes if it would as either a `long` or an `int`."""
        verdict = self._condition.verdict(subject)
        if verdict and not self.has_doubted and (_has_cut_string(subject.first) or _has_cut_string(subject.last)):
            self.has_doubted = not self._condition.verdict(subject, doubt=False)
        if verdict or not subject.is_ambiguous:
            return verdict
        as_ints = self._condition.verdict(subject._replace(has_ints=True))
        return verdict if as_ints is False else as_ints

    def _let_through(self, event: Event, packed: bytes, span: int) -> tuple[bytes, ...]:
        """Return what can be shown now that this event has come: nothing, the event, or its whole span."""
        role, verdict_on = self._pairer.roles[event.marker], self._verdict
        if role is None:
            return (packed,) if verdict_on(Subject(event.marker, event)) else ()
        if role.begins:
            verdict = verdict_on(Subject(role.span, event))
            if verdict is not False:
                self._open[span] = _OpenSpan(role.span, event, packed, has_passed=bool(verdict))
            return (packed,) if verdict else ()
        if (begun := self._open.pop(span, None)) is None:
            return ()
        if begun.has_passed:
            return (packed,)
        return (begun.packed, packed) if verdict_on(Subject(role.span, begun.first, event)) else ()


def _has_cut_string(event: Event | None) -> bool:
    return event is not None and CutString in map(type, getattr(event, "values", None) or event.args)
