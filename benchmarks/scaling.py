from collections.abc import Iterator

from benchmarks.inputs import many_markers
from benchmarks.report import Row, grows
from benchmarks.tools import MARKPATCH, WORK, CannotRun, attempt, cost

TITLE = "Ten times the markers"
METHOD = """Each marker has one site, in a function of its own, and `enable` switches on all of them. The figures are
for the whole command, so both include Python's start."""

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
