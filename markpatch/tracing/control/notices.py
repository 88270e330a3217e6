"""Collects the messages that a live trace has for the user."""

import contextlib
from collections.abc import Iterable, Iterator

from markpatch.errors import MarkpatchError
from markpatch.targets.process.procfs.maps import is_ending
from markpatch.targets.process.ptrace.tracee import OutOfDateError


class Notices:
    """Adds each message once to `messages`, which is the list that the user sees as `Trace.notices`."""

    def __init__(self, messages: list[str]) -> None:
        self.messages = messages
        self._added: set[str] = set()

    def add(self, message: str) -> None:
        """Add a message, unless it has been added before."""
        if message not in self._added:
            self._added.add(message)
            self.messages.append(message)

    def add_all(self, messages: Iterable[str]) -> None:
        """Add each of the messages that has not been added before."""
        for message in messages:
            self.add(message)

    @contextlib.contextmanager
    def on_failure(self, pid: int, consequence: str) -> Iterator[None]:
        """Turn a failure of some work on one process into a notice, so that the trace of the others goes on."""
        try:
            yield
        except OutOfDateError:
            pass  # The process has ended, or the monitor will come across it again.
        except (MarkpatchError, OSError) as error:
            if not is_ending(pid):
                self.add(f"{'; '.join(str(error).splitlines())} ({consequence})")
