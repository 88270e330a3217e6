"""Command-line options that several verbs share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from markpatch.errors import MarkpatchError

# The object to which a verb's `register` adds its parser.
if TYPE_CHECKING:
    Verbs: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Verbs = Any

T = TypeVar("T")


def add_pid(parser: argparse.ArgumentParser) -> None:
    """Add --pid, which gives the list `pids`."""
    text = "act on this running process, not on a file; it can be repeated"
    parser.add_argument("--pid", dest="pids", type=int, action="append", default=[], metavar="PID", help=text)


def only_one(option: str, values: Sequence[T]) -> T:
    """Return the one value of an option such as --pid. Raises MarkpatchError if it was given different values."""
    if len(set(values)) > 1:
        given = " and ".join(map(str, dict.fromkeys(values)))
        raise MarkpatchError(f"{option} takes one value here, and was given {given}; run the command once for each")
    return values[0]


def add_children(parser: argparse.ArgumentParser) -> None:
    """Add --children."""
    parser.add_argument("--children", action="store_true", help="with --pid: also the descendants that it has now")


def add_despite_seccomp(parser: argparse.ArgumentParser) -> None:
    """Add --despite-seccomp."""
    parser.add_argument(
        "--despite-seccomp", action="store_true", help="go on though a seccomp filter could kill the program"
    )


def add_process_and_library(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `load` and `unload`."""
    parser.add_argument(
        "--pid", dest="pids", type=int, action="append", required=True, metavar="PID", help="a running process"
    )
    parser.add_argument("library", metavar="LIB", help="a shared library that calls mark_attach")
    add_despite_seccomp(parser)


def command_of(arguments: argparse.Namespace) -> list[str]:
    """Return the command to run and its arguments, without the `--` before them."""
    command: list[str] = arguments.command
    return command[1:] if command[:1] == ["--"] else command
