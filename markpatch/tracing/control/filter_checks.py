"""Looks for new seccomp filters for the threads that wait in c_src/tracing_agent/filter_checks.c."""

import threading
import time
from collections.abc import Callable

from markpatch.layouts.buffers import TraceSharedStruct
from markpatch.tracing.buffers.shared_file import Buffers

_CHECKED_SECONDS = 1.0  # A filter is expected for this long after a process has set no_new_privs.
_PAUSE_SECONDS = 0.0002


class FilterChecks:
    """Answers from a thread of its own, since the monitor may be busy with the very thread that asks."""

    def __init__(self, buffers: Buffers, check: Callable[[], None]) -> None:
        """`check` tells the agent of each process about any filter that it has not seen."""
        self._shared = TraceSharedStruct.from_address(buffers.address)
        self._check = check
        self._deadline = 0.0
        self._lock = threading.Lock()  # It guards the deadline and the thread.
        self._thread: threading.Thread | None = None

    def begin(self) -> None:
        """Answer from now on, for a while."""
        with self._lock:
            self._deadline = time.monotonic() + _CHECKED_SECONDS
            self._shared.checks_filters = 1
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="markpatch-filters", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        """Give the last answer now."""
        with self._lock:
            self._deadline, thread = 0.0, self._thread
        if thread:
            thread.join()

    def _run(self) -> None:
        while True:
            is_last = time.monotonic() >= self._deadline
            question = self._shared.filter_questions
            if is_last or question != self._shared.filter_answers:
                self._check()
                self._shared.filter_answers = question
            with self._lock:
                if is_last and time.monotonic() >= self._deadline:
                    self._shared.checks_filters, self._thread = 0, None
                    return
            time.sleep(_PAUSE_SECONDS)
