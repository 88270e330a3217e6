"""Measures how time and memory grow when there are ten times the markers."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import many_markers, many_probes
from benchmarks.report import Row, Target, grows
from benchmarks.tools import MARKPATCH, WORK, CannotRun, attempt, build, cost

TITLE = "Ten times the markers"
METHOD = """Each marker has one site, in a function of its own, and `enable` switches on all of them. The figures are
for the whole command, so both include Python's start. The slot markers are all in one function, built at `-O0`.
`trace` runs the program, which ends at once, with every marker on. The USDT probes are laid out as the markers are."""

_VERBS = {"list": (), "audit": (), "enable": ("step_*", "-o", WORK / "markers.out")}


def rows() -> Iterator[Row]:
    programs = many_markers(1_000), many_markers(10_000)
    for verb, options in _VERBS.items():
        measure = f"`{verb}`, 10,000 markers"
        few = cost(*MARKPATCH, verb, programs[0], *options)
        many = attempt(cost, *MARKPATCH, verb, programs[1], *options)
        seconds, megabytes = (many, many) if isinstance(many, CannotRun) else many
        yield Row(measure, seconds, "s", "1,000 markers", few.seconds, grows(10), inverted=True)
        yield Row(
            f"{measure}, private memory", megabytes, "MB", "1,000 markers", few.megabytes, grows(10), inverted=True
        )
    few, many = (cost(*MARKPATCH, "enable", _slots(count), "*", "-o", WORK / "slots.out") for count in (200, 2_000))
    measure = "`enable`, 2,000 slot markers in a function"
    yield Row(measure, many.seconds, "s", "200 markers", few.seconds, grows(10), inverted=True)
    yield Row(
        f"{measure}, private memory", many.megabytes, "MB", "200 markers", few.megabytes, grows(10), inverted=True
    )
    few, many = (
        cost(*MARKPATCH, "trace", "-e", "step_*", "--", many_markers(count), "end") for count in (2_000, 20_000)
    )
    yield Row("starting `trace` on 20,000 markers", many.seconds, "s", "2,000", few.seconds, grows(10), inverted=True)
    probes = cost(*MARKPATCH, "enable", many_probes(20_000), "bench:*", "-o", WORK / "probes.out")
    measure = "`enable`, 20,000 USDT sites"
    yield Row(measure, probes.seconds, "s", target=Target("at most", 6, False))
    yield Row(f"{measure}, private memory", probes.megabytes, "MB", target=Target("at most", 113, False))


def _slots(count: int) -> Path:
    source = WORK / f"slots_{count}.c"
    markers = "".join(f'v += {n}; MARK(m{n}, "%d", v);\n' for n in range(count))
    source.write_text(f"#include <markpatch.h>\nvolatile int v;\nint main(void) {{\n{markers}}}\n")
    return build(source.stem, source, "-O0", "-DMARK_SLOTS")
