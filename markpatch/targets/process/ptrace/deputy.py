"""Lets `load` reach a traced command under Yama, where only an ancestor may use ptrace.

The trace is one. So it listens, and brings the runtime into its processes when another markpatch of its user asks.
"""

import contextlib
import os
import re
import socket
import struct
import threading
from collections.abc import Callable
from pathlib import Path

from markpatch.errors import MarkpatchError
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs.family import pid_space_of
from markpatch.targets.process.runtime import channel
from markpatch.targets.process.runtime.injection import open_channel
from markpatch.targets.process.target import change_process

_BODY = struct.Struct("<i?")  # the process, and whether to go on despite seccomp
_DONE = "done"
_PATIENCE_WITH_CALLER = 2  # seconds


def bring_runtime(pid: int, despite_seccomp: bool) -> None:
    """Have a process open a control channel, by our own ptrace."""
    change_process(pid, open_channel, ModuleCache(despite_seccomp))


def ask_deputies(pid: int, despite_seccomp: bool, timeout: float) -> bool:
    """The same, by a trace that has the process. False if there is none."""
    for name in re.findall(rb" @(%s[0-9a-f]{16})$" % _prefix(), Path("/proc/net/unix").read_bytes(), re.MULTILINE):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(timeout)
            if connection.connect_ex(b"\0" + name) or channel.peer_of(connection).uid != os.geteuid():
                continue
            if channel.exchange(connection, pid, channel.OPEN, _BODY.pack(pid, despite_seccomp)) == _DONE:
                return True
    return False


def _prefix() -> bytes:
    """Only within one pid namespace does a number mean the same process to both ends."""
    return b"markpatch-deputy-%d-" % pid_space_of(os.getpid())


class Deputy:
    """Answers on a thread of its own, for the processes of which `is_ours` holds."""

    def __init__(self, is_ours: Callable[[int], bool]) -> None:
        self._is_ours = is_ours
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(b"\0" + _prefix() + os.urandom(8).hex().encode())
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve, name="markpatch-deputy", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """This waits for a request that is under way."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _serve(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            with connection, contextlib.suppress(OSError, struct.error):
                if channel.peer_of(connection).uid == os.geteuid():
                    connection.settimeout(_PATIENCE_WITH_CALLER)
                    self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        pid, despite_seccomp = _BODY.unpack(channel.receive(connection, channel.OPEN))
        if not self._is_ours(pid):
            channel.reply(connection, "")
            return
        try:
            bring_runtime(pid, despite_seccomp)
        except MarkpatchError as error:
            channel.reply(connection, "; ".join(error.lines()).removeprefix(f"process {pid}: "), has_failed=True)
        else:
            channel.reply(connection, _DONE)
