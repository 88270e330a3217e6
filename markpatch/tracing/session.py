"""One live trace, from attaching to the last event."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence

from markpatch.layouts.buffers import TRACE_MAX_STEPS
from markpatch.markers import NO_MARKERS
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs.maps import has_ended
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.ring_source import RingSource
from markpatch.tracing.buffers.shared_file import DEFAULT_SIZE, Buffers
from markpatch.tracing.control.backends import Starter
from markpatch.tracing.control.matcher import ProbeMatcher
from markpatch.tracing.control.monitor import Follower
from markpatch.tracing.control.requests import Requests
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.live_reader import LiveReader
from markpatch.tracing.events.rounds import Round
from markpatch.tracing.query import Query
from markpatch.tracing.trace import Trace

_SHORTEST_PAUSE = 0.001
_YIELDING = 0.05  # seconds for which reading waits for the follower, which has a process waiting
_DETACHING = 1.5  # seconds; a runtime looks for the tool twice a second
# The size of the first rings of a spooled trace. It lasts 0.2 s at ten million events a second, and a busy machine can
# hold the tool up for half that.
_SPOOLED_RING_SIZE = 64 << 20
_DAMAGE = "the program has overwritten part of the trace buffers; the events there are lost, and not counted"


class LiveTrace(Trace):
    """Traces a command or running processes."""

    def __init__(
        self, query: Query, buffer_size: int | None, threads: int, module_cache: ModuleCache, spooled: bool = False
    ) -> None:
        """A `spooled` trace empties the rings even while nobody takes its events, as `stat` and `record` need."""
        self.query, self._wishes = query, ProbeMatcher(query)
        steps = list(query.condition.steps()) if query.condition else []
        first_size = _SPOOLED_RING_SIZE if spooled else DEFAULT_SIZE
        size, later_size = (first_size, DEFAULT_SIZE) if buffer_size is None else (buffer_size, 0)
        buffers = self._buffers = Buffers(self._wishes.patterns, size, threads, later_size)
        buffers.ask_for(steps if len(steps) <= TRACE_MAX_STEPS else [], query.stack)
        self.catalog = Catalog(buffers, self._wishes.stacks)
        super().__init__(self.catalog.problems, query.selection(self.recorded_names), query.count)
        self.has_stacks = query.stack
        self._requests = Requests(buffers)
        self._follower = Follower(buffers, self._requests, self._wishes, module_cache, self.notices)
        self._starter = Starter(buffers, self.catalog, self._follower, self._wishes, module_cache)
        self._rings, self._spooled = RingSource(buffers), spooled
        self._began = time.monotonic()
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
        if (counts := (len(self.catalog.names), len(self._wishes.recorded))) != self._names_counted:
            self._names, self._names_counted = self.catalog.names | self._wishes.recorded, counts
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
        self.catalog.refresh()
        if self.pids:
            self._name_unmatched(f"process {self.pid}")

    def _name_unmatched(self, where: str) -> None:
        for pattern in self._wishes.unmatched(self.markers):
            self.notices.append(f"'{pattern}' never matched: {self._wishes.complaint(where, pattern, NO_MARKERS)}")
        for selector in self._wishes.functions.unmatched():
            self.notices.append(f"'{selector.word}' never matched: {self._wishes.functions.complaint(where, selector)}")

    def _detach_if_over(self) -> bool:
        """Stop recording if the trace has come to its end. Return whether recording has stopped."""
        if not self._detached and self._is_over():
            self._end_early()
        return self._detached

    def _all_batches(self) -> Iterator[Batch]:
        with contextlib.closing(LiveReader(self._rings, self.catalog, self._spooled)) as reader:
            while self._final_dropped is None and not reader.is_finished:
                reader.poll(self._detach_if_over)
                with self._follower.paused(_YIELDING):
                    batch = reader.next_batch()
                if reader.has_found_damage:
                    self._notice(_DAMAGE)
                yield batch
                reader.rest()

    def rounds(self) -> Iterator[Round]:
        """Yield the rings' records as they come, for a caller that copies them instead of taking events."""
        while self._final_dropped is None:
            is_final = self._detach_if_over()
            yield self._rings.next_round(is_final)
            if self._rings.has_found_damage:
                self._notice(_DAMAGE)
            if is_final:
                return
            self._rings.rest()
