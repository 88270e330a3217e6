"""One trace, from attaching to the last event."""

import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Self

from markpatch.markers import NO_MARKERS
from markpatch.targets.process.maps import has_ended
from markpatch.targets.process.preparations import Preparations
from markpatch.tracing.buffers import Buffers
from markpatch.tracing.catalog import Catalog
from markpatch.tracing.events import Event
from markpatch.tracing.following import Follower
from markpatch.tracing.merging import Merger
from markpatch.tracing.requests import Requests
from markpatch.tracing.starting import Starter
from markpatch.tracing.wishes import Wishes

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01
_YIELDING = 0.05  # seconds for which reading waits for the follower, which has a process waiting
_DETACHING = 1.5  # seconds; a runtime looks for the tool twice a second
_DAMAGE = "the program has overwritten part of the trace buffers; the events there are lost, and not counted"


class Trace:
    """Iterates over events in time order. Leaving its `with` block detaches; a command then runs on."""

    def __init__(
        self, buffers: Buffers, wishes: Wishes, preparations: Preparations, count: int | None, duration: float | None
    ) -> None:
        self._buffers, self._catalog, self._wishes = buffers, Catalog(buffers), wishes
        self.notices: list[str] = self._catalog.problems  # grows as the trace goes on
        self._requests = Requests(buffers)
        self._follower = Follower(buffers, self._requests, wishes, preparations, self.notices)
        self._starter = Starter(buffers, self._catalog, self._follower, wishes, preparations)
        self._merger = Merger(buffers, self._catalog)
        self._count, self._duration = count, duration
        self._began = time.monotonic()
        self._stopping = self._detached = False
        self._final_dropped: int | None = None
        self._batches = self._drain()
        self._events = chain.from_iterable(self._batches)
        self.process: subprocess.Popen[bytes] | None = None
        self.pids: list[int] = []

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
    def pid(self) -> int:
        """That of the command, or the first that was given."""
        return self.pids[0] if self.pids else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def batches(self) -> Iterator[Sequence[Event]]:
        """The same events as they become ready, with an empty batch now and then while there are none."""
        return self._batches

    @property
    def markers(self) -> set[str]:
        """The names that have matched so far."""
        return self._catalog.names | self._wishes.matched

    @property
    def dropped(self) -> int:
        """How many hits could not be recorded."""
        return self._buffers.dropped() if self._final_dropped is None else self._final_dropped

    @property
    def status(self) -> int | None:
        """The command's exit status, or minus its signal. None while it runs, or if there is no command."""
        return self.process.poll() if self.process else None

    def stop(self) -> None:
        """End the iteration after what is recorded by then. A signal handler or another thread may call this."""
        self._stopping = True

    def close(self) -> None:
        """End the trace. It may be called again."""
        if self._final_dropped is None:
            try:
                self._detach()
            finally:
                self._final_dropped = self._buffers.dropped()
                self._requests.close()
                self._buffers.close()

    def _is_over(self) -> bool:
        if self._stopping or (self._duration is not None and time.monotonic() - self._began >= self._duration):
            return True
        is_running = self.status is None if self.process else not all(map(has_ended, self._follower.roots))
        if is_running:
            return False
        with self._follower.paused(0) as is_idle:  # in the middle of an exec, a process has no buffers
            return is_idle and not self._buffers.has_recorders()

    def _detach(self) -> None:
        if self._detached:
            return
        self._detached = True
        self._buffers.stop_recording()
        for connection in self._starter.connections:
            connection.close()
        self._follower.leave()
        deadline = time.monotonic() + (_DETACHING if self.pids != self._follower.roots else 0)
        while self._buffers.has_recorders() and time.monotonic() < deadline:
            time.sleep(_SHORTEST_PAUSE)
        self._catalog.refresh()
        for pattern in self._wishes.unmatched(self.markers) if self.pids else ():
            complaint = self._wishes.complaint(f"process {self.pid}", pattern, NO_MARKERS)
            self.notices.append(f"'{pattern}' never matched: {complaint}")

    def _drain(self) -> Iterator[list[Event]]:
        left, pause = self._count, _SHORTEST_PAUSE
        while self._final_dropped is None:
            if not self._detached and self._is_over():
                self._detach()
            with self._follower.paused(_YIELDING):
                events = self._merger.take(final=self._detached)[:left]
            self._catalog.refresh()
            if self._merger.damaged and _DAMAGE not in self.notices:
                self.notices.append(_DAMAGE)
            yield events
            if left is not None and not (left := left - len(events)):
                self._detach()
                return
            if self._merger.behind:
                continue
            if self._detached:
                return
            pause = _SHORTEST_PAUSE if events else min(2 * pause, _LONGEST_PAUSE)
            time.sleep(pause)
