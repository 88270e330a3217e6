"""Times `list -f` on a program with much debug information, beside gdb."""

import shutil
from collections.abc import Iterator

from benchmarks.report import Row, Target, faster
from benchmarks.tools import MARKPATCH, attempt, cost, need

_PROGRAM = "python3.11d"

TITLE = "Listing functions"
METHOD = """The program is Debian's `python3.11d`, from the package `python3.11-dbg`. Each run is a new process, and
neither tool keeps an index between runs. Both print each function's signature, file and line. markpatch also plans the
patches, to say whether the function can be traced."""


def rows() -> Iterator[Row]:
    need(_PROGRAM)
    program = shutil.which(_PROGRAM) or _PROGRAM
    ours = cost(*MARKPATCH, "list", "-f", "PyDict_*", program).seconds
    theirs = attempt(lambda: cost("gdb", "-nx", "-batch", "-ex", "info functions ^PyDict_", program).seconds)
    yield Row("`list -f 'PyDict_*'`", ours, "s", "gdb's `info functions`", theirs, faster(1))
    yield Row("the same, by the clock", ours, "s", target=Target("at most", 2, of_ratio=False))
