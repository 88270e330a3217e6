"""Times `enable` on a large file, beside LIEF."""

import sys
from collections.abc import Iterator

from benchmarks.inputs import large_file
from benchmarks.report import Row, Target, faster
from benchmarks.tools import MARKPATCH, WORK, CannotRun, attempt, cost

TITLE = "Enabling in a large file"
METHOD = """The same program is filled out with random read-only data. markpatch switches on its 100 markers in a copy.
LIEF parses it and writes a copy with no change, from Python. markpatch's time includes its checks."""

_LIEF = "import sys, lief; lief.parse(sys.argv[1]).write(sys.argv[2])"


def rows() -> Iterator[Row]:
    program, output = large_file(), WORK / "large.out"
    try:
        ours = cost(*MARKPATCH, "enable", program, "step_*", "-o", output)
        theirs = attempt(cost, sys.executable, "-c", _LIEF, program, output)
    finally:
        output.unlink(missing_ok=True)
    seconds, megabytes = (theirs, theirs) if isinstance(theirs, CannotRun) else theirs
    measure, peer = f"`enable`, a {program.stat().st_size / 1e6:.0f} MB file", "LIEF's parse and write"
    yield Row(measure, ours.seconds, "s", peer, seconds, faster(4))
    yield Row(f"{measure}, private memory", ours.megabytes, "MB", peer, megabytes, Target("under", 100, of_ratio=False))
