"""Applies --where in the tool, to the events that the recorder has let through."""

from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.fields import Subject
from markpatch.tracing.events.spans import SpanPairer
from markpatch.tracing.events.text import EVENT
from markpatch.tracing.filter.conditions import Condition


class _OpenSpan(NamedTuple):
    """The first event of a span that has passed, or that may still pass."""

    first: Event
    packed: bytes
    has_passed: bool


class Selection:
    """Keeps the spans for which a condition holds, and likewise the events that are not part of a span.

    If the verdict on a span depends on its result or its duration, both of its events are given when it ends.
    """

    def __init__(self, condition: Condition, traced_names: Callable[[], set[str]]) -> None:
        self._condition, self._pairer = condition, SpanPairer(traced_names)
        self._open: dict[int, _OpenSpan] = {}  # by the pairer's number

    @property
    def forgotten(self) -> int:
        """How many spans were given up because too many were open."""
        return self._pairer.forgotten

    def keep(self, batch: Batch) -> Batch:
        """Return the events that pass, of the next batch of a trace."""
        kept: list[bytes] = []
        numbers = self._pairer.pair(batch)
        for event, packed, (span, given_up) in zip(batch.events(), batch.each_packed(), numbers, strict=True):
            if began_ns := getattr(event, "began_ns", 0):  # The recorder held it back, so give it its true time.
                size, entry, _, pid, tid = EVENT.unpack_from(packed)
                packed = EVENT.pack(size, entry, began_ns, pid, tid) + packed[EVENT.size :]
                (event,) = Batch(batch.event_types, packed, 1).events()
            if given_up:
                self._open.pop(given_up, None)
            kept += self._let_through(event, packed, span)
        return Batch(batch.event_types, b"".join(kept), len(kept))

    def _verdict(self, subject: Subject) -> bool | None:
        """Judge a subject. One with a value of no known type passes if it would as either a `long` or an `int`."""
        verdict = self._condition.verdict(subject)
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
                self._open[span] = _OpenSpan(event, packed, has_passed=bool(verdict))
            return (packed,) if verdict else ()
        if (begun := self._open.pop(span, None)) is None:
            return ()
        if begun.has_passed:
            return (packed,)
        return (begun.packed, packed) if verdict_on(Subject(role.span, begun.first, event)) else ()
