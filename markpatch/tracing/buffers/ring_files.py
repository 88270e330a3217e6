"""Keeps the ring files of one trace: one for each set of privileges, and one for each process that has dropped some."""

import contextlib
import itertools
import os
import resource
import threading
from collections.abc import Iterable

from markpatch.errors import RefusedError
from markpatch.kernel import create_memory_file
from markpatch.layouts.buffers import TRACE_FIRST_RINGS, TraceRingFileStruct
from markpatch.targets.process.procfs.family import Privileges
from markpatch.targets.process.procfs.maps import MemoryMapping
from markpatch.tracing.buffers.rings import ALLOCATED_AHEAD, FILE_NAME, Ring, RingFile

_FIRST_RING_ALLOCATION = 8 << 20  # bytes that are allocated at the start, of the very first ring
_SPARE_DESCRIPTORS = 128  # This many descriptors are left for everything else that the tool opens.


class RingFiles:
    """The ring files of a trace. One thread reads the rings and closes the files, while another may add files."""

    def __init__(self, size: int, count: int) -> None:
        """Make the first file, for `count` rings of `size` bytes. Raises OSError."""
        self._size, self._count = size, count
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._files: list[RingFile] = []  # It is replaced and never changed, so that the reader needs no lock.
        self._by_privileges: dict[Privileges, RingFile] = {}
        self._dropped_in_closed = 0
        self._first = self._add(create_memory_file(FILE_NAME))
        self._allocating: threading.Thread | None = None

    def start_allocating(self) -> None:
        """Have a thread allocate the start of the first rings, unless it has been started or a file is in use."""
        if self._allocating or self._by_privileges:
            return
        rings = [self._first.ring(index) for index in range(min(TRACE_FIRST_RINGS, self._count))]
        allocating = threading.Thread(target=_allocate_first_pages, args=[rings], name="markpatch-allocating")
        allocating.start()
        self._allocating = allocating

    def _finish_allocating(self) -> None:
        if self._allocating:
            self._allocating.join()

    def _add(self, descriptor: int) -> RingFile:
        """Take over the descriptor of an empty memory file. Raises OSError."""
        with contextlib.ExitStack() as undo:
            undo.callback(os.close, descriptor)
            # Python keeps a second descriptor for each mapping.
            most = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS) // 2
            if len(self._files) > max(most, 1):
                raise OSError("markpatch has too few descriptors left; raise `ulimit -n`")
            file = RingFile(descriptor, next(self._numbers), self._size, self._count)
            undo.pop_all()
        self._files = [*self._files, file]
        return file

    def open_for(self, privileges: Privileges) -> int:
        """Open the ring file that processes with these privileges share. The caller closes the descriptor."""
        self._finish_allocating()
        with self._lock:
            try:
                if privileges not in self._by_privileges:
                    is_first = not self._by_privileges
                    file = self._first if is_first else self._add(create_memory_file(FILE_NAME))
                    self._by_privileges[privileges] = file
                return self._by_privileges[privileges].open_for_recorder()
            except OSError as error:
                raise RefusedError(f"cannot make more trace buffers: {error.strerror or error}") from error

    def open_new(self) -> int:
        """Make a ring file for one process, and return a descriptor that the caller closes. Raises OSError."""
        with self._lock:
            return self._add(create_memory_file(FILE_NAME)).open_for_recorder()

    def suit(self, mappings: Iterable[MemoryMapping], ids: tuple[str, ...]) -> bool:
        """Whether a process has mapped a ring file, and none that was made for other user and group ids than `ids`."""
        inodes = {mapping.inode for mapping in mappings if mapping.path.startswith(f"/memfd:{FILE_NAME}")}
        foreign = (file for privileges, file in self._by_privileges.copy().items() if privileges.ids != ids)
        has_one = any(file.inode in inodes for file in self._files)
        return has_one and not any(file.inode in inodes for file in foreign)

    def adopt(self, thread: int, descriptor: int) -> None:
        """Start reading the ring file that a traced thread has made for its process (c_src/tracing_agent/ring_file.c).

        Any traced process can name any descriptor of any other. So nothing but an empty memory file with our name is
        opened. Raises OSError.
        """
        handle = os.open(f"/proc/{thread}/fd/{descriptor}", os.O_PATH)
        try:
            path, status = f"/proc/self/fd/{handle}", os.fstat(handle)
            is_memory_file = status.st_dev == os.fstat(self._first.descriptor).st_dev
            if is_memory_file and not status.st_size and os.readlink(path) == f"/memfd:{FILE_NAME} (deleted)":
                with self._lock:
                    file = self._add(os.open(path, os.O_RDWR | os.O_NONBLOCK))
                    file.words[TraceRingFileStruct.is_ready.offset // 4] = 1
        finally:
            os.close(handle)

    def used(self) -> list[Ring]:
        """Return the rings that have ever been claimed."""
        return [ring for file in self._files for ring in file.used()]

    def dropped(self) -> int:
        """Return how many hits have found their ring full."""
        with self._lock:
            return self._dropped_in_closed + sum(ring.dropped() for ring in self.used())

    def close_abandoned(self) -> None:
        """Mark the files that no process has any more, and close those whose rings have all been freed since."""
        with self._lock:
            for file in self._files:
                if file is self._first or not (file.is_abandoned or not file.is_in_use()):
                    continue
                file.is_abandoned = True
                self._by_privileges = {key: kept for key, kept in self._by_privileges.items() if kept is not file}
                if not any(ring.is_owned() for ring in file.used()):
                    self._dropped_in_closed += sum(ring.dropped() for ring in file.used())
                    self._files = [kept for kept in self._files if kept is not file]
                    file.close()

    def close(self) -> None:
        """Close all the files, and free the pages of those that some process still has."""
        self._finish_allocating()
        for file in self._files:
            if file.is_in_use():
                file.discard_events()
            file.close()


def _allocate_first_pages(rings: list[Ring]) -> None:
    """Allocate the start of the first rings. This takes long, so it runs while the probes are being planned."""
    for ring in rings:
        ring.allocate_unused(_FIRST_RING_ALLOCATION if ring is rings[0] else ALLOCATED_AHEAD)
