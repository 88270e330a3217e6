"""`markpatch trace` prints events as they happen."""

import argparse
import contextlib
import functools
import select
import time
from typing import TextIO

import markpatch
from markpatch.api.trace import start_trace
from markpatch.cli.common.collector import making_lasting_objects
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.trace_options import QUERY_USAGE, add_trace_options, options_of
from markpatch.cli.common.trace_output import NoticePrinter, open_output, run_to_end
from markpatch.progress import working
from markpatch.tracing.output.destination import OutputKind
from markpatch.tracing.output.lines import TextWriter, Writer

_PATIENCE = 0.1  # seconds without an event, after which the tree shows a call as open


def register(verbs: Verbs) -> None:
    """Add `trace` to the command line."""
    parser = verbs.add_parser(
        "trace",
        help="show a program's markers, USDT probes and functions as they are hit",
        usage=f"%(prog)s {QUERY_USAGE} [--tree | --json | --perfetto] [-o OUT] [options] "
        "(--pid PID... | -i RECORDING | -- COMMAND...)",
        epilog="example: markpatch trace -f 'parse_*' --where 'duration > 10ms' --stack -- ./app",
    )
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--tree", dest="kind", action="store_const", const="tree", help="nested calls, with durations")
    kinds.add_argument("--json", dest="kind", action="store_const", const="json", help="one JSON object a line")
    kinds.add_argument("--perfetto", dest="kind", action="store_const", const="perfetto", help="Chrome trace JSON")
    parser.add_argument("-o", "--output", metavar="OUT", help="write to this file; - is standard output, the default")
    add_trace_options(parser)
    parser.set_defaults(run=_run, kind="text")


def _run(arguments: argparse.Namespace) -> int:
    options = options_of(arguments)
    options["wait_for_children"] = arguments.output not in (None, "-")  # Nobody is watching a file.
    output_kind = OutputKind.TIMELINE if arguments.kind == "perfetto" else OutputKind.TEXT
    with open_output(arguments.output, output_kind, options) as output:
        with output.kept_from_command(), making_lasting_objects():
            trace = start_trace(arguments.patterns, options, output.backlog)
        trace.keeps_gaps = arguments.kind in ("tree", "perfetto")
        trace.repeats_entry_values = arguments.kind != "tree"
        is_unwatched = arguments.input and arguments.output not in (None, "-")
        with working("reading the recording") if is_unwatched else contextlib.nullcontext():
            return run_to_end(trace, output, functools.partial(_write_events, trace, arguments.kind))


def _writer(kind: str, stream: TextIO, trace: markpatch.Trace) -> Writer:
    if kind == "perfetto":
        from markpatch.tracing.output.timeline import TimelineWriter

        return TimelineWriter(stream, trace.has_stacks, trace.recorded_names)
    if kind == "tree":
        from markpatch.tracing.output.tree import TreeWriter

        return TreeWriter(stream, trace.has_stacks, trace.recorded_names, trace.is_in_order)
    if kind == "json":
        from markpatch.tracing.output.json_lines import JsonWriter

        return JsonWriter(stream, trace.has_stacks)
    return TextWriter(stream, trace.has_stacks)


def _write_events(trace: markpatch.Trace, kind: str, stream: TextIO, notices: NoticePrinter) -> None:
    """Write each event as it comes. While there is none, check that the reader of the output is still there."""
    output, hangups = _writer(kind, stream, trace), select.poll()
    written_at = time.monotonic()
    with contextlib.suppress(OSError):  # The stream may have no descriptor.
        hangups.register(stream, 0)
    try:
        for batch in trace.packed_batches():
            notices.print_new()
            if batch:
                output.write(batch)
                written_at = time.monotonic()
            elif hangups.poll(0):
                raise BrokenPipeError
            elif time.monotonic() - written_at > _PATIENCE:
                output.rest()
        output.close(trace.dropped)
    finally:
        output.leave_stream()
