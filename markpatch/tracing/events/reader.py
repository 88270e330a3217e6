"""Turns the rounds of a live trace or of a recording into batches, in order of time."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from markpatch.layouts.buffers import TRACE_SPILL
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import FOR_EVER, EventTypes, Parsed, parse
from markpatch.tracing.events.order import Lane, Order
from markpatch.tracing.events.rounds import Piece, Producer, Round

# One batch parses about _BATCH_BYTES, shared among the producers, but at least _LEAST_BYTES of each producer.
_BATCH_BYTES, _LEAST_BYTES = 256 << 10, 4096


class _Track:
    """The reader's position in one producer's records."""

    def __init__(self) -> None:
        self.lane = Lane()  # the events that are parsed, and wait for their turn
        self.piece: Piece | None = None  # the piece that is being parsed, or None if all have been
        self.offset = 0  # of the next record in that piece
        self._later_pieces: deque[Iterator[Piece]] = deque()
        self._is_out_of_step = False  # After damage, nothing says where the next record starts.

    def add(self, pieces: Iterator[Piece]) -> None:
        """Queue pieces behind those that it has."""
        self._later_pieces.append(pieces)
        if self.piece is None:
            self._take_next_piece()

    def advance(self, size: int) -> None:
        """Move past records that have been parsed."""
        self.offset += size
        while self.piece and self.offset >= self.piece.size:
            self.offset -= self.piece.size
            self._take_next_piece()

    def skip_damage(self) -> None:
        """Move on to the next piece that is known to start with a record."""
        self._is_out_of_step = True
        self._take_next_piece()

    def _take_next_piece(self) -> None:
        self.piece = None
        while self._later_pieces and self.piece is None:
            piece = next(self._later_pieces[0], None)
            if piece is None:
                self._later_pieces.popleft()
            elif not piece.continues:
                self.piece, self.offset, self._is_out_of_step = piece, 0, False
            elif not self._is_out_of_step:
                self.piece = piece


class EventReader:
    """Checks the records of each round, and merges those of all threads. The records may hold any bytes at all."""

    def __init__(self, event_types: EventTypes, latest_time: Callable[[], int] = lambda: FOR_EVER) -> None:
        """`latest_time` gives the latest time that an event can have by now. A later one is moved back to that."""
        self._event_types, self._latest_time = event_types, latest_time
        self._order = Order(event_types)
        self._tracks: dict[Producer, _Track] = defaultdict(_Track)
        self._rounds: deque[Round] = deque()
        self._horizon_ns: int | None = None  # of the round that is being read
        self.has_found_damage = False

    @property
    def is_idle(self) -> bool:
        """Whether it needs another round before it can give more events."""
        return self._horizon_ns is None and not self._rounds

    def add(self, round: Round) -> None:
        """Queue a round behind those that are still to be read."""
        self._rounds.append(round)

    def read(self, round: Round) -> Iterator[Batch]:
        """Add a round, and yield all the events up to its horizon."""
        self.add(round)
        while not self.is_idle:
            if batch := self.next_batch():
                yield batch

    def next_batch(self) -> Batch:
        """Return the next events that no other can come before. The batch may be empty even if more are to come."""
        if self._horizon_ns is None:
            if not self._rounds:
                return Batch(self._event_types)
            records, self._horizon_ns = self._rounds.popleft()
            for producer, pieces in records:
                self._tracks[producer].add(pieces)

        # A thread's unparsed records are no earlier than its last parsed one, so the merge can go as far as that.
        until_ns = self._horizon_ns
        share = max(_BATCH_BYTES // max(len(self._tracks), 1), _LEAST_BYTES)
        is_round_done = True
        for producer, track in self._tracks.items():
            self._fill_lane(producer, track, share)
            if track.piece and track.lane.latest <= self._horizon_ns:
                until_ns, is_round_done = min(until_ns, track.lane.latest), False
        batch = self._order.release((track.lane for track in self._tracks.values()), until_ns)

        if is_round_done:
            self._horizon_ns = None
            for producer, track in list(self._tracks.items()):
                if not track.piece and not track.lane.held:
                    del self._tracks[producer]
        return batch

    def _fill_lane(self, producer: Producer, track: _Track, share: int) -> None:
        """Parse about `share` bytes of a track, unless it still has parsed events."""
        while (piece := track.piece) and not track.lane.held:
            parsed = self._parse(producer, track, piece, share)
            if not parsed.size and not parsed.damaged:
                parsed = self._parse(producer, track, piece, TRACE_SPILL)  # The longest record fits in that.
            track.lane.fill(parsed)
            if parsed.size and not parsed.damaged:
                track.advance(parsed.size)
            else:
                # The last piece of a truncated recording ends in part of a record, and that is no damage.
                self.has_found_damage |= parsed.damaged or len(piece.data) >= piece.size > track.offset
                track.skip_damage()

    def _parse(self, producer: Producer, track: _Track, piece: Piece, most_bytes: int) -> Parsed:
        return parse(
            bytes(piece.data[track.offset : track.offset + most_bytes]),
            max(piece.size - track.offset, 0),
            self._event_types,
            producer.pid,
            producer.tid,
            track.lane.latest,
            self._latest_time(),
        )
