"""Refuses a process whose hard limits on memory would leave it too little once a trace is mapped.

Where it can, the tracing agent raises those limits by the size of the trace (c_src/tracing_agent/limits.c).
"""

import resource

from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError
from markpatch.targets.process.procfs.maps import directory_of, status_of

_CAP_SYS_RESOURCE = 24
_MOST_SHARE = 4  # A trace may take at most a quarter of what a process has left.
_NAME_WIDTH = 26  # The first column of /proc/PID/limits is this wide.


class _MemoryLimit(NamedTuple):
    """A resource limit against which the mappings of a trace count."""

    resource: int
    usage: str  # This line of /proc/PID/status shows how much of it is used.
    taken: int  # A trace adds about this many bytes, apart from its rings.
    option: str  # This is its option of the shell's ulimit.


_LIMITS = (
    _MemoryLimit(resource.RLIMIT_AS, "VmSize", 13 << 20, "-v"),
    _MemoryLimit(resource.RLIMIT_DATA, "VmData", 6 << 20, "-d"),
)


def check_headroom(pid: int) -> None:
    """Raise RefusedError if a trace would take much of what the process may still map."""
    status = status_of(pid)
    if int(status.get("CapEff", "0"), 16) >> _CAP_SYS_RESOURCE & 1:
        return
    with open(f"{directory_of(pid)}/limits") as file:
        lines = file.readlines()[1:]
    for limit in _LIMITS:
        if not lines or limit.usage not in status:  # The process has ended.
            return
        soft, hard = lines[limit.resource][_NAME_WIDTH:].split()[:2]
        if hard == "unlimited" or int(hard) - int(soft) >= 2 * limit.taken:
            continue
        left = int(hard) - 1024 * int(status[limit.usage].split()[0])
        if left < _MOST_SHARE * limit.taken:
            raise RefusedError(
                f"process {pid}: its limit leaves it {max(left, 0) >> 20} MiB, of which a trace would take "
                f"{limit.taken >> 20}; raise the hard limit, with `ulimit {limit.option}` or prlimit"
            )
