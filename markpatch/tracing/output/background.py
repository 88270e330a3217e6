"""Has other threads format a flood of events and write it to a file, while the first reads the next ones."""

import queue
import threading
from collections.abc import Callable

_MOST_QUEUED = 8  # functions; each holds a batch of events


class BackgroundWork:
    """Runs functions in order on a thread of its own. That gains time only while they are in C or in the kernel."""

    def __init__(self) -> None:
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue(_MOST_QUEUED)
        self._error: Exception | None = None  # Once a function has raised this, no other is run.
        self._thread = threading.Thread(target=self._serve, name="markpatch-writing", daemon=True)
        self._thread.start()

    def add(self, work: Callable[[], None]) -> None:
        """Queue a function, or raise what an earlier one has raised. This waits while many are queued."""
        self._check()
        self._queue.put(work)

    def wait(self) -> None:
        """Wait until all the functions have returned, and raise what one has raised."""
        self._queue.join()
        self._check()

    def close(self) -> None:
        """End the thread, once it has run what is queued. This does not raise what a function has raised."""
        self._queue.put(None)
        self._thread.join()

    def _check(self) -> None:
        if self._error:
            raise self._error

    def _serve(self) -> None:
        while work := self._queue.get():
            try:
                if not self._error:
                    work()
            except Exception as error:
                self._error = error
            finally:
                self._queue.task_done()
