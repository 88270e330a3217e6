"""Gives descriptors to a process that waits for them in receive_files (c_src/tracing_agent/remote_calls.c)."""

import _socket as socket  # `socket` itself takes 2 ms to import.
import contextlib
import os
import struct
from collections.abc import Sequence

from markpatch.kernel import system_call
from markpatch.layouts.tracing_agent import RemoteCallStruct64

_NAME_SIZE = RemoteCallStruct64.socket_name.size
_SECRET_SIZE = RemoteCallStruct64.secret.size

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # These numbers are the same on every architecture.


class FilePasser:
    """Sends descriptors for one remote call. It reports no failure, since the call's result shows any."""

    def __init__(self, pid: int, descriptors: Sequence[int]) -> None:
        self._pid, self._descriptors = pid, descriptors
        self.name = (b"\0markpatch-" + os.urandom(_NAME_SIZE).hex().encode())[:_NAME_SIZE]
        self.secret = os.urandom(_SECRET_SIZE)
        self.is_done = not descriptors

    def send(self, theirs: int) -> None:
        """Send the descriptors to the process's socket, whose number there is `theirs`.

        In another network namespace only that socket can see its own name, so there a copy of it does the sending.
        """
        self.is_done = True
        with contextlib.suppress(OSError):
            try:
                self._send_with(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            except ConnectionRefusedError:
                self._send_with(socket.socket(fileno=self._copy_of(theirs)))

    def _send_with(self, sender: socket.socket) -> None:
        with contextlib.closing(sender):
            passed = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(self._descriptors)}i", *self._descriptors)
            sender.sendmsg([self.secret], [passed], socket.MSG_DONTWAIT, self.name)

    def _copy_of(self, theirs: int) -> int:
        process = system_call(_PIDFD_OPEN, self._pid, 0)
        try:
            return system_call(_PIDFD_GETFD, process, theirs, 0)
        finally:
            os.close(process)
