"""load and unload: probe libraries, in a process with the control channel"""

import contextlib
import os

from markpatch.api import PathLike
from markpatch.live import channel
from markpatch.live.launch import open_library


def load(pid: int, library: PathLike, *, timeout: float = 30) -> None:
    """Load a probe library into the process. Its constructors have run when this returns."""
    path = os.path.realpath(library)
    with channel.connect(pid, timeout) as connection:
        _check_library(pid, path)
        channel.exchange(connection, pid, channel.LOAD, os.fsencode(path))


def unload(pid: int, library: PathLike, *, timeout: float = 30) -> tuple[str, ...]:
    """Detach the library's probes, wait until no thread is in one, and close it. Returns any notices."""
    remark = channel.request(pid, channel.UNLOAD, os.fsencode(os.path.realpath(library)), timeout)
    return (f"process {pid}: {remark}",) if remark else ()


def _check_library(pid: int, path: str) -> None:
    """Checks the file that the process will see. If we cannot reach that, the process says what is wrong."""
    with contextlib.suppress(OSError):
        seen = f"{channel.task_directory(pid)}/root{path}"
        if os.path.exists(seen):
            open_library(path if os.path.exists(path) and os.path.samefile(path, seen) else seen)
