"""Attaches to the descendants that exist when a trace begins, for --children."""

from collections.abc import Callable, Sequence

from markpatch.targets.process.procfs.family import borrows_memory, program_key, run_time_ns
from markpatch.tracing.control.attach import PtraceBackend
from markpatch.tracing.control.family import TracedFamily
from markpatch.tracing.control.notices import Notices

_FIRST_FEW = 2  # So many are attached to one by one. The rest go in groups, which is quicker in all.
_MOST_WATCHED = 256


class BusiestFirst:
    """Begins with the descendants that have run the most since this was made, as they may soonest have an event."""

    def __init__(self, backend: PtraceBackend, family: TracedFamily, notices: Notices, pids: Sequence[int]) -> None:
        self._backend, self._family, self._notices = backend, family, notices
        self._earlier_ns = {pid: run_time_ns(pid) for pid in pids[-_MOST_WATCHED:]}
        self._programs = {pid: program_key(pid) for pid in self._earlier_ns}

    def busiest(self) -> int | None:
        """Return the descendant that has run the most, of those that have not been attached to, if any has run."""
        waiting = (pid for pid in self._earlier_ns if not self._family.is_known(pid))
        gained_ns = {pid: run_time_ns(pid) - self._earlier_ns[pid] for pid in waiting}
        pid = max(gained_ns, key=gained_ns.__getitem__, default=None)
        if pid is None or gained_ns[pid] <= 0:
            return None
        is_same = program_key(pid) == self._programs[pid]  # Its id may have gone to a stranger meanwhile.
        return pid if is_same and not borrows_memory(pid) else None

    def attach(self, is_stopping: Callable[[], bool]) -> None:
        """Attach to all the descendants, unless the trace ends first."""
        for _ in range(_FIRST_FEW):
            if not is_stopping() and (pid := self.busiest()):
                del self._earlier_ns[pid]
                with self._notices.on_failure(pid, "it is not traced"):
                    self._backend.attach(pid)
        if not is_stopping():
            self._backend.add_descendants()
