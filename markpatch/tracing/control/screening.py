"""Rules out a process's libraries on a second processor, while this one is still importing the tracer.

A large program has dozens of libraries, and searching them for markers and lifecycle hooks takes as long as all the
rest of attaching. Nearly all have neither. A forked child finds out which, from the last library backwards, after
searching the executable for hooks. Nothing waits for the child or depends on it: the matcher searches all that has not
been ruled out by then.
"""

import contextlib
import itertools
import os
import signal
import threading
from collections.abc import Hashable
from typing import NoReturn, Self

from markpatch.arch import architecture_of_host
from markpatch.errors import MarkpatchError
from markpatch.kernel import has_filter, signal_at_parents_end
from markpatch.resources import has_packaged_code
from markpatch.targets.process.procfs.maps import directory_of, read_mappings

_PLAIN, _HOOKLESS = "plain", "hookless"
_MANY_FILES = 12  # Searching fewer takes no longer than forking.


class Screening:
    """The child that screens the libraries of one process, and what it has reported so far."""

    def __init__(self, pid: int | None = None) -> None:
        """Start the child if that is worth while. With no `pid`, nothing is ruled out."""
        self._child, self._reports = 0, -1
        self._received = b"\n"  # It has a line for each finding.
        if pid is not None and _is_worth_forking(pid):
            with contextlib.suppress(OSError):
                self._start(pid)

    def _start(self, pid: int) -> None:
        reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The child runs none of our handlers.
        try:
            self._child = os.fork()
            if self._child == 0:
                _screen(pid, writer)
            self._reports = reader
        finally:
            os.close(writer)
            if not self._child:
                os.close(reader)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def has_ruled_out(self, version: Hashable) -> bool:
        """Return whether the library with this FileVersion is known by now to have nothing for a trace."""
        return self._has_reported(_PLAIN, version)

    def has_ruled_out_hooks(self, version: Hashable) -> bool:
        """Return whether the executable with this FileVersion is known by now to have no lifecycle hook."""
        return self._has_reported(_HOOKLESS, version)

    def _has_reported(self, finding: str, version: Hashable) -> bool:
        self._receive()
        return b"\n" + _line_for(finding, version) in self._received

    def _receive(self) -> bool:
        """Take the reports that have come, and return whether the child is still at work."""
        try:
            while self._child and (data := os.read(self._reports, 1 << 16)):
                self._received += data
        except BlockingIOError:
            return True
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if not self._child:
            return
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # It is reaped where SIGCHLD is ignored.
            if self._receive():
                os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)
        os.close(self._reports)
        self._child = 0


def _is_worth_forking(pid: int) -> bool:
    """Return whether the process has many libraries, and a child could search them at once and without harm."""
    host = architecture_of_host()
    if host is None or threading.active_count() > 1 or has_filter() or len(os.sched_getaffinity(0)) < 2:
        return False
    try:
        files = {mapping.file for mapping in read_mappings(directory_of(pid)) if "x" in mapping.permissions}
    except (MarkpatchError, OSError):
        return False
    return len(files) >= _MANY_FILES and has_packaged_code(host.name)  # or else it would run a compiler


def _screen(pid: int, reports: int) -> NoReturn:
    """In the child: report what need not be searched. Any error is left for the matcher to meet."""
    try:
        signal_at_parents_end(signal.SIGKILL)
        from markpatch.targets.process.modules import Process
        from markpatch.targets.process.plain_libraries import hookless_executable, plain_libraries

        with Process(pid) as process:
            modules = process.modules()
            hookless = (_line_for(_HOOKLESS, version) for version in hookless_executable(modules))
            plain = (_line_for(_PLAIN, version) for version in plain_libraries(process, modules))
            for line in itertools.chain(hookless, plain):
                if os.write(reports, line) != len(line):
                    break
    finally:
        os._exit(0)


def _line_for(finding: str, version: Hashable) -> bytes:
    return f"{finding} {version!a}\n".encode()
