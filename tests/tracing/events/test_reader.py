"""The reader of events, and the pairing of their spans, on made-up records."""

import random

import pytest
from support.recordings import MadeUpRecording
from support.tracing import GivenEventTypes

import markpatch
from markpatch.tracing.events import spans
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.event_types import FOR_EVER, GAP, HEADER, EventType
from markpatch.tracing.events.reader import EventReader
from markpatch.tracing.events.rounds import NewRecords, Piece, Producer, Round


def records(times):
    return b"".join(HEADER.pack(HEADER.size + 8, 0, time) + time.to_bytes(8, "little") for time in times)


def pieces(data, size):
    """Cut the bytes of a ring as the rings' source does, with no regard for where a record ends."""
    for start in range(0, len(data), size):
        yield Piece(data[start : start + size + 24], min(size, len(data) - start), start > 0)


def new_reader():
    return EventReader(GivenEventTypes({0: EventType.of_marker("tick", "%ld")}))


def values(reader, round):
    return [event.args[0] for batch in reader.read(round) for event in batch.events()]


@pytest.mark.parametrize("piece_size", [8, 40, 4096, 1 << 20])
def test_threads_are_merged_up_to_the_horizon_wherever_pieces_are_cut(piece_size):
    threads = [NewRecords(Producer(n, 1, n), pieces(records(range(n, 3000, 3)), piece_size)) for n in range(3)]
    reader = new_reader()
    assert values(reader, Round(threads, 1999)) == list(range(2000))
    assert (values(reader, Round([], FOR_EVER)), reader.has_found_damage) == (list(range(2000, 3000)), False)


def test_a_piece_stays_in_its_ring_until_it_is_needed():
    unread, reader = pieces(records(range(1000)), 240), new_reader()
    reader.add(Round([NewRecords(Producer(1, 1, 1), unread)], FOR_EVER))
    assert (len(reader.next_batch()), len(list(unread))) == (10, 98)


def test_after_damage_the_reader_waits_for_a_piece_that_starts_with_a_record():
    damaged = records([1, 2]) + b"\xff" * 24 + records(range(3, 20))
    producer, reader = Producer(1, 1, 1), new_reader()
    both = [NewRecords(producer, pieces(damaged, 96)), NewRecords(producer, pieces(records([30, 31]), 96))]
    assert (values(reader, Round(both, FOR_EVER)), reader.has_found_damage) == ([1, 2, 30, 31], True)


@pytest.mark.parametrize("most_open", [50, 5000])
def test_pairing_agrees_with_a_plain_list(most_open, monkeypatch):
    """Spans of several threads end out of order and pile up, so the table is compacted and gives up the oldest."""
    monkeypatch.setattr(spans, "MOST_SPANS_AT_ONCE", most_open)
    chance, events, expected, open_spans, begun = random.Random(0), [], [], [], 0
    for time in range(12_000):
        tid, stem, begins = chance.randrange(4), chance.choice("ab"), chance.random() < 0.51
        events.append(Event(time, 1, tid, f"{stem}_{'begin' if begins else 'end'}", "", ()))
        if begins:
            begun += 1
            expected.append((begun, [open_spans.pop(0)[0]] if len(open_spans) == most_open else ()))
            open_spans.append((begun, tid, stem))
        elif ended := next((span for span in reversed(open_spans) if span[1:] == (tid, stem)), None):
            open_spans.remove(ended)
            expected.append((ended[0], ()))
        else:
            expected.append((0, ()))
    pairer = spans.SpanPairer(lambda: ["a_begin", "a_end", "b_begin", "b_end"])
    assert list(pairer.pair(GivenEventTypes({}).batch_of(events))) == expected
    assert pairer.forgotten == sum(bool(given_up) for _, given_up in expected)


def test_a_gap_gives_up_the_spans_whose_frames_it_has(tmp_path):
    """A marker's frame counts as 0. Calls begin and end at any depth, as they do with fibers."""
    chance, open_spans, expected = random.Random(0), {}, []
    with MadeUpRecording(tmp_path / "r") as recording:
        entry, end = recording.function("call")
        begin, _ = recording.marker("job_begin"), recording.marker("job_end")
        for number in range(1, 3000):
            frame = chance.choice([0, *range(1, 60)])
            if frame and frame in open_spans.values():
                recording.hit(end, 0, frame)
                open_spans = {span: own for span, own in open_spans.items() if own != frame}
            recording.hit(entry, frame) if frame else recording.hit(begin)
            open_spans[number] = frame
            if number % 5 == 0:
                lowest = chance.randrange(60)
                recording.hit(GAP, lowest, highest := lowest + chance.randrange(4), GAP)
                lost = [span for span, own in reversed(open_spans.items()) if lowest <= own <= highest]
                open_spans = {span: own for span, own in open_spans.items() if span not in lost}
                expected += [lost] * bool(lost)
    with markpatch.trace(input=recording.path) as trace:
        trace.keeps_gaps, pairer = True, spans.SpanPairer(trace.recorded_names)
        assert [lost for batch in trace.packed_batches() for _, lost in pairer.pair(batch) if lost] == expected
