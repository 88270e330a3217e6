"""Feeds the reader of events from the rings of a live trace, and decides when to look at those."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.ring_source import SETTLING_NS, RingSource
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.reader import EventReader

if TYPE_CHECKING:
    from markpatch.tracing.recording.spool import Spool

_ROUND_INTERVAL = 0.002  # seconds between two rounds, while the reader is behind


class LiveReader:
    """Reads a live trace's events. Call `poll`, `next_batch` and `rest` in turn, until it `is_finished`.

    Without a spool, records leave the rings only as their events are taken, so a slow consumer makes the program drop
    hits. With a spool, the rings are emptied at the speed of a copy, and the records wait there.
    """

    def __init__(self, rings: RingSource, catalog: Catalog, spooled: bool, clamps_times: bool) -> None:
        """`clamps_times` is as in Trace. Without a spool it is needed, or such an event would block its ring."""
        self._rings, self._catalog = rings, catalog
        self._spool = _new_spool() if spooled else None
        self._reader = EventReader(catalog, _latest_possible_time) if clamps_times else EventReader(catalog)
        self._next_round_time = 0.0
        self._has_final_round = False

    @property
    def is_finished(self) -> bool:
        """Whether the trace has ended, and all of its events have been taken."""
        return self._has_final_round and self._reader.is_idle

    @property
    def has_found_damage(self) -> bool:
        """Whether the program has overwritten a ring, so that events were lost."""
        return self._rings.has_found_damage or self._reader.has_found_damage

    def poll(self, has_ended: Callable[[], bool]) -> None:
        """Take a round from the rings if one is due. `has_ended` says whether no more will be recorded."""
        if self._has_final_round or not self._is_round_due():
            return
        self._has_final_round = has_ended()
        self._next_round_time = time.monotonic() + _ROUND_INTERVAL
        if self._spool is None or self._has_final_round:  # After the final round, the rings need no more space.
            self._reader.add(self._rings.next_round(self._has_final_round))
        elif not self._spool.is_full or self._reader.is_idle:
            self._reader.add(self._spool.store(self._rings.next_round(is_final=False), has_ended))
        self._catalog.refresh()

    def next_batch(self) -> Batch:
        """Return the next events in order of time. The batch may be empty."""
        return self._reader.next_batch()

    def rest(self, expects_events: bool) -> None:
        """Sleep for a moment, unless there is more to read at once. The moment is brief if events are expected."""
        if self._reader.is_idle and not self._has_final_round:
            self._rings.rest(expects_events)

    def close(self) -> None:
        """Release the spool's temporary file."""
        if self._spool is not None:
            self._spool.close()

    def _is_round_due(self) -> bool:
        if self._reader.is_idle or time.monotonic() >= self._next_round_time:
            return True
        return self._spool is not None and self._rings.is_filling_up()


def _new_spool() -> Spool:
    from markpatch.tracing.recording.spool import Spool

    return Spool()


def _latest_possible_time() -> int:
    return time.monotonic_ns() + SETTLING_NS
