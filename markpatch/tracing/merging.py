"""Drains the rings, and merges them in time order in bounded memory."""

import os
import time
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from markpatch.targets.process.family import threads_in
from markpatch.tracing.buffers import SPILL, Buffers, Owner
from markpatch.tracing.catalog import Catalog
from markpatch.tracing.events import Event
from markpatch.tracing.records import parse

_SETTLING_NS = 2_000_000  # far longer than another CPU's store takes to be seen
_PATIENCE_NS = 1_000_000_000  # for a thread that stays inside a hit, as a stopped one does
_ROUND_BYTES, _LEAST_BYTES = 64 << 10, 4096
_CENSUS_NS = 250_000_000
_FOR_EVER = 2**64
_time = itemgetter(0)


class _Census(NamedTuple):
    time_ns: int
    threads: dict[int, int]


@dataclass(slots=True)
class _Source:
    owner: Owner
    first_seen: int = field(default_factory=time.monotonic_ns)
    held: list[Event] = field(default_factory=list)  # read, and not yet known to be next
    latest: int = 0
    stuck_since: int | None = None


class Merger:
    """Reads all the rings, and gives their events in order of time."""

    def __init__(self, buffers: Buffers, catalog: Catalog) -> None:
        self._buffers, self._catalog = buffers, catalog
        self._sources: dict[int, _Source] = {}
        self._censuses: dict[int, _Census] = {}  # by pid namespace
        self._latest = 0
        self.damaged = False
        self.behind = False  # whether there is more to do at once

    def take(self, final: bool = False) -> list[Event]:
        """The next events that nothing can come before. `final` says that no more will be recorded."""
        now = time.monotonic_ns()
        horizon = settled = _FOR_EVER if final else now - _SETTLING_NS
        for ring in self._buffers.owned():
            if ring not in self._sources:
                self._sources[ring] = _Source(self._buffers.owner(ring))
        share = max(_ROUND_BYTES // (len(self._sources) or 1), _LEAST_BYTES)
        progress = unread = False
        for ring, source in list(self._sources.items()):
            busy, waiting = self._buffers.is_busy(ring), self._buffers.waiting(ring)
            if waiting and not source.held:
                waiting -= self._read(ring, source, waiting, share)
                source.stuck_since, progress = None, True
            if waiting:
                horizon, unread = min(horizon, source.latest), True
            elif not source.held and self._has_ended(source) and not self._buffers.waiting(ring):
                del self._sources[ring]
                self._buffers.free(ring)
            elif busy and not final:
                source.stuck_since = source.stuck_since or now
                if now - source.stuck_since < _PATIENCE_NS:
                    horizon = min(horizon, source.latest)
            else:
                source.stuck_since = None
        events = self._release(min(horizon, settled))
        self.behind = unread and (progress or bool(events))
        return events

    def _read(self, ring: int, source: _Source, waiting: int, share: int) -> int:
        """Returns how many bytes it consumed. After damage that is all of them."""
        events: list[Event] = []
        size, damaged = 0, waiting > self._buffers.size
        for most in (share, SPILL):  # the second is for one long record
            if not size and not damaged:
                data, to_end = self._buffers.read(ring, min(waiting, most))
                events, size, damaged = parse(data, to_end, self._catalog.__getitem__, *source.owner[:2])
        if damaged or not size:
            self.damaged, size = True, waiting
        self._buffers.consume(ring, size)
        if events:
            source.held = _in_order(events, source.latest, time.monotonic_ns() + _SETTLING_NS)
            source.latest = source.held[-1].time_ns
        return size

    def _release(self, horizon: int) -> list[Event]:
        events: list[Event] = []
        runs = 0
        for source in self._sources.values():
            if count := bisect_right(source.held, horizon, key=_time):
                events += source.held[:count]
                del source.held[:count]
                runs += 1
        if runs > 1:
            events.sort(key=_time)
        if events:
            if events[0].time_ns < self._latest:
                events = _in_order(events, self._latest, _FOR_EVER)
            self._latest = events[-1].time_ns
        return events

    def _has_left_its_namespace(self, source: _Source) -> bool:
        """Listing another namespace's threads takes long, so it is done seldom."""
        now, pid_space = time.monotonic_ns(), source.owner.pid_space
        if now - self._censuses.get(pid_space, _Census(0, {})).time_ns > _CENSUS_NS:
            self._censuses[pid_space] = _Census(now, threads_in(pid_space))
        census = self._censuses[pid_space]
        return census.time_ns > source.first_seen and source.owner.tid not in census.threads

    def _has_ended(self, source: _Source) -> bool:
        owner = source.owner
        if not owner.pid_space or not 0 < owner.tid < 2**31:
            return False
        if owner.pid_space != self._buffers.pid_space:
            return self._has_left_its_namespace(source)
        try:
            os.kill(owner.tid, 0)  # sends nothing
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False


def _in_order(events: list[Event], earliest: int, latest: int) -> list[Event]:
    """The same events in the same order, with any time that is out of line moved into it."""
    times = list(map(_time, events))
    if earliest <= times[0] and times[-1] <= latest and times == sorted(times):
        return events
    for index, given in enumerate(times):
        if earliest <= given <= latest:
            earliest = given
        else:
            events[index] = events[index]._replace(time_ns=earliest if given < earliest else (earliest := latest))
    return events
