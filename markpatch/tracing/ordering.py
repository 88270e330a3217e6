"""Puts the events of several threads in order of time."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter

from markpatch.tracing.events import Event, at_time

FOR_EVER = 2**64 - 1

_time = itemgetter(0)


@dataclass(slots=True)
class Lane:
    """What has been read of one ring, and is not yet known to be next."""

    held: list[Event] = field(default_factory=list)
    latest: int = 0

    def fill(self, events: list[Event], no_later_than: int) -> None:
        """For one that holds none."""
        if events:
            self.held = _in_order(events, self.latest, no_later_than)
            self.latest = self.held[-1].time_ns


class Order:
    """No event that it gives is earlier than the one before."""

    def __init__(self) -> None:
        self._latest = 0

    def release(self, lanes: Iterable[Lane], horizon: int) -> list[Event]:
        """Take the events up to a time from the lanes."""
        events: list[Event] = []
        runs = 0
        for lane in lanes:
            if count := bisect_right(lane.held, horizon, key=_time):
                events += lane.held[:count]
                del lane.held[:count]
                runs += 1
        if runs > 1:
            events.sort(key=_time)
        if events:
            if events[0].time_ns < self._latest:
                events = _in_order(events, self._latest, FOR_EVER)
            self._latest = events[-1].time_ns
        return events


def _in_order(events: list[Event], earliest: int, latest: int) -> list[Event]:
    """The same events in the same order, with any time that is out of line moved into it."""
    times = list(map(_time, events))
    if earliest <= times[0] and times[-1] <= latest and times == sorted(times):
        return events
    for index, given in enumerate(times):
        if earliest <= given <= latest:
            earliest = given
        else:
            events[index] = at_time(events[index], earliest if given < earliest else (earliest := latest))
    return events
