"""`markpatch record` writes events to a file."""

import argparse
import functools
from typing import TextIO

from markpatch.api.record import start_record
from markpatch.cli.common.collector import making_lasting_objects
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.streams import give_up_on
from markpatch.cli.common.trace_options import QUERY_USAGE, add_trace_options, options_of
from markpatch.cli.common.trace_output import NoticePrinter, open_output, run_to_end
from markpatch.tracing.output.destination import OutputKind
from markpatch.tracing.recording_writer import save
from markpatch.tracing.session import LiveTrace

_WRITE_ERROR_STATUS = 2  # This is the exit status for any file that cannot be written.


def register(verbs: Verbs) -> None:
    """Add `record` to the command line."""
    parser = verbs.add_parser(
        "record",
        help="write events to a file, for `trace -i` and `stat -i`",
        usage=f"%(prog)s {QUERY_USAGE} -o RECORDING [options] (--pid PID... | -- COMMAND...)",
        epilog="example: markpatch record -f 'parse_*' -o run.rec -- ./app",
    )
    parser.add_argument("-o", "--output", required=True, metavar="RECORDING", help="the file; - is standard output")
    add_trace_options(parser, can_replay=False)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    failures: list[OSError] = []

    def write(trace: LiveTrace, stream: TextIO, notices: NoticePrinter) -> None:
        try:
            save(trace, stream.buffer, notices.print_new)
        except BrokenPipeError:
            raise
        except OSError as error:
            give_up_on(stream)
            failures.append(error)
            trace.notices.append(
                f"{arguments.output}: cannot write the recording: {error.strerror}; it has ended there, and can be read"
            )

    options = options_of(arguments)
    with open_output(arguments.output, OutputKind.RECORDING, options) as output:
        with output.kept_from_command(), making_lasting_objects():
            trace = start_record(arguments.patterns, options)
        status = run_to_end(trace, output, functools.partial(write, trace))
    return _WRITE_ERROR_STATUS if failures else status
