"""The file that the tool shares with all traced processes. c_src/recorder/buffers.h declares its layout.

It has the trace's configuration, the catalog of event types, and the requests of waiting threads. Its own rings serve
only processes that record through libmarkpatch. The tracing agent writes to a separate ring file (ring_files.py).
"""

import contextlib
import ctypes
import enum
import fcntl
import os
import resource
import struct
from collections.abc import Callable, Sequence

from markpatch.errors import MarkpatchError
from markpatch.kernel import create_memory_file
from markpatch.layouts import buffers as layout
from markpatch.layouts.buffers import TraceSharedStruct, TraceStepStruct
from markpatch.targets.process.procfs.family import pid_space_of
from markpatch.targets.process.procfs.maps import MemoryMapping
from markpatch.tracing.buffers.catalog_entries import DAMAGED, CatalogEntry, decode_entry
from markpatch.tracing.buffers.ring_files import RingFiles
from markpatch.tracing.buffers.rings import MIN_SIZE, Ring, RingFile

DEFAULT_SIZE, MAX_SIZE = 8 << 20, 1 << 30  # bytes of a ring
DEFAULT_THREADS = 256
MAX_ENTRIES = layout.TRACE_MAX_ENTRIES

_NAME = "markpatch-trace"
_USUAL_ENTRY_SIZE = 4096  # bytes that are read of a catalog entry at first
_CLOCKSOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"

# The index of each field among the 32-bit words of the struct trace_shared.
TOOL_LIFE = TraceSharedStruct.tool_life.offset // 4
_CLOSED = TraceSharedStruct.closed.offset // 4
_ENTRY_COUNT = TraceSharedStruct.entry_count.offset // 4
_NOTICES = TraceSharedStruct.notices.offset // 4
_ENTRIES = TraceSharedStruct.entries.offset // 4

_FLOCK = struct.Struct("hhqqi4x")  # the kernel's struct flock
_RECORDERS_BYTE = 1  # Every descriptor that a recorder gets has a read lock on this byte.
# These are Linux's own numbers. A Python that was built against an old libc, as conda-forge's is, does not name them.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37


class Notice(enum.IntFlag):
    """What traced processes can report through the header, for the tool to tell the user."""

    FILTERED_HIT = layout.NOTICE_FILTERED_HIT
    NOT_FOLLOWED = layout.NOTICE_NOT_FOLLOWED
    NO_RING_FILE = layout.NOTICE_NO_RING_FILE
    RING_FILE_KEPT = layout.NOTICE_RING_FILE_KEPT
    LIMIT_RAISED = layout.NOTICE_LIMIT_RAISED
    USER_LEFT = layout.NOTICE_USER_LEFT


class Buffers:
    """The shared file of one trace, and the ring files that go with it."""

    def __init__(self, patterns: Sequence[str], size: int, threads: int, later_size: int = 0) -> None:
        """Make the files, with a ring of `size` bytes for each thread.

        With a `later_size`, only the first few rings have the whole size, and the others use that much.
        """
        listed = b"".join(os.fsencode(pattern) + b"\0" for pattern in patterns)
        if len(listed) >= TraceSharedStruct.patterns.size:
            raise MarkpatchError(f"the patterns take {len(listed)} bytes, and the limit is 4095; use wildcards")
        if not MIN_SIZE <= size <= MAX_SIZE:
            raise MarkpatchError(f"the buffer size must be from {MIN_SIZE} bytes to 1G, not {size}")
        if not 1 <= threads <= layout.TRACE_MAX_RINGS:
            raise MarkpatchError(f"the number of threads must be from 1 to {layout.TRACE_MAX_RINGS}, not {threads}")
        self.size, self.count = 1 << (size - 1).bit_length(), threads
        self.pid_space = pid_space_of(os.getpid())
        if not self.pid_space:
            raise MarkpatchError("tracing needs /proc, which is not mounted")
        try:
            with contextlib.ExitStack() as undo:
                self.descriptor = create_memory_file(_NAME)
                undo.callback(os.close, self.descriptor)
                # The table of descriptors grows now, since that takes 10 ms once there is a second thread.
                os.close(_high_copy(self.descriptor))
                self._file = RingFile(self.descriptor, 0, self.size, threads, TraceSharedStruct)
                self.ring_files = RingFiles(self.size, threads)
                undo.pop_all()
        except OSError as error:
            raise MarkpatchError(f"cannot make the trace buffers: {error.strerror}") from error
        self._map, self.words = self._file.memory, self._file.words
        self.inode = self._file.inode
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._write_header(listed, later_size)

    def _write_header(self, patterns: bytes, later_size: int) -> None:
        header = TraceSharedStruct.from_address(self.address)
        header.magic[:] = list(layout.TRACE_MAGIC)
        header.version = layout.TRACE_VERSION
        header.ring_count, header.ring_size, header.later_size = self.count, self.size, later_size
        header.tool, header.tool_pid_space = os.getpid(), self.pid_space
        header.patterns[: len(patterns)] = list(patterns)
        with contextlib.suppress(OSError), open(_CLOCKSOURCE, "rb") as file:
            clocksource = file.read(len(header.clocksource))
            header.clocksource[: len(clocksource)] = list(clocksource)

    def ask_for(self, steps: Sequence[TraceStepStruct], stacks: bool) -> None:
        """Tell the recorders which condition to test at a hit, and whether to take stacks. Call before attaching."""
        configuration = TraceSharedStruct.from_address(self.address).configuration
        configuration.step_count, configuration.wants_stacks = len(steps), stacks
        configuration.steps[: len(steps)] = list(steps)

    def open_for_recorders(self) -> int:
        """Return a descriptor to pass to a process and then close. Its number is high, out of the program's way."""
        opened = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDWR)
        try:
            _lock(opened, _F_OFD_SETLK, fcntl.F_RDLCK, _RECORDERS_BYTE)
            return _high_copy(opened)
        finally:
            os.close(opened)

    def has_recorders(self) -> bool:
        """Whether any process still has a descriptor from `open_for_recorders`, or a mapping made from one."""
        return _lock(self.descriptor, _F_OFD_GETLK, fcntl.F_WRLCK, _RECORDERS_BYTE) != fcntl.F_UNLCK

    def is_mapped_by(self, mapping: MemoryMapping) -> bool:
        """Whether a mapping of a process is one of the shared file."""
        return mapping.inode == self.inode and mapping.path.startswith(f"/memfd:{_NAME}")

    def seems_over(self) -> bool:
        """Whether the header tells the recorders that the trace has ended. Any of them can write that there."""
        return bool(self.words[_CLOSED] or self.words[TOOL_LIFE] & layout.TRACE_TOOL_DIED)

    def stop_recording(self) -> None:
        """Have every recorder drop its hits from now on."""
        self.words[_CLOSED] = 1

    def close(self) -> None:
        """Unmap and close all the files. Traced processes may still have them."""
        self.ring_files.close()
        if self.has_recorders():
            self._file.discard_events()
        self._file.close()

    def notices(self) -> Notice:
        """Return all that traced processes have reported so far."""
        return Notice(self.words[_NOTICES] & sum(Notice))

    def entry_count(self) -> int:
        """Return how many entries the catalog has."""
        return min(self.words[_ENTRY_COUNT], MAX_ENTRIES)

    def entry(self, index: int) -> CatalogEntry | None:
        """Return the catalog entry with this index, or None if it is not published yet."""
        # Pairs with the store in markpatch_trace_publish.
        at = self.words[_ENTRIES + index] if index < MAX_ENTRIES else 0
        if not 0 < at < layout.TRACE_TEXT_SIZE:
            return None
        for size in (_USUAL_ENTRY_SIZE, layout.TRACE_TEXT_SIZE - at + 1):
            data = os.pread(self.descriptor, size, TraceSharedStruct.text.offset + at - 1)
            if entry := decode_entry(data):
                return entry
        return DAMAGED

    def owned(self) -> list[Ring]:
        """Return the rings that threads have claimed, in all the files."""
        return [ring for ring in (*self._file.used(), *self.ring_files.used()) if ring.is_owned()]

    def dropped(self) -> int:
        """Return how many hits have been dropped so far."""
        in_own_rings = sum(ring.dropped() for ring in self._file.used())
        without_a_ring = self._file.longs[TraceSharedStruct.dropped.offset // 8]
        return without_a_ring + in_own_rings + self.ring_files.dropped()


def is_over(read: Callable[[int, int], bytes], address: int) -> bool:
    """Whether the trace whose buffers a process has at this address has ended, or its tool has died."""
    closed, life = (int.from_bytes(read(address + 4 * word, 4), "little") for word in (_CLOSED, TOOL_LIFE))
    return bool(closed or life & layout.TRACE_TOOL_DIED)


def _high_copy(descriptor: int) -> int:
    """Return a copy of a descriptor whose number is above those that a program is likely to use."""
    top = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024)
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, top - top // 4)


def _lock(descriptor: int, command: int, kind: int, byte: int) -> int:
    """Set or test a lock on one byte of a file. Return the kind of lock that the kernel reports."""
    return int(_FLOCK.unpack(fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)))[0])
