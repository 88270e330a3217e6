"""What /proc says of a process."""

import os
from typing import NamedTuple

from markpatch.errors import RefusedError


class MemoryMapping(NamedTuple):
    """A line of /proc/PID/maps."""

    start: int
    end: int
    permissions: str
    offset: int
    device: str
    inode: int
    path: str

    @property
    def file(self) -> tuple[str, int]:
        """What the mappings of one file share. The inode is 0 for memory with no file."""
        return self.device, self.inode


def status_of(pid: int, thread: int | None = None) -> dict[str, str]:
    """Empty if it has gone."""
    try:
        with open(f"/proc/{pid}/task/{thread or pid}/status", errors="replace") as file:
            return {name: value.strip() for name, _, value in (line.partition(":") for line in file)}
    except (FileNotFoundError, ProcessLookupError):
        return {}


def is_dead(pid: int, thread: int) -> bool:
    """Whether a thread has exited, be it reaped or not."""
    return status_of(pid, thread).get("State", "X")[0] in "ZX"


def threads_of(pid: int) -> list[int]:
    """Their ids; none if the process has gone."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError):
        return []


def directory_of(pid: int) -> str:
    """The /proc directory of a living thread: the first thread's is empty once that has exited."""
    if not os.path.exists(f"/proc/{pid}"):
        raise RefusedError(f"process {pid}: there is no such process")
    for thread in threads_of(pid):
        if not is_dead(pid, thread):
            return f"/proc/{thread}"
    raise RefusedError(f"process {pid}: has exited")


def read_mappings(directory: str) -> list[MemoryMapping]:
    """In order of address."""
    mappings = []
    with open(f"{directory}/maps", "rb") as file:
        for line in file:
            span, permissions, offset, device, inode, *path = os.fsdecode(line).rstrip("\n").split(maxsplit=5)
            start, end = (int(address, 16) for address in span.split("-"))
            mappings.append(MemoryMapping(start, end, permissions, int(offset, 16), device, int(inode), "".join(path)))
    return mappings


def tracer_of(pid: int) -> int | None:
    """The debugger or other tracer that is attached to any of its threads."""
    tracers = (int(status_of(pid, thread).get("TracerPid", 0)) for thread in threads_of(pid))
    return next(filter(None, tracers), None)


def why_denied(pid: int) -> RefusedError:
    """The reason that the kernel keeps us from tracing a process, and the way out."""
    statuses = [status for thread in threads_of(pid) if (status := status_of(pid, thread))]
    if not statuses:
        return RefusedError(f"process {pid}: has exited")
    users = {int(user) for user in statuses[0]["Uid"].split()[:3]}
    tracer = tracer_of(pid)
    scope = _yama_scope()
    if pid == os.getpid():
        why = "a process cannot stop itself; use mark_attach, or run markpatch as another process"
    elif os.geteuid() and users != {os.geteuid()}:
        why = f"it belongs to another user (uid {min(users - {os.geteuid()})}); run markpatch as that user or as root"
    elif tracer:
        why = f"another tracer, process {tracer}, is attached to it; detach that first"
    elif scope == 3 or (scope and os.geteuid()):
        ways = {1: "have the program call prctl(PR_SET_PTRACER), or run markpatch as root", 2: "run markpatch as root"}
        way = ways.get(scope, "this lasts until the next boot")
        why = f"Yama forbids it (kernel.yama.ptrace_scope is {scope}); {way}; `markpatch run` needs no ptrace"
    elif os.geteuid() and os.stat(f"/proc/{pid}/mem").st_uid != os.geteuid():
        why = "it is not dumpable, as after a change of user or with file capabilities; run markpatch as root"
    else:
        why = "a security policy forbids it; in a container, allow ptrace with --cap-add=SYS_PTRACE"
    return RefusedError(f"process {pid}: cannot be traced: {why}")


def _yama_scope() -> int:
    try:
        with open("/proc/sys/kernel/yama/ptrace_scope") as file:
            return int(file.read())
    except OSError:
        return 0
