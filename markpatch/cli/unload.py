"""`markpatch unload` takes a probe library out of a running process."""

import argparse

import markpatch
from markpatch.cli.common.options import Verbs, add_process_and_library, only_one
from markpatch.cli.common.terminal import say_all


def register(verbs: Verbs) -> None:
    """Add `unload` to the command line."""
    parser = verbs.add_parser(
        "unload",
        help="detach a probe library's functions, and unload it",
        epilog="example: markpatch unload --pid 1234 ./probe.so",
    )
    add_process_and_library(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    pid = only_one("--pid", arguments.pids)
    notices = markpatch.unload(pid, arguments.library, despite_seccomp=arguments.despite_seccomp)
    say_all(notices or [f"process {pid}: unloaded {arguments.library}"])
    return 0
