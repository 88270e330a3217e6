"""`load` loads a probe library into a running process, through the runtime's control channel."""

import contextlib
import os

from markpatch.api import PathLike
from markpatch.api.common.channels import connect_to_new_runtime
from markpatch.errors import RefusedError
from markpatch.progress import working
from markpatch.targets.process.launch.command import open_library
from markpatch.targets.process.runtime import channel


@working("loading")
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
        connection = connect_to_new_runtime(pid, timeout, despite_seccomp)
    with connection:
        _check_library(pid, path)
        channel.exchange(connection, pid, channel.LOAD, os.fsencode(path))


def _check_library(pid: int, path: str, must_exist: bool = False) -> None:
    """Check the library as the process will see it. If we cannot reach that file, the process reports any fault."""
    with contextlib.suppress(OSError):
        root = f"{channel.task_directory(pid)}/root"
        seen = root + path
        if os.path.exists(seen):
            open_library(path if os.path.exists(path) and os.path.samefile(path, seen) else seen)
        elif must_exist and os.path.exists(root):
            raise RefusedError(f"process {pid}: cannot load {path}: it has no such file")
