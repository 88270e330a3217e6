"""The tool's end of the runtime's control channel. docs/formats.md describes the messages."""

import contextlib
import ctypes
import os
import re
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.layouts import control

VERSION, MAX_BODY = control.CONTROL_VERSION, control.CONTROL_MAX_BODY
LOAD, UNLOAD, TRACE = control.CONTROL_LOAD, control.CONTROL_UNLOAD, control.CONTROL_TRACE

_HEADER_SIZE = ctypes.sizeof(control.ControlHeaderStruct)
_CREDENTIALS = struct.Struct("iII")  # the kernel's struct ucred
_REOPENING = 1.5  # seconds; the runtime replaces a listener that the program closed well within this


class NoChannelError(RefusedError):
    """The process has no open control channel."""


class Peer(NamedTuple):
    """The other end of a connection, as the kernel names it."""

    pid: int
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    """Return who is at the other end of a connection, by the ids that our namespaces give them."""
    return Peer(*_CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)))


def connect(pid: int, timeout: float = 30, is_expected: bool = False) -> socket.socket:
    """Return a connection that is known to lead to this very process. It serves for one `exchange`.

    This waits a little for a channel that `is_expected`, or that the environment of the process asks for.
    """
    deadline = time.monotonic() + _REOPENING
    while True:
        try:
            names = list(_listeners(pid))
        except (FileNotFoundError, ProcessLookupError):
            raise MarkpatchError(f"process {pid}: there is no such process") from None
        except OSError as error:
            raise RefusedError(f"process {pid}: {error.strerror}; run markpatch as its user or root") from error
        for name in names:
            if connection := _connect_to(name, pid, timeout):
                return connection
        if time.monotonic() > deadline or not (is_expected or _asked_for_channel(pid)):
            raise _no_channel(pid, bool(names))
        time.sleep(0.02)


def exchange(connection: socket.socket, pid: int, command: int, body: bytes, descriptor: int | None = None) -> str:
    """Send a request, with a file descriptor if one is given, and return the reply's text. Raises if it failed."""
    if len(body) > MAX_BODY:
        raise MarkpatchError(f"process {pid}: the request has {len(body)} bytes, and the limit is {MAX_BODY}")
    message = bytes(control.ControlHeaderStruct(tuple(control.CONTROL_MAGIC), VERSION, command)) + body
    passed = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))]
    try:
        # A process that turns us away does so without reading. Its reason waits behind the errors.
        with contextlib.suppress(ConnectionError):
            connection.sendmsg([message], passed, socket.MSG_NOSIGNAL)
        try:
            answer = connection.recv(_HEADER_SIZE + MAX_BODY)
        except ConnectionResetError:
            answer = connection.recv(_HEADER_SIZE + MAX_BODY)
    except TimeoutError:
        raise MarkpatchError(
            f"process {pid}: no answer in {connection.gettimeout():g} s; it may be stopped, or a probe or "
            "constructor has not returned. The request may still be carried out"
        ) from None
    except OSError as error:
        raise MarkpatchError(f"process {pid}: its control channel failed: {error.strerror}") from error
    return _read_reply(pid, answer)


def task_directory(pid: int) -> Path:
    """Return the /proc directory of a living thread, since the process's own is empty once its first has left."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        if os.path.exists(task / "net/unix"):
            return task
    raise ProcessLookupError


def _sockets(pid: int) -> bytes:
    return (task_directory(pid) / "net/unix").read_bytes()


def _read_reply(pid: int, answer: bytes) -> str:
    if not answer:
        raise MarkpatchError(f"process {pid}: it ended, or closed its control channel, without answering")
    if len(answer) < _HEADER_SIZE or not answer.startswith(control.CONTROL_MAGIC):
        raise MarkpatchError(f"process {pid}: its answer is not a control message")
    header = control.ControlHeaderStruct.from_buffer_copy(answer)
    if header.version != VERSION:
        raise RefusedError(
            f"process {pid}: its runtime speaks version {header.version} of the control protocol, and this "
            f"markpatch version {VERSION}; use the markpatch that built that runtime"
        )
    text = os.fsdecode(answer[_HEADER_SIZE:])
    if header.code != control.CONTROL_DONE:
        raise RefusedError(f"process {pid}: {text}")
    return text


def _listeners(pid: int) -> Iterator[bytes]:
    """Yield the socket names that carry the id by which the process knows itself."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    numbers = re.search(rb"^NSpid:.*\t(\d+)$", status, re.MULTILINE)
    own = numbers[1] if numbers else b"%d" % pid
    sockets = _sockets(pid)
    for name in dict.fromkeys(re.findall(rb" @(markpatch\.%s\.[0-9a-f]{16})$" % own, sockets, re.MULTILINE)):
        yield b"\0" + name


def _connect_to(name: bytes, pid: int, timeout: float) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(timeout)
    with contextlib.suppress(OSError):
        connection.connect(name)
        # Anybody can take such a name, but the kernel says who did.
        # A listener that the program has closed lives on until we wake its thread, and will not answer.
        if peer_of(connection).pid == pid and _holds(pid, name):
            return connection
    connection.close()
    return None


def _tables(pid: int) -> Iterator[Path]:
    """Yield a thread's /proc directory for the program's descriptors, and then those of the runtime's own threads."""
    yield task_directory(pid)
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_bytes() == b"markpatch\n":
                yield task


def _holds(pid: int, name: bytes) -> bool:
    """Return whether the process has a descriptor for a socket. If we may not see its descriptors, assume so."""
    inodes = re.findall(rb" (\d+) @%s$" % re.escape(name[1:]), _sockets(pid), re.MULTILINE)
    sockets = {f"socket:[{int(inode)}]" for inode in inodes}
    try:
        for task in _tables(pid):
            for entry in list(os.scandir(task / "fd")):
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(entry) in sockets:
                        return True
    except PermissionError:
        return True
    return False


def _environment(pid: int) -> list[bytes] | None:
    try:
        return (task_directory(pid) / "environ").read_bytes().split(b"\0")
    except OSError:
        return None


def _asked_for_channel(pid: int) -> bool:
    environment = _environment(pid) or []
    return environment == [b""] or b"MARKPATCH_CONTROL=1" in environment  # it is empty during exec


def has_declined(pid: int) -> bool:
    """Return whether a process was started with `run --no-control` or MARKPATCH_CONTROL=0, and must get no thread."""
    return not {b"MARKPATCH_CONTROL=startup", b"MARKPATCH_CONTROL=0"}.isdisjoint(_environment(pid) or [])


def _no_channel(pid: int, listed: bool) -> RefusedError:
    """Return the error for a channel that cannot be reached. `listed` says that the process has a socket for it."""
    with contextlib.suppress(OSError):
        if listed and not os.path.samefile(task_directory(pid) / "ns/net", "/proc/self/ns/net"):
            return RefusedError(
                f"process {pid}: its control channel is in another network namespace; "
                f"run markpatch under `nsenter --net --target {pid}`"
            )
    return NoChannelError(
        f"process {pid}: it has no control channel; start it with `markpatch run --control -- COMMAND`, "
        "without --no-control, or link it with -lmarkpatch and set MARKPATCH_CONTROL=1"
    )
