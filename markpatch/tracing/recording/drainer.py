"""Empties the rings into a recording's blocks, without looking at an event."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.ring_owners import SETTLING_NS, RingOwner, RingOwners
from markpatch.tracing.buffers.rings import SPILL, Ring
from markpatch.tracing.buffers.shared_file import Buffers
from markpatch.tracing.events.event_types import FOR_EVER
from markpatch.tracing.recording.file_format import LARGEST_PIECE, PIECE, ROUND, BlockKind, RecordedBlock, notes_block


class Drainer:
    """Each round gives the notes that are new, then the rings' bytes, and then how far time has come."""

    def __init__(self, buffers: Buffers, catalog: Catalog, names: Callable[[], set[str]]) -> None:
        """`names` gives those of the events that are being recorded."""
        self._buffers, self._catalog, self._names = buffers, catalog, names
        self._ring_owners = RingOwners(buffers)
        self._last_round = self._horizon = self._formats_sent = self._dropped = 0
        self._names_sent: set[str] = set()
        self._modules_sent: set[int] = set()
        self._horizon_sent = self._unsettled_until = 0  # rounds are sent until the first has passed the second
        self.damaged = False
        self.fullest = 0.0  # as the last round found the buffers

    def round(self, final: bool) -> Iterator[RecordedBlock]:
        """Nothing if nothing has changed. `final` says that no more will be recorded."""
        now, ring_owners = time.monotonic_ns(), self._ring_owners.current()
        states = [(ring.is_busy(), ring.waiting()) for ring, _ in ring_owners]
        self.fullest = self._buffers.fullest()
        if notes := self._new_notes():  # whatever the waiting records refer to has been published by now
            yield notes_block(notes)
        is_held_up = False
        for (ring, ring_owner), (busy, waiting) in zip(ring_owners, states, strict=True):
            if waiting:
                ring_owner.stuck_since = None
                yield from self._pieces(ring, ring_owner, waiting)
            elif not self._ring_owners.free_if_left(ring):
                is_held_up |= ring_owner.is_awaited(busy, now)
        # A thread that has written since the last round began cannot have an earlier time in hand.
        if final or not is_held_up:
            self._horizon = FOR_EVER if final else max(self._last_round - SETTLING_NS, 0)
        self._last_round = now
        if self.fullest:
            self._unsettled_until = time.monotonic_ns()
        dropped = self._buffers.dropped()
        if final or dropped != self._dropped or self._horizon_sent < self._unsettled_until:
            self._dropped, self._horizon_sent = dropped, self._horizon
            yield RecordedBlock(BlockKind.ROUND, ROUND.pack(self._horizon, dropped % 2**64))

    def _pieces(self, ring: Ring, ring_owner: RingOwner, waiting: int) -> Iterator[RecordedBlock]:
        """Several if they are many, or go round the ring's end. The reader sees how far a last record runs on."""
        if waiting > self._buffers.size:
            self.damaged = True
            ring.consume(waiting)
            return
        goes_on = False
        while waiting:
            data, to_end = ring.read(min(waiting, LARGEST_PIECE + SPILL))
            size = min(waiting, to_end, LARGEST_PIECE)
            ring.consume(size)
            yield RecordedBlock(BlockKind.PIECE, PIECE.pack(ring.number, *ring_owner.owner[:2], size, goes_on) + data)
            waiting, goes_on = waiting - size, True

    def _new_notes(self) -> dict[str, Any]:
        self._catalog.refresh()
        formats, self._formats_sent = self._catalog.formats[self._formats_sent :], len(self._catalog.formats)
        names = self._names()
        new_names = sorted(names - self._names_sent) if len(names) != len(self._names_sent) else []
        self._names_sent.update(new_names)
        known = self._catalog.stacks.modules
        modules = [(number, *known[number]()) for number in known.copy().keys() - self._modules_sent]
        self._modules_sent.update(number for number, *_ in modules)
        return {
            key: items for key, items in {"formats": formats, "names": new_names, "modules": modules}.items() if items
        }
