"""Timing programs/hit.c, the loop that every comparison of a hit shares."""

import functools
import re
from pathlib import Path

from benchmarks.tools import MARKPATCH, PROGRAMS, WORK, CannotRun, Word, build, run

BATCHES = 40


@functools.cache
def runtime() -> tuple[Word, ...]:
    """Flags that link a fresh build of the shared runtime."""
    directory = WORK / "runtime"
    run(*MARKPATCH, "runtime", "-o", directory, "--cc", "gcc")
    return f"-L{directory}", "-lmarkpatch", f"-Wl,-rpath,{directory}"


def loop(name: str, *flags: Word, cc: str = "gcc") -> Path:
    return build(name, PROGRAMS / "hit.c", *flags, cc=cc)


def field(output: str, name: str) -> float:
    if not (found := re.search(rf"{name}: ([\d.]+)", output)):
        raise CannotRun(f"the run reported no '{name}'")
    return float(found[1])


def check_count(seen: float, expected: int) -> None:
    if seen != expected:
        raise CannotRun(f"{seen:,.0f} of {expected:,} hits arrived")


def probed(program: Path, threads: int, rounds: int) -> float:
    """Nanoseconds a hit, for a program that attaches its own probe."""
    output = run(program, threads, BATCHES, rounds).stdout
    check_count(field(output, "probed"), threads * BATCHES * rounds)
    return field(output, "best")


@functools.cache
def bpftrace(threads: int, figure: str = "best", has_text: bool = False) -> float:
    """It only adds up the second argument; with `has_text`, for each value of the first, which is a string."""
    rounds = 10_000
    program = loop("hit_sdt_text", "-DSITE_SDT_TEXT") if has_text else loop("hit_sdt", "-DSITE_SDT")
    script = f"usdt:{program}:bench:step {{ @probed{'[str(arg0)]' * has_text} = sum(arg1); }}"
    output = run("bpftrace", "-e", script, "-c", f"{program} {threads} {BATCHES} {rounds}").stdout
    check_count(field(output, r"@probed(?:\[.*\])?"), threads * BATCHES * rounds)
    return field(output, figure)
