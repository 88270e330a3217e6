"""Times a hit on a marker that has a C probe attached, beside XRay and bpftrace."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.loops import BATCHES, bpftrace, loop, probed, runtime
from benchmarks.report import Figure, Row, faster, grows
from benchmarks.tools import CannotRun, attempt

TITLE = "A hit on one attached probe"
_RUNS, _ROUNDS = 15, 100_000
METHOD = f"""Each thread runs a loop with a site that passes two integers, and the probe adds the second to a total
for its thread, or for its CPU under bpftrace. The totals must account for every hit. The figure is the wall time of
the best of {BATCHES} batches, which the threads start together, divided by one thread's hits; it includes the loop
and the probe. markpatch uses `mark_attach` from the shared runtime, and XRay a custom event handler. Those two take
turns for {_RUNS} runs, so that a slow spell of the machine falls on both, and the best run of each counts."""


def _xray_loop() -> Path:
    return loop("hit_xray", "-DSITE_XRAY", "-fxray-instrument", "-lstdc++", cc="clang-19")


def _best_by_turns(programs: list[Path], threads: int) -> list[float]:
    turns = [[probed(program, threads, _ROUNDS) for program in programs] for _ in range(_RUNS)]
    return [min(times) for times in zip(*turns, strict=True)]


def rows() -> Iterator[Row]:
    program, peer = loop("hit_mark", "-DSITE_MARK", "-DATTACH", *runtime()), attempt(_xray_loop)
    ours = {}
    for threads, measure in (1, "a hit on a C probe"), (2, "a hit on a C probe, two threads"):
        xray: Figure
        if isinstance(peer, CannotRun):
            (ours[threads],), xray = _best_by_turns([program], threads), peer
        else:
            ours[threads], xray = _best_by_turns([program, peer], threads)
        yield Row(measure, ours[threads], "ns", "XRay custom event", xray, faster(3))
        yield Row(measure, ours[threads], "ns", "bpftrace", attempt(bpftrace, threads), faster(50))
    yield Row("a hit on a C probe, two threads", ours[2], "ns", "one thread", ours[1], grows(1), inverted=True)
