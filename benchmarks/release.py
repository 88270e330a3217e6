"""Compares this checkout with the last release, on the same commands, to show what a change has cost or gained."""

import functools
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.inputs import many_markers, many_probes
from benchmarks.loops import BATCHES, field, loop
from benchmarks.report import Row, Target, faster
from benchmarks.tools import ROOT, WORK, CannotRun, Word, run
from benchmarks.versions import RELEASE, command_of, release_directory

TITLE = "Against the last release"
METHOD = f"""Release {RELEASE} is taken from the git history. It and this checkout run the same command by turns, once
to compile their C and then five times, and the figure is the median. A hit is timed as for `recording`, and 15 times.
The other figures are wall times of whole commands. Each version reads its own recording of a million calls of one
function."""

_TURNS, _TURNS_FOR_A_HIT = 5, 15
_HIT_ROUNDS, _PAUSE = 10_000, 2_000
_OUTPUT = WORK / "release.out"

Measure = Callable[[Path], float]  # takes the directory that holds a version's package


def _markpatch(version: Path, *words: Word, stdout: int = subprocess.PIPE) -> subprocess.CompletedProcess[str]:
    return run(*command_of(version), *words, stdout=stdout)


def _hit(program: Path, *probes: Word) -> Measure:
    """The nanoseconds that recording one hit takes."""

    def measure(version: Path) -> float:
        done = _markpatch(version, "record", "-o", _OUTPUT, *probes, "--", program, 1, BATCHES, _HIT_ROUNDS, _PAUSE)
        if "dropped" in done.stderr:
            raise CannotRun("markpatch record lost events")
        return field(done.stdout, "mean")

    return measure


def _command(*words: Word) -> Measure:
    """The seconds that a command takes."""

    def measure(version: Path) -> float:
        began = time.perf_counter()
        _markpatch(version, *words, stdout=subprocess.DEVNULL)
        return time.perf_counter() - began

    return measure


@functools.cache
def _recording(version: Path, program: Path) -> Path:
    path = WORK / f"{version.name}.rec"
    _markpatch(version, "record", "-f", "step", "-o", path, "--", program, 1, 100, 10_000, 4_000)
    return path


def _replay(program: Path, *words: Word) -> Measure:
    """The seconds that a command takes to read a recording which the same version has made."""

    def measure(version: Path) -> float:
        return _command(*words, "-i", _recording(version, program))(version)

    return measure


def _compared(name: str, unit: str, measure: Measure, target: Target | None = None) -> Row:
    count = _TURNS_FOR_A_HIT if unit == "ns" else _TURNS
    try:
        turns = [(measure(ROOT), measure(release_directory())) for _ in range(1 + count)]
    except CannotRun as reason:
        return Row(name, reason, unit)
    ours, theirs = (statistics.median(figures) for figures in zip(*turns[1:], strict=True))
    return Row(name, ours, unit, RELEASE, theirs, target)


def rows() -> Iterator[Row]:
    usdt, text = loop("hit_sdt", "-DSITE_SDT"), loop("hit_sdt_text", "-DSITE_SDT_TEXT")
    function, marker = loop("hit_function", "-DSITE_FUNCTION"), loop("hit_traced", "-DSITE_MARK")
    yield _compared("a recorded USDT hit", "ns", _hit(usdt, "-e", "bench:step"), faster(1.43))  # 0.7 of its time
    failing = "-e", "bench:step", "--where", "arg1 == 2"
    yield _compared("a USDT hit that fails `--where`", "ns", _hit(usdt, *failing))
    yield _compared("a recorded USDT hit with a string", "ns", _hit(text, "-e", "bench:step=%s %ld"))
    yield _compared("a recorded marker hit", "ns", _hit(marker, "-e", "step"))
    yield _compared("a recorded call", "ns", _hit(function, "-f", "step"))
    yield _compared("a call that `--where` times", "ns", _hit(function, "-f", "step", "--where", "duration > 1s"))
    yield _compared("`trace -i`", "s", _replay(function, "trace"))
    yield _compared("`stat -i`", "s", _replay(function, "stat"))
    markers, probes = many_markers(1_000), many_probes(1_000)
    commands: dict[str, list[Word]] = {
        "`--version`": ["--version"],
        "`list`, 1,000 markers": ["list", markers],
        "`audit`, 1,000 markers": ["audit", markers],
        "`enable`, 1,000 USDT sites": ["enable", probes, "bench:*", "-o", WORK / "probes.out"],
        "starting `trace -f` on one function": ["trace", "-f", "work_1", "--", probes, "end"],
        "starting `trace -f` on 1,000 functions": ["trace", "-f", "work_*", "--", probes, "end"],
    }
    for name, words in commands.items():
        yield _compared(name, "s", _command(*words))
