"""One trace, from attaching to the last event."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Self

from markpatch.errors import RefusedError
from markpatch.live import channel
from markpatch.live.launch import Launch
from markpatch.tracing.buffers import Buffers
from markpatch.tracing.catalog import Catalog
from markpatch.tracing.events import Event
from markpatch.tracing.merging import Merger

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01
_DETACHING = 1.5  # seconds; a runtime looks for the tool twice a second
_DAMAGE = "the program has overwritten part of the trace buffers; the events there are lost, and not counted"


class Trace:
    """Iterates over events in time order. Leaving its `with` block detaches; a command then runs on."""

    def __init__(self, buffers: Buffers, count: int | None, duration: float | None) -> None:
        self._buffers, self._catalog = buffers, Catalog(buffers)
        self._merger = Merger(buffers, self._catalog)
        self._count, self._duration = count, duration
        self._began = time.monotonic()
        self._connection: socket.socket | None = None
        self._stopping = self._detached = False
        self._final_dropped: int | None = None
        self._batches = self._drain()
        self._events = chain.from_iterable(self._batches)
        self.notices: list[str] = self._catalog.problems  # grows as the trace goes on
        self.process: subprocess.Popen[bytes] | None = None
        self.pid = 0

    def start(self, launch: Launch) -> None:
        """Run a command that records from before its constructors."""
        own, given = self._buffers.descriptor, self._buffers.open_for_recorders()
        try:
            ours = f"{given}:{os.getpid()}:{own}:{os.fstat(own).st_ino}"
            traces = f"{ours} {launch.environment.get('MARKPATCH_TRACE', '')}".rstrip()
            os.set_inheritable(given, True)
            # The command gets the descriptors that we were given, as from a shell.
            self.process = launch.start({**launch.environment, "MARKPATCH_TRACE": traces}, close_fds=False)
        finally:
            os.close(given)
        self.pid, self._began = self.process.pid, time.monotonic()

    def attach(self, pid: int) -> None:
        """Have a running process record, to all of the markers or none."""
        self._connection = channel.connect(pid)
        given = self._buffers.open_for_recorders()
        try:
            channel.exchange(self._connection, pid, channel.TRACE, b"", given)
        finally:
            os.close(given)
        self._catalog.refresh()
        if self._catalog.problems:
            raise RefusedError(*(f"process {pid}: {problem}" for problem in self._catalog.problems))
        self.pid, self._began = pid, time.monotonic()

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
        return set(self._catalog.names)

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
            self._detach()
            self._final_dropped = self._buffers.dropped()
            self._buffers.close()

    def _is_over(self) -> bool:
        if self._stopping or (self._duration is not None and time.monotonic() - self._began >= self._duration):
            return True
        return (self.process is None or self.status is not None) and not self._buffers.has_recorders()

    def _detach(self) -> None:
        if self._detached:
            return
        self._detached = True
        self._buffers.stop_recording()
        if self._connection:
            self._connection.close()
        deadline = time.monotonic() + _DETACHING
        while self._buffers.has_recorders() and time.monotonic() < deadline:
            time.sleep(_SHORTEST_PAUSE)

    def _drain(self) -> Iterator[list[Event]]:
        left, pause = self._count, _SHORTEST_PAUSE
        while self._final_dropped is None:
            if not self._detached and self._is_over():
                self._detach()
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
