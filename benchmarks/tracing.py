import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.loops import BATCHES, field, loop
from benchmarks.report import Row, faster
from benchmarks.tools import MARKPATCH, ROOT, WORK, CannotRun, Word, apart, attempt, need, run

TITLE = "Tracing"
METHOD = """The loop that times a hit records two 64-bit integers, into 8 MiB of buffer under either tool. It pauses
between batches for the reader, and a run that loses an event does not count. LTTng has a session daemon of its own, in
namespaces with no network. For the rate, a burst first shows how fast `trace` writes text to a file. One thread then
emits at that rate for two seconds into a 1 MiB buffer, and at lower rates until every event is in the file; the figure
is the rate of that run."""

_ROUNDS = 10_000
_PAUSES = 50_000, 200_000  # microseconds; the second is for a reader that falls behind with the first
_BURST = 300_000


def _trace(program: Path, buffer: str, batches: int, rounds: int, pause: int = 0) -> tuple[str, bool, float]:
    """What the program printed, whether every event arrived, and the tool's wall time."""
    events = WORK / "events.txt"
    command: tuple[Word, ...] = program, 1, batches, rounds, pause
    began = time.perf_counter()
    output = run(*MARKPATCH, "trace", "-e", "step", "--buffer-size", buffer, "-o", events, "--", *command).stdout
    elapsed = time.perf_counter() - began
    arrived = events.read_bytes().count(b"step")
    events.unlink()
    return output, arrived == batches * rounds, elapsed


def _recording(program: Path) -> float:
    for pause in _PAUSES:
        output, whole, _ = _trace(program, "8M", BATCHES, _ROUNDS, pause)
        if whole:
            return field(output, "best")
    raise CannotRun("markpatch trace lost events")


def _lttng() -> float:
    need("lttng", "lttng-sessiond")
    program = loop("hit_lttng", "-DSITE_LTTNG", "-llttng-ust", "-ldl")
    command = apart(sys.executable, "-m", "benchmarks.lttng", program, 1, BATCHES, _ROUNDS, _PAUSES[0])
    output = run(*command, cwd=ROOT).stdout
    if field(output, "discarded") or field(output, "bytes") < 16 * BATCHES * _ROUNDS:
        raise CannotRun("LTTng lost events")
    return field(output, "best")


def _lossless_rate(program: Path) -> float:
    idle, busy = (min(_trace(program, "32M", 1, count)[2] for _ in range(2)) for count in (1, _BURST))
    rate = _BURST / max(busy - idle, 0.01)
    for _ in range(8):
        output, whole, _ = _trace(program, "1M", 1000, rounds := max(1, round(rate / 500)), 2000)
        if whole:
            return 1000 * rounds / field(output, "seconds")
        rate *= 0.75
    raise CannotRun("markpatch trace lost events at every rate tried")


def rows() -> Iterator[Row]:
    program = loop("hit_traced", "-DSITE_MARK")
    ours = attempt(_recording, program)
    yield Row("`trace`, recording two integers", ours, "ns", "LTTng-UST", attempt(_lttng), faster(3))
    yield Row("`trace`, drained without loss", attempt(_lossless_rate, program), "events/s")
