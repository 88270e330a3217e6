"""Measures how many events a second the tool reads, counts and writes out."""

import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.loops import check_count, field, loop
from benchmarks.report import Figure, Row, Target
from benchmarks.tools import MARKPATCH, WORK, CannotRun, Word, attempt, run

TITLE = "Reading events"
METHOD = """Under `trace`, one thread makes two million events in a loop with no pause, with the default buffers. They
go to a new file. The time is that of the whole command, which starts the program, and a run that lacks a line fails.
A marker has two integers, and `--where` keeps all its events by a glob, which the tool must test. The tree is of one
million calls of a function, beside the text of the same calls. `uftrace replay --no-merge` writes two lines for each of
those calls, from a recording that is made beforehand and not timed. `trace -i` does the same for four million calls,
beside uftrace on as many. Each figure is the median of seven runs, all taken by turns. For the rest, one thread makes
10,500 events in each millisecond, for ten seconds, with the default buffers. `record` writes to a file, and `stat`
times the calls of a function. The figure is what reached the output, and a run that lost an event counts as 0. That is
the rate asked for, not the most."""

_EVENTS, _RECORDED_EVENTS, _TURNS = 2_000_000, 8_000_000, 7
_MILLISECONDS, _EACH = 10_000, 10_500
_OUTPUT, _RECORDING = WORK / "events.out", WORK / "events.rec"

_Measure = Callable[[], float]  # gives millions of events a second


def _lines_in(path: Path) -> int:
    return int(run("wc", "-l", path).stdout.split()[0])


def _our_rate(events: int, lines: int, *words: Word) -> float:
    _OUTPUT.unlink(missing_ok=True)
    began = time.perf_counter()
    run(*MARKPATCH, "trace", "-o", _OUTPUT, *words)
    seconds = time.perf_counter() - began
    check_count(_lines_in(_OUTPUT), lines)
    return events / seconds / 1e6


def _uftrace_rate(program: Path, events: int) -> float:
    directory = _uftrace_recording(program, events)
    _OUTPUT.unlink(missing_ok=True)
    with open(_OUTPUT, "x") as output:
        began = time.perf_counter()
        run("uftrace", "replay", "--no-pager", "--no-merge", "-d", directory, stdout=output)
        seconds = time.perf_counter() - began
    check_count(_lines_in(_OUTPUT) - 1, events)  # The first line is a heading.
    return events / seconds / 1e6


@functools.cache
def _uftrace_recording(program: Path, events: int) -> Path:
    directory = WORK / f"uftrace-{events}.data"
    run("uftrace", "record", "--no-libcall", "--no-event", "-d", directory, "-P", "^step$", program, 1, 1, events // 2)
    return directory


def _medians_by_turns(*measures: _Measure) -> list[Figure]:
    """Return the median of each measure, or else why one of its runs has no figure."""
    turns = [[attempt(measure) for measure in measures] for _ in range(_TURNS)]
    medians: list[Figure] = []
    for figures in zip(*turns, strict=True):
        failures = [figure for figure in figures if isinstance(figure, CannotRun)]
        medians.append(failures[0] if failures else statistics.median(figures))
    return medians


def _live_rows(marker: Path, function: Path) -> Iterator[Row]:
    hits = "-e", "step", "--", marker, 1, 1, _EVENTS
    calls = "-f", "step", "--", function, 1, 1, _EVENTS // 2
    text, uftrace, as_json, selected, text_of_calls, tree = _medians_by_turns(
        lambda: _our_rate(_EVENTS, _EVENTS, *hits),
        lambda: _uftrace_rate(function, _EVENTS),
        lambda: _our_rate(_EVENTS, _EVENTS, "--json", *hits),
        lambda: _our_rate(_EVENTS, _EVENTS, "--where", "arg0 ~ '[0-9]*'", *hits),
        lambda: _our_rate(_EVENTS, _EVENTS, *calls),
        lambda: _our_rate(_EVENTS, _EVENTS // 2, "--tree", *calls),
    )
    unit, measure = "million lines/s", "`trace` of two million events, start to end"
    yield Row(measure, text, unit, "`uftrace replay`", uftrace, Target("at least", 2), inverted=True)
    yield Row("the same with `--json`", as_json, unit, "text", text, Target("at least", 0.5), inverted=True)
    yield Row("the same with `--where`", selected, unit, "text", text, inverted=True)
    yield Row("`trace --tree` of two million events", tree, "million events/s", "text", text_of_calls, inverted=True)


def _replay_row(function: Path) -> Row:
    run(*MARKPATCH, "record", "-f", "step", "-o", _RECORDING, "--", function, 1, 400, _RECORDED_EVENTS // 800, 4_000)
    ours, theirs = _medians_by_turns(
        lambda: _our_rate(_RECORDED_EVENTS, _RECORDED_EVENTS, "-i", _RECORDING),
        lambda: _uftrace_rate(function, _RECORDED_EVENTS),
    )
    _RECORDING.unlink()
    measure = "text written by `trace -i`"
    return Row(measure, ours, "million lines/s", "`uftrace replay`", theirs, Target("at least", 2), inverted=True)


def _counted(*words: Word) -> int:
    return sum(row["count"] for row in json.loads(run(*MARKPATCH, "stat", "--json", *words).stdout)["rows"])


def _sustained(verb: str, probe: Path, function: Path) -> float:
    """In millions a second."""
    source: tuple[Word, ...] = "-e", "bench:step", "--", probe, 1, _MILLISECONDS, _EACH, -1000
    if verb == "stat":
        source = "--json", "-f", "step", "--", function, 1, _MILLISECONDS, _EACH // 2, -1000
    _OUTPUT.unlink(missing_ok=True)
    done = run(*MARKPATCH, verb, "-o", _OUTPUT, *source)
    if verb == "stat":
        arrived = 2 * sum(row["count"] for row in json.loads(_OUTPUT.read_text())["rows"])
    else:
        arrived = _counted("-i", _OUTPUT)
    _OUTPUT.unlink()
    is_whole = arrived == _MILLISECONDS * _EACH
    return is_whole * arrived / field(done.stdout, "seconds") / 1e6


def rows() -> Iterator[Row]:
    probe, function = loop("hit_sdt", "-DSITE_SDT"), loop("hit_function", "-DSITE_FUNCTION")
    yield from _live_rows(loop("hit_marker", "-DSITE_MARK"), function)
    yield _replay_row(function)
    for verb in "record", "stat":
        rate = attempt(_sustained, verb, probe, function)
        yield Row(
            f"`{verb}` for ten seconds, none lost", rate, "million events/s", target=Target("at least", 10, False)
        )
