"""What `trace`, `stat` and `record` share: their options, their output, and how they end."""

import argparse
import contextlib
import re
import signal
import string
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

import markpatch
from markpatch.api.trace import TraceOptions, open_destination
from markpatch.cli.common.streams import give_up_on
from markpatch.cli.common.terminal import add_children, add_despite_seccomp, counted, only_one, say, say_all
from markpatch.cli.run import given_environment
from markpatch.tracing.buffers.shared_file import DEFAULT_THREADS
from markpatch.tracing.filter.parser import parse_where
from markpatch.tracing.output.destination import OutputKind, TraceOutput

WHAT = "[-e PATTERN[=FORMAT]]... [-f FUNCTION]... [--where EXPR] [--stack]"

_GRACE = 2  # seconds for a command to act on the Ctrl-C that it got with us
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60}
_SECONDS_IN |= {"h": 60 * 60, "d": 24 * 60 * 60}


def add_watching(parser: argparse.ArgumentParser, can_replay: bool = True) -> None:
    """The options that say what to record, and from where."""
    add = parser.add_argument
    add("-e", dest="patterns", action="extend", nargs="+", default=[], metavar="PATTERN", help="markers or USDT probes")
    add(
        "-f",
        dest="functions",
        action="extend",
        nargs="+",
        default=[],
        metavar="FUNCTION",
        help="the entries and returns of PATTERN[@MODULE][=FORMAT], where the format reads the arguments",
    )
    add(
        "--where",
        action="append",
        default=[],
        metavar="EXPR",
        help="only what passes a test, such as 'arg0 == 3 and duration > 10ms'; several must all pass",
    )
    add("--stack", action="store_true", help="record each event's callers")
    add("--count", type=int, metavar="N", help="stop after this many events")
    add("--duration", type=_seconds, metavar="TIME", help="stop after this long, such as 500ms, 10s or 2m")
    add(
        "--buffer-size",
        type=_size,
        metavar="BYTES",
        help="for each thread (default: 8M; under stat and record, 64M for the first four)",
    )
    add("--threads", type=int, default=DEFAULT_THREADS, metavar="N", help="that can record at once (default: 256)")
    add("--cc", metavar="COMPILER", help="what builds the runtime, where ptrace is forbidden (default: $CC, or cc)")
    add("--pid", dest="pids", type=int, action="append", metavar="PID", help="a running process; it can be repeated")
    add_children(parser)
    add_despite_seccomp(parser)
    if can_replay:
        add("-i", "--input", action="append", metavar="RECORDING", help="read what `record` wrote; - is standard input")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    parser.set_defaults(input=None)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,12})(?:([KMG])(?:i?B)?)?", text, re.IGNORECASE | re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K or 8M")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _seconds(text: str) -> float:
    """Read a length of time. A number with no unit is in seconds."""
    number = text.strip().rstrip(string.ascii_letters + "µμ")
    unit = text.strip().removeprefix(number).lower() or "s"
    try:
        return float(number) * _SECONDS_IN[unit]
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a time such as 500ms, 10s or 2m; the units are ns, us, ms, s, m, h and d"
        ) from None


def _all_of(conditions: list[str]) -> str | None:
    """Join the expressions of several --where. Each is parsed alone first, so that an error points into it."""
    if len(conditions) < 2:
        return conditions[0] if conditions else None
    for condition in conditions:
        parse_where(condition)
    return " and ".join(f"({condition})" for condition in conditions)


def options_of(arguments: argparse.Namespace) -> TraceOptions:
    """The API's keywords for those."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    return TraceOptions(
        functions=arguments.functions,
        where=_all_of(arguments.where),
        stack=arguments.stack,
        count=arguments.count,
        duration=arguments.duration,
        command=command or None,
        pid=arguments.pids,
        input=only_one("--input", arguments.input) if arguments.input else None,
        children=arguments.children,
        despite_seccomp=arguments.despite_seccomp,
        buffer_size=arguments.buffer_size,
        threads=arguments.threads,
        cc=arguments.cc,
        env=given_environment(),
        adopt_orphans=True,
    )


def opened_output(path: str | None, kind: OutputKind, options: TraceOptions) -> TraceOutput:
    """Check and open what -o names. No path, like -, is standard output."""
    if path in (None, "-"):
        sys.stdout.write("")  # This fails if it is closed.
        path = None
    return open_destination(path, kind, options)


class Unsaid:
    """The notices of a trace, to which another thread may add at any time."""

    def __init__(self, notices: list[str]) -> None:
        self._notices, self._said = notices, 0

    def __bool__(self) -> bool:
        return len(self._notices) > self._said

    def say(self) -> None:
        """Print those that are new."""
        new = self._notices[self._said :]
        self._said += len(new)
        say_all(new)


def watch(trace: markpatch.Trace, output: TraceOutput, job: Callable[[TextIO, Unsaid], None]) -> int:
    """Run a job that writes out a trace, and return the exit status."""
    with trace, _stopping_on_signals(trace) as signals:
        stream, unsaid = output.begin(), Unsaid(trace.notices)
        try:
            job(stream, unsaid)
            status = 0
        except BrokenPipeError:
            give_up_on(stream)
            status = 128 + signal.SIGPIPE
        trace.close()
        unsaid.say()
        if trace.dropped:
            say(f"dropped {counted(trace.dropped, 'event')}; a larger --buffer-size or --threads may keep them")
        return _await_command(trace, signals) if trace.process else status


@contextlib.contextmanager
def _stopping_on_signals(trace: markpatch.Trace) -> Iterator[list[int]]:
    """The first signal lets the output finish. A second is handled as usual."""
    signals: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def stop(number: int, _frame: object) -> None:
        signals.append(number)
        trace.stop()
        restore()

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number, handler in before.items():
        if number != signal.SIGHUP or handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        yield signals
    finally:
        restore()


def _await_command(trace: markpatch.Trace, signals: list[int]) -> int:
    """Its status as a shell would give it. After a signal, a command that does not end is left running."""
    if trace.status is None and not signals:
        say(f"the trace has ended; waiting for process {trace.pid}")
    while trace.status is None and not signals:
        time.sleep(0.01)
    deadline = time.monotonic() + _GRACE
    while (status := trace.status) is None:
        if time.monotonic() > deadline:
            say(f"process {trace.pid} runs on, untraced")
            return 128 + signals[0]
        time.sleep(0.01)
    return status if status >= 0 else 128 - status
