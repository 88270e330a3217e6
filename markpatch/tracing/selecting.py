"""Keeps the spans, and the events in none, for which --where holds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from markpatch.tracing.conditions import Condition
from markpatch.tracing.events import Event, at_time
from markpatch.tracing.fields import Subject
from markpatch.tracing.spans import OpenSpans, Roles


class _Begun(NamedTuple):
    first: Event
    verdict: bool | None  # None until its end shows


class Selection:
    """A span that only its result or its duration can decide is given whole when it ends."""

    def __init__(self, condition: Condition, names: Callable[[], set[str]]) -> None:
        self._condition, self._roles = condition, Roles(names)
        self._open = OpenSpans[_Begun](give_up=lambda _: None)

    @property
    def forgotten(self) -> int:
        """How many open spans there was no room for."""
        return self._open.forgotten

    def keep(self, events: Sequence[Event]) -> list[Event]:
        """Of the next events of a trace."""
        kept, verdict_on = [], self._condition.verdict
        self._roles.refresh()
        for event in events:
            if began_ns := getattr(event, "began_ns", 0):
                event = at_time(event, began_ns)
            role = self._roles[event.marker]
            if role is None or role.begins:
                if verdict := verdict_on(Subject(role.span if role else event.marker, event)):
                    kept.append(event)
                if role:
                    self._open.begin(event, role, _Begun(event, verdict))
            elif begun := self._open.end(event, role):
                if begun.verdict:
                    kept.append(event)
                elif begun.verdict is None and verdict_on(Subject(role.span, begun.first, event)):
                    kept += begun.first, event
        return kept
