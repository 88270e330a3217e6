"""Which values of --by share a row, and how a row shows them."""

import itertools
import math
from collections import Counter

import pytest
from support.recordings import LONG, MadeUpRecording

import markpatch
from markpatch.probes.fields import Field, FieldType, TypeKind
from markpatch.tracing.events.text import CutString
from markpatch.tracing.statistics import tally


def counts(path, *by):
    return [(row.key, row.count) for row in markpatch.stat(input=path, by=by).rows]


def test_equal_values_share_a_row_whatever_their_types(tmp_path):
    values = {
        "%f": [1.0, -0.0, 0.0, 2.5, math.nan, -math.nan, 2.0**63, 2.0**64],
        "%d": [1, 0, -1],
        "%lu": [2**64 - 1, 2**63],
        "%s": [b"nan", None, b"", b"cut", CutString(b"cut")],
        "": [None],
    }
    with MadeUpRecording(tmp_path / "r") as recording:
        for format, own in values.items():
            entry = recording.marker("tick", format)
            for value in own:
                recording.hit(entry, *[value] * bool(format))
    assert {repr(key): count for (key,), count in counts(recording.path, "arg0")} == {
        "'nan'": 3,
        "1.0": 2,
        "-0.0": 3,
        repr(2.0**63): 2,
        "None": 2,
        "'cut'": 2,
        **dict.fromkeys(["2.5", repr(2.0**64), "-1", str(2**64 - 1), "''"], 1),
    }


def test_a_string_is_decoded_as_python_decodes_it(tmp_path):
    edges = b"\0A\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xef\xf0\xf4\xf5"
    strings = [bytes(three) + end for three in itertools.product(edges, repeat=3) for end in (b"", b"\x80")]
    strings += [b"\xff", b"\\xff", b"\xff" * 1024]
    with MadeUpRecording(tmp_path / "r") as recording:
        entry = recording.marker("tick", "%s")
        for string in strings:
            recording.hit(entry, string)
    assert dict(counts(recording.path, "arg0")) == Counter((it.decode(errors="backslashreplace"),) for it in strings)


def test_a_named_value_has_its_first_label(tmp_path):
    labels = (-1, "NONE"), (1, "ONE"), (1, "UNO"), (2**64 - 2, "HUGE")
    with MadeUpRecording(tmp_path / "r") as recording:
        for name, field_type in ("signed", LONG), ("unsigned", FieldType(TypeKind.UNSIGNED, 8)):
            entry, end = recording.function(name, Field("mode", field_type, path=("mode",), labels=labels))
            for value in -2, -1, 1:
                recording.hit(entry, value, 100), recording.hit(end, 7, 100)
    assert [key for key, _ in counts(recording.path, "name", "mode", "ret", "duration")] == [
        *(("signed", mode, 7, 1) for mode in (-2, "NONE", "ONE")),
        *(("unsigned", mode, 7, 1) for mode in ("HUGE", 2**64 - 1, "ONE")),
    ]


def test_stacks_go_by_their_functions(tmp_path):
    with MadeUpRecording(tmp_path / "r", has_stacks=True) as recording:
        recording.note(modules=[[7, "app", [0, 16, 32], [16, 32, 48], ["main", "serve", "__markpatch1_hit"]]])
        entry = recording.marker("tick")
        for frames in [(7, 17), (7, 1)], [(7, 33), (7, 18), (7, 2)], [(0, 255), (7, 33), (7, 99), (8, 1)], []:
            recording.hit(entry, frames=frames)
    assert counts(recording.path, "stack") == [
        ((("serve", "main"),), 2),
        ((("0xff", "__markpatch1_hit", "0x63", "0x1"),), 1),
        (((),), 1),
    ]


@pytest.mark.parametrize(("limit", "size"), [("MOST_KEYS", 3), ("_MOST_KEY_TEXT", 250)])
def test_a_key_keeps_its_row_after_a_limit(limit, size, tmp_path, monkeypatch):
    monkeypatch.setattr(tally, limit, size)
    with MadeUpRecording(tmp_path / "r") as recording:
        for entry in recording.marker("tick", "%s"), recording.marker("tick", "again %s"):
            for letter in b"abcde":
                recording.hit(entry, bytes([letter]) * 100)
    assert counts(recording.path, "arg0") == [*(((letter * 100,), 2) for letter in "abc"), ((None,), 4)]


def test_an_event_begins_a_span_once_the_other_name_is_traced(tmp_path):
    with MadeUpRecording(tmp_path / "r") as recording:
        recording.hit(begin := recording.marker("job_begin"))
        recording.end_round()
        end = recording.marker("job_end")
        recording.hit(begin), recording.hit(end)
    rows = markpatch.stat(input=recording.path).rows
    assert [(row.name, row.count, row.total_ns) for row in rows] == [("job", 1, 1), ("job_begin", 1, None)]
