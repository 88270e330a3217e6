"""Reads how far a process's time namespace has shifted its monotonic clock."""

import os

from markpatch.targets.process.procfs.maps import status_of


def clock_lead_ns(pid: int) -> int:
    """Return by how much a process's CLOCK_MONOTONIC is ahead of ours, or 0 if that cannot be known."""
    try:
        if _space(pid, "time") == _space(os.getpid(), "time"):
            return 0
        return _offset_ns(pid) - _offset_ns(os.getpid())
    except (OSError, ValueError):
        return 0


def _space(pid: int, kind: str) -> int:
    return os.stat(f"/proc/{pid}/ns/{kind}").st_ino


def _offset_ns(pid: int) -> int:
    """Return the offset of a process's namespace. Raises OSError or ValueError.

    /proc has that of the namespace which the process's children get. If that is a new one, an ancestor tells.
    """
    space = _space(pid, "time")
    while _space(pid, "time_for_children") != space:
        pid = int(status_of(pid).get("PPid", 0))
    with open(f"/proc/{pid}/timens_offsets") as file:
        _, seconds, nanoseconds = file.readline().split()  # The first line is the monotonic clock's.
    return int(seconds) * 10**9 + int(nanoseconds)
