from collections.abc import Iterator

from benchmarks.inputs import many_markers
from benchmarks.report import Row, grows
from benchmarks.tools import MARKPATCH, WORK, private_megabytes, seconds

TITLE = "Ten times the markers"
METHOD = """Each marker has one site, in a function of its own, and `enable` switches on all of them. The figures are
for the whole command, so both include Python's start."""

_VERBS = {"list": (), "audit": (), "enable": ("step_*", "-o", WORK / "markers.out")}


def rows() -> Iterator[Row]:
    programs = many_markers(1_000), many_markers(10_000)
    for verb, options in _VERBS.items():
        for suffix, unit, measure in ("", "s", seconds), (", private memory", "MB", private_megabytes):
            few, many = (measure(*MARKPATCH, verb, program, *options) for program in programs)
            yield Row(f"`{verb}`, 10,000 markers{suffix}", many, unit, "1,000 markers", few, grows(10), own=True)
