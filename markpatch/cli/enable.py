"""`markpatch enable` switches markers on, in a file or in processes."""

import argparse
import functools
from typing import Any

import markpatch
from markpatch.cli.common.collector import making_lasting_objects
from markpatch.cli.common.edits import destination
from markpatch.cli.common.options import Verbs, add_despite_seccomp
from markpatch.cli.common.switches import add_target_and_patterns, is_for_file, report, switch_processes


def register(verbs: Verbs) -> None:
    """Add `enable` to the command line."""
    parser = verbs.add_parser(
        "enable",
        help="switch markers, flags or USDT probes on",
        epilog="example: markpatch enable server 'req_*' -o server.on",
    )
    add_target_and_patterns(parser)
    probe = parser.add_mutually_exclusive_group()
    probe.add_argument("--inline", action="store_true", help="run the inline probe that MARK_INLINE compiled in")
    probe.add_argument("--probe", metavar="SYMBOL", help="call this function, not the built-in probe")
    parser.add_argument("--format", metavar="FORMAT", help="print a USDT probe's operands with this printf format")
    parser.add_argument(
        "--load", action="append", default=[], metavar="LIB", help="make the file load this library at start"
    )
    add_despite_seccomp(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    options: dict[str, Any] = {"inline": arguments.inline, "probe": arguments.probe, "format": arguments.format}
    options["despite_seccomp"] = arguments.despite_seccomp
    if is_for_file(arguments):
        options |= {"load": arguments.load} | destination(arguments)
        with making_lasting_objects():
            outcome = markpatch.enable(*arguments.words, **options)
        report(arguments, arguments.words[0], outcome, "on")
        return 0
    if arguments.load:
        raise markpatch.MarkpatchError("--load is for files; `markpatch load --pid` loads a library into a process")
    options |= {"children": arguments.children}
    return switch_processes(arguments, functools.partial(markpatch.enable_process, **options), "on")
