"""markpatch config"""

import argparse

import markpatch
from markpatch.cli.terminal import Verbs


def register(verbs: Verbs) -> None:
    """Add this module's verbs to the command line."""
    parser = verbs.add_parser("config", help="print the compiler flags that find markpatch.h")
    parser.add_argument("--cflags", action="store_true", required=True, help="the flags for compiling")
    parser.set_defaults(run=_run)


def _run(_arguments: argparse.Namespace) -> int:
    print(*markpatch.cflags())
    return 0
