"""Shows the progress of long work. Nothing is shown unless the command line has called `show_on`."""

import time
from collections.abc import Collection, Iterator
from typing import TextIO, TypeVar

T = TypeVar("T")

QUIET_SECONDS = 0.5  # work that is done by then shows nothing
_INTERVAL = 0.1
_terminal: list[TextIO] = []  # the stream to show progress on, or empty


def show_on(stream: TextIO) -> None:
    """Show progress on this stream from now on, if it is a terminal."""
    _terminal[:] = [stream] if stream.isatty() else []


def tracked(items: Collection[T], doing: str) -> Iterator[T]:
    """Yield the items. If that takes a while, show a count on the terminal after the label `doing`."""
    due, shown = time.monotonic() + QUIET_SECONDS, False
    try:
        for done, item in enumerate(items):
            if _terminal and (now := time.monotonic()) >= due:
                print(f"\r{doing}: {done} of {len(items)}\x1b[K", end="", file=_terminal[0], flush=True)
                due, shown = now + _INTERVAL, True
            yield item
    finally:
        if shown:
            print("\r\x1b[K", end="", file=_terminal[0], flush=True)
