"""stat: counts, durations, keys and bounds."""

import itertools
import math
import os
import pty
import random
import subprocess
import sys

import pytest
from support.processes import Target
from support.schemas import validated
from support.tools import cli
from support.tracing import GivenEventTypes, program

import markpatch
from markpatch.api.stat import start_stat
from markpatch.tracing.events import spans
from markpatch.tracing.events.event import Event
from markpatch.tracing.events.fields import field_named
from markpatch.tracing.recording import spool
from markpatch.tracing.statistics import tally as statistics
from markpatch.tracing.statistics.tally import Tally

# It times each nap itself, from outside and from inside the span.
NAPS = """static long now(void) {
    struct timespec it;
    clock_gettime(CLOCK_MONOTONIC, &it);
    return it.tv_sec * 1000000000 + it.tv_nsec;
}
static long inner;
__attribute__((noipa)) void nap(int ms) { inner = now(); usleep(1000 * ms); inner = now() - inner; }
int main(void) {
    for (int n = 0; n < 100; n++) {
        long outer = now();
        nap(n < 60 ? 2 : n < 98 ? 5 : 40);
        printf("%ld %ld\\n", inner, now() - outer);
    }
}"""
SPANS = """int main(void) {
    MARK(job_end, "%d", 0);
    for (int n = 0; n < 6; n++) {
        MARK(job_begin, "%s", n % 3 ? "small" : "large");
        MARK(tick, "%d", n % 2);
        STAP_PROBE1(app, io__start, n); usleep(n % 3 ? 0 : 20000);
        STAP_PROBE(app, io__done); getppid();
        MARK(lone_start, "");
        MARK(job_end, "%d", 200);
    }
    MARK(job_begin, "%s", "last");
    return 3;
}"""


def tally_of(events, *by):
    tally = Tally(list(map(field_named, by)), lambda: ["a_begin", "a_end", "tick"])
    tally.add(GivenEventTypes({}).batch_of(Event(time, 1, 1, name, "%d", (value,)) for time, name, value in events))
    tally.finish()
    return tally


def test_durations_and_percentiles_agree_with_known_sleeps(tmp_path, capfd):
    (row,) = markpatch.stat(functions=["nap"], command=[program(tmp_path, NAPS)]).rows
    inner, outer = (
        sorted(map(int, column)) for column in zip(*map(str.split, capfd.readouterr().out.splitlines()), strict=True)
    )
    assert row.count == 100 and sum(inner) <= row.total_ns <= sum(outer)
    for found, rank, slept in (row.min_ns, 0, 2), (row.p50_ns, 49, 2), (row.p99_ns, 98, 40), (row.max_ns, 99, 40):
        assert 0.98 * slept * 1e6 <= 0.98 * inner[rank] <= found <= 1.02 * outer[rank]


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_are_within_two_percent(seed):
    chance = random.Random(seed)
    durations = sorted(int(chance.lognormvariate(4 * seed, 2)) for _ in range(1001))
    times = itertools.pairwise(itertools.accumulate(durations, initial=0))
    (row,) = tally_of(event for start, end in times for event in ((start, "a_begin", 0), (end, "a_end", 0))).rows(None)
    assert (row.total_ns, row.min_ns, row.max_ns) == (sum(durations), durations[0], durations[-1])
    for found, percent in (row.p50_ns, 50), (row.p99_ns, 99):
        assert found == pytest.approx(durations[math.ceil(1001 * percent / 100) - 1], rel=0.02)
    assert [sum(low <= it < high for it in durations) for low, high, _ in row.histogram] == [
        it.spans for it in row.histogram
    ]


def test_rows_are_spans_or_lone_events(tmp_path):
    path, out = program(tmp_path, SPANS), tmp_path / "out"
    result = cli("stat", "-e", "*", "app:io*", "--json", "--hist", "-o", out, "--", path)
    assert (result.status, "no beginning in the trace are not counted: 1" in result.err) == (3, True)
    rows = {row["name"]: row for row in validated("stat", out.read_text())["rows"]}
    counts = [(name, row["count"], row["unfinished"], row["total_ns"] is None) for name, row in rows.items()]
    assert counts == [("job", 6, 1, False), ("app:io", 6, 0, False), ("lone_start", 6, 0, True), ("tick", 6, 0, True)]
    by = markpatch.stat("job_*", "tick", by=["arg0", "ret"], top=4, command=[path])
    assert [(row.key, row.count) for row in by.rows] == [
        (("large", 200), 2),
        (("small", 200), 4),
        ((0, None), 3),
        ((1, None), 3),
    ]
    assert by.omitted == 1
    cli("stat", "-e", "job_*", "--by", "arg0", "--top", "1", "--hist", "-o", out, "--", path)
    heading, row, *bars, rest = out.read_text().splitlines()
    assert heading.split() == ["count", "total", "min", "median", "p99", "max", "unfinished", "self", "name", "arg0"]
    assert (row.split()[0], row.split()[-2:], "####" in "".join(bars), rest) == (
        "2",
        ["job", "large"],
        True,
        "and 2 more rows",
    )


def test_too_many_keys_are_folded_and_counts_stay_exact(monkeypatch):
    monkeypatch.setattr(statistics, "MOST_KEYS", 10)
    tally = tally_of([(n, "tick", n % 1000) for n in range(3000)], "arg0")
    *kept, folded = tally.rows(None)
    assert ([row.count for row in kept], folded.count, folded.is_folded, tally.folded) == ([3] * 10, 2970, True, 2970)


def test_spans_that_never_end_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(spans, "MOST_SPANS_AT_ONCE", 100)
    tally = tally_of([*((n, "a_begin", 0) for n in range(1000)), (1001, "a_end", 0)])
    (row,) = tally.rows(None)
    assert (row.count, row.total_ns, row.unfinished, tally.forgotten >= 900) == (1, 2, 999, True)


def test_what_python_has_no_time_for_waits_outside_the_ring(tmp_path, monkeypatch):
    """Each burst nearly fills the ring, and only one small batch is taken between two."""
    monkeypatch.setattr(spool, "_IN_MEMORY", 1 << 20)
    text = 'int main(void) { ANSWER(for (int hit = 0; hit < 40000; hit++) MARK(tick, "%d", hit % 2)) }'
    with Target(program(tmp_path, text), user=None) as target:
        summary = start_stat(["tick"], ["arg0"], None, {"pid": target.pid, "buffer_size": 1 << 20})
        with summary.trace as trace:
            for _ in range(10):
                target.ask()
                summary.add(next(trace.packed_batches()))
            trace.stop()
            for events in trace.packed_batches():
                summary.add(events)
    found = summary.finish()
    assert ([row.count for row in found.rows], found.dropped) == ([200000, 200000], 0)


def test_the_table_refreshes_on_a_terminal(tmp_path):
    path = program(tmp_path, 'int main(void) { MARK(tick, ""); getchar(); MARK(tick, ""); }')
    ours, theirs = pty.openpty()
    command, shown = [sys.executable, "-m", "markpatch", "stat", "-e", "tick", "--", path], b""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as tool:
        while b"tick" not in shown:
            shown += os.read(ours, 4096)
        tool.stdin.close()
        while shown.rpartition(b"\x1b[J")[2].split()[9:10] != [b"2"]:
            shown += os.read(ours, 4096)
    assert (shown.split()[9], b"\x1b[2A\x1b[J" in shown) == (b"1", True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--by agr0", "no field 'agr0' (did you mean 'arg0'?)"),
        ("--top 0", "at least 1"),
        ("-i x", "takes the place of --pid and of a command"),
    ],
)
def test_bad_options_start_nothing(words, message, tmp_path):
    result = cli("stat", "-e", "x", *words.split(), "--", "touch", tmp_path / "ran")
    assert (result.status, message in result.err, (tmp_path / "ran").exists()) == (2, True, False)
