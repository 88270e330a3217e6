"""Finds out what kind of file a thread's descriptor leads to, and how a transfer through it blocks."""

import _socket as socket  # `socket` itself takes 2 ms to import.
import contextlib
import ctypes
import functools
import os
import re
import stat
import struct
import termios
from collections.abc import Callable, Iterator

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.kernel import system_call
from markpatch.regexes import regex

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # on every machine
_PIDFD_THREAD = os.O_EXCL
_ENDLESS_DEVICES = {os.makedev(1, minor) for minor in (5, 7, 8, 9)}  # zero, full, random and urandom
_EVENT_DEVICES = {os.makedev(1, 11), os.makedev(10, 200), os.makedev(10, 229)}  # kmsg, net/tun and fuse
_INPUT_MAJOR = 13
_EVENT_FILES = regex(r"anon_inode:\[?(eventfd|signalfd|timerfd|userfaultfd|inotify|fanotify)]?|/proc/kmsg")
_PTY_MASTER = os.makedev(5, 2)
_LOCAL_MODES, _CONTROL_CHARACTERS = 3, 6  # in the list that tcgetattr returns

_libc = ctypes.CDLL(None, use_errno=True)

# Gives the fields of one of a socket's options, from its name and its layout for `struct`.
OptionReader = Callable[[int, str], tuple[int, ...]]


class FileKind(enums.Enum):
    """The kinds of file that differ in when a transfer may end short."""

    REGULAR = enums.auto()
    PIPE = enums.auto()
    STREAM_SOCKET = enums.auto()
    MESSAGE_SOCKET = enums.auto()
    HIDDEN_SOCKET = enums.auto()  # only its own process can read its options, as pidfd_getfd is denied
    TERMINAL = enums.auto()
    EVENTS = enums.auto()  # a file such as an eventfd, whose calls transfer nothing until they can return
    ENDLESS = enums.auto()  # a device that never blocks, and whose reads only a signal cuts short
    OTHER = enums.auto()  # anything else, and whatever is in non-blocking mode or cannot be examined


class OpenFile(NamedTuple):
    """The settings of an open file. A timeout is in seconds, and 0 stands for none."""

    kind: FileKind
    least_read: int = 1  # SO_RCVLOWAT, or a terminal's VMIN
    read_timeout: float = 0  # SO_RCVTIMEO, or a terminal's VTIME
    write_timeout: float = 0
    is_local: bool = False  # it is a Unix socket

    @property
    def is_socket(self) -> bool:
        """Whether the file is a socket of any type, in blocking mode."""
        return self.kind in (FileKind.STREAM_SOCKET, FileKind.MESSAGE_SOCKET)


class Descriptor(NamedTuple):
    """One of a thread's file descriptors."""

    pid: int
    thread: int
    number: int

    def describe(self, read_hidden_option: OptionReader | None = None) -> OpenFile:
        """Return the kind and the settings of the descriptor's file, without changing it."""
        with contextlib.suppress(OSError, termios.error):
            status = os.stat(f"/proc/{self.thread}/fd/{self.number}")
            if self._is_event_file(status):
                return OpenFile(FileKind.EVENTS)
            if stat.S_ISREG(status.st_mode):
                return OpenFile(FileKind.REGULAR)
            if stat.S_ISCHR(status.st_mode) and status.st_rdev in _ENDLESS_DEVICES:
                return OpenFile(FileKind.ENDLESS)
            if self._is_non_blocking():
                return OpenFile(FileKind.OTHER)
            if stat.S_ISFIFO(status.st_mode):
                return OpenFile(FileKind.PIPE)
            if stat.S_ISSOCK(status.st_mode):
                with contextlib.suppress(OSError), self._copy() as copy:
                    return _describe_socket(functools.partial(_socket_option, copy))
                return _describe_socket(read_hidden_option) if read_hidden_option else OpenFile(FileKind.HIDDEN_SOCKET)
            if stat.S_ISCHR(status.st_mode):
                with self._copy() as copy:
                    return _describe_terminal(copy, status.st_rdev)
        return OpenFile(FileKind.OTHER)

    def take_socket_error(self) -> int:
        """Return the error that the socket's next call would have reported, and clear it."""
        with contextlib.suppress(OSError), self._copy() as copy:
            return _socket_option(copy, socket.SO_ERROR, "i")[0]
        return 0

    def _is_event_file(self, status: os.stat_result) -> bool:
        if stat.S_ISCHR(status.st_mode):
            return status.st_rdev in _EVENT_DEVICES or os.major(status.st_rdev) == _INPUT_MAJOR
        return _EVENT_FILES.fullmatch(os.readlink(f"/proc/{self.thread}/fd/{self.number}")) is not None

    def _is_non_blocking(self) -> bool:
        with open(f"/proc/{self.thread}/fdinfo/{self.number}") as file:
            flags = re.search(r"flags:\s*(\d+)", file.read())
        return flags is None or bool(int(flags[1], 8) & os.O_NONBLOCK)

    @contextlib.contextmanager
    def _copy(self) -> Iterator[int]:
        """Give a descriptor of our own for the same open file."""
        with contextlib.ExitStack() as stack:
            try:
                owner = system_call(_PIDFD_OPEN, self.thread, _PIDFD_THREAD)
            except OSError:  # before Linux 6.9, only a process's first thread can be named
                owner = system_call(_PIDFD_OPEN, self.pid, 0)
            stack.callback(os.close, owner)
            copy = system_call(_PIDFD_GETFD, owner, self.number, 0)
            stack.callback(os.close, copy)
            yield copy


def _socket_option(descriptor: int, name: int, layout: str) -> tuple[int, ...]:
    """Call getsockopt. A Python socket is avoided, as it may put the file that we share into non-blocking mode."""
    value = ctypes.create_string_buffer(struct.calcsize(layout))
    if _libc.getsockopt(descriptor, socket.SOL_SOCKET, name, value, ctypes.byref(ctypes.c_uint(len(value)))):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return struct.unpack(layout, value.raw)


def _describe_socket(read_option: OptionReader) -> OpenFile:
    def seconds(name: int) -> float:
        whole, microseconds = read_option(name, "ll")
        return whole + microseconds / 1e6

    names = socket.SO_TYPE, socket.SO_DOMAIN, socket.SO_RCVLOWAT
    type, domain, least_read = (read_option(name, "i")[0] for name in names)
    kind = FileKind.STREAM_SOCKET if type == socket.SOCK_STREAM else FileKind.MESSAGE_SOCKET
    timeouts = seconds(socket.SO_RCVTIMEO), seconds(socket.SO_SNDTIMEO)
    return OpenFile(kind, least_read, *timeouts, is_local=domain == socket.AF_UNIX)


def _describe_terminal(descriptor: int, device: int) -> OpenFile:
    """Describe a terminal, and raise termios.error for any other device."""
    settings = termios.tcgetattr(descriptor)
    # The settings that a pty's master shows are those of its slave.
    if device == _PTY_MASTER or settings[_LOCAL_MODES] & termios.ICANON:
        return OpenFile(FileKind.TERMINAL)
    characters = settings[_CONTROL_CHARACTERS]
    return OpenFile(FileKind.TERMINAL, characters[termios.VMIN], characters[termios.VTIME] / 10)
