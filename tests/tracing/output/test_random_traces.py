"""What the drain writes and selects, compared with plain models in Python on seeded random traces."""

import io
import json
import os
import random
import sys

import pytest
from support import trace_models as models
from support.random_traces import NAMES, random_batches, random_condition, random_real
from support.tools import ROOT, build, check
from support.tracing import WRITERS, GivenEventTypes

from markpatch.resources import c_files
from markpatch.tracing.events import spans
from markpatch.tracing.events.durations import duration_text
from markpatch.tracing.events.entry_values import EntryValues
from markpatch.tracing.events.event import Event
from markpatch.tracing.filter.parser import parse_where
from markpatch.tracing.filter.selection import Selection
from markpatch.tracing.output.tree import TreeWriter

SEEDS = range(24)


def lines_of(make_writer, batches):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="utf-8")
    writer = make_writer(stream)
    for batch in batches:
        writer.write(batch)
    writer.close(0)
    *lines, rest = stream.buffer.getvalue().decode().split("\n")
    assert rest == ""
    return lines


def events_of(batches):
    return [event for batch in batches for event in batch.events()]


def made_of(events):
    return [GivenEventTypes({}).batch_of(events)]


def test_text_and_json_show_what_the_api_gives():
    for seed in SEEDS:
        has_stacks, entry_values = seed % 2 == 1, EntryValues(lambda: NAMES)
        batches = list(map(entry_values.added_to, random_batches(random.Random(seed), 200, has_stacks)))
        events = events_of(batches)
        text, lines = (lines_of(lambda to: WRITERS[kind](to, has_stacks), batches) for kind in ("text", "json"))  # noqa: B023
        assert text == [line for event in events for line in models.text_lines(event)], seed
        assert lines == [models.json_line(event, has_stacks) for event in events], seed


def test_a_return_has_its_own_values_and_then_those_of_its_entry():
    joined = 0
    for seed in SEEDS:
        batches, entries = random_batches(random.Random(seed), 200, seed % 2 == 1, has_gaps=True), {}
        results = events_of(map(EntryValues(lambda: NAMES).added_to, batches))
        for (event, _, _, span, _), result in zip(models.paired(batches, NAMES), results, strict=True):
            first = entries.setdefault(span, event) if span else event
            fields = event.fields | {name: value for name, value in first.fields.items() if name not in event.fields}
            assert repr((result[:], result.stack, result.fields)) == repr((event[:], event.stack, fields)), seed
            joined += len(fields) > len(event.fields)
    assert joined > 100


def test_the_tree_is_that_of_the_model(monkeypatch):
    for seed in SEEDS:
        monkeypatch.setattr(spans, "MOST_SPANS_AT_ONCE", 1000 if seed % 4 else 6)
        has_stacks, is_in_order = seed % 3 == 0, seed % 2 == 0
        batches = random_batches(random.Random(seed), 400, has_stacks, has_gaps=True)
        if not is_in_order:
            batches = list(map(Selection(parse_where("duration != 1 or name == tick"), lambda: NAMES).keep, batches))
        lines = lines_of(lambda to: TreeWriter(to, has_stacks, lambda: NAMES, is_in_order), batches)  # noqa: B023
        assert lines == models.ModelTree(batches, NAMES, has_stacks).lines, seed


def test_where_keeps_what_the_model_does():
    partial = 0
    for seed in SEEDS:
        chance = random.Random(seed)
        batches = random_batches(chance, 120, has_stacks=True, has_gaps=True)
        ended_ns = events_of(batches)[-1].time_ns + 1000
        for text in (random_condition(chance) for _ in range(15)):
            selection = Selection(parse_where(text), lambda: NAMES)
            kept = events_of([*map(selection.keep, batches), selection.unfinished(batches[0].event_types, ended_ns)])
            assert repr(kept) == repr(list(models.selected(parse_where(text), batches, NAMES, ended_ns))), (seed, text)
            partial += 0 < len(kept) < 100
    assert partial > 100


def test_a_double_has_the_digits_that_python_gives():
    chance = random.Random(1)
    edges = [base**power for base, most in ((2.0, 1023), (10.0, 308)) for power in range(-most - 15, most + 1)]
    halves = [chance.randrange(-(2**20), 2**20) / 2 ** chance.randrange(24) for _ in range(3000)]
    nines = [(10**digits - 0.5) / 10**point for digits in range(1, 16) for point in range(18)] * 8
    values = [*edges, *halves, *nines, *(random_real(chance) for _ in range(6000))]
    events = [Event(0, 1, 1, "m", f"%.{chance.randrange(21)}{chance.choice('fg')}", (value,)) for value in values]
    for event, line in zip(events, lines_of(WRITERS["json"], made_of(events)), strict=True):
        record = json.loads(line, parse_float=str)
        assert record["args"] == [repr(event.args[0])]
        assert record["text"].replace("-nan", "nan") == event.format % event.args


def test_the_tree_rounds_durations_as_stat_does():
    halves = [(10 * digits + 5) * 10**zeros for digits in range(100, 1000, 7) for zeros in range(9)]
    limits = [9995 * 10**zeros + offset for zeros in range(11) for offset in (-1, 0, 1)]
    durations = [*range(0, 1100, 9), *halves, *limits, 2**63]
    events = [Event(time, 1, 1, name, "", ()) for ns in durations for time, name in ((0, "a_begin"), (ns, "a_end"))]
    batches = [*map(GivenEventTypes({}).batch_of, zip(events[::2], events[1::2], strict=True))]
    lines = lines_of(lambda to: TreeWriter(to, False, lambda: ["a_begin", "a_end"]), batches)
    assert [line.split()[0] for line in lines] == list(map(duration_text, durations))


@pytest.mark.parametrize("kind", ["text", "json"])
def test_the_longest_lines_are_whole(kind):
    """Each is larger than the chunks in which lines are written, and a number is cut at the limit of a text."""
    args = (b"\x01" * 1024, -(2**63))
    events = [Event(0, 1, 1, "m", "%1$s" * 63 + "x" * extra + "%2$ld", args) for extra in range(1000, 1030, 3)]
    expected = [models.json_line(it, False) if kind == "json" else models.text_lines(it)[0] for it in events]
    assert lines_of(WRITERS[kind], made_of(events)) == expected
    assert events[-2].text == (args[0].decode() * 63 + "x" * 1024)
    assert events[5].text.endswith("x-92233720")


@pytest.mark.parametrize("kind", ["text", "json"])
def test_a_text_of_numbers_is_cut_at_the_same_limit(kind):
    """It needs no escapes, and so is written straight to the output."""
    formats = ["%1$4096d" * 15 + "x" * extra + "%1$d" for extra in range(4084, 4098)]
    lines = lines_of(WRITERS[kind], made_of([Event(0, 1, 1, "m", format, (-123456789,)) for format in formats]))
    texts = [json.loads(line)["text"] if kind == "json" else line.partition(": ")[2] for line in lines]
    assert texts == [(format.replace("1$", "") % (16 * (-123456789,)))[:65536] for format in formats]


def test_damaged_events_under_the_sanitizers(tmp_path):
    """`make fuzz` does the same with more seeds."""
    flags = "-O1", "-g", "-shared", "-fPIC", "-fno-strict-aliasing", "-fsanitize=address,undefined"
    library = build(tmp_path / "drain.so", *c_files("drain"), *flags, "-fno-sanitize-recover", whole_header=True)
    preloaded = check("gcc", "-print-file-name=libasan.so").strip()
    settings = {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = sys.executable, "-m", "fuzzing.sanitized_drain", library, 0, 60
    assert check(*command, cwd=ROOT / "tests", env=os.environ | settings) == "done\n"
