"""Finds how processes are related: by descent, by shared memory, by privileges, and across pid namespaces."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable

from markpatch.arch import architecture_of_host
from markpatch.classes import NamedTuple
from markpatch.kernel import system_call
from markpatch.targets.process.procfs.maps import (
    directory_of,
    read_text,
    stat_fields,
    status_of,
    threads_of,
    yama_scope,
)

_KCMP_VM = 1
_CAP_SYS_PTRACE = 1 << 19
_PF_KTHREAD = 0x200000
_FLAGS, _START_TIME, _START_CODE, _START_STACK = 6, 19, 23, 25  # among `stat_fields`
_HOST = architecture_of_host()
_CREDENTIALS = ("Uid", "Gid", "Groups", "CapPrm", "CapEff", "CapAmb", "Seccomp", "Seccomp_filters")


class Privileges(NamedTuple):
    """What a process may do, as far as /proc shows that."""

    ids: tuple[str, ...]  # its user ids and its capabilities
    key: Hashable  # the same for processes that may read each other's events
    can_be_dropped: bool


def ids_in(status: dict[str, str]) -> tuple[str, ...]:
    """Return the part of a process's status that changes when it drops its privileges."""
    return tuple(status.get(name, "") for name in ("Uid", "CapPrm"))


def privileges_of(pid: int) -> Privileges:
    """Read a process's ids, capabilities and security label, and note which files and processes it can see."""
    directory = directory_of(pid)
    status = status_of(int(os.path.basename(directory)))
    key: list[object] = [status.get(name) for name in _CREDENTIALS]
    for name in ("root", "ns/user", "ns/mnt", "ns/pid", "mem"):  # the last belongs to root if it is not dumpable
        with contextlib.suppress(OSError):
            found = os.stat(f"{directory}/{name}")
            key.append(found.st_uid if name == "mem" else (name, found.st_dev, found.st_ino))
    with contextlib.suppress(OSError), open(f"{directory}/attr/current", "rb") as label:
        key.append(label.read())
    has_several_ids = any(len(set(status.get(name, "").split())) > 1 for name in ("Uid", "Gid"))
    return Privileges(ids_in(status), tuple(key), has_several_ids or int(status.get("CapPrm", "0"), 16) != 0)


def all_processes() -> list[int]:
    """Return the id of every process that /proc shows."""
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def run_time_ns(pid: int) -> int:
    """Return for how long a process's threads have run, or 0 if the kernel does not say."""
    total = 0
    for thread in threads_of(pid):
        with contextlib.suppress(OSError, ValueError):
            total += int(read_text(f"/proc/{pid}/task/{thread}/schedstat").partition(" ")[0])
    return total


def program_key(pid: int) -> tuple[str, ...]:
    """Return what changes when a process runs another program: where its code and stack start. Empty if it has gone."""
    fields = stat_fields(pid)
    return (fields[_START_TIME], *fields[_START_CODE : _START_STACK + 1]) if fields else ()


def descendants(roots: Iterable[int], without: Collection[int] = ()) -> list[int]:
    """Return the living descendants of some processes, parents first.

    We ourselves are left out, and so are the processes in `without` and their descendants.
    """
    children, kernel_threads = defaultdict(list), _kernel_threads()
    for pid in all_processes():
        fields = [] if pid in kernel_threads else stat_fields(pid)
        if fields and pid != os.getpid() and pid not in without and (fields[0] != "Z" or len(threads_of(pid)) > 1):
            children[int(fields[1])].append(pid)
    family = list(dict.fromkeys(roots))
    given = set(family)
    for parent in family:
        family += [child for child in children[parent] if child not in given]
    return family[len(given) :]


def _kernel_threads() -> set[int]:
    """Return the children of the kernel's own process 2, if /proc shows those. They are most of an idle machine's."""
    fields = stat_fields(2)
    if fields and int(fields[_FLAGS]) & _PF_KTHREAD:
        with contextlib.suppress(OSError):
            return set(map(int, read_text("/proc/2/task/2/children").split()))
    return set()


def is_traceable_only_by_ancestors(pid: int) -> bool:
    """Return whether Yama lets us trace a process just because it is our descendant, which no child of ours could."""
    if yama_scope() != 1 or int(status_of(os.getpid()).get("CapEff", "0"), 16) & _CAP_SYS_PTRACE:
        return False
    while pid not in (0, os.getpid()):
        pid = int(status_of(pid).get("PPid", 0))
    return pid != 0


def reap_children(but: Collection[int]) -> None:
    """Reap those of our children that have ended, as init would have, except those in `but`."""
    for pid in all_processes():
        if pid not in but and stat_fields(pid)[:2] == ["Z", str(os.getpid())]:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def borrows_memory(pid: int) -> bool:
    """Return whether a process runs in its parent's memory, as a child of vfork does until its exec."""
    fields = stat_fields(pid)
    if _HOST is None or not fields:
        return False
    with contextlib.suppress(OSError):
        return system_call(_HOST.threads.calls.kcmp, pid, int(fields[1]), _KCMP_VM, 0, 0) == 0
    return False


def pid_space_of(pid: int) -> int:
    """Return the inode of a process's pid namespace, or 0 if we may not know it."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/pid").st_ino & 0xFFFFFFFF
    return 0


def threads_in(pid_space: int) -> dict[int, int]:
    """Return the ids by which we know the threads of another pid namespace, keyed by their own ids."""
    found = {}
    for pid in all_processes():
        if pid_space_of(pid) != pid_space:
            continue
        for thread in threads_of(pid):
            if ids := status_of(pid, thread).get("NSpid"):
                found[int(ids.split()[-1])] = thread
    return found
