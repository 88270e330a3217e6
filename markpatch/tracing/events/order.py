"""Merges the events of several threads in order of time."""

import ctypes
from collections.abc import Iterable

from markpatch.classes import dataclass
from markpatch.native.drain import LaneStruct, address_of, drain, output_buffer
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import EventTypes, Parsed


@dataclass(slots=True)
class Lane:
    """The events of one thread that have been parsed, and wait for their turn in the merge."""

    held: bytes = b""  # one struct event after another
    count: int = 0  # of the events held; 0 once that is not known
    latest: int = 0  # the time of the last event that was parsed

    def fill(self, parsed: Parsed) -> None:
        """Put events into a lane that is empty."""
        self.held, self.count, self.latest = parsed.events, parsed.event_count, parsed.latest


class Order:
    """Merges lanes. An event that comes too late for its place gets the time of the one before it."""

    def __init__(self, event_types: EventTypes) -> None:
        self._event_types, self._latest = event_types, ctypes.c_uint64()

    def release(self, lanes: Iterable[Lane], horizon: int) -> Batch:
        """Take the events up to a time out of the lanes, and return them in order."""
        holding = [lane for lane in lanes if lane.held]
        if not holding:
            return Batch(self._event_types)
        if len(holding) == 1 and holding[0].count and holding[0].latest <= horizon:
            whole = Batch(self._event_types, holding[0].held, holding[0].count)
            if whole.first_time >= self._latest.value:  # Merging would change nothing.
                self._latest.value, holding[0].held = holding[0].latest, b""
                return whole
        starts = [address_of(lane.held) for lane in holding]
        # The length is rounded up, because ctypes keeps a class for each length of array.
        cursors = (LaneStruct * (1 << len(holding).bit_length()))()
        for lane, start, cursor in zip(holding, starts, cursors, strict=False):
            cursor.next, cursor.end = start, start + len(lane.held)
        heap, output = type(cursors)(), output_buffer(sum(len(lane.held) for lane in holding))
        count = drain().drain_merge(cursors, heap, len(holding), horizon, self._latest, output)
        size = 0
        for lane, start, cursor in zip(holding, starts, cursors, strict=False):
            merged_bytes = cursor.next - start
            lane.held, lane.count = lane.held[merged_bytes:], 0
            size += merged_bytes
        return Batch(self._event_types, ctypes.string_at(output, size), count)
