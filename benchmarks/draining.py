"""Measures how many events a second the tool reads, counts and writes out."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.loops import check_count, field, loop
from benchmarks.report import Row, Target
from benchmarks.tools import MARKPATCH, WORK, Word, attempt, run

TITLE = "Reading events"
METHOD = """For text, each tool records four million calls of one function, and then writes them to a file: `trace -i`
as two lines a call, and `uftrace replay` as one, or as two with `--no-merge`, which is what is timed. The figure is the
best of three, for the whole command. For the rest, one thread makes 10,500 events in each millisecond, for ten seconds,
with the default buffers. `record` writes to a file, and `stat` times the calls of a function. The figure is
what reached the output, and a run that lost an event counts as 0. That is the rate asked for, not the most."""

_CALLS = 4_000_000
_MILLISECONDS, _EACH = 10_000, 10_500
_OUTPUT, _RECORDING, _UFTRACE = WORK / "events.out", WORK / "events.rec", WORK / "uftrace.data"


def _lines_in(path: Path) -> int:
    return int(run("wc", "-l", path).stdout.split()[0])


def _line_rate(*command: Word) -> float:
    """In millions a second."""
    times = []
    for _ in range(3):
        with open(_OUTPUT, "w") as output:
            began = time.perf_counter()
            run(*command, stdout=output)
            times.append(time.perf_counter() - began)
    lines = _lines_in(_OUTPUT)
    check_count(min(lines, 2 * _CALLS), 2 * _CALLS)
    return lines / min(times) / 1e6


def _our_text(program: Path) -> float:
    run(*MARKPATCH, "record", "-f", "step", "-o", _RECORDING, "--", program, 1, 400, _CALLS // 400, 4_000)
    return _line_rate(*MARKPATCH, "trace", "-i", _RECORDING)


def _uftrace_text(program: Path) -> float:
    run("uftrace", "record", "--no-libcall", "--no-event", "-d", _UFTRACE, "-P", "^step$", program, 1, 1, _CALLS)
    return _line_rate("uftrace", "replay", "--no-pager", "--no-merge", "-d", _UFTRACE)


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
    ours, theirs = attempt(_our_text, function), attempt(_uftrace_text, function)
    _RECORDING.unlink(missing_ok=True)
    yield Row(
        "text written by `trace`",
        ours,
        "million lines/s",
        "`uftrace replay`",
        theirs,
        Target("at least", 2),
        inverted=True,
    )
    for verb in "record", "stat":
        rate = attempt(_sustained, verb, probe, function)
        yield Row(
            f"`{verb}` for ten seconds, none lost", rate, "million events/s", target=Target("at least", 10, False)
        )
