"""load and unload: probe libraries, through the control channel"""

import contextlib
import os
import socket

from markpatch.api import PathLike
from markpatch.errors import RefusedError
from markpatch.targets.process.launch.command import open_library
from markpatch.targets.process.procfs.maps import DeniedError, directory_of, read_mappings
from markpatch.targets.process.runtime import channel


def load(pid: int, library: PathLike, *, timeout: float = 30, despite_seccomp: bool = False) -> None:
    """Load a probe library into the process. Its constructors have run when this returns.

    A dynamic process that has no runtime is given one first, with its thread and its control channel.
    """
    path = os.path.realpath(library)
    try:
        connection = channel.connect(pid, timeout)
    except channel.NoChannelError:
        if channel.has_declined(pid):
            raise
        _check_library(pid, path, must_exist=True)
        connection = _connect_to_new_runtime(pid, timeout, despite_seccomp)
    with connection:
        _check_library(pid, path)
        channel.exchange(connection, pid, channel.LOAD, os.fsencode(path))


def _connect_to_new_runtime(pid: int, timeout: float, despite_seccomp: bool) -> socket.socket:
    from markpatch.targets.process.ptrace.deputy import ask_deputies, bring_runtime

    try:
        bring_runtime(pid, despite_seccomp)
    except DeniedError as denial:
        if not ask_deputies(pid, despite_seccomp, timeout):
            way_out = f"process {pid}: if it is started with `markpatch run --control`, it is reached without ptrace"
            raise DeniedError(*denial.lines(), way_out) from None
    return channel.connect(pid, timeout, is_expected=True)


def unload(pid: int, library: PathLike, *, timeout: float = 30, despite_seccomp: bool = False) -> tuple[str, ...]:
    """Detach the library's probes, wait until no thread is in one, and close it. Returns any notices.

    A process that got the library from `run --load`, or from its parent, opens its control channel first.
    """
    path = os.path.realpath(library)
    try:
        connection = channel.connect(pid, timeout)
    except channel.NoChannelError:
        if channel.has_declined(pid):
            raise
        if not _has_mapped(pid, path):
            raise RefusedError(f"process {pid}: {path} is not loaded") from None
        connection = _connect_to_new_runtime(pid, timeout, despite_seccomp)
    with connection:
        remark = channel.exchange(connection, pid, channel.UNLOAD, os.fsencode(path))
    return (f"process {pid}: {remark}",) if remark else ()


def _has_mapped(pid: int, path: str) -> bool:
    """Return whether a process may have a file mapped. If we cannot look, the attempt to reach it says why."""
    try:
        mappings = read_mappings(directory_of(pid))
    except OSError:
        return True
    return any(mapping.path.removesuffix(" (deleted)").endswith(path) for mapping in mappings)


def _check_library(pid: int, path: str, must_exist: bool = False) -> None:
    """Checks the file that the process will see. If we cannot reach that, the process says what is wrong."""
    with contextlib.suppress(OSError):
        root = f"{channel.task_directory(pid)}/root"
        seen = root + path
        if os.path.exists(seen):
            open_library(path if os.path.exists(path) and os.path.samefile(path, seen) else seen)
        elif must_exist and os.path.exists(root):
            raise RefusedError(f"process {pid}: cannot load {path}: it has no such file")
