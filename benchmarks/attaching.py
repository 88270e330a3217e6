"""Times the first event from a running PostgreSQL, beside bpftrace."""

import contextlib
import os
import pwd
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.inputs import POSTGRES
from benchmarks.report import Row, Target, grows
from benchmarks.stopping import GDB, milliseconds_held, milliseconds_stopped
from benchmarks.tools import MARKPATCH, PROGRAMS, CannotRun, Word, attempt, build, need, run, started

TITLE = "Attaching"
METHOD = """Debian's PostgreSQL is started afresh for each of five tries, and pgbench keeps four connections busy with
200 transactions a second. The time is from starting the tool to reading its first event, for the ten `query__*` probes
in the postmaster and its nine children; the figure is the median. markpatch has an empty cache directory each time, and
prints events while it attaches to the last children. bpftrace, as root, watches `query__start` in the file. The longest
hold is by the tool's own clock, from asking a thread to stop until it is let go, over a whole attach and detach; the
figure is the worst of five. The last row is measured by the target, as for `stopping`: it has one thread that reads the
clock, and 30 that sleep."""

_TRIES = 5


@contextlib.contextmanager
def _cluster() -> Iterator[Callable[[], contextlib.AbstractContextManager[int]]]:
    """Gives a way to start a busy server, which listens on a socket in its own directory only."""
    need(str(POSTGRES / "pgbench"))
    home = Path(tempfile.mkdtemp(prefix="markpatch-bench-"))
    owner: dict[str, Any] = {"cwd": home}
    if os.geteuid() == 0:
        owner["user"] = pwd.getpwnam("nobody").pw_uid
        os.chown(home, owner["user"], -1)
    control = POSTGRES / "pg_ctl", "-D", home / "data", "-l", home / "log", "-o", f"-F -k {home} -c listen_addresses="
    pgbench = POSTGRES / "pgbench", "-h", home, "postgres"

    @contextlib.contextmanager
    def busy_server() -> Iterator[int]:
        run(*control, "start", **owner)
        try:
            run(*pgbench, "-i", **owner)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with started(*pgbench, "-c", 4, "-R", 200, "-T", 120, **owner, **quiet):
                time.sleep(0.5)
                yield int((home / "data/postmaster.pid").read_text().split()[0])
        finally:
            run(*control, "-m", "fast", "stop", **owner)

    try:
        run(POSTGRES / "initdb", "--no-sync", "-A", "trust", "-D", home / "data", **owner)
        yield busy_server
    finally:
        shutil.rmtree(home)


def _seconds_to_first_event(*command: Word) -> float:
    began = time.perf_counter()
    with started(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tool:
        assert tool.stdout
        if not any("query__" in line for line in tool.stdout):
            raise CannotRun(f"{command[0]} showed no event")
        seconds = time.perf_counter() - began
        tool.stdout.close()
    return seconds


def _bpftrace() -> float:
    script = f'usdt:{POSTGRES}/postgres:postgresql:query__start {{ printf("query__start %s\\n", str(arg0)); }}'
    return _seconds_to_first_event("bpftrace", "-B", "line", "-e", script)


def rows() -> Iterator[Row]:
    words = "trace", "-e", "postgresql:query__*", "--children", "--pid"
    trace = *MARKPATCH, *words
    ours, theirs, holds = [], [], []
    with _cluster() as busy_server:
        for _ in range(_TRIES):
            with busy_server() as postmaster, tempfile.TemporaryDirectory() as cache:
                ours.append(_seconds_to_first_event("env", f"XDG_CACHE_HOME={cache}", *trace, postmaster))
                theirs.append(attempt(_bpftrace))
            with busy_server() as postmaster:
                holds.append(milliseconds_held(*words, postmaster, "--count", 100))
    failure = next((figure for figure in theirs if isinstance(figure, CannotRun)), None)
    peer = failure or statistics.median(figure for figure in theirs if isinstance(figure, float))
    measure, briefly = "first event from a running PostgreSQL", Target("at most", 10, of_ratio=False)
    yield Row(measure, statistics.median(ours), "s", "bpftrace", peer, grows(4), inverted=True)
    yield Row("longest hold of one of its threads", max(holds), "ms", target=briefly)
    program = build("gaps_threads", PROGRAMS / "gaps.c", "-DSLEEPERS=30")
    gap = milliseconds_stopped(program, *MARKPATCH, "trace", "-e", "bench:*", "--duration", "0.1", "--pid")
    measure = "longest pause under `trace --pid`, 31 threads"
    yield Row(measure, gap, "ms", "gdb attach and detach", attempt(milliseconds_stopped, program, *GDB), briefly)
