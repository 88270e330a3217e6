"""`trace` gives the events of a command, of running processes or of a recording."""

from collections.abc import Sequence
from typing import Unpack

from markpatch.api.common.traces import TraceOptions, query_of, replay_or_start
from markpatch.tracing.trace import Backlog, Trace


def trace(*patterns: str, **options: Unpack[TraceOptions]) -> Trace:
    """Return the events of the matching markers, USDT probes and functions of a command, processes or a recording.

    A pattern may be `PATTERN=FORMAT`. Recording has begun when this returns. Use the result in a `with` statement,
    and iterate over it.
    """
    return start_trace(patterns, options, Backlog.SMALL)


def start_trace(patterns: Sequence[str], options: TraceOptions, backlog: Backlog) -> Trace:
    """Do as `trace`, with a choice of how many events can wait."""
    events = replay_or_start(query_of(patterns, options), options, backlog)
    events.repeats_entry_values = events.clamps_times = True
    return events
