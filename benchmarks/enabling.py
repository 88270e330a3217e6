import sys
from collections.abc import Iterator

from benchmarks.inputs import large_file
from benchmarks.report import Row, Target, faster
from benchmarks.tools import MARKPATCH, WORK, attempt, private_megabytes, seconds

TITLE = "Enabling in a large file"
METHOD = """The same program is filled out with random read-only data. markpatch switches on its 100 markers in a copy.
LIEF parses it and writes a copy with no change, from Python. markpatch's time includes its checks."""

_LIEF = "import sys, lief; lief.parse(sys.argv[1]).write(sys.argv[2])"


def rows() -> Iterator[Row]:
    program, output = large_file(), WORK / "large.out"
    ours = *MARKPATCH, "enable", program, "step_*", "-o", output
    theirs = sys.executable, "-c", _LIEF, program, output
    measure, peer = f"`enable`, a {program.stat().st_size / 1e6:.0f} MB file", "LIEF's parse and write"
    try:
        yield Row(measure, seconds(*ours), "s", peer, attempt(seconds, *theirs), faster(4))
        memory = private_megabytes(*ours), "MB", peer, attempt(private_megabytes, *theirs)
        yield Row(f"{measure}, private memory", *memory, Target("under", 100, of_ratio=False))
    finally:
        output.unlink(missing_ok=True)
