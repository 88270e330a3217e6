"""`trace` gives the events of a command, of running processes or of a recording."""

from typing import Unpack

from markpatch.api.common.traces import TraceOptions, query_of, replay_or_start
from markpatch.tracing.trace import Trace


def trace(*patterns: str, **options: Unpack[TraceOptions]) -> Trace:
    """Return the events of the matching markers, USDT probes and functions of a command, processes or a recording.

    A pattern may be `PATTERN=FORMAT`. Recording has begun when this returns. Use the result in a `with` statement,
    and iterate over it.
    """
    events = replay_or_start(query_of(patterns, options), options, spooled=False)
    events.repeats_entry_values = True
    return events
