"""`markpatch revert` takes a named patch out again."""

import argparse

import markpatch
from markpatch.cli.common.edits import add_destination, destination, print_edits
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.terminal import say, say_all


def register(verbs: Verbs) -> None:
    """Add `revert` to the command line."""
    parser = verbs.add_parser(
        "revert",
        help="take a patch out again",
        usage="%(prog)s NAME FILE (-o OUT | --in-place | --dry-run)",
        epilog="example: markpatch revert fix server --in-place",
    )
    parser.add_argument("name", metavar="NAME", help="the patch's name, as `list` shows it")
    parser.add_argument("file", metavar="FILE", help="an executable, library, object file, archive or kernel module")
    add_destination(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    outcome = markpatch.revert(arguments.name, arguments.file, **destination(arguments))
    if arguments.dry_run:
        print_edits(outcome.edits)
    else:
        say(f"{arguments.output or arguments.file}: reverted '{arguments.name}'")
    say_all(outcome.notices)
    return 0
