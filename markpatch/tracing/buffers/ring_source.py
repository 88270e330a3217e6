"""The rings of a live trace, as a source of rounds. This is the only code that takes records out of a ring."""

import time
from collections.abc import Iterator

from markpatch.layouts.buffers import TRACE_SPILL
from markpatch.tracing.buffers.ring_owners import RingOwners
from markpatch.tracing.buffers.rings import Ring
from markpatch.tracing.buffers.shared_file import DEFAULT_SIZE, Buffers
from markpatch.tracing.events.event_types import FOR_EVER
from markpatch.tracing.events.rounds import LARGEST_PIECE, NewRecords, Piece, Round

SETTLING_NS = 2_000_000  # far longer than it takes for another CPU's store to be seen

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.01  # seconds


class RingSource:
    """Finds what is new in each ring, and the time up to which all events are in. It does not look at the records.

    A piece is copied, and its space given back to its thread, only when somebody asks for it.
    """

    def __init__(self, buffers: Buffers, has_condition: bool) -> None:
        """With `has_condition`, a thread's last records are the first events that --where has held back there."""
        self._buffers, self._has_condition = buffers, has_condition
        self._owners = RingOwners(buffers)
        self._urgent_bytes = min(buffers.size, DEFAULT_SIZE) // 8  # A ring that holds this much must not wait.
        self._most_new_bytes = 0  # that the previous round found in one ring
        self._previous_round_ns = self._horizon_ns = 0
        self._pause = _SHORTEST_PAUSE
        self.has_found_damage = False

    def next_round(self, is_final: bool) -> Round:
        """Look at every ring, and free those whose threads have exited. `is_final` says that recording has stopped."""
        now = complete_until = time.monotonic_ns()
        records, is_held_up = [], False
        self._most_new_bytes = 0
        for ring, owner in self._owners.current():
            is_busy, new_bytes = ring.is_busy(), ring.claim_new_bytes()  # In this order, so that no record is missed.
            if new_bytes:
                records.append(NewRecords(owner.producer, self._pieces(ring, new_bytes)))
                self._most_new_bytes = max(self._most_new_bytes, new_bytes)
                owner.stuck_since = None
                if is_busy:
                    # The thread has finished a record since the previous round, so the one in the making is later.
                    complete_until = self._previous_round_ns
            is_done = not new_bytes and self._owners.is_done_with(ring)
            if self._has_condition and (is_done or is_final) and (held := ring.take_held()):
                records.append(NewRecords(owner.producer, iter([Piece(held, len(held), continues=False)])))
            if is_done:
                self._owners.free(ring)
            elif not new_bytes:
                is_held_up |= owner.is_worth_waiting_for(is_busy, now)
        self._previous_round_ns = now
        if is_final:
            self._horizon_ns = FOR_EVER
        elif not is_held_up:
            self._horizon_ns = max(complete_until - SETTLING_NS, 0)
        return Round(records, self._horizon_ns)

    def is_filling_up(self) -> bool:
        """Whether some ring is so full that the next round should not wait."""
        return any(ring.waiting() >= self._urgent_bytes for ring in self._buffers.owned())

    def rest(self, expects_events: bool = False) -> None:
        """Sleep until the next round: not at all in a flood of events, and longer while none come or are expected."""
        if self._most_new_bytes < self._urgent_bytes:
            is_lively = self._most_new_bytes or expects_events
            self._pause = _SHORTEST_PAUSE if is_lively else min(2 * self._pause, _LONGEST_PAUSE)
            time.sleep(self._pause)

    def _pieces(self, ring: Ring, size: int) -> Iterator[Piece]:
        """Take the oldest `size` bytes out of a ring, in pieces that end at LARGEST_PIECE or at the ring's end."""
        if size > self._buffers.size:
            self.has_found_damage = True
            ring.consume(size)
            return
        continues = False
        while size:
            piece_size = min(size, ring.bytes_before_end(), LARGEST_PIECE)
            data = ring.read(min(size, piece_size + TRACE_SPILL))
            ring.consume(piece_size)
            yield Piece(data, piece_size, continues)
            size, continues = size - piece_size, True
