"""The command line. Each verb's module parses its arguments, calls the API and prints."""

import argparse
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

import markpatch
from markpatch import progress
from markpatch.cli.terminal import say

_MODULES = {
    "config": "config",
    "list": "listing",
    "show": "showing",
    "enable": "switching",
    "disable": "switching",
    "audit": "auditing",
    "diff": "diffing",
    "fence": "fencing",
    "runtime": "runtime",
    "run": "running",
    "load": "loading",
    "unload": "loading",
    "trace": "tracing",
}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="markpatch", description="Find, check and switch the markers in ELF binaries."
    )
    parser.add_argument("--version", action="version", version=f"markpatch {markpatch.__version__}")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [_MODULES[argv[0]]] if argv and argv[0] in _MODULES else dict.fromkeys(_MODULES.values()):
        importlib.import_module(f"markpatch.cli.{name}").register(verbs)
    arguments, rest = parser.parse_known_args(argv)
    # argparse gives a list of operands only those that come before the next option.
    operands = getattr(arguments, "words", getattr(arguments, "files", None))
    if rest and (operands is None or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if operands is not None:
        operands += rest
    return arguments


def _leave(number: int, _frame: FrameType | None) -> None:
    sys.exit(128 + number)  # unwinds, so that temporary files go


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(100_000)  # tables of many small objects, with no cycles, make frequent collection costly
    progress.show_on(sys.stderr)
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
