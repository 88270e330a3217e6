"""`markpatch disable` switches markers off, in a file or in processes."""

import argparse
import functools

import markpatch
from markpatch.cli.common.edits import destination
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.switches import add_target_and_patterns, is_for_file, report, switch_processes


def register(verbs: Verbs) -> None:
    """Add `disable` to the command line."""
    parser = verbs.add_parser(
        "disable",
        help="switch markers, flags or USDT probes off",
        epilog="example: markpatch disable --pid 1234 'req_*'",
    )
    add_target_and_patterns(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if is_for_file(arguments):
        outcome = markpatch.disable(*arguments.words, **destination(arguments))
        report(arguments, arguments.words[0], outcome, "off")
        return 0
    switch = functools.partial(markpatch.disable_process, children=arguments.children)
    return switch_processes(arguments, switch, "off")
