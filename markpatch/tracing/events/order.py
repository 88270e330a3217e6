"""Puts the events of several threads in order of time."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass

from markpatch.native.drain import LaneSpan, address_of, drain, room_for
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import EventTypes, Parsed


@dataclass(slots=True)
class Lane:
    """What has been read of one ring, and is not yet known to be next."""

    held: bytes = b""
    count: int = 0  # of the events held; 0 once that is not known
    latest: int = 0

    def fill(self, parsed: Parsed) -> None:
        """For one that holds none."""
        self.held, self.count, self.latest = parsed.events, parsed.event_count, parsed.latest


class Order:
    """No event that it gives is earlier than the one before."""

    def __init__(self, event_types: EventTypes) -> None:
        self._event_types, self._latest = event_types, ctypes.c_uint64()

    def release(self, lanes: Iterable[Lane], horizon: int) -> Batch:
        """Take the events up to a time from the lanes."""
        holding = [lane for lane in lanes if lane.held]
        if not holding:
            return Batch(self._event_types)
        if len(holding) == 1 and holding[0].count and holding[0].latest <= horizon:
            whole = Batch(self._event_types, holding[0].held, holding[0].count)
            if whole.first_time >= self._latest.value:  # so merging would change nothing
                self._latest.value, holding[0].held = holding[0].latest, b""
                return whole
        starts = [address_of(lane.held) for lane in holding]
        spans = (LaneSpan * (1 << len(holding).bit_length()))(
            *(LaneSpan(start, start + len(lane.held)) for start, lane in zip(starts, holding, strict=True))
        )
        heap, room = type(spans)(), room_for(sum(len(lane.held) for lane in holding))
        count, size = drain().drain_merge(spans, heap, len(holding), horizon, self._latest, room), 0
        for lane, start, span in zip(holding, starts, spans, strict=False):
            lane.held, lane.count, size = lane.held[span.next - start :], 0, size + span.next - start
        return Batch(self._event_types, ctypes.string_at(room, size), count)
