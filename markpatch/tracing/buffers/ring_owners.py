"""The threads that have claimed rings, and when a ring can be given to another."""

import os
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from markpatch.targets.process.procfs.family import threads_in
from markpatch.tracing.buffers.rings import Owner, Ring
from markpatch.tracing.buffers.shared_file import Buffers

SETTLING_NS = 2_000_000  # far longer than another CPU's store takes to be seen
_PATIENCE_NS = 1_000_000_000  # for a thread that stays inside a hit, as a stopped one does
_CENSUS_NS = 250_000_000
_FILES_NS = 50_000_000


class _Census(NamedTuple):
    time_ns: int
    threads: dict[int, int]


@dataclass(slots=True)
class RingOwner:
    """One thread's use of one ring."""

    owner: Owner
    first_seen: int = field(default_factory=time.monotonic_ns)
    stuck_since: int | None = None

    def is_awaited(self, is_busy: bool, now: int) -> bool:
        """For a ring with nothing to read: whether later events must wait for one that is in the making."""
        self.stuck_since = (self.stuck_since or now) if is_busy else None
        return self.stuck_since is not None and now - self.stuck_since < _PATIENCE_NS


class RingOwners:
    """Those of all the rings."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._by_ring: dict[Ring, RingOwner] = {}
        self._files_checked = 0  # when abandoned files were last looked for
        self._censuses: dict[int, _Census] = {}  # by pid namespace

    def current(self) -> list[tuple[Ring, RingOwner]]:
        """Each with its ring."""
        if (now := time.monotonic_ns()) - self._files_checked > _FILES_NS:
            self._files_checked = now
            self._buffers.ring_files.close_abandoned()
        for ring in self._buffers.owned():
            if ring not in self._by_ring:
                self._by_ring[ring] = RingOwner(ring.owner())
        return list(self._by_ring.items())

    def free_if_left(self, ring: Ring) -> bool:
        """Whether its thread has gone and it is empty, so that it is free now."""
        if not (ring.file.is_abandoned or self._has_ended(self._by_ring[ring])) or ring.waiting():
            return False
        del self._by_ring[ring]
        ring.free()
        return True

    def _has_left_its_namespace(self, ring_owner: RingOwner) -> bool:
        """Listing another namespace's threads takes long, so it is done seldom."""
        now, pid_space = time.monotonic_ns(), ring_owner.owner.pid_space
        if now - self._censuses.get(pid_space, _Census(0, {})).time_ns > _CENSUS_NS:
            self._censuses[pid_space] = _Census(now, threads_in(pid_space))
        census = self._censuses[pid_space]
        return census.time_ns > ring_owner.first_seen and ring_owner.owner.tid not in census.threads

    def _has_ended(self, ring_owner: RingOwner) -> bool:
        owner = ring_owner.owner
        if not owner.pid_space or not 0 < owner.tid < 2**31:
            return False
        if owner.pid_space != self._buffers.pid_space:
            return self._has_left_its_namespace(ring_owner)
        try:
            os.kill(owner.tid, 0)  # sends nothing
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False
