"""Formats the result of `stat` as a table, or as JSON."""

import math
from collections.abc import Iterator
from typing import Any

from markpatch.names import printable
from markpatch.tracing.events.fields import FieldValue
from markpatch.tracing.statistics.tally import Statistics, StatRow

SCHEMA = 1

_TIMES = "total_ns", "min_ns", "p50_ns", "p99_ns", "max_ns"
_BAR = 40  # characters, for the fullest bucket


def stat_document(statistics: Statistics, histograms: bool = False) -> dict[str, Any]:
    """Return the document that `stat --json` prints."""
    rows = []
    for row in statistics.rows:
        key = [str(value) if isinstance(value, float) and not math.isfinite(value) else value for value in row.key]
        times = {name: getattr(row, name) for name in _TIMES}
        rows.append({"name": row.name, "key": key, "count": row.count, **times, "unfinished": row.unfinished})
        if row.is_folded:
            rows[-1]["folded"] = True
        if histograms:
            rows[-1]["histogram"] = [{"low_ns": low, "high_ns": high, "count": n} for low, high, n in row.histogram]
    counts = {"dropped": statistics.dropped, "folded": statistics.folded, "omitted": statistics.omitted}
    return {"schema": SCHEMA, **counts, "rows": rows}


def table_lines(statistics: Statistics, histograms: bool) -> Iterator[str]:
    """Yield the lines of the table. The figures come first, as a name or a key may be of any length."""
    heading = ["count", "total", "min", "median", "p99", "max", "unfinished"]
    cells = [
        [str(row.count), *(duration_text(getattr(row, name)) for name in _TIMES), str(row.unfinished)]
        for row in statistics.rows
    ]
    widths = [max(8, *map(len, column)) for column in zip(heading, *cells, strict=True)]
    yield "  ".join([*map(str.rjust, heading, widths), "name", *statistics.by])
    for row, figures in zip(statistics.rows, cells, strict=True):
        key = ["(other keys)"] if row.is_folded else map(_key_text, row.key)
        yield printable("  ".join([*map(str.rjust, figures, widths), row.name, *key]))
        if histograms:
            yield from _bars(row)
    if statistics.omitted:
        yield f"and {statistics.omitted} more {'row' if statistics.omitted == 1 else 'rows'}"


def duration_text(ns: int | None) -> str:
    """Format a duration to three digits, in a unit that --where takes."""
    if ns is None:
        return "-"
    for unit, size in (("ns", 1), ("us", 10**3), ("ms", 10**6)):
        if ns < 999.5 * size:
            return f"{ns / size:.3g}{unit}"
    return f"{ns / 1e9:.3g}s" if ns < 999.5e9 else f"{ns // 10**9}s"


def _key_text(value: FieldValue) -> str:
    if isinstance(value, tuple):  # a stack
        return " < ".join(value)
    return "-" if value is None else str(value)


def _bars(row: StatRow) -> Iterator[str]:
    fullest = max((bucket.spans for bucket in row.histogram), default=0)
    for low, high, spans in row.histogram:
        bar = "#" * math.ceil(_BAR * spans / fullest)
        yield f"{duration_text(low):>18} .. {duration_text(high):>7} {spans:>10} {bar}".rstrip()
