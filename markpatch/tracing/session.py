"""One live trace, from attaching to the last event."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from markpatch.markers import NO_MARKERS
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs.maps import has_ended
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.shared_file import DEFAULT_SIZE, Buffers
from markpatch.tracing.control.backends import Starter
from markpatch.tracing.control.matcher import ProbeMatcher
from markpatch.tracing.control.monitor import Follower
from markpatch.tracing.control.requests import Requests
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.merger import Merger
from markpatch.tracing.filter.conditions import MOST_STEPS
from markpatch.tracing.query import Query
from markpatch.tracing.recording.drainer import Drainer
from markpatch.tracing.recording.file_format import RecordedBlock
from markpatch.tracing.recording.player import Player
from markpatch.tracing.recording.spool import Spool
from markpatch.tracing.trace import Trace

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01
_YIELDING = 0.05  # seconds for which reading waits for the follower, which has a process waiting
_DETACHING = 1.5  # seconds; a runtime looks for the tool twice a second
_TURN = 0.002  # seconds of playing, between two rounds
_PRESSING = 1 / 8  # of a ring in use, from which the next round does not wait
_DAMAGE = "the program has overwritten part of the trace buffers; the events there are lost, and not counted"


class LiveTrace(Trace):
    """It reads the rings no faster than its events are taken."""

    _FIRST_SIZE = DEFAULT_SIZE  # of the first rings, if no size is asked for

    def __init__(self, query: Query, buffer_size: int | None, threads: int, module_cache: ModuleCache) -> None:
        self.query, self._wishes = query, ProbeMatcher(query)
        steps = list(query.condition.steps()) if query.condition else []
        size, later_size = (self._FIRST_SIZE, DEFAULT_SIZE) if buffer_size is None else (buffer_size, 0)
        buffers = self._buffers = Buffers(self._wishes.patterns, size, threads, later_size)
        buffers.ask_for(steps if len(steps) <= MOST_STEPS else [], query.stack)
        self._catalog = Catalog(buffers, self._wishes.stacks)
        super().__init__(self._catalog.problems, query.selection(self.recorded_names), query.count)
        self.has_stacks = query.stack
        self._requests = Requests(buffers)
        self._follower = Follower(buffers, self._requests, self._wishes, module_cache, self.notices)
        self._starter = Starter(buffers, self._catalog, self._follower, self._wishes, module_cache)
        self._began, self._pause = time.monotonic(), _SHORTEST_PAUSE
        self._detached = False
        self._final_dropped: int | None = None
        self._names: set[str] = set()
        self._names_counted = 0, 0

    def start(
        self, command: Sequence[str], cc: str | None, environment: Mapping[str, str], adopt_orphans: bool
    ) -> None:
        """Run a command that records from its start."""
        if adopt_orphans:
            self._follower.adopt_orphans()
        self.process = self._starter.start(command, cc, environment)
        self._begin([self.process.pid])

    def attach(self, pids: Sequence[int], children: bool) -> None:
        """Have running processes record."""
        self._begin(self._starter.attach(pids, children))

    def _begin(self, pids: list[int]) -> None:
        self.pids, self._began = pids, time.monotonic()
        if self._follower.roots:
            self._follower.serve()

    @property
    def markers(self) -> set[str]:
        return self.recorded_names() | self._wishes.refused

    def recorded_names(self) -> set[str]:
        if (counts := (len(self._catalog.names), len(self._wishes.recorded))) != self._names_counted:
            self._names, self._names_counted = self._catalog.names | self._wishes.recorded, counts
        return self._names

    @property
    def dropped(self) -> int:
        return self._buffers.dropped() if self._final_dropped is None else self._final_dropped

    def close(self) -> None:
        if self._final_dropped is None:
            try:
                self._end_early()
            finally:
                self._final_dropped = self._buffers.dropped()
                self._requests.close()
                self._buffers.close()

    def _is_over(self) -> bool:
        if self._stopping or time.monotonic() - self._began >= (self.query.duration or float("inf")):
            return True
        is_running = self.status is None if self.process else not all(map(has_ended, self._follower.roots))
        if is_running:
            return False
        with self._follower.paused(0) as is_idle:  # in the middle of an exec, a process has no buffers
            return is_idle and not self._buffers.has_recorders()

    def _end_early(self) -> None:
        if self._detached:
            return
        self._detached = True
        if self._buffers.seems_over():
            self._notice(_DAMAGE)
        self._buffers.stop_recording()
        for connection in self._starter.connections:
            connection.close()
        self._follower.leave()
        deadline = time.monotonic() + (_DETACHING if self.pids != self._follower.roots else 0)
        while self._buffers.has_recorders() and time.monotonic() < deadline:
            time.sleep(_SHORTEST_PAUSE)
        self._catalog.refresh()
        if self.pids:
            self._name_unmatched(f"process {self.pid}")

    def _name_unmatched(self, where: str) -> None:
        for pattern in self._wishes.unmatched(self.markers):
            self.notices.append(f"'{pattern}' never matched: {self._wishes.complaint(where, pattern, NO_MARKERS)}")
        for selector in self._wishes.functions.unmatched():
            self.notices.append(f"'{selector.word}' never matched: {self._wishes.functions.complaint(where, selector)}")

    def _rest(self, was_busy: bool) -> None:
        self._pause = _SHORTEST_PAUSE if was_busy else min(2 * self._pause, _LONGEST_PAUSE)
        time.sleep(self._pause)

    def _all_batches(self) -> Iterator[Batch]:
        merger = Merger(self._buffers, self._catalog)
        while self._final_dropped is None:
            if not self._detached and self._is_over():
                self._end_early()
            with self._follower.paused(_YIELDING):
                events = merger.take(final=self._detached)
            self._catalog.refresh()
            if merger.damaged:
                self._notice(_DAMAGE)
            yield events
            if not merger.behind and self._detached:
                return
            if not merger.behind:
                self._rest(bool(events))


class DrainedTrace(LiveTrace):
    """It empties the rings at the speed of a copy. What is not yet taken waits in a spool."""

    _FIRST_SIZE = 64 << 20  # 0.2 s at ten million events a second: a busy machine can hold us up for half that
    _is_played = True  # all that has been taken from the spool

    def rounds(self, is_idle: Callable[[], bool] = lambda: True) -> Iterator[Iterator[RecordedBlock]]:
        """A recording's blocks, as they come. It rests between rounds if the caller `is_idle`."""
        drainer = Drainer(self._buffers, self._catalog, self.recorded_names)
        while self._final_dropped is None:
            if not self._detached and self._is_over():
                self._end_early()
            yield drainer.round(final=self._detached)
            if drainer.damaged:
                self._notice(_DAMAGE)
            if self._detached:
                return
            if drainer.fullest < _PRESSING and is_idle():
                self._rest(drainer.fullest > 0)

    def _all_batches(self) -> Iterator[Batch]:
        with contextlib.closing(Spool()) as spool:
            batches = self._played(spool)
            for blocks in self.rounds(is_idle=lambda: not spool and self._is_played):
                for block in blocks if self._detached or not spool.is_full else ():
                    spool.put(block)
                yield from self._for_a_turn(batches, spool)
            while spool or not self._is_played:
                yield next(batches)

    def _for_a_turn(self, batches: Iterator[Batch], spool: Spool) -> Iterator[Batch]:
        """At least one, and more while some wait and the rings can."""
        deadline = time.monotonic() + _TURN
        while True:
            with self._follower.paused(_YIELDING):
                events = next(batches)
            yield events
            is_done = not spool and self._is_played
            if is_done or time.monotonic() > deadline or self._buffers.fullest() >= _PRESSING:
                return

    def _played(self, spool: Spool) -> Iterator[Batch]:
        """Without end: a batch is empty while the spool is."""
        player = Player()
        while True:
            self._is_played = not spool
            yield from player.play(spool.take()) if spool else [Batch(player.catalog)]
            if player.has_lost_pieces:
                self._notice(_DAMAGE)
