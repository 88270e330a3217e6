"""The file or stream to which a trace is written. It is private, and replaces nothing that the program needs."""

import contextlib
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import TextIO

from markpatch import enums
from markpatch.errors import WriteError
from markpatch.tracing.output.files_in_use import (
    TraceSources,
    inherited_descriptors,
    is_same_file,
    process_printing_to,
    why_needed,
)
from markpatch.tracing.trace import Backlog

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_PRIVATE = 0o600
_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class OutputKind(enums.Enum):
    """What is written, which decides what else may be written to the same place."""

    TEXT = "trace"  # Lines, of text or of JSON, which share standard output with the command.
    JSON = "JSON"  # One document. It shares a place only with standard error, if the user sends both there.
    TIMELINE = "timeline"  # One byte from another writer ruins a timeline, and a recording too.
    RECORDING = "recording"


class TraceOutput(contextlib.ExitStack):
    """An output, opened before the trace so that a bad path starts nothing, and emptied only once that has begun."""

    def __init__(self, path: str | None, kind: OutputKind, sources: TraceSources) -> None:
        """With no path, the output is standard output. Raises WriteError, with nothing changed."""
        super().__init__()
        self._name, self._kind, self._sources = path or "standard output", kind, sources
        self._created: str | None = None  # a new file, which a refusal removes again
        self._emptied: str | None = None  # the file that `begin` empties; not one that our caller has opened
        self._shares_stdout = False
        self._stream: TextIO = sys.stdout
        with contextlib.ExitStack() as undo:
            undo.push(self)
            if path is None:
                self._use_standard_output()
            else:
                self.push(self._clean_up)
                self._open(path)
            undo.pop_all()

    @property
    def backlog(self) -> Backlog:
        """How many events should be able to wait for this output.

        A file takes them at a steady rate, so all can. The reader of a pipe may be slow, and a terminal is watched.
        """
        try:
            mode = os.fstat(self._stream.fileno()).st_mode
        except (OSError, ValueError):  # A Python caller may have put any object there.
            return Backlog.SMALL
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            return Backlog.LARGE
        return Backlog.SMALL if self._stream.isatty() else Backlog.SPOOLED

    @contextlib.contextmanager
    def kept_from_command(self) -> Iterator[None]:
        """A command that is started in this block prints to standard error, if it would otherwise spoil the output."""
        if not self._shares_stdout:
            yield
            return
        saved = os.dup(_STDOUT)
        try:
            os.dup2(_STDERR, _STDOUT)
            yield
        finally:
            os.dup2(saved, _STDOUT)
            os.close(saved)

    def begin(self) -> TextIO:
        """Make the output private and empty, and return it. Call this once nothing can be refused any more."""
        self._created = None
        if self._emptied:
            self._empty(self._emptied)
        elif self._kind is OutputKind.RECORDING:  # The shell has made the file, for `-o - >run.rec`.
            with contextlib.suppress(OSError):
                self._make_private()
        return self._stream

    def _use_standard_output(self) -> None:
        with contextlib.suppress(io.UnsupportedOperation):  # A Python caller may have put any object there.
            self._check_sharing(self._stream.fileno())

    def _open(self, path: str) -> None:
        existing = os.stat(path) if os.path.exists(path) else None
        if existing and (given := self._given_descriptor(path, existing)) is not None:
            # It is written as our caller opened it, so that `-o /dev/stdout >>log` appends.
            descriptor = os.dup(given)
        else:
            if existing and stat.S_ISREG(existing.st_mode):
                self._check_replaceable(path, existing)
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY, _PRIVATE)
            self._created = None if existing else os.path.realpath(path)
            self._emptied = path if os.path.isfile(path) else None
        self._stream = self.enter_context(open(descriptor, "w", encoding="utf-8", errors="backslashreplace"))  # noqa: SIM115
        if self._created:
            self._check_replaceable(path, os.fstat(descriptor))
        self._check_sharing(descriptor)

    def _given_descriptor(self, path: str, status: os.stat_result) -> int | None:
        """Return a descriptor that we have inherited for writing to a file. Refuse a file that is given as input."""
        is_file, is_pipe = stat.S_ISREG(status.st_mode), stat.S_ISFIFO(status.st_mode)
        writable = []
        for descriptor, is_writable in inherited_descriptors(status):
            if descriptor == _STDIN and (is_file or is_pipe):
                raise self._refusal("is standard input")
            if is_file and not is_writable:
                raise self._refusal(f"is open as input, on descriptor {descriptor}")
            if is_file and descriptor > _STDERR and not _names_descriptor(path):
                raise self._refusal(f"is also open on descriptor {descriptor}, as input or output")
            if is_writable:
                writable.append(descriptor)
        return writable[0] if writable else None

    def _check_not_input(self, status: os.stat_result) -> None:
        recording = self._sources.recording
        if recording is not None and is_same_file(status, _STDIN if recording == "-" else recording):
            raise self._refusal("is the recording itself")

    def _check_replaceable(self, path: str, status: os.stat_result) -> None:
        """Refuse a file that the trace or the program needs, or that belongs to another user."""
        self._check_not_input(status)
        if why := why_needed(path, status, self._sources):
            raise self._refusal(why)
        if not self._created and os.geteuid() not in (0, status.st_uid):
            raise self._refusal("belongs to another user, who could read the events")

    def _check_sharing(self, descriptor: int) -> None:
        """Refuse an output that others would write to as well, unless the command's lines can be sent elsewhere."""
        status, kind, sources = os.fstat(descriptor), self._kind, self._sources
        if kind is OutputKind.RECORDING and os.isatty(descriptor):
            raise WriteError(f"a recording is not text; send {self._name} to a file or a pipe")
        if stat.S_ISREG(status.st_mode):
            self._check_not_input(status)
        if kind is OutputKind.TEXT or stat.S_ISCHR(status.st_mode):
            return
        shared = dict(inherited_descriptors(status))
        if _STDERR in shared and (kind is OutputKind.RECORDING or (kind is OutputKind.TIMELINE and sources.command)):
            raise self._refusal(f"is also standard error, whose messages would ruin the {kind.value}")
        if kind is not OutputKind.JSON and (pid := process_printing_to(status, sources.pids)):
            raise self._refusal(f"is also the output of process {pid}, which would ruin the {kind.value}")
        self._shares_stdout = bool(sources.command) and _STDOUT in shared
        if self._shares_stdout and not _is_inherited(_STDERR):
            raise self._refusal("is also the command's, and there is no standard error to give that instead")

    def _empty(self, path: str) -> None:
        """Empty the output and make it private.

        The file itself is kept if it can be, for `tail -f`. But a new mode does not stop whoever has it open
        already, so a recording that others could read, or another user's file, is replaced.
        """
        descriptor = self._stream.fileno()
        status = os.fstat(descriptor)
        is_exposed = self._kind is OutputKind.RECORDING and status.st_mode & _FOR_OTHERS
        if (is_exposed or status.st_uid != os.geteuid()) and not _names_descriptor(path):
            with contextlib.suppress(OSError):  # The directory may be read-only, or the file a mount point.
                _replace(os.path.realpath(path), descriptor)
        with contextlib.suppress(PermissionError):  # Some file systems, such as FAT, have no modes.
            self._make_private()
        if os.fstat(descriptor).st_size:  # Closing a file that has been truncated makes ext4 start to write it out.
            os.ftruncate(descriptor, 0)

    def _make_private(self) -> None:
        mode = os.fstat(self._stream.fileno()).st_mode
        if stat.S_ISREG(mode) and mode & _FOR_OTHERS:
            os.fchmod(self._stream.fileno(), _PRIVATE)

    def _clean_up(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """Remove a file that was created and never begun, and turn an OSError into a WriteError."""
        if self._created:
            os.unlink(self._created)
        if isinstance(error, OSError):
            raise WriteError(f"{self._name}: cannot write the trace: {error.strerror}") from error

    def _refusal(self, why: str) -> WriteError:
        return WriteError(f"{self._name}: {why}; give another output with -o")


def _names_descriptor(path: str) -> bool:
    """Return whether a path is like /dev/fd/3."""
    return os.path.realpath(os.path.dirname(path)).startswith("/proc/")


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def _replace(path: str, descriptor: int) -> None:
    """Put a new private file at a path, and make a descriptor refer to it."""
    import tempfile

    new, temporary = tempfile.mkstemp(prefix=".markpatch-", dir=os.path.dirname(path))
    try:
        os.replace(temporary, path)
        os.dup2(new, descriptor, inheritable=False)
    except OSError:
        os.unlink(temporary)
        raise
    finally:
        os.close(new)
