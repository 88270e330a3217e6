"""Measures a flag that is off in a tight loop, beside the test of a volatile variable."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import Row, Target, faster
from benchmarks.tools import PROGRAMS, WORK, build, need, run

TITLE = "An off flag"
METHOD = """One loop that adds up its counter is built by `gcc -O2` with `if (MARK_IF(slow))`, with `if (volatile_flag)`
and with neither. Each loop starts a cache line. callgrind counts the instructions that each condition adds to a round.
The time is that of a whole round: the median of 15 runs of 200 million rounds, which the two programs make by turns."""

_COUNTED_ROUNDS, _TIMED_ROUNDS, _RUNS = 100_000, 200_000_000, 15
_PEER = "`if (volatile_flag)`"


def _program(name: str, condition: str) -> Path:
    return build(
        f"flag_{name}", PROGRAMS / "flag.c", f"-DCONDITION={condition}", "-falign-loops=64", "-falign-jumps=64"
    )


def _instructions(program: Path) -> float:
    need("valgrind")
    command = "valgrind", "--tool=callgrind", "--toggle-collect=work", f"--callgrind-out-file={WORK}/callgrind.out"
    log = run(*command, program, _COUNTED_ROUNDS).stderr
    return int(re.findall(r"Collected : (\d+)", log)[0]) / _COUNTED_ROUNDS


def rows() -> Iterator[Row]:
    programs = _program("mark_if", "MARK_IF(slow)"), _program("volatile", "__builtin_expect(volatile_flag, 0)")
    bare = _instructions(_program("none", "0"))
    ours, theirs = (round(_instructions(program) - bare, 2) for program in programs)
    yield Row("instructions added by an off flag", ours, "", _PEER, theirs, Target("at most", 1, of_ratio=False))
    turns = [[float(run(program, _TIMED_ROUNDS).stdout) for program in programs] for _ in range(_RUNS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    yield Row("a round of a tight loop with an off flag", ours, "ns", _PEER, theirs, faster(1))
