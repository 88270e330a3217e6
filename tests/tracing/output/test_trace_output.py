"""The three ways to write events."""

import io
import json
import math
import os
import random
import tracemalloc

import pytest
from support.schemas import validated
from support.tracing import WRITERS, GivenEventTypes, slices

from markpatch.tracing.events.event import Event
from markpatch.tracing.output import timeline as timelines
from markpatch.tracing.output.lines import TextWriter
from markpatch.tracing.output.timeline import TimelineWriter

AWKWARD = Event(
    1_500_000_042, 7, 8, 'odd"\x1b\udc80', "%s %s %f %f %g %lu\n",
    (b'\x1b[2J"\\\xff\xc2\x9b\xe2\x80\xae\xc3\xa9', None, math.nan, -math.inf, 0.25, 2**64 - 1),
)  # fmt: skip


batch_of = GivenEventTypes({}).batch_of


def written(kind, *batches, dropped=0):
    stream = io.StringIO()
    writer = WRITERS[kind](stream)
    for batch in batches:
        writer.write(batch_of(batch))
    writer.close(dropped)
    return stream.getvalue()


def hits(markers, tid=1):
    return [Event(1000 * time, 1, tid, marker, "%d", (time,)) for time, marker in enumerate(markers.split())]


def timeline(*batches):
    return json.loads(written("perfetto", *batches), parse_constant=pytest.fail)["traceEvents"]


def test_text_is_a_line_an_event_without_control_characters():
    assert written("text", hits("tick"), [], [AWKWARD]).split("\n") == [
        "0.000000000 1/1 tick: 0",
        r'1.500000042 7/8 odd"\x1b\udc80: \x1b[2J"\\xff\x9b\u202eé (null) nan -inf 0.25 18446744073709551615\n',
        "",
    ]


def test_text_fits_the_encoding_of_the_stream():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    TextWriter(stream).write(batch_of([AWKWARD]))
    assert rb"\xe9 (null)" in stream.buffer.getvalue()


def test_json_lines_follow_the_schema():
    plain, odd = written("json", hits("tick"), [], [AWKWARD]).splitlines()
    expected = {"schema": 1, "time_ns": 0, "pid": 1, "tid": 1, "marker": "tick", "args": [0], "text": "0"}
    assert validated("trace", plain) == expected
    assert odd.isascii() and odd.isprintable()
    event = validated("trace", odd)
    assert event["args"] == ['\x1b[2J"\\\\xff\x9b\u202e\xe9', None, "nan", "-inf", 0.25, 2**64 - 1]
    assert event["text"] == AWKWARD.text


@pytest.mark.parametrize("kind", ["text", "json", "perfetto"])
def test_a_write_is_flushed(kind, tmp_path):
    with open(tmp_path / "out", "w") as stream:
        WRITERS[kind](stream).write(batch_of(hits("tick")))
        assert "tick" in (tmp_path / "out").read_text()


@pytest.mark.parametrize("batches", [[], [[]], [[], [AWKWARD], []]])
def test_a_timeline_has_metadata(batches):
    document = json.loads(written("perfetto", *batches, dropped=3), parse_constant=pytest.fail)
    assert document["metadata"] == {"schema": 1, "dropped": 3}


def test_a_timeline_has_tracks_and_arguments():
    records = timeline(hits("a_begin tick a_end"), [Event(1234567, 1, 2, "tock", "%s", (b"x",))])
    assert [(r["tid"], r["ph"], r["name"], r.get("ts"), r["args"]) for r in records] == [
        (1, "M", "thread_name", None, {"name": "main 1"}),
        (1, "B", "a", 0, {"text": "0", "args": [0]}),
        (1, "i", "tick", 1, {"text": "1", "args": [1]}),
        (1, "E", "a", 2, {"end_text": "2", "end_args": [2]}),
        (2, "M", "thread_name", None, {"name": "thread 2"}),
        (2, "i", "tock", 1234.567, {"text": "x", "args": ["x"]}),
    ]


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        ("a_begin b_begin b_end a_end", [("a", 0, 3), ("b", 1, 2)]),
        ("a_begin a_begin a_end a_end", [("a", 0, 3), ("a", 1, 2)]),
        ("a_begin b_begin a_end b_end", [("a", 0, 2), ("b", 1, 2), ("b", 2, 3)]),
        ("a_begin b_end a_end a_end", [("a", 0, 2)]),
        ("a_begin tick", [("a", 0, 1)]),
        ("_begin begin _end end", []),
    ],
)
def test_pairs_become_slices(markers, expected):
    assert slices(timeline(*([event] for event in hits(markers)))) == expected


def test_every_span_is_a_slice_if_both_its_names_are_traced():
    names = ["db:query__start", "db:query__done", "f:entry", "f:return", "io_start", "io_end", "lone_start"]
    stream = io.StringIO()
    writer = TimelineWriter(stream, traced_names=lambda: list(names))
    writer.write(batch_of(hits(" ".join(names))))
    writer.close(0)
    assert slices(json.loads(stream.getvalue())["traceEvents"]) == [("db:query", 0, 1), ("f", 2, 3), ("io", 4, 5)]


def test_a_timeline_gives_a_large_unsigned_value_as_text():
    (_, record) = timeline([Event(1, 1, 1, "m", "%lu %lu %ld", (2**63, 2**63 - 1, -(2**63)))])
    assert record["args"]["args"] == [str(2**63), 2**63 - 1, -(2**63)]


def test_slices_nest_and_no_event_is_lost(monkeypatch):
    monkeypatch.setattr(timelines, "DEEPEST", 5)
    monkeypatch.setattr(timelines, "MOST_THREADS", 4)
    rng = random.Random(0)
    markers = ["a_begin", "b_begin", "c_begin", "a_end", "b_end", "tick"]
    events = [Event(n, 1, n // 90 + rng.randrange(3), rng.choice(markers), "%d", (n,)) for n in range(3000)]
    records = timeline(events)
    assert all(start <= end for _, start, end in slices(records))
    assert [n for r in records for n in r["args"].get("args", r["args"].get("end_args", []))] == list(range(3000))


@pytest.mark.parametrize("threads", [1, 10**9])
def test_a_timeline_does_not_grow(threads, monkeypatch):
    monkeypatch.setattr(timelines, "MOST_THREADS", 32)
    with open(os.devnull, "w") as stream:
        writer = TimelineWriter(stream)
        tracemalloc.start()
        try:
            for start in range(0, 10_000, 100):
                writer.write(
                    batch_of(Event(n, 1, n % threads, "leak_begin", "", ()) for n in range(start, start + 100))
                )
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 80_000
