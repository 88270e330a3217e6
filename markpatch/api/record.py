"""`record` writes events to a file."""

import os
from collections.abc import Sequence
from typing import Unpack

from markpatch.api import PathLike
from markpatch.api.common.traces import TraceOptions, open_destination, query_of, start_live
from markpatch.errors import MarkpatchError
from markpatch.tracing.output.destination import OutputKind
from markpatch.tracing.recording_writer import Recorded, save
from markpatch.tracing.session import LiveTrace
from markpatch.tracing.trace import Backlog


def record(*patterns: str, output: PathLike, **options: Unpack[TraceOptions]) -> Recorded:
    """Write the events that `trace` would give to a file, which `trace` and `stat` can read as their `input`."""
    with open_destination(os.fspath(output), OutputKind.RECORDING, options) as destination:
        with destination.kept_from_command():
            live = start_record(patterns, options)
        with live:
            recorded = save(live, destination.begin().buffer)
    live.check_refusals()
    return recorded


def start_record(patterns: Sequence[str], options: TraceOptions) -> LiveTrace:
    """Start the trace for `record`. The caller saves its events."""
    if options.get("input") is not None:
        raise MarkpatchError("a recording is made from --pid, or a command after --")
    return start_live(query_of(patterns, options), options, Backlog.SPOOLED)
