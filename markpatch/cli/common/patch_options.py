"""The arguments that say what `patch` and `revert` act on: a file, or running processes."""

import argparse
from typing import Any

from markpatch.cli.common.edits import add_destination
from markpatch.cli.common.options import add_children, add_despite_seccomp, add_pid, only_one
from markpatch.errors import MarkpatchError

TARGET_USAGE = """TARGET  FILE (-o OUT | --in-place | --dry-run)
        --pid PID... [--children] [--module GLOB] [--no-wait] [--dry-run]"""


def add_target(parser: argparse.ArgumentParser) -> None:
    """Add FILE and where the result goes, and --pid with the options that go with it."""
    text = "an executable, library, object file, archive or kernel module"
    # With nargs="?", argparse would take FILE to be missing if an option came between NAME and it.
    parser.add_argument("file", metavar="FILE", help=text).required = False
    add_destination(parser, required=False)
    add_pid(parser)
    add_children(parser)
    parser.add_argument(
        "--module",
        metavar="GLOB",
        action="append",
        default=[],
        help="with --pid: look only in the executable or the libraries of this name",
    )
    parser.add_argument(
        "--no-wait",
        action="store_true",
        help="with --pid: do not wait for threads to leave the functions that change, such as an event loop",
    )
    add_despite_seccomp(parser)
    parser.add_argument("--json", action="store_true", help="print the patch and its edits as JSON")


def live_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the options for processes as the API's keyword arguments. With a file, refuses those that need --pid."""
    if arguments.pids and arguments.file is not None:
        raise MarkpatchError(f"{arguments.file}: give either a FILE or --pid")
    if arguments.pids:
        return {
            "pid": arguments.pids,
            "children": arguments.children,
            "module": only_one("--module", arguments.module) if arguments.module else None,
            "wait": not arguments.no_wait,
            "despite_seccomp": arguments.despite_seccomp,
        }
    if arguments.file is None:
        raise MarkpatchError("give a FILE, or --pid PID")
    for option in ("--children", "--module", "--no-wait"):
        if getattr(arguments, option.lstrip("-").replace("-", "_")):
            raise MarkpatchError(f"{option} is for the process that --pid names")
    if not (arguments.output or arguments.in_place or arguments.dry_run):
        raise MarkpatchError(f"{arguments.file}: say where the result goes: -o OUT, --in-place or --dry-run")
    return {"despite_seccomp": arguments.despite_seccomp}
