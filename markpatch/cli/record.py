"""markpatch record"""

import argparse
import functools
from typing import TextIO

from markpatch.api.trace import start_record
from markpatch.cli.common.streams import give_up_on
from markpatch.cli.common.terminal import Verbs
from markpatch.cli.common.trace_options import WHAT, Unsaid, add_watching, opened_output, options_of, watch
from markpatch.tracing.output.destination import OutputKind
from markpatch.tracing.recording.writer import save
from markpatch.tracing.session import DrainedTrace

_UNWRITTEN = 2  # the exit status, as for any other file that cannot be written


def register(verbs: Verbs) -> None:
    """Add this module's verbs to the command line."""
    parser = verbs.add_parser(
        "record",
        help="write events to a file, for `trace -i` and `stat -i`",
        usage=f"%(prog)s {WHAT} -o RECORDING [options] (--pid PID... | -- COMMAND...)",
        epilog="example: markpatch record -f 'parse_*' -o run.rec -- ./app",
    )
    parser.add_argument("-o", "--output", required=True, metavar="RECORDING", help="the file; - is standard output")
    add_watching(parser, can_replay=False)
    parser.set_defaults(run=_record)


def _record(arguments: argparse.Namespace) -> int:
    failures: list[OSError] = []

    def write(trace: DrainedTrace, stream: TextIO, unsaid: Unsaid) -> None:
        try:
            save(trace, stream.buffer, unsaid.say)
        except BrokenPipeError:
            raise
        except OSError as error:
            give_up_on(stream)
            failures.append(error)
            trace.notices.append(
                f"{arguments.output}: cannot write the recording: {error.strerror}; it has ended there, and can be read"
            )

    options = options_of(arguments)
    with opened_output(arguments.output, OutputKind.RECORDING, options) as output:
        with output.kept_from_command():
            trace = start_record(arguments.patterns, options)
        status = watch(trace, output, functools.partial(write, trace))
    return _UNWRITTEN if failures else status
