"""`markpatch fence` inserts missing memory barriers."""

import argparse

import markpatch
from markpatch.cli.common.edits import add_destination, destination, print_edits
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.terminal import counted, say, say_all


def register(verbs: Verbs) -> None:
    """Add `fence` to the command line."""
    parser = verbs.add_parser(
        "fence",
        help="insert the memory barriers that the audit finds missing",
        epilog="example: markpatch fence loader.ko -o fenced.ko",
    )
    parser.add_argument("file", metavar="FILE")
    add_destination(parser)
    parser.add_argument(
        "--before",
        action="append",
        default=[],
        metavar="PLACE",
        help="insert a full barrier before this instruction instead: a PLACE as for patch; may be repeated",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    outcome = markpatch.fence(arguments.file, before=arguments.before, **destination(arguments))
    if not outcome.edits:
        say(f"{arguments.file}: no barrier is missing")
    elif arguments.dry_run:
        print_edits(outcome.edits)
    else:
        places = sum(edit.subject == "barrier" for edit in outcome.edits)
        say(f"{arguments.output or arguments.file}: added barriers in {counted(places, 'place')}")
    say_all(outcome.notices)
    return 0
