"""Turns the rounds of a live trace or of a recording into batches, in order of time."""

from collections import deque
from collections.abc import Callable, Iterator

from markpatch.layouts.buffers import TRACE_SPILL
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import FOR_EVER, EventTypes, Parsed, parse
from markpatch.tracing.events.order import Order
from markpatch.tracing.events.rounds import NewRecords, Piece, Producer, Round

# The producers share _PARSED_BYTES, of records that are parsed at one time. But each has at least _LEAST_BYTES, so
# that Python's work for an event does not grow with their number.
_PARSED_BYTES, _LEAST_BYTES = 256 << 10, 32 << 10


class _Track:
    """The reader's position in one producer's records."""

    def __init__(self, producer: Producer) -> None:
        self.producer = producer
        self.latest = 0  # the time of the last event that was parsed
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
        self._tracks: dict[Producer, _Track] = {}  # of the producers whose events have not all been given
        self._unmerged: deque[_Track] = deque()  # those of the tracks that have no events in the merge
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
        """Return the next events that no other can come before. The batch may be empty even if more are to come.

        This looks only at the threads that are new or whose parsed events have run out, however many others wait.
        """
        if self._horizon_ns is None:
            if not self._rounds:
                return Batch(self._event_types)
            records, self._horizon_ns = self._rounds.popleft()
            self._add_records(records)

        while True:
            while self._unmerged:
                track = self._unmerged.popleft()
                if (parsed := self._parse_next(track)) is None:
                    del self._tracks[track.producer]
                elif len(self._tracks) == 1 and (batch := self._order.pass_through(parsed, self._horizon_ns)):
                    self._go_on_with_only(track)
                    return batch
                else:
                    self._order.add(track.producer, parsed.events)
            emptied, is_done = self._order.merge(self._horizon_ns)
            if emptied is None:
                break
            self._unmerged.append(self._tracks[emptied])

        if is_done:
            self._horizon_ns = None
        return self._order.take_batch()

    def _add_records(self, records: list[NewRecords]) -> None:
        for producer, pieces in records:
            if producer not in self._tracks:
                self._tracks[producer] = _Track(producer)
                self._unmerged.append(self._tracks[producer])
            self._tracks[producer].add(pieces)

    def _go_on_with_only(self, track: _Track) -> None:
        """After the only track's parsed events have been given, queue it again, or else end the round."""
        if track.piece:
            self._unmerged.append(track)
        else:
            del self._tracks[track.producer]
            self._horizon_ns = None

    def _parse_next(self, track: _Track) -> Parsed | None:
        """Parse some events of a track. Return None if it has no more."""
        while piece := track.piece:
            parsed = self._parse(track, piece, max(_PARSED_BYTES // len(self._tracks), _LEAST_BYTES))
            if not parsed.size and not parsed.damaged:
                parsed = self._parse(track, piece, TRACE_SPILL)  # The longest record fits in that.
            track.latest = parsed.latest
            if parsed.size and not parsed.damaged:
                track.advance(parsed.size)
            else:
                # The last piece of a truncated recording ends in part of a record, and that is no damage.
                self.has_found_damage |= parsed.damaged or len(piece.data) >= piece.size > track.offset
                track.skip_damage()
            if parsed.events:
                return parsed
        return None

    def _parse(self, track: _Track, piece: Piece, most_bytes: int) -> Parsed:
        return parse(
            bytes(piece.data[track.offset : track.offset + most_bytes]),
            max(piece.size - track.offset, 0),
            self._event_types,
            track.producer.pid,
            track.producer.tid,
            track.latest,
            self._latest_time(),
        )
