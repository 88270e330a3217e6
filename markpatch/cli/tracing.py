"""markpatch trace"""

import argparse
import contextlib
import os
import re
import select
import signal
import sys
import time
from collections.abc import Iterator
from typing import TextIO

import markpatch
from markpatch.cli.running import given_environment
from markpatch.cli.streams import give_up_on
from markpatch.cli.terminal import Verbs, add_children, add_despite_seccomp, counted, say, say_all
from markpatch.tracing.buffers import DEFAULT_SIZE, DEFAULT_THREADS
from markpatch.tracing.output import Writer, writer

_GRACE = 2  # seconds for a command to act on the Ctrl-C that it got with us


def register(verbs: Verbs) -> None:
    """Add this module's verbs to the command line."""
    parser = verbs.add_parser(
        "trace",
        help="show a program's markers and USDT probes as they are hit",
        usage="%(prog)s -e PATTERN[=FORMAT]... [--json | --perfetto] [-o OUT] [options] (--pid PID... | -- COMMAND...)",
    )
    add = parser.add_argument
    add("-e", dest="patterns", action="extend", nargs="+", default=[], metavar="PATTERN", help="the markers to trace")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--json", dest="kind", action="store_const", const="json", help="one JSON object a line")
    kinds.add_argument("--perfetto", dest="kind", action="store_const", const="perfetto", help="Chrome trace JSON")
    add("-o", "--output", metavar="OUT", help="write to this file; - is standard output, the default")
    add("--count", type=int, metavar="N", help="stop after this many events")
    add("--duration", type=float, metavar="SECONDS", help="stop after this long")
    add("--buffer-size", type=_size, default=DEFAULT_SIZE, metavar="BYTES", help="for each thread (default: 8M)")
    add("--threads", type=int, default=DEFAULT_THREADS, metavar="N", help="that can record at once (default: 256)")
    add("--cc", metavar="COMPILER", help="what builds the runtime, where ptrace is forbidden (default: $CC, or cc)")
    add("--pid", dest="pids", type=int, action="append", metavar="PID", help="a running process; it can be repeated")
    add_children(parser)
    add_despite_seccomp(parser)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")
    parser.set_defaults(run=_trace, kind="text")


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,12})(?:([KMG])(?:i?B)?)?", text, re.IGNORECASE | re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K or 8M")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _trace(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    with _Output(None if arguments.output == "-" else arguments.output) as output:
        trace = markpatch.trace(
            *arguments.patterns,
            command=command or None,
            pid=arguments.pids,
            children=arguments.children,
            despite_seccomp=arguments.despite_seccomp,
            buffer_size=arguments.buffer_size,
            threads=arguments.threads,
            count=arguments.count,
            duration=arguments.duration,
            cc=arguments.cc,
            env=given_environment(),
            adopt_orphans=True,
        )
        with trace, _stopping_on_signals(trace) as signals:
            stream, unsaid = output.begin(), _Unsaid(trace.notices)
            try:
                _copy(trace, writer(arguments.kind, stream), stream, unsaid)
                status = 0
            except BrokenPipeError:
                give_up_on(stream)
                status = 128 + signal.SIGPIPE
            trace.close()
            unsaid.say()
            if trace.dropped:
                say(f"dropped {counted(trace.dropped, 'event')}; a larger --buffer-size or --threads may keep them")
            return _await_command(trace, signals) if trace.process else status


class _Unsaid:
    """The notices of a trace, to which another thread may add at any time."""

    def __init__(self, notices: list[str]) -> None:
        self._notices, self._said = notices, 0

    def say(self) -> None:
        new = self._notices[self._said :]
        self._said += len(new)
        say_all(new)


class _Output(contextlib.ExitStack):
    """Opened before the trace, so that a bad path starts nothing; emptied after, so that a refusal loses nothing."""

    def __init__(self, path: str | None) -> None:
        super().__init__()
        self._path, self._stream = path, sys.stdout
        self._is_new = path is not None and not os.path.lexists(path)
        if path is None:
            self._stream.write("")  # fails if it is closed
        else:
            self.push(self._explain)
            try:
                self._stream = self.enter_context(open(path, "a", encoding="utf-8", errors="backslashreplace"))  # noqa: SIM115
            except OSError as error:
                raise markpatch.WriteError(f"{path}: cannot write the trace: {error.strerror}") from error

    def begin(self) -> TextIO:
        self._is_new = False
        if self._path is not None and os.path.isfile(self._path):
            self._stream.truncate(0)
        return self._stream

    def _explain(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._path is not None and self._is_new:
            os.unlink(self._path)
        if isinstance(error, OSError):
            raise markpatch.WriteError(f"{self._path}: cannot write the trace: {error.strerror}") from error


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


def _copy(trace: markpatch.Trace, output: Writer, stream: TextIO, unsaid: _Unsaid) -> None:
    hangups = select.poll()
    with contextlib.suppress(OSError):  # it may have no descriptor
        hangups.register(stream, 0)
    for events in trace.batches():
        unsaid.say()
        if events:
            output.write(events)
        elif hangups.poll(0):
            raise BrokenPipeError
    output.close(trace.dropped)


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
