"""`markpatch trace` prints events as they happen."""

import argparse
import contextlib
import functools
import select
from typing import TextIO

import markpatch
from markpatch.cli.common.collector import making_lasting_objects
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.trace_options import QUERY_USAGE, add_trace_options, options_of
from markpatch.cli.common.trace_output import NoticePrinter, open_output, run_to_end
from markpatch.progress import working
from markpatch.tracing.output.destination import OutputKind
from markpatch.tracing.output.lines import JsonWriter, TextWriter, Writer

_OUTPUT_KINDS = {"text": OutputKind.TEXT, "json": OutputKind.TEXT, "perfetto": OutputKind.TIMELINE}


def register(verbs: Verbs) -> None:
    """Add `trace` to the command line."""
    parser = verbs.add_parser(
        "trace",
        help="show a program's markers, USDT probes and functions as they are hit",
        usage=f"%(prog)s {QUERY_USAGE} [--json | --perfetto] [-o OUT] [options] "
        "(--pid PID... | -i RECORDING | -- COMMAND...)",
        epilog="example: markpatch trace -f 'parse_*' --where 'duration > 10ms' --stack -- ./app",
    )
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--json", dest="kind", action="store_const", const="json", help="one JSON object a line")
    kinds.add_argument("--perfetto", dest="kind", action="store_const", const="perfetto", help="Chrome trace JSON")
    parser.add_argument("-o", "--output", metavar="OUT", help="write to this file; - is standard output, the default")
    add_trace_options(parser)
    parser.set_defaults(run=_run, kind="text")


def _run(arguments: argparse.Namespace) -> int:
    options = options_of(arguments)
    options["wait_for_children"] = arguments.output not in (None, "-")  # Nobody is watching a file.
    with open_output(arguments.output, _OUTPUT_KINDS[arguments.kind], options) as output:
        with output.kept_from_command(), making_lasting_objects():
            trace = markpatch.trace(*arguments.patterns, **options)
        is_unwatched = arguments.input and arguments.output not in (None, "-")
        with working("reading the recording") if is_unwatched else contextlib.nullcontext():
            return run_to_end(trace, output, functools.partial(_write_events, trace, arguments.kind))


def _writer(kind: str, stream: TextIO, trace: markpatch.Trace) -> Writer:
    if kind == "perfetto":
        from markpatch.tracing.output.timeline import TimelineWriter

        return TimelineWriter(stream, trace.has_stacks, trace.recorded_names)
    return (JsonWriter if kind == "json" else TextWriter)(stream, trace.has_stacks)


def _write_events(trace: markpatch.Trace, kind: str, stream: TextIO, notices: NoticePrinter) -> None:
    """Write each event as it comes. While there is none, check that the reader of the output is still there."""
    output, hangups = _writer(kind, stream, trace), select.poll()
    with contextlib.suppress(OSError):  # The stream may have no descriptor.
        hangups.register(stream, 0)
    for batch in trace.packed_batches():
        notices.print_new()
        if batch:
            output.write(batch)
        elif hangups.poll(0):
            raise BrokenPipeError
    output.close(trace.dropped)
