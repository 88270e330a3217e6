"""Formats the result of `stat` as a table, as JSON, or as folded stacks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from markpatch.names import printable
from markpatch.tracing.events.durations import duration_text
from markpatch.tracing.events.fields import FieldValue
from markpatch.tracing.statistics.tally import Statistics, StatRow

SCHEMA = 1

_TIMES = "total_ns", "min_ns", "p50_ns", "p99_ns", "max_ns"
_BAR = 40  # characters, for the fullest bucket


def stat_document(statistics: Statistics, histograms: bool = False) -> dict[str, Any]:
    """Return the document that `stat --json` prints."""
    rows = []
    for row in statistics.rows:
        key = list(map(_json_item, row.key))
        times = {name: getattr(row, name) for name in _TIMES}
        rows.append({"name": row.name, "key": key, "count": row.count, **times, "unfinished": row.unfinished})
        rows[-1] |= {"self_ns": row.self_ns, "sum": _json_item(row.sum)}
        if row.is_folded:
            rows[-1]["folded"] = True
        if histograms:
            rows[-1]["histogram"] = [{"low_ns": low, "high_ns": high, "count": n} for low, high, n in row.histogram]
    counts = {"dropped": statistics.dropped, "folded": statistics.folded, "omitted": statistics.omitted}
    return {"schema": SCHEMA, **counts, "rows": rows}


def table_lines(statistics: Statistics, histograms: bool) -> Iterator[str]:
    """Yield the lines of the table. The figures come first, as a name or a key may be of any length."""
    heading = ["count", "total", "min", "median", "p99", "max", "unfinished", "self"]
    cells = [
        [
            str(row.count),
            *(duration_text(getattr(row, name)) for name in _TIMES),
            str(row.unfinished),
            duration_text(row.self_ns),
        ]
        for row in statistics.rows
    ]
    if statistics.sum:
        heading.append("sum")
        cells = [[*figures, _sum_text(row.sum)] for figures, row in zip(cells, statistics.rows, strict=True)]
    widths = [max(6, *map(len, column)) for column in zip(heading, *cells, strict=True)]
    yield "  ".join([*map(str.rjust, heading, widths), "name", *statistics.by])
    for row, figures in zip(statistics.rows, cells, strict=True):
        key = ["(other keys)"] if row.is_folded else map(_key_text, row.key)
        yield printable("  ".join([*map(str.rjust, figures, widths), row.name, *key]))
        if histograms:
            yield from _bars(row)
    if statistics.omitted:
        yield f"and {statistics.omitted} more {'row' if statistics.omitted == 1 else 'rows'}"


def folded_lines(statistics: Statistics) -> Iterator[str]:
    """Yield a line for each stack, as flame graph tools read it. The rows' first key is the stack, and any others go
    on top of it. The number is the sum if there is one, and otherwise that of the hits."""
    numbers: dict[str, int | float] = defaultdict(int)
    for row in statistics.rows:
        stack, *keys = row.key
        frames = [*reversed(stack)] if isinstance(stack, tuple) and stack else [row.name]
        frames = frames[frames.index("main") if "main" in frames else 0 :]
        frames += ["(other keys)"] if row.is_folded else map(_key_text, keys)
        if (number := row.sum if statistics.sum else row.count + row.unfinished) is not None:
            numbers[";".join(frame.replace(";", ":") for frame in frames)] += number
    return (printable(f"{stack} {_sum_text(number)}") for stack, number in sorted(numbers.items()))


def _json_item(value: FieldValue) -> FieldValue:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _sum_text(number: int | float | None) -> str:
    return "?" if number is None else f"{number:.15g}" if isinstance(number, float) else str(number)


def _key_text(value: FieldValue) -> str:
    if isinstance(value, tuple):  # a stack
        return " < ".join(value)
    return "?" if value is None else str(value)


def _bars(row: StatRow) -> Iterator[str]:
    fullest = max((bucket.spans for bucket in row.histogram), default=0)
    for low, high, spans in row.histogram:
        bar = "#" * math.ceil(_BAR * spans / fullest)
        yield f"{duration_text(low):>18} .. {duration_text(high):>7} {spans:>10} {bar}".rstrip()
