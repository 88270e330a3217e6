"""Times `list` on a program with many symbols, beside readelf."""

from collections.abc import Iterator

from benchmarks.inputs import SYMBOLS, many_symbols
from benchmarks.report import Row, faster
from benchmarks.tools import MARKPATCH, attempt, cost

TITLE = "Listing"
METHOD = f"""The program has {SYMBOLS:,} function symbols and 100 markers. Output goes to `/dev/null`, so `readelf`
formats every symbol, and markpatch every marker with the name of its function."""


def rows() -> Iterator[Row]:
    program = many_symbols()
    ours = cost(*MARKPATCH, "list", program).seconds
    theirs = attempt(lambda: cost("readelf", "-sW", program).seconds)
    yield Row(f"`list`, {SYMBOLS:,} symbols", ours, "s", "`readelf -sW`", theirs, faster(1))
