"""The packing of a ring's bytes, in recordings and in the spool."""

import random
import struct

import pytest

from markpatch.tracing.events.rounds import LARGEST_PIECE, NewRecords, Piece, Producer, Round
from markpatch.tracing.recording import spool
from markpatch.tracing.recording.file_format import PIECE, BlockKind, RecordedBlock, packed, unpacked


def piece(data):
    return RecordedBlock(BlockKind.PIECE, PIECE.pack(1, 2, 3, len(data), 0) + data)


def records(count):
    """Of two kinds by turns, a few dozen nanoseconds apart."""
    kinds = (lambda n: struct.pack("<IIQqq", 32, 0, 2**40 + 37 * n, n, -1), lambda n: struct.pack("<IIQ", 16, 5, 2**40))
    return b"".join(kinds[n % 2](n) for n in range(count))


@pytest.mark.parametrize("start", [0, 8, 24])
def test_records_shrink_even_if_the_piece_starts_inside_one(start):
    block = piece(records(10_000)[start:])
    assert (unpacked(packed(block)), len(packed(block).contents) < len(block.contents) / 6) == (block, True)


def test_any_bytes_come_back_whole():
    chance = random.Random(0)
    for size in [*range(70), 4096, 1 << 20]:
        for data in chance.randbytes(size), bytes(chance.choice([0, 0, 0, 16, 24]) for _ in range(size)):
            assert unpacked(packed(piece(data))) == piece(data)


def test_a_piece_that_is_cut_short_gives_its_start():
    whole = piece(records(50))
    kind, contents = packed(whole)
    starts = [unpacked(RecordedBlock(kind, contents[:size])).contents for size in range(len(contents) + 1)]
    assert all(map(whole.contents.startswith, starts)) and len(set(starts)) > 80


def test_nonsense_unpacks_to_a_bounded_size():
    chance = random.Random(0)
    for data in bytes(4 << 20), *(chance.randbytes(chance.randrange(200)) for _ in range(2000)):
        assert len(unpacked(RecordedBlock(BlockKind.PACKED_PIECE, data)).contents) <= PIECE.size + (2 << 20)


def test_the_spool_keeps_its_order_as_it_packs_and_spills(monkeypatch):
    monkeypatch.setattr(spool, "_UNPACKED", 5_000)
    monkeypatch.setattr(spool, "_IN_MEMORY", 10_000)
    pieces, queue = [Piece(records(count), count, True) for count in range(100, 200)], spool.Spool()
    (stored,) = queue.store(Round([NewRecords(Producer(1, 2, 3), iter(pieces))], 0)).records
    assert queue._file
    assert (list(stored.pieces), queue._file, queue._bytes_in_memory) == (pieces, None, 0)


def test_the_spool_leaves_the_rest_of_a_round_once_recording_has_ended():
    pieces = [Piece(bytes([number]) * 8, LARGEST_PIECE, True) for number in range(6)]
    untaken, has_ended = list(pieces), iter([False, True]).__next__
    threads = [NewRecords(Producer(tid, 1, tid), (untaken.pop(0) for _ in range(3))) for tid in (1, 2)]
    stored = spool.Spool().store(Round(threads, 0), has_ended)
    assert untaken == pieces[2:]
    assert [piece for _, own in stored.records for piece in own] == pieces
