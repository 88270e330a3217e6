"""Measures how the time and the memory of `stat -i` grow when a recording has ten times as much of something."""

import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.loops import check_count
from benchmarks.report import Row, grows
from benchmarks.tools import MARKPATCH, PROGRAMS, WORK, Cost, Word, build, cost, run

TITLE = "Ten times the recording"
METHOD = """`record` takes the calls of one function, and `stat -i` times them. For events, one thread makes the calls.
For keys, it makes 100 with each number, and `--by arg0` prints a row for each. The threads are all alive at once, and
make 20,000 calls each. The processes are forked one after another, make 10 calls each, and exit inside another traced
call. So the events grow with the keys, the threads and the processes too. A time is the median of five runs of the
whole command, with Python's start, and the two sizes take turns. Every call must be in the table."""

_RUNS = 5


def _recorded(program: Path, shape: str, count: int, each: int) -> Path:
    """A recording of programs/growing.c, which has lost no call."""
    path = WORK / f"growing_{count}_{each}.rec"
    options = "-f", "step=%d", "-f", "serve", "--threads", 4096  # A child's ring is free only once the tool has looked.
    run(*MARKPATCH, "record", *options, "-o", path, "--", program, shape, count, each)
    table = json.loads(run(*MARKPATCH, "stat", "--json", "-i", path).stdout)["rows"]
    check_count(sum(row["count"] for row in table), count * each)
    return path


def _seconds(*command: Word) -> float:
    began = time.perf_counter()
    run(*command)
    return time.perf_counter() - began


def _costs(recordings: list[Path], *options: Word) -> Iterator[Cost]:
    """What it takes to read each recording. They are removed afterwards."""
    commands = [(*MARKPATCH, "stat", *options, "-i", path) for path in recordings]
    turns = [[_seconds(*command) for command in commands] for _ in range(_RUNS)]
    for path, command, times in zip(recordings, commands, zip(*turns, strict=True), strict=True):
        megabytes = cost(*command, tries=1).megabytes
        path.unlink()
        yield Cost(statistics.median(times), megabytes)


def _compared(what: str, count: int, recordings: list[Path], *options: Word) -> Iterator[Row]:
    few, many = _costs(recordings, *options)
    measure, peer = f"`stat -i`, {10 * count:,} {what}", f"{count:,}"
    yield Row(measure, many.seconds, "s", peer, few.seconds, grows(10), inverted=True)
    yield Row(f"{measure}, private memory", many.megabytes, "MB", peer, few.megabytes, grows(10), inverted=True)


def rows() -> Iterator[Row]:
    program = build("growing", PROGRAMS / "growing.c")

    def both(shape: str, count: int, each: int) -> list[Path]:
        return [_recorded(program, shape, size, each) for size in (count, 10 * count)]

    yield from _compared("events", 4_000_000, [_recorded(program, "keys", 1, n) for n in (2_000_000, 20_000_000)])
    yield from _compared("keys", 2_000, both("keys", 2_000, 100), "--by", "arg0")
    yield from _compared("threads", 25, both("threads", 25, 20_000))
    yield from _compared("processes", 3_000, both("processes", 3_000, 10))
