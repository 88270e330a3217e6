"""The command line. Each verb's module parses its arguments, calls the API and prints."""

import argparse
import errno
import gc
import importlib
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import markpatch
from markpatch import progress
from markpatch.cli.common.streams import give_up_on, prepare_streams
from markpatch.cli.common.terminal import say

_NO_MEMORY = "out of memory; raise the limit (ulimit -v, or the container's), or give fewer files or patterns"
_ROOM_TO_WORK = 32 << 20  # bytes; more than the largest library that is loaded late
_ROOM_TO_REPORT = 3 << 19  # bytes, set aside for saying that memory has run out; Python asks for a MiB at a time
_MODULES = {
    "config": "config",
    "list": "list",
    "show": "show",
    "enable": "enable",
    "disable": "enable",
    "audit": "audit",
    "diff": "diff",
    "fence": "fence",
    "patch": "patch",
    "runtime": "runtime",
    "run": "run",
    "load": "load",
    "unload": "load",
    "trace": "trace",
    "stat": "stat",
    "record": "record",
}


class _StoreOne(argparse.Action):
    """Stores an argument, as argparse does by default, and says so if that drops an earlier one."""

    _is_given = False

    def __call__(
        self, _: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        if option and self._is_given:
            advice = "; PATTERN=FORMAT gives each pattern its own" if self.dest == "format" else ""
            say(f"warning: {option} takes one value, so {value!r} replaces {getattr(namespace, self.dest)!r}{advice}")
        self._is_given = True
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, formatter_class=argparse.RawDescriptionHelpFormatter)  # so an example is one line
        self.register("action", None, _StoreOne)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="markpatch", description="Find, check and switch the markers in ELF binaries.")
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


def _report_unraisable(event: "sys.UnraisableHookArgs") -> None:
    """A generator that is closed for lack of memory may lack it too. That is said once, by `main`."""
    if event.exc_type is not MemoryError:
        sys.__unraisablehook__(event)


def _silence_libraries() -> None:
    """hashlib logs a traceback for each hash that it has no memory to load. `main` says what matters, once."""
    import logging

    logging.disable()


def _run(argv: Sequence[str]) -> int:
    gc.set_threshold(100_000)  # tables of many small objects, with no cycles, make frequent collection costly
    sys.unraisablehook = _report_unraisable
    if "list" not in argv[:1]:  # which loads no library that logs, and starts 10 ms sooner without this
        _silence_libraries()
    arguments = _parse(argv)
    progress.show_on(sys.stderr)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _leave)
    status: int = arguments.run(arguments)
    return status


def _lacks_memory(error: Exception) -> bool:
    """Python's compiler, and libraries as they load, report that in many ways. So the test is whether any is left."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    try:
        bytes(_ROOM_TO_WORK)
    except MemoryError:
        return True
    return False


def main(argv: Sequence[str] | None = None) -> int:
    """Run one verb, and return the exit status."""
    prepare_streams()
    try:
        reserve = bytes(_ROOM_TO_REPORT)
        try:
            return _run(sys.argv[1:] if argv is None else argv)
        finally:
            del reserve
            sys.stdout.flush()
    except markpatch.MarkpatchError as error:
        messages = error.lines()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if _lacks_memory(error):
            messages = [_NO_MEMORY]  # said below, once the traceback has let go of what took the memory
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
