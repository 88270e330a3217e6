from collections.abc import Iterator

from benchmarks.loops import BATCHES, bpftrace, loop, probed, runtime
from benchmarks.report import Row, faster, grows
from benchmarks.tools import attempt

TITLE = "A hit on one attached probe"
METHOD = f"""Each thread runs a loop with a site that passes two integers, and the probe adds the second to a total
for its thread, or for its CPU under bpftrace. The totals must account for every hit. The figure is the wall time of
the best of {BATCHES} batches, which the threads start together, divided by one thread's hits; it includes the loop
and the probe. markpatch uses `mark_attach` from the shared runtime, and XRay a custom event handler."""

_ROUNDS = 1_000_000


def _xray(threads: int) -> float:
    program = loop("hit_xray", "-DSITE_XRAY", "-fxray-instrument", "-lstdc++", cc="clang-19")
    return probed(program, threads, _ROUNDS)


def rows() -> Iterator[Row]:
    program = loop("hit_mark", "-DSITE_MARK", "-DATTACH", *runtime())
    ours = {threads: probed(program, threads, _ROUNDS) for threads in (1, 2)}
    for threads, measure in (1, "a hit on a C probe"), (2, "a hit on a C probe, two threads"):
        yield Row(measure, ours[threads], "ns", "XRay custom event", attempt(_xray, threads), faster(3))
        yield Row(measure, ours[threads], "ns", "bpftrace", attempt(bpftrace, threads), faster(50))
    yield Row("a hit on a C probe, two threads", ours[2], "ns", "one thread", ours[1], grows(1), own=True)
