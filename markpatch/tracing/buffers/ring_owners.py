"""Tracks which thread owns each ring, and frees a ring once its thread has exited."""

import os
import time

from markpatch.classes import NamedTuple, dataclass, field
from markpatch.layouts.drain import PID_BITS
from markpatch.targets.process.procfs.family import threads_in
from markpatch.tracing.buffers.rings import Ring, ThreadIds
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.events.rounds import Producer

_PATIENCE_NS = 1_000_000_000  # how long events wait for a thread that stays inside a hit, as a stopped one does
_THREAD_LIST_LIFE_NS = 250_000_000
_FILE_CHECK_INTERVAL_NS = 50_000_000
_MOST_SPACES = 1 << 31 - PID_BITS


class _ThreadList(NamedTuple):
    """The threads that another pid namespace had at some time, by their ids in that namespace."""

    time_ns: int
    threads: dict[int, int]


@dataclass(slots=True)
class RingOwner:
    """The thread that has claimed a ring."""

    thread: ThreadIds
    producer: Producer
    first_seen: int = field(default_factory=time.monotonic_ns)
    stuck_since: int | None = None  # since when it has been inside one hit

    def is_worth_waiting_for(self, is_busy: bool, now: int) -> bool:
        """Return whether later events must wait for the thread's hit. Call this only if its ring has no new record."""
        self.stuck_since = (self.stuck_since or now) if is_busy else None
        return self.stuck_since is not None and now - self.stuck_since < _PATIENCE_NS


class RingOwners:
    """The owners of all the rings of a trace."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._by_ring: dict[Ring, RingOwner] = {}
        self._files_checked_ns = 0  # when abandoned ring files were last looked for
        self._thread_lists: dict[int, _ThreadList] = {}  # by pid namespace
        self._space_numbers: dict[int, int] = {}  # of the pid namespaces, in the order in which they were seen

    def current(self) -> list[tuple[Ring, RingOwner]]:
        """Return each ring that is in use, with its owner."""
        if (now := time.monotonic_ns()) - self._files_checked_ns > _FILE_CHECK_INTERVAL_NS:
            self._files_checked_ns = now
            self._buffers.ring_files.close_abandoned()
        for ring in self._buffers.owned():
            if ring not in self._by_ring:
                self._by_ring[ring] = self._new_owner(ring)
        return list(self._by_ring.items())

    def is_done_with(self, ring: Ring) -> bool:
        """Return whether a ring's thread has exited, and all its records have been taken."""
        return (ring.file.is_abandoned or self._has_exited(self._by_ring[ring])) and not ring.waiting()

    def free(self, ring: Ring) -> None:
        """Let another thread claim a ring that is done with."""
        del self._by_ring[ring]
        ring.free()

    def _new_owner(self, ring: Ring) -> RingOwner:
        thread = ring.owner()
        space = self._space_numbers.setdefault(thread.pid_space, len(self._space_numbers)) if thread.pid_space else 0
        pid = thread.pid % (1 << PID_BITS) | space % _MOST_SPACES << PID_BITS
        return RingOwner(thread, Producer(ring.number, pid, thread.tid))

    def _has_exited(self, owner: RingOwner) -> bool:
        thread = owner.thread
        if not thread.pid_space or not 0 < thread.tid < 2**31:
            return False
        if thread.pid_space != self._buffers.pid_space:
            return self._has_left_its_namespace(owner)
        try:
            os.kill(thread.tid, 0)  # This sends no signal.
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def _has_left_its_namespace(self, owner: RingOwner) -> bool:
        """Return whether a thread of another pid namespace has exited. Listing those is slow, so the list is reused."""
        now, pid_space = time.monotonic_ns(), owner.thread.pid_space
        listed = self._thread_lists.get(pid_space)
        if listed is None or now - listed.time_ns > _THREAD_LIST_LIFE_NS:
            listed = self._thread_lists[pid_space] = _ThreadList(now, threads_in(pid_space))
        return listed.time_ns > owner.first_seen and owner.thread.tid not in listed.threads
