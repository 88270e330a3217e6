"""`markpatch stat` counts events, and times spans and functions."""

import argparse
import contextlib
import functools
import json
import os
import time
from typing import TextIO

from markpatch.api.stat import start_stat
from markpatch.cli.common.collector import making_lasting_objects
from markpatch.cli.common.options import Verbs, only_one
from markpatch.cli.common.trace_options import QUERY_USAGE, add_trace_options, options_of
from markpatch.cli.common.trace_output import NoticePrinter, open_output, run_to_end
from markpatch.progress import working
from markpatch.tracing.output.destination import OutputKind
from markpatch.tracing.statistics.summary import Summary
from markpatch.tracing.statistics.tables import folded_lines, stat_document, table_lines

_REFRESH_SECONDS = 1.0


def register(verbs: Verbs) -> None:
    """Add `stat` to the command line."""
    parser = verbs.add_parser(
        "stat",
        help="count events, and time spans and functions",
        usage=f"%(prog)s {QUERY_USAGE} [--by FIELD]... [--sum VALUE] [--top N] [--hist] [--json | --folded] "
        "[-o OUT] [options] (--pid PID... | -i RECORDING | -- COMMAND...)",
        epilog="example: markpatch stat -e 'postgresql:query__*' --by arg0 --top 10 --pid 1234 --children",
    )
    add = parser.add_argument
    add("--by", action="append", default=[], metavar="FIELD", help="a row for each value of arg0, ret, tid, stack...")
    add("--sum", action="append", metavar="VALUE", help="add up a variable, argN, ret or duration in each row")
    add("--top", type=int, metavar="N", help="only the rows with the largest sum, or else the most time or events")
    add("--hist", action="store_true", help="a histogram of each row's durations")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--json", action="store_true", help="one JSON document, at the end")
    kinds.add_argument("--folded", action="store_true", help="each stack with its sum or count, for a flame graph")
    add("-o", "--output", metavar="OUT", help="write to this file; - is standard output, the default")
    add_trace_options(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    by = [field.strip() for word in arguments.by for field in word.split(",")]
    if arguments.folded:
        by = ["stack", *(field for field in by if field != "stack")]
    options, summed = options_of(arguments), only_one("--sum", arguments.sum) if arguments.sum else None
    kind = OutputKind.JSON if arguments.json or arguments.folded else OutputKind.TEXT  # A program will read both.
    with open_output(arguments.output, kind, options) as output:
        with output.kept_from_command(), making_lasting_objects():
            summary = start_stat(arguments.patterns, by, arguments.top, options, summed)
        return run_to_end(summary.trace, output, functools.partial(_count, summary, arguments))


def _count(summary: Summary, arguments: argparse.Namespace, stream: TextIO, notices: NoticePrinter) -> None:
    """Count events until the trace ends, and print the result. A terminal also shows the table as it grows."""
    refreshes = stream.isatty() and not arguments.json and not arguments.folded and os.environ.get("TERM") != "dumb"
    screen, due = _Screen(stream), time.monotonic() + _REFRESH_SECONDS
    with working("reading the recording") if arguments.input and not refreshes else contextlib.nullcontext():
        for batch in summary.trace.packed_batches():
            summary.add(batch)
            if notices.has_new():
                screen.clear()
                notices.print_new()
            if refreshes and time.monotonic() >= due:
                columns, rows = os.get_terminal_size(stream.fileno())
                rows, columns = max((rows or 24) - 2, 1), (columns or 80) - 1
                lines = list(table_lines(summary.so_far(max(rows - 2, 1)), arguments.hist))
                screen.show([line[:columns] for line in lines[:rows]])
                due = time.monotonic() + _REFRESH_SECONDS
    screen.clear()
    statistics = summary.finish()
    if arguments.json:
        print(json.dumps(stat_document(statistics, arguments.hist), indent=2), file=stream, flush=True)
    elif arguments.folded:
        stream.writelines(f"{line}\n" for line in folded_lines(statistics))
        stream.flush()
    else:
        print(*table_lines(statistics, arguments.hist), sep="\n", file=stream, flush=True)


class _Screen:
    """Shows lines at the bottom of a terminal, and replaces them at each refresh."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._height = stream, 0

    def show(self, lines: list[str]) -> None:
        self.clear()
        print(*lines, sep="\n", file=self._stream, flush=True)
        self._height = len(lines)

    def clear(self) -> None:
        if self._height:
            print(f"\r\x1b[{self._height}A\x1b[J", end="", file=self._stream, flush=True)
        self._height = 0
