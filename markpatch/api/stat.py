"""`stat` counts events, and times spans and functions."""

from collections.abc import Sequence
from typing import Unpack

from markpatch.api.common.traces import TraceOptions, query_of, replay_or_start
from markpatch.classes import replace
from markpatch.errors import MarkpatchError
from markpatch.tracing.events.fields import field_named
from markpatch.tracing.statistics.summary import Summary
from markpatch.tracing.statistics.sums import summed_field
from markpatch.tracing.statistics.tally import Statistics
from markpatch.tracing.trace import Backlog


def stat(
    *patterns: str,
    by: Sequence[str] = (),
    top: int | None = None,
    sum: str | None = None,
    **options: Unpack[TraceOptions],
) -> Statistics:
    """Count the events that `trace` would give, and time their spans.

    `by` names fields, such as arg0, for whose values there are rows. `sum` names a field that each row adds up.
    """
    summary = start_stat(patterns, by, top, options, sum)
    with summary.trace:
        for batch in summary.trace.packed_batches():
            summary.add(batch)
    summary.trace.check_refusals()
    return summary.finish()


def start_stat(
    patterns: Sequence[str], by: Sequence[str], top: int | None, options: TraceOptions, sum: str | None = None
) -> Summary:
    """Start the trace for `stat`, and return its empty summary. This lets a caller show the figures as they grow."""
    fields = list(map(field_named, [by] if isinstance(by, str) else by))
    if top is not None and top < 1:
        raise MarkpatchError(f"the number of rows must be at least 1, not {top}")
    summed = None if sum is None else summed_field(sum)
    query = query_of(patterns, options, [*fields, summed] if summed else fields)
    query = replace(query, shows_lines=False, shows_durations=True)
    return Summary(replay_or_start(query, options, Backlog.SPOOLED), fields, top, summed)
