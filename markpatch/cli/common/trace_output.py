"""How `trace`, `stat` and `record` write their output, print notices, and end."""

import contextlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

import markpatch
from markpatch.api.common.traces import TraceOptions, open_destination
from markpatch.cli.common.streams import give_up_on
from markpatch.cli.common.terminal import counted, say, say_all
from markpatch.tracing.output.destination import OutputKind, TraceOutput

_GRACE_SECONDS = 2  # A command gets this long to act on the Ctrl-C that it received with us.


def open_output(path: str | None, kind: OutputKind, options: TraceOptions) -> TraceOutput:
    """Check and open what -o names. With no path, or with `-`, the output is standard output."""
    if path in (None, "-"):
        sys.stdout.write("")  # This fails if it is closed.
        path = None
    return open_destination(path, kind, options)


class NoticePrinter:
    """Prints each notice of a trace once. Another thread may add notices at any time."""

    def __init__(self, notices: list[str]) -> None:
        self._notices = notices
        self._printed_count = 0

    def has_new(self) -> bool:
        """Return whether any notice has not been printed yet."""
        return len(self._notices) > self._printed_count

    def print_new(self) -> None:
        """Print the notices that have come since the last call."""
        new = self._notices[self._printed_count :]
        self._printed_count += len(new)
        say_all(new)


def run_to_end(trace: markpatch.Trace, output: TraceOutput, write: Callable[[TextIO, NoticePrinter], None]) -> int:
    """Have `write` write a trace's events, close the trace, and return the exit status. Raises RefusedError."""
    with trace, _stopping_on_signals(trace) as signals:
        stream, notices = output.begin(), NoticePrinter(trace.notices)
        try:
            write(stream, notices)
            status = 0
        except BrokenPipeError:
            give_up_on(stream)
            status = 128 + signal.SIGPIPE
        trace.close()
        notices.print_new()
        if trace.dropped:
            say(f"dropped {counted(trace.dropped, 'event')}; a larger --buffer-size or --threads may keep them")
        if trace.process:
            status = _await_command(trace, signals)
    trace.check_refusals()
    return status


@contextlib.contextmanager
def _stopping_on_signals(trace: markpatch.Trace) -> Iterator[list[int]]:
    """Stop the trace at the first signal, so that its output is finished. A second signal is handled as usual.

    The block gets a list, to which the number of the first signal is added.
    """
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
        if number != signal.SIGHUP or handler != signal.SIG_IGN:  # nohup has us ignore SIGHUP.
            signal.signal(number, stop)
    try:
        yield signals
    finally:
        restore()


def _await_command(trace: markpatch.Trace, signals: list[int]) -> int:
    """Wait for the command, and return its status as a shell would. After a signal, it may be left running."""
    if trace.status is None and not signals:
        say(f"the trace has ended; waiting for process {trace.pid}")
    while trace.status is None and not signals:
        time.sleep(0.01)
    deadline = time.monotonic() + _GRACE_SECONDS
    while (status := trace.status) is None:
        if time.monotonic() > deadline:
            say(f"process {trace.pid} runs on, untraced")
            return 128 + signals[0]
        time.sleep(0.01)
    return status if status >= 0 else 128 - status
