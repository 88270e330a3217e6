"""`markpatch runtime` builds libmarkpatch."""

import argparse

import markpatch
from markpatch.cli.common.options import Verbs


def register(verbs: Verbs) -> None:
    """Add `runtime` to the command line."""
    parser = verbs.add_parser(
        "runtime",
        help="build libmarkpatch, which attaches probe functions to markers",
        epilog="example: markpatch runtime -o rt",
    )
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="where the libraries and headers go")
    parser.add_argument("--cc", metavar="'COMPILER FLAGS'", help="the C compiler; by default $CC, or cc")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    print(markpatch.build_runtime(arguments.output, arguments.cc))
    return 0
