"""What a source of events hands to the reader: rounds of records that nobody has looked at yet.

There are two sources: the rings of a live trace (buffers/ring_source.py), and a file (recording/source.py).
"""

from collections.abc import Iterator

from markpatch.classes import NamedTuple

LARGEST_PIECE = 1 << 20  # The records of a piece start within this many bytes.


class Producer(NamedTuple):
    """A thread, and the ring to which it writes. The records of one producer are in order of time."""

    ring: int
    pid: int  # Above its PID_BITS is a number for its namespace.
    tid: int


class Piece(NamedTuple):
    """Consecutive bytes of a ring. They are cut with no regard for where a record ends."""

    data: bytes | memoryview
    size: int  # Its records start before this offset. `data` runs on far enough to hold the whole of the last.
    continues: bool  # It follows on from the previous piece, whose last record may reach into it.


class NewRecords(NamedTuple):
    """What a producer has written since the previous round.

    A source may fetch each piece only when it is asked for, so take a producer's pieces in order, and take them all.
    """

    producer: Producer
    pieces: Iterator[Piece]


class Round(NamedTuple):
    """One look at all the rings."""

    records: list[NewRecords]
    horizon_ns: int  # No later round has an event from before this time.
