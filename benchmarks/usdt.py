"""Times a hit on a USDT site that `enable` has patched, beside bpftrace."""

from collections.abc import Iterator

from benchmarks.loops import bpftrace, loop, probed, runtime
from benchmarks.report import Row, faster
from benchmarks.tools import MARKPATCH, WORK, attempt, run

TITLE = "A hit on a patched USDT site"
METHOD = """The same loop has a `sys/sdt.h` probe. `enable` patches a copy, `disable` silences the built-in probe, and
the program attaches its own with `mark_attach`. bpftrace attaches to an unpatched build."""


def rows() -> Iterator[Row]:
    program = loop("hit_usdt", "-DSITE_SDT", "-DATTACH", *runtime())
    printing, silent = WORK / "hit_usdt.on", WORK / "hit_usdt.off"
    run(*MARKPATCH, "enable", program, "bench:step", "-o", printing)
    run(*MARKPATCH, "disable", printing, "bench:step", "-o", silent)
    ours = probed(silent, 1, 100_000)
    yield Row("a hit on a patched USDT site", ours, "ns", "bpftrace", attempt(bpftrace, 1), faster(5))
