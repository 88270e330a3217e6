"""Measures how long attaching pauses a process, beside gdb."""

import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import many_markers
from benchmarks.loops import runtime
from benchmarks.report import Row, faster
from benchmarks.tools import MARKPATCH, ROOT, WORK, CannotRun, Word, attempt, run, started

TITLE = "Stopping a process"
METHOD = """The target reads the clock in a loop, and reports the longest gap between two readings while the tool ran.
That includes any time for which the scheduler kept it waiting. The figure is the median of five fresh processes. With
the runtime preloaded, markpatch stops every thread; without it, none. gdb only attaches and detaches, with no
init files and no debuginfod."""

GDB = "gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off", "-ex", "detach", "-p"


def _longest_gap(target: subprocess.Popen[str]) -> float:
    assert target.stdout
    if not (line := target.stdout.readline()):
        raise CannotRun("the target ended")
    return float(line)


def milliseconds_stopped(program: Path, *command: Word, preload: str = "") -> float:
    gaps = []
    for _ in range(5):
        with started(program, stdout=subprocess.PIPE, env=os.environ | {"LD_PRELOAD": preload}) as target:
            _longest_gap(target)  # the first report says that it is ready
            run(*command, target.pid)
            target.send_signal(signal.SIGUSR1)
            gaps.append(_longest_gap(target))
    return statistics.median(gaps)


def milliseconds_held(*words: Word) -> float:
    """Run a markpatch command, and return the longest that it has held a thread, by its own clock."""
    return float(run(sys.executable, "-m", "benchmarks.holding", *words, cwd=ROOT).stdout.split()[-1])


def rows() -> Iterator[Row]:
    runtime()
    program = many_markers(1_000)
    theirs = attempt(milliseconds_stopped, program, *GDB)
    for case, preload in (("", ""), (", with the runtime", str(WORK / "runtime/libmarkpatch.so"))):
        ours = milliseconds_stopped(program, *MARKPATCH, "enable", "step_*", "--pid", preload=preload)
        measure = f"longest pause under `enable --pid`, 1,000 sites{case}"
        yield Row(measure, ours, "ms", "gdb attach and detach", theirs, faster(10))
