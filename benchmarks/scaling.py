from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import many_markers
from benchmarks.report import Row, grows
from benchmarks.tools import MARKPATCH, WORK, CannotRun, attempt, build, cost

TITLE = "Ten times the markers"
METHOD = """Each marker has one site, in a function of its own, and `enable` switches on all of them. The figures are
for the whole command, so both include Python's start. The slot markers are all in one function, built at `-O0`."""

_VERBS = {"list": (), "audit": (), "enable": ("step_*", "-o", WORK / "markers.out")}


def rows() -> Iterator[Row]:
    programs = many_markers(1_000), many_markers(10_000)
    for verb, options in _VERBS.items():
        measure = f"`{verb}`, 10,000 markers"
        few = cost(*MARKPATCH, verb, programs[0], *options)
        many = attempt(cost, *MARKPATCH, verb, programs[1], *options)
        seconds, megabytes = (many, many) if isinstance(many, CannotRun) else many
        yield Row(measure, seconds, "s", "1,000 markers", few.seconds, grows(10), own=True)
        yield Row(f"{measure}, private memory", megabytes, "MB", "1,000 markers", few.megabytes, grows(10), own=True)
    few, many = (cost(*MARKPATCH, "enable", _slots(count), "*", "-o", WORK / "slots.out") for count in (200, 2_000))
    measure = "`enable`, 2,000 slot markers in a function"
    yield Row(measure, many.seconds, "s", "200 markers", few.seconds, grows(10), own=True)
    yield Row(f"{measure}, private memory", many.megabytes, "MB", "200 markers", few.megabytes, grows(10), own=True)


def _slots(count: int) -> Path:
    source = WORK / f"slots_{count}.c"
    markers = "".join(f'v += {n}; MARK(m{n}, "%d", v);\n' for n in range(count))
    source.write_text(f"#include <markpatch.h>\nvolatile int v;\nint main(void) {{\n{markers}}}\n")
    return build(source.stem, source, "-O0", "-DMARK_SLOTS")
