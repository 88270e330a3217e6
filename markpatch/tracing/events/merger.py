"""Drains the rings, and merges them in time order in bounded memory."""

import time
from collections import defaultdict

from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.ring_owners import SETTLING_NS, RingOwner, RingOwners
from markpatch.tracing.buffers.rings import SPILL, Ring
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import FOR_EVER, parse
from markpatch.tracing.events.order import Lane, Order

ROUND_BYTES, LEAST_BYTES = 256 << 10, 4096  # that are parsed at once: of all the rings, and of each


class Merger:
    """Reads all the rings, and gives their events in order of time."""

    def __init__(self, buffers: Buffers, catalog: Catalog) -> None:
        self._buffers, self._catalog = buffers, catalog
        self._ring_owners, self._order = RingOwners(buffers), Order(catalog)
        self._lanes: dict[Ring, Lane] = defaultdict(Lane)
        self.damaged = False
        self.behind = False  # whether there is more to do at once

    def take(self, final: bool = False) -> Batch:
        """The next events that nothing can come before. `final` says that no more will be recorded."""
        now = time.monotonic_ns()
        horizon = FOR_EVER if final else now - SETTLING_NS
        ring_owners = self._ring_owners.current()
        share = max(ROUND_BYTES // (len(ring_owners) or 1), LEAST_BYTES)
        progress = unread = False
        for ring, ring_owner in ring_owners:
            busy, waiting, lane = ring.is_busy(), ring.waiting(), self._lanes[ring]
            if waiting and not lane.held:
                waiting -= self._read(ring, ring_owner, waiting, share)
                ring_owner.stuck_since, progress = None, True
            if waiting:
                horizon, unread = min(horizon, lane.latest), True
            elif not lane.held and self._ring_owners.free_if_left(ring):
                del self._lanes[ring]
            elif ring_owner.is_awaited(busy and not final, now):
                horizon = min(horizon, lane.latest)
        events = self._order.release(self._lanes.values(), horizon)
        self.behind = unread and (progress or bool(events))
        return events

    def _read(self, ring: Ring, ring_owner: RingOwner, waiting: int, share: int) -> int:
        """Returns how many bytes it consumed. After damage that is all of them."""
        lane, size, damaged = self._lanes[ring], 0, waiting > self._buffers.size
        for most in (share, SPILL):  # the second is for one long record
            if not size and not damaged:
                data, to_end = ring.read(min(waiting, most))
                latest = time.monotonic_ns() + SETTLING_NS
                lane.fill(parsed := parse(data, to_end, self._catalog, *ring_owner.owner[:2], lane.latest, latest))
                size, damaged = parsed.size, parsed.damaged
        if damaged or not size:
            self.damaged, size = True, waiting
        ring.consume(size)
        return size
