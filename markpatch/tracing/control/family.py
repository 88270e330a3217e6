"""Keeps track of which processes belong to a trace, and of what each was running when it was last attached to."""

import os
from collections.abc import Collection

from markpatch.errors import MarkpatchError
from markpatch.kernel import become_subreaper
from markpatch.targets.process.procfs.family import descendants, program_key, reap_children
from markpatch.targets.process.procfs.maps import MemoryMapping, directory_of, read_mappings, yama_scope
from markpatch.tracing.buffers.shared_file import Buffers


class TracedFamily:
    """The processes of one trace that are reached with ptrace: the roots, and their descendants."""

    def __init__(self, buffers: Buffers) -> None:
        self.roots: list[int] = []  # These are the command, or the processes that the user has named.
        self.left_out: set[int] = set()  # These are not traced, and nor are their descendants.
        self.polls_libraries = False  # This is set once some process cannot tell us of the libraries that it opens.
        self._buffers = buffers
        self._adopts_orphans = False
        self._programs: dict[int, tuple[str, ...]] = {}

    def adopt_orphans(self) -> None:
        """Keep a command's daemons among our descendants, if Yama lets us trace no others."""
        if yama_scope() == 1 and os.geteuid():
            become_subreaper()
            self._adopts_orphans = True

    def reap_orphans(self) -> None:
        """Reap the adopted processes that have ended. This reaps any child of ours but the command."""
        if self._adopts_orphans:
            reap_children(but=self.roots)

    def descendants(self) -> list[int]:
        """Return the present descendants of the roots, with any adopted ones."""
        return descendants([os.getpid()] if self._adopts_orphans else self.roots, without=self.left_out)

    def has_joined(self, pid: int) -> bool:
        """Return whether a process has mapped this trace's buffers. A forked child inherits that."""
        return any(map(self._buffers.is_mapped_by, mappings_of(pid)))

    def is_known(self, pid: int) -> bool:
        """Return whether a process's program has been noted."""
        return pid in self._programs

    def note_program(self, pid: int) -> bool:
        """Note what a process is running now. Return whether that has changed since it was last noted."""
        program = program_key(pid)
        if program and self.polls_libraries:
            program = (*program, *_code_files(pid))
        has_changed = self._programs.get(pid) != program
        self._programs[pid] = program
        return has_changed

    def note_attached(self, pid: int, reports_libraries: bool) -> None:
        """Note that a process has just been attached to, and whether it has a hook in its dynamic linker."""
        if not reports_libraries and len(_code_files(pid)) > 1:
            self.polls_libraries = True
        self.note_program(pid)

    def forget_all_but(self, pids: Collection[int]) -> None:
        """Forget the processes that have gone, since their ids will be used again."""
        self._programs = {pid: self._programs[pid] for pid in pids if pid in self._programs}


def mappings_of(pid: int) -> list[MemoryMapping]:
    """Return a process's mappings, or none if it has ended or cannot be read."""
    try:
        return read_mappings(directory_of(pid))
    except (MarkpatchError, OSError):
        return []


def _code_files(pid: int) -> list[str]:
    """Return the paths of the files that a process has mapped as executable."""
    return sorted({mapping.path for mapping in mappings_of(pid) if mapping.inode and "x" in mapping.permissions})
