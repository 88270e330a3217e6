"""`markpatch revert` takes a named patch out again."""

import argparse

import markpatch
from markpatch.cli.common.edits import destination, report_patch
from markpatch.cli.common.options import Verbs
from markpatch.cli.common.patch_options import TARGET_USAGE, add_target, live_arguments


def register(verbs: Verbs) -> None:
    """Add `revert` to the command line."""
    parser = verbs.add_parser(
        "revert",
        help="take a patch out again",
        usage=f"%(prog)s NAME TARGET [--json]\n\n{TARGET_USAGE}",
        epilog="example: markpatch revert fix server --in-place",
    )
    parser.add_argument("name", metavar="NAME", help="the patch's name, as `list` shows it")
    add_target(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    outcome = markpatch.revert(arguments.name, arguments.file, **destination(arguments), **live_arguments(arguments))
    report_patch(arguments, outcome, f"reverted '{arguments.name}'")
    return 0
