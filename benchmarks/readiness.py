"""Times how long a user waits before a trace, a patched file or a report is ready."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.inputs import POSTGRES, many_markers, many_probes
from benchmarks.report import Row, Target, faster, grows
from benchmarks.tools import MARKPATCH, WORK, CannotRun, Word, need, run
from benchmarks.versions import RELEASE, command_of, release_directory

TITLE = "Getting ready"
METHOD = f"""Each figure is for a whole command, and is the median of five runs, taken by turns with the peer's.
markpatch runs as installed, with an empty cache directory each time. Release {RELEASE} keeps the C that it compiled in
a run that is not counted. Memory is the kernel's peak of the resident set, so it includes mapped files. PostgreSQL and
node run with `--version`, and `cc1plus` compiles an empty file. uftrace runs `record -P PATTERN --no-libcall`. Each
marker or USDT probe has one site, in a function of its own."""

_TURNS = 5
_OUTPUT, _PATCHED = WORK / "readiness.rec", WORK / "readiness.on"  # `record` refuses to overwrite a program.


class Run(NamedTuple):
    """What one run of a command took, and what it wrote to standard error."""

    seconds: float
    megabytes: float
    errors: str


class Medians(NamedTuple):
    """The median figures of markpatch and of its peer."""

    ours: Run
    theirs: Run


def _run(*command: Word) -> Run:
    peak = WORK / "readiness.peak"
    began = time.perf_counter()
    done = run("/usr/bin/time", "-f", "%M", "-o", peak, *command, stdout=subprocess.DEVNULL)
    return Run(time.perf_counter() - began, int(peak.read_text()) * 1024 / 1e6, done.stderr)


def _cold(*words: Word) -> Run:
    """Run markpatch with nothing cached from an earlier run."""
    with tempfile.TemporaryDirectory() as cache:
        return _run("env", f"XDG_CACHE_HOME={cache}", *MARKPATCH, *words)


def _by_turns(ours: Callable[[], Run], theirs: Callable[[], Run]) -> Medians:
    turns = [(ours(), theirs()) for _ in range(_TURNS)]
    return Medians(_median([turn[0] for turn in turns]), _median([turn[1] for turn in turns]))


def _median(runs: list[Run]) -> Run:
    seconds = statistics.median(each.seconds for each in runs)
    return Run(seconds, statistics.median(each.megabytes for each in runs), runs[-1].errors)


def _against_uftrace(glob: str, regex: str, *program: Word) -> Medians:
    need("uftrace", str(program[0]))
    return _by_turns(
        functools.partial(_cold, "record", "-f", glob, "-o", _OUTPUT, "--", *program),
        functools.partial(
            _run, "uftrace", "record", "-d", WORK / "uftrace.data", "-P", regex, "--no-libcall", *program
        ),
    )


def _against_release(measure: str, times: float, *words: Word) -> Row:
    released = functools.partial(_run, *command_of(release_directory()), *words)
    released()
    ours, theirs = _by_turns(functools.partial(_cold, *words), released)
    return Row(measure, ours.seconds, "s", RELEASE, theirs.seconds, faster(times))


def _all_of_postgres() -> Iterator[Row]:
    ours, theirs = _against_uftrace("*", ".", POSTGRES / "postgres", "--version")
    measure = "`record -f '*'` on PostgreSQL"
    yield Row(measure, ours.seconds, "s", "uftrace", theirs.seconds, grows(4), inverted=True)
    memory = Target("at most", 250, of_ratio=False)
    yield Row(f"{measure}, peak memory", ours.megabytes, "MB", "uftrace", theirs.megabytes, memory, inverted=True)
    refused = ours.errors.count("cannot trace the function")
    if refused != len(ours.errors.splitlines()):
        raise CannotRun(f"markpatch record said more than which functions it refused: {ours.errors[:200]!r}")
    yield Row(f"{measure}, functions refused", refused, "", target=Target("at most", 5, of_ratio=False))


def _ten_times_the_functions() -> Iterator[Row]:
    record = "record", "-f", "work_*", "-o", _OUTPUT, "--"
    many, few = _by_turns(
        functools.partial(_cold, *record, many_probes(20_000), "end"),
        functools.partial(_cold, *record, many_probes(2_000), "end"),
    )
    measure = "`record -f` on 20,000 functions"
    yield Row(measure, many.seconds, "s", "2,000", few.seconds, grows(10), inverted=True)
    yield Row(f"{measure}, peak memory", many.megabytes, "MB", "2,000", few.megabytes, grows(10), inverted=True)


def rows() -> Iterator[Row]:
    ours, theirs = _by_turns(functools.partial(_cold, "--version"), lambda: _run("env", sys.executable, "-c", "pass"))
    yield Row("`--version`", ours.seconds, "s", "`python -c pass`", theirs.seconds, grows(10), inverted=True)
    yield from _all_of_postgres()
    yield from _ten_times_the_functions()
    cc1plus = run("g++", "-print-prog-name=cc1plus").stdout.strip()
    ours, theirs = _against_uftrace("xstrdup", "^xstrdup$", cc1plus, "-quiet", "/dev/null", "-o", "/dev/null")
    yield Row("`record -f xstrdup` on `cc1plus`", ours.seconds, "s", "uftrace", theirs.seconds, grows(3), inverted=True)
    node = "record", "-f", "uv_run", "-o", _OUTPUT, "--", "node", "--version"
    yield _against_release("`record -f uv_run` on node", 5, *node)
    yield _against_release("`enable`, 20,000 USDT sites", 5, "enable", many_probes(20_000), "bench:*", "-o", _PATCHED)
    yield _against_release("`audit`, 10,000 markers", 2, "audit", many_markers(10_000))
