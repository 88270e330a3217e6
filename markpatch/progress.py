"""Shows the progress of long work. Nothing is shown unless the command line has called `show_on` with a terminal.

Work says what it is doing with `working` or `tracked`, and those may nest. While there is any, a thread keeps one line
up to date with the innermost, so that work which has no loop of its own shows too.
"""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator
from typing import TextIO, TypeVar

T = TypeVar("T")

QUIET_SECONDS = 0.5  # work that is done by then shows nothing
_INTERVAL = 0.1


class _Activity:
    """One piece of work, with a count of its items if it has any."""

    def __init__(self, doing: str, total: int | None = None) -> None:
        self.doing, self.total, self.done = doing, total, 0

    def __str__(self) -> str:
        return self.doing if self.total is None else f"{self.doing}: {self.done} of {self.total}"


class _StatusLine:
    """The line of a terminal on which progress is shown. Any thread may use it."""

    def __init__(self, stream: TextIO) -> None:
        import threading

        self._stream = stream
        self._lock = threading.RLock()  # A generator's clean-up may come while its thread holds this.
        self._activities: list[_Activity] = []
        self._began = 0.0  # when the outermost activity did
        self._is_drawn = self._is_refreshing = False

    @contextlib.contextmanager
    def showing(self, activity: _Activity) -> Iterator[None]:
        """Show an activity while the block runs. The line is erased when the last one ends."""
        with self._lock:
            self._activities.append(activity)
            if len(self._activities) == 1:
                self._began = time.monotonic()
                self._draw()
            if not self._is_refreshing:
                self._start_refreshing()
        try:
            yield
        finally:
            if self in _terminal:  # It is not in a forked child, where the lock may be held for good.
                with self._lock:
                    if activity in self._activities:  # A loop inside it that an error has left ends with it.
                        del self._activities[self._activities.index(activity) :]
                    if not self._activities:
                        self._erase()

    @contextlib.contextmanager
    def erased(self) -> Iterator[None]:
        """Keep the line empty while the block runs."""
        with self._lock:
            self._erase()
            yield

    def _start_refreshing(self) -> None:
        """Start the thread, with every signal blocked. Ctrl-Z must not reach it while a traced thread is held."""
        import threading

        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with contextlib.suppress(RuntimeError):  # Threads are short, and the work matters more.
                threading.Thread(target=self._refresh, name="markpatch-progress", daemon=True).start()
                self._is_refreshing = True
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _refresh(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with self._lock:
                if not self._activities:
                    self._is_refreshing = False
                    return
                self._draw()

    def _draw(self) -> None:
        if (seconds := time.monotonic() - self._began) >= QUIET_SECONDS:
            self._write(f"\r{self._activities[-1]} ({seconds:.0f} s)\x1b[K")
            self._is_drawn = True

    def _erase(self) -> None:
        if self._is_drawn:
            self._write("\r\x1b[K")
            self._is_drawn = False

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # The terminal has hung up.
            print(text, end="", file=self._stream, flush=True)


_terminal: list[_StatusLine] = []  # It has one item if progress is to be shown.
os.register_at_fork(after_in_child=lambda: _terminal.clear())


def show_on(stream: TextIO) -> None:
    """Show progress on this stream from now on, if it is a terminal that can erase a line."""
    _terminal[:] = [_StatusLine(stream)] if stream.isatty() and os.environ.get("TERM") != "dumb" else []


@contextlib.contextmanager
def working(doing: str) -> Iterator[None]:
    """Show the label `doing` and the time so far, if a block takes a while. This can also decorate a function."""
    with _terminal[0].showing(_Activity(doing)) if _terminal else contextlib.nullcontext():
        yield


def tracked(items: Collection[T], doing: str) -> Iterator[T]:
    """Yield the items. If that takes a while, show a count on the terminal after the label `doing`."""
    return _counted(items, _terminal[0], _Activity(doing, len(items))) if _terminal else iter(items)


def _counted(items: Collection[T], line: _StatusLine, activity: _Activity) -> Iterator[T]:
    with line.showing(activity):
        for item in items:
            yield item
            activity.done += 1


def set_aside() -> contextlib.AbstractContextManager[None]:
    """Keep progress off the terminal while a block prints a message there."""
    return _terminal[0].erased() if _terminal else contextlib.nullcontext()
