"""`markpatch load` loads a probe library into a running process."""

import argparse

import markpatch
from markpatch.cli.common.options import Verbs, add_process_and_library, only_one
from markpatch.cli.common.terminal import say


def register(verbs: Verbs) -> None:
    """Add `load` to the command line."""
    parser = verbs.add_parser(
        "load",
        help="load a probe library into a running process",
        epilog="example: markpatch load --pid 1234 ./probe.so",
    )
    add_process_and_library(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    pid = only_one("--pid", arguments.pids)
    markpatch.load(pid, arguments.library, despite_seccomp=arguments.despite_seccomp)
    say(f"process {pid}: loaded {arguments.library}")
    return 0
