"""Spans: two events of one thread whose names differ only in a last word.

c_src/recorder/spans.c and c_src/drain/tally.c must agree.
"""

import re
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from markpatch.tracing.events.event import Event

MOST_OPEN = 1 << 17

_PAIRS = ("begin", "end"), ("start", "done"), ("start", "end"), ("entry", "return")
_LAST_WORD = re.compile(r"(.*[_:])([a-z]+)", re.DOTALL)

T = TypeVar("T")


class SpanRole(NamedTuple):
    """What the events of one name are to their span."""

    span: str  # its name
    stem: str  # what the two names share
    begins: bool


class Roles(dict[str, SpanRole | None]):
    """By the name of an event. One is in a span only if the other half is being recorded too."""

    def __init__(self, names: Callable[[], set[str]]) -> None:
        super().__init__()
        self._names, self._known = names, set[str]()

    def refresh(self) -> bool:
        """Take in the names that have come since. Returns whether there were any."""
        if len(names := self._names()) == len(self._known):
            return False
        self._known = set(names)
        self.clear()
        return True

    def __missing__(self, name: str) -> SpanRole | None:
        stem, word = match.groups() if (match := _LAST_WORD.fullmatch(name)) else ("", "")
        begins = any(word == first and stem + last in self._known for first, last in _PAIRS)
        ends = any(word == last and stem + first in self._known for first, last in _PAIRS)
        # A function's name is whole, even if it ends in an underscore.
        span = stem[:-1] if word in ("entry", "return") and stem.endswith(":") else stem.rstrip("_:")
        role = self[name] = SpanRole(span or stem, stem, begins) if begins or ends else None
        return role


class OpenSpans(Generic[T]):
    """Keeps something for each span until it ends. A function's calls are told apart by their stack pointers."""

    def __init__(self) -> None:
        self._count = 0
        self._open: dict[tuple[int, int, str, int], list[T]] = {}
        self.forgotten = 0  # how many were given up only for lack of room

    def begin(self, event: Event, role: SpanRole, kept: T) -> None:
        """Open one."""
        call = getattr(event, "call", 0)
        nested = self._open.setdefault((event.pid, event.tid, role.stem, call), [])
        if call and nested:  # an exception or a longjmp has left the earlier call
            nested.pop()
        else:
            self._count += 1
        nested.append(kept)
        if self._count > MOST_OPEN:
            self._forget_oldest()

    def end(self, event: Event, role: SpanRole) -> T | None:
        """What was kept for the span that this ends; None if its beginning was not seen."""
        key = event.pid, event.tid, role.stem, getattr(event, "call", 0)
        if (nested := self._open.get(key)) is None:
            return None
        if len(nested) == 1:
            del self._open[key]
        self._count -= 1
        return nested.pop()

    def _forget_oldest(self) -> None:
        """A quarter at once, so that this is rare."""
        left = MOST_OPEN // 4
        for key, nested in list(self._open.items()):
            oldest, nested[:] = nested[:left], nested[left:]
            if not nested:
                del self._open[key]
            self._count -= len(oldest)
            self.forgotten += len(oldest)
            if not (left := left - len(oldest)):
                return
