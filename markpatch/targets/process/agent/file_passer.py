"""Gives descriptors to a process that waits for them in receive_files (c_src/tracing_agent/orders.c)."""

import contextlib
import os
import socket
import struct
from collections.abc import Sequence

from markpatch.kernel import system_call

NAME_SIZE, SECRET_SIZE = 32, 16

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # on every machine


class FilePasser:
    """For one call. If the descriptors do not arrive, the call says so."""

    def __init__(self, pid: int, descriptors: Sequence[int]) -> None:
        self._pid, self._descriptors = pid, descriptors
        self.name = (b"\0markpatch-" + os.urandom(NAME_SIZE).hex().encode())[:NAME_SIZE]
        self.secret = os.urandom(SECRET_SIZE)
        self.is_done = not descriptors

    def send(self, theirs: int) -> None:
        """`theirs` is the socket's number there. In another network namespace, only that socket can see its name."""
        self.is_done = True
        with contextlib.suppress(OSError):
            try:
                self._send_with(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            except ConnectionRefusedError:
                self._send_with(socket.socket(fileno=self._copy_of(theirs)))

    def _send_with(self, sender: socket.socket) -> None:
        with sender:
            passed = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(self._descriptors)}i", *self._descriptors)
            sender.sendmsg([self.secret], [passed], socket.MSG_DONTWAIT, self.name)

    def _copy_of(self, theirs: int) -> int:
        process = system_call(_PIDFD_OPEN, self._pid, 0)
        try:
            return system_call(_PIDFD_GETFD, process, theirs, 0)
        finally:
            os.close(process)
