"""`unload` takes a probe library out of a running process, through the runtime's control channel."""

import os

from markpatch.api import PathLike
from markpatch.api.common.channels import connect_to_new_runtime
from markpatch.errors import RefusedError
from markpatch.progress import working
from markpatch.targets.process.procfs.maps import directory_of, read_mappings
from markpatch.targets.process.runtime import channel


@working("unloading")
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
        connection = connect_to_new_runtime(pid, timeout, despite_seccomp)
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
