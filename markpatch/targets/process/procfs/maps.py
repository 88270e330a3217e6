"""Reads a process's threads, status and mappings from /proc, and explains why it may not be traced."""

import functools
import os
import signal
import time

from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError

_READ_SIZE = 1 << 16

_PF_EXITING, _PF_SIGNALED = 4, 0x400  # among a task's flags
_FLAGS, _PENDING_SIGNALS = 6, 28  # the positions of two fields in what `stat_fields` returns
_LOOKS_FOR_AN_END, _PAUSE_BETWEEN_LOOKS = 3, 0.005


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
        """The device and the inode, which the mappings of one file share. The inode is 0 for memory with no file."""
        return self.device, self.inode


class BlockedCall(NamedTuple):
    """The system call that a thread sleeps in."""

    number: int
    arguments: list[int]
    sp: int
    pc: int


class DeniedError(RefusedError):
    """We may not use ptrace on a process, or it would not be safe to."""


def _read_bytes(path: str) -> bytes:
    """Return the contents of a file in /proc. A file object takes longer to set up than the kernel to fill it."""
    descriptor, pieces = os.open(path, os.O_RDONLY), []
    try:
        while piece := os.read(descriptor, _READ_SIZE):
            pieces.append(piece)
    finally:
        os.close(descriptor)
    return b"".join(pieces)


def read_text(path: str) -> str:
    """Return the text of a file in /proc."""
    return _read_bytes(path).decode(errors="replace")


def status_of(pid: int, thread: int | None = None) -> dict[str, str]:
    """Return the fields of a thread's status file, by default the first thread's. Empty if it has gone."""
    try:
        lines = read_text(f"/proc/{pid}/task/{thread or pid}/status").split("\n")
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return dict(map(_status_field, lines[:-1]))


@functools.lru_cache(maxsize=1024)  # Attaching reads dozens of these files, and most of their lines are the same.
def _status_field(line: str) -> tuple[str, str]:
    name, _, value = line.partition(":")
    return name, value.strip(" \t")


def stat_fields(pid: int, thread: int | None = None) -> list[str]:
    """Return the fields of a process's or a thread's stat file from the state on. Empty if it has gone."""
    directory = f"/proc/{pid}/task/{thread}" if thread else f"/proc/{pid}"
    try:
        return read_text(f"{directory}/stat").rpartition(")")[2].split()
    except OSError:
        return []


def is_dead(pid: int, thread: int) -> bool:
    """Return whether a thread has exited, be it reaped or not."""
    return status_of(pid, thread).get("State", "X")[0] in "ZX"


def has_ended(pid: int) -> bool:
    """Return whether all of a process's threads have exited, or are so far along that they have no memory."""
    return not any("VmSize" in status_of(pid, thread) for thread in threads_of(pid))


def is_ending(pid: int) -> bool:
    """Return whether a process has ended or is sure to, which explains why some work on it has failed.

    Its threads exit one by one, and for a moment one that is about to shows no sign of that. So this looks a few times.
    """
    for _ in range(_LOOKS_FOR_AN_END):
        if all(_is_doomed(pid, thread) for thread in threads_of(pid)):
            return True
        time.sleep(_PAUSE_BETWEEN_LOOKS)
    return False


def _is_doomed(pid: int, thread: int) -> bool:
    """Return whether a thread has begun to exit, or has been killed. When a process exits, SIGKILL ends its threads."""
    fields = stat_fields(pid, thread)
    if not fields or int(fields[_FLAGS]) & (_PF_EXITING | _PF_SIGNALED):
        return True
    return bool(int(fields[_PENDING_SIGNALS]) >> signal.SIGKILL - 1 & 1)


def threads_of(pid: int) -> list[int]:
    """Return the ids of a process's threads, or none if it has gone."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError):
        return []


def blocked_call(pid: int, thread: int) -> BlockedCall | None:
    """Return the system call that a thread is blocked in, or None if it runs or has gone. This does not wake it."""
    try:
        number, *arguments, sp, pc = (int(word, 0) for word in read_text(f"/proc/{pid}/task/{thread}/syscall").split())
    except (OSError, ValueError):
        return None
    return BlockedCall(number, arguments, sp, pc) if arguments else None


def directory_of(pid: int) -> str:
    """Return the /proc directory of a living thread, since the first thread's is empty once that has exited."""
    if not os.path.exists(f"/proc/{pid}"):
        raise RefusedError(f"process {pid}: there is no such process")
    for thread in threads_of(pid):
        if not _is_exiting(pid, thread):
            return f"/proc/{thread}"
    raise RefusedError(f"process {pid}: has exited")


def _is_exiting(pid: int, thread: int) -> bool:
    """Return whether a thread has begun to exit. It loses its memory some time before it is a zombie."""
    fields = stat_fields(pid, thread)
    return not fields or bool(int(fields[_FLAGS]) & _PF_EXITING)


def read_mappings(directory: str) -> list[MemoryMapping]:
    """Return the mappings of the process that has this /proc directory, in order of address."""
    return list(map(_mapping, os.fsdecode(_read_bytes(f"{directory}/maps")).split("\n")[:-1]))


@functools.lru_cache(maxsize=4096)  # The lines are read again and again, and a process shares most with its forks.
def _mapping(line: str) -> MemoryMapping:
    span, permissions, offset, device, rest = line.split(" ", 4)
    (start, _, end), (inode, _, path) = span.partition("-"), rest.partition(" ")
    return MemoryMapping(
        int(start, 16), int(end, 16), permissions, int(offset, 16), device, int(inode), path.lstrip(" ")
    )


def tracer_of(pid: int) -> int | None:
    """Return the pid of a debugger or other tracer that is attached to any of a process's threads, or None."""
    tracers = (int(status_of(pid, thread).get("TracerPid", 0)) for thread in threads_of(pid))
    return next(filter(None, tracers), None)


def check_seccomp(pid: int) -> None:
    """Refuse a process that has more seccomp filters than we have. Only root could tell which calls they allow."""

    def filters(status: dict[str, str]) -> int:
        return int(status.get("Seccomp_filters", 0)) or int(status.get("Seccomp", "0") != "0")

    own = filters(status_of(os.getpid()))
    if any(filters(status_of(pid, thread)) > own for thread in threads_of(pid)):
        raise DeniedError(
            f"process {pid}: has a seccomp filter, which may kill it for the system calls that markpatch would have "
            "it make; give --despite-seccomp if the filter allows those in docs/limits.md"
        )


def has_unknown_filter(pid: int) -> bool:
    """Return whether a process has a seccomp filter that we do not have, and so cannot tell to be harmless."""
    try:
        check_seccomp(pid)
    except DeniedError:
        return True
    return False


def why_denied(pid: int) -> RefusedError:
    """Return an error that says why the kernel keeps us from tracing a process, and names the way out."""
    statuses = [status for thread in threads_of(pid) if (status := status_of(pid, thread))]
    if not statuses:
        return RefusedError(f"process {pid}: has exited")
    users = {int(user) for user in statuses[0]["Uid"].split()[:3]}
    tracer = tracer_of(pid)
    scope = yama_scope()
    if pid == os.getpid():
        why = "a process cannot stop itself; use mark_attach, or run markpatch as another process"
    elif os.geteuid() and users != {os.geteuid()}:
        other = min(users - {os.geteuid()})
        who = "as that user or as root" if len(users) == 1 else "as root"
        why = f"it belongs to another user (uid {other}); run markpatch {who}"
    elif tracer:
        why = f"another tracer, process {tracer}, is attached to it; detach that first, and attach it again afterwards"
    elif os.geteuid() and _owner(f"/proc/{pid}/mem") not in (None, os.geteuid()):
        why = "it is not dumpable, as after a change of user or with file capabilities; run markpatch as root"
    elif scope == 3 or (scope and os.geteuid()):
        ways = {
            1: "start it with `markpatch trace -- COMMAND` or `markpatch run`, have it call prctl(PR_SET_PTRACER), "
            "or run markpatch as root",
            2: "run markpatch as root, or start the program with `markpatch run`, which needs no ptrace",
        }
        way = ways.get(scope, "this lasts until the next boot; `markpatch run` needs no ptrace")
        why = f"Yama forbids it (kernel.yama.ptrace_scope is {scope}); {way}"
    else:
        why = "a security policy forbids it; in a container, allow ptrace with --cap-add=SYS_PTRACE"
    return DeniedError(f"process {pid}: cannot be traced: {why}")


def _owner(path: str) -> int | None:
    try:
        return os.stat(path).st_uid
    except OSError:
        return None


def yama_scope() -> int:
    """Return kernel.yama.ptrace_scope: 0 lets a user trace any of their processes, and 1 only descendants."""
    try:
        return int(read_text("/proc/sys/kernel/yama/ptrace_scope"))
    except OSError:
        return 0
