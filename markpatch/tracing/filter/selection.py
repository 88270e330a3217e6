"""Keeps the spans, and the events in none, for which --where holds."""

from collections.abc import Callable
from typing import NamedTuple

from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.fields import Subject
from markpatch.tracing.events.spans import OpenSpans, Roles
from markpatch.tracing.events.text import EVENT
from markpatch.tracing.filter.conditions import Condition


class _Begun(NamedTuple):
    first: Event
    packed: bytes
    verdict: bool | None  # None until its end shows


class Selection:
    """A span that only its result or its duration can decide is given whole when it ends."""

    def __init__(self, condition: Condition, names: Callable[[], set[str]]) -> None:
        self._condition, self._roles = condition, Roles(names)
        self._open = OpenSpans[_Begun]()

    @property
    def forgotten(self) -> int:
        """How many open spans there was no room for."""
        return self._open.forgotten

    def keep(self, batch: Batch) -> Batch:
        """Of the next events of a trace."""
        kept: list[bytes] = []
        self._roles.refresh()
        for event, packed in zip(batch.events(), batch.each_packed(), strict=True):
            if began_ns := getattr(event, "began_ns", 0):
                size, entry, _, pid, tid = EVENT.unpack_from(packed)
                packed = EVENT.pack(size, entry, began_ns, pid, tid) + packed[EVENT.size :]
                (event,) = Batch(batch.event_types, packed, 1).events()
            kept += self._let_through(event, packed)
        return Batch(batch.event_types, b"".join(kept), len(kept))

    def _let_through(self, event: Event, packed: bytes) -> tuple[bytes, ...]:
        role, verdict_on = self._roles[event.marker], self._condition.verdict
        if role is None or role.begins:
            verdict = verdict_on(Subject(role.span if role else event.marker, event))
            if role:
                self._open.begin(event, role, _Begun(event, packed, verdict))
            return (packed,) if verdict else ()
        begun = self._open.end(event, role)
        if begun and begun.verdict is None and verdict_on(Subject(role.span, begun.first, event)):
            return begun.packed, packed
        return (packed,) if begun and begun.verdict else ()
