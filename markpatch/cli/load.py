"""markpatch load, markpatch unload"""

import argparse

import markpatch
from markpatch.cli.common.terminal import Verbs, add_despite_seccomp, only_one, say, say_all


def register(verbs: Verbs) -> None:
    """Add this module's verbs to the command line."""
    load = verbs.add_parser(
        "load",
        help="load a probe library into a running process",
        epilog="example: markpatch load --pid 1234 ./probe.so",
    )
    unload = verbs.add_parser(
        "unload",
        help="detach a probe library's probes, and unload it",
        epilog="example: markpatch unload --pid 1234 ./probe.so",
    )
    for parser in (load, unload):
        parser.add_argument(
            "--pid", dest="pids", type=int, action="append", required=True, metavar="PID", help="a running process"
        )
        parser.add_argument("library", metavar="LIB")
        add_despite_seccomp(parser)
    load.set_defaults(run=_load)
    unload.set_defaults(run=_unload)


def _load(arguments: argparse.Namespace) -> int:
    pid = only_one("--pid", arguments.pids)
    markpatch.load(pid, arguments.library, despite_seccomp=arguments.despite_seccomp)
    say(f"process {pid}: loaded {arguments.library}")
    return 0


def _unload(arguments: argparse.Namespace) -> int:
    pid = only_one("--pid", arguments.pids)
    notices = markpatch.unload(pid, arguments.library, despite_seccomp=arguments.despite_seccomp)
    say_all(notices or [f"process {pid}: unloaded {arguments.library}"])
    return 0
