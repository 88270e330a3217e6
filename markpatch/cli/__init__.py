"""The command line. Each verb's module parses its arguments, calls the API and prints."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

import markpatch
from markpatch.cli import (
    auditing,
    config,
    diffing,
    fencing,
    listing,
    loading,
    running,
    runtime,
    showing,
    switching,
    tracing,
)
from markpatch.cli.terminal import say

_VERBS = (config, listing, showing, switching, auditing, diffing, fencing, runtime, running, loading, tracing)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="markpatch", description="Find, check and switch the markers in ELF binaries."
    )
    parser.add_argument("--version", action="version", version=f"markpatch {markpatch.__version__}")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _VERBS:
        module.register(verbs)
    return parser


def _leave(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)  # unwinds, so that temporary files go


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _leave)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except markpatch.MarkpatchError as error:
        for line in error.lines():
            say(line)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        say(f"{error.filename or 'standard output'}: {error.strerror}")
        return 2
    return status
