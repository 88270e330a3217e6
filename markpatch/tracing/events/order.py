"""Merges the events of several threads in order of time."""

import ctypes

from markpatch.classes import NamedTuple
from markpatch.layouts.drain import MERGE_EMPTIED_LANE, MERGED_TO_HORIZON
from markpatch.native.drain import LaneStruct, MergingStruct, address_of, drain
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import EventTypes, Parsed
from markpatch.tracing.events.rounds import Producer

_BATCH_BYTES = 384 << 10  # at most; the longest event is far smaller
_FIRST_LANES = 16


class Merged(NamedTuple):
    """Why a merge has stopped. If it is for neither reason, the batch is full."""

    emptied: Producer | None  # Its lane is empty. Add its next events, if it has any, before the merge goes on.
    is_done: bool  # No lane has an event up to the horizon.


class Order:
    """Merges lanes, each of which has some events of one thread. The drain keeps them in a heap from call to call.

    An event that comes too late for its place gets the time of the one before it.
    """

    def __init__(self, event_types: EventTypes) -> None:
        self._event_types = event_types
        self._heap = (LaneStruct * _FIRST_LANES)()
        self._job = MergingStruct(lanes=ctypes.addressof(self._heap), capacity=_BATCH_BYTES)
        self._lanes: dict[int, tuple[Producer, bytes]] = {}  # by the address of their end
        self._output = ctypes.create_string_buffer(_BATCH_BYTES)

    def add(self, producer: Producer, events: bytes) -> None:
        """Add a lane for a thread that has none. There must be at least one event."""
        if len(self._lanes) == len(self._heap):
            larger = (LaneStruct * (2 * len(self._heap)))()
            ctypes.memmove(larger, self._heap, ctypes.sizeof(self._heap))
            self._heap, self._job.lanes = larger, ctypes.addressof(larger)
        self._lanes[address_of(events) + len(events)] = producer, events
        drain().drain_add_lane(self._job, events, len(events))

    def merge(self, horizon_ns: int) -> Merged:
        """Move events up to a time from the lanes to the next batch."""
        outcome = drain().drain_merge(self._job, horizon_ns, self._output)
        emptied = self._lanes.pop(self._job.emptied)[0] if outcome == MERGE_EMPTIED_LANE else None
        return Merged(emptied, outcome == MERGED_TO_HORIZON)

    def take_batch(self) -> Batch:
        """Return the events that have been merged since the previous call."""
        batch = Batch(self._event_types, ctypes.string_at(self._output, self._job.written), self._job.count)
        self._job.written = self._job.count = 0
        return batch

    def pass_through(self, parsed: Parsed, horizon_ns: int) -> Batch | None:
        """Return the events of the only thread as a batch, with no copy. Return None if they need the merge."""
        batch = Batch(self._event_types, parsed.events, parsed.event_count)
        if self._job.count or parsed.latest > horizon_ns or batch.first_time < self._job.latest:
            return None
        self._job.latest = parsed.latest
        return batch
