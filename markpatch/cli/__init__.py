"""The command line. Each verb has a module of its name, which parses its arguments, calls the API and prints."""

import argparse
import contextlib
import errno
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import markpatch
from markpatch import progress
from markpatch.cli.common.module_finder import find_own_modules_directly
from markpatch.cli.common.streams import give_up_on, prepare_streams
from markpatch.cli.common.terminal import say

_NO_MEMORY = "out of memory; raise the limit (ulimit -v, or the container's), or give fewer files or patterns"
_MEMORY_TO_WORK = 32 << 20  # With fewer bytes than this free, a late import may fail for lack of memory.
_MEMORY_TO_REPORT = 3 << 19  # These bytes are set aside to report a lack of memory. Python asks for a MiB at a time.

# The verbs, in the order of --help. Each is a module of this package with a function `register`.
_VERBS = (
    *("config", "list", "show", "enable", "disable", "audit", "diff", "fence", "patch", "revert"),
    *("runtime", "run", "load", "unload", "trace", "stat", "record"),
)


class _StoreOne(argparse.Action):
    """Stores an argument, as argparse does by default, and warns if that replaces an earlier one."""

    _is_given = False

    def __call__(
        self, _: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        if option and self._is_given:
            advice = "; PATTERN=FORMAT gives each pattern its own" if self.dest == "format" else ""
            say(f"warning: {option} takes one value, so {value!r} replaces {getattr(namespace, self.dest)!r}{advice}")
        self._is_given = True
        setattr(namespace, self.dest, value)


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Formats help as wide as the terminal. argparse would import shutil to find that width, even with no --help."""

    def __init__(self, prog: str) -> None:
        columns = os.environ.get("COLUMNS", "")
        width = int(columns) if columns.isdecimal() else 0
        with contextlib.suppress(OSError):
            width = width or os.get_terminal_size(1).columns
        super().__init__(prog, width=(width or 80) - 2)


class _Parser(argparse.ArgumentParser):
    """An argument parser that keeps each example on one line, and warns of a repeated option."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=_HelpFormatter)
        self.register("action", None, _StoreOne)


def _verbs_needed_for(argv: Sequence[str]) -> Sequence[str]:
    """Return the verbs whose options the parser must know. The help and a mistyped verb need all of them."""
    if argv and argv[0] == "--version":
        return ()
    return argv[:1] if argv and argv[0] in _VERBS else _VERBS


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    """Parse the command line. Only the module of the given verb is imported, which keeps start-up short."""
    parser = _Parser(
        prog="markpatch", description="Mark, trace and patch Linux programs, in their files or while they run."
    )
    parser.add_argument("--version", action="version", version=f"markpatch {markpatch.__version__}")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in _verbs_needed_for(argv):
        importlib.import_module(f"markpatch.cli.{name}").register(verbs)
    arguments, rest = parser.parse_known_args(argv)
    # argparse ends a list of operands at the next option, so those that follow it are added here.
    operands = getattr(arguments, "words", getattr(arguments, "files", None))
    if rest and (operands is None or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if operands is not None:
        operands += rest
    return arguments


def _exit_on_signal(number: int, _frame: FrameType | None) -> None:
    """Exit by an exception, so that temporary files are removed on the way out."""
    sys.exit(128 + number)


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """Hide a MemoryError from the clean-up of a generator, since `main` reports the lack of memory once."""
    if event.exc_type is not MemoryError:
        sys.__unraisablehook__(event)


def _run(argv: Sequence[str]) -> int:
    gc.set_threshold(100_000)  # Our tables hold many small objects and no cycles, so frequent collection is wasted.
    sys.unraisablehook = _report_unraisable
    arguments = _parse(argv)
    progress.show_on(sys.stderr)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _exit_on_signal)
    status: int = arguments.run(arguments)
    return status


def _lacks_memory(error: Exception) -> bool:
    """Return whether an error comes from a lack of memory.

    Python's compiler, and libraries as they load, report that in many ways. So this also tests whether any is left.
    """
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    try:
        bytes(_MEMORY_TO_WORK)
    except MemoryError:
        return True
    return False


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb, and return the exit status."""
    prepare_streams()
    if argv is None:  # This process is ours, and not a program's that calls `main`.
        find_own_modules_directly()
        # Looking for translations of argparse's messages imports `locale`, and there are none.
        vars(argparse)["_"] = lambda message: message
    try:
        reserve = bytes(_MEMORY_TO_REPORT)
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            del reserve
            if argv is None:  # Python is about to exit, and would take up to 0.1 s to collect our objects first.
                gc.freeze()
            sys.stdout.flush()
    except markpatch.MarkpatchError as error:
        messages = error.lines()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if _lacks_memory(error):
            messages = [_NO_MEMORY]  # It is printed below, once the traceback has released the memory.
        elif isinstance(error, OSError):
            give_up_on(sys.stdout)
            if isinstance(error, BrokenPipeError):
                return 128 + signal.SIGPIPE
            messages = [f"{error.filename or 'standard output'}: {error.strerror}"]
        else:
            raise
    for message in messages:
        say(message)
    return 2


def run_and_exit() -> NoReturn:
    """Be the `markpatch` command: run one verb, and end the process at once.

    Python would first take 4 ms to free its modules. A verb closes its own files and waits for its own threads and
    children, so nothing else is left to do. `python -m markpatch` exits in the usual way, as a profiler needs.
    """
    status = main()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # `main` has reported that.
            stream.flush()
    os._exit(status)
