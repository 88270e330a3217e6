"""The file that the tool shares with traced processes. c_src/recorder/buffers.h declares its layout.

Its catalog and its requests are for all of them. Its own rings are only for runtimes: the resident has a file of rings
beside it (rings.py).
"""

import contextlib
import ctypes
import enum
import fcntl
import os
import resource
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from markpatch.errors import MarkpatchError
from markpatch.kernel import create_memory_file
from markpatch.targets.process.procfs.family import pid_space_of
from markpatch.targets.process.procfs.maps import MemoryMapping
from markpatch.tracing.buffers.ring_files import RingFiles
from markpatch.tracing.buffers.rings import MAX_THREADS, MIN_SIZE, Ring, RingFile, RingLayout

VERSION = 1
DEFAULT_SIZE, MAX_SIZE = 8 << 20, 1 << 30
DEFAULT_THREADS = 256
MAX_ENTRIES = 1 << 16
FORMAT, FAILURE, DAMAGED = 0, 1, 2  # no recorder publishes the last

_NAME = "markpatch-trace"
_HEADER = struct.Struct("<4s5I")
_LOCK = struct.Struct("hhqqi4x")
_RECORDERS_BYTE = 1  # every descriptor that a recorder gets has a read lock on this byte
_PATTERNS_AT, _ENTRIES_AT, _TEXT_SIZE = 4096, 8192, 4 << 20
_WISHES_AT = 2816
_TEXT_AT = _ENTRIES_AT + 4 * MAX_ENTRIES
_LAYOUT = RingLayout(used_at=136, states_at=_TEXT_AT + _TEXT_SIZE)
_USUAL_ENTRY = 4096
_CLOCKSOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
_CLOCKSOURCE_AT, _CLOCKSOURCE_SIZE = 36, 32
# These count the header's 32-bit words.
_CLOSED, TOOL_LIFE, _LATER_SIZE, _LOST, _ENTRY_COUNT, _NOTICES = 6, 8, 17, 32, 35, 43
_TOOL_DIED = 1 << 30
# Linux's own numbers. A Python that was built against an old libc, as conda-forge's is, does not name them.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37


class Notice(enum.IntFlag):
    """What some process has reported through the header."""

    FILTERED_HIT = 1
    NOT_FOLLOWED = 2
    NO_RING_FILE = 4
    RING_FILE_KEPT = 8
    LIMIT_RAISED = 16


class Entry(NamedTuple):
    """One of the catalog: a marker's format, or why it could not be attached to."""

    kind: int
    marker: str
    text: str


class Buffers:
    """The shared file of one trace, and the ring files that go with it."""

    def __init__(self, patterns: Sequence[str], size: int, threads: int, later_size: int = 0) -> None:
        """With a `later_size`, only the first few rings have the whole `size`."""
        listed = b"".join(os.fsencode(pattern) + b"\0" for pattern in patterns)
        if len(listed) >= _ENTRIES_AT - _PATTERNS_AT:
            raise MarkpatchError(f"the patterns take {len(listed)} bytes, and the limit is 4095; use wildcards")
        if not MIN_SIZE <= size <= MAX_SIZE:
            raise MarkpatchError(f"the buffer size must be from {MIN_SIZE} bytes to 1G, not {size}")
        if not 1 <= threads <= MAX_THREADS:
            raise MarkpatchError(f"the number of threads must be from 1 to {MAX_THREADS}, not {threads}")
        self.size, self.count = 1 << (size - 1).bit_length(), threads
        self.pid_space = pid_space_of(os.getpid())
        if not self.pid_space:
            raise MarkpatchError("tracing needs /proc, which is not mounted")
        try:
            with contextlib.ExitStack() as undo:
                self.descriptor = create_memory_file(_NAME)
                undo.callback(os.close, self.descriptor)
                self._file = RingFile(self.descriptor, 0, self.size, threads, _LAYOUT)
                self.ring_files = RingFiles(self.size, threads)
                undo.pop_all()
        except OSError as error:
            raise MarkpatchError(f"cannot make the trace buffers: {error.strerror}") from error
        self._map, self.words = self._file.memory, self._file.words
        _HEADER.pack_into(self._map, 0, b"mkpt", VERSION, threads, self.size, os.getpid(), self.pid_space)
        self._map[_PATTERNS_AT : _PATTERNS_AT + len(listed)] = listed
        with contextlib.suppress(OSError), open(_CLOCKSOURCE, "rb") as file:
            struct.pack_into(f"{_CLOCKSOURCE_SIZE}s", self._map, _CLOCKSOURCE_AT, file.read())
        self.inode = self._file.inode
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.words[_LATER_SIZE] = later_size

    def ask_for(self, steps: Sequence[bytes], stacks: bool) -> None:
        """Fill in the struct trace_wishes, before any process joins."""
        wishes = struct.pack("<II", len(steps), stacks) + b"".join(steps)
        self._map[_WISHES_AT : _WISHES_AT + len(wishes)] = wishes

    def open_for_recorders(self) -> int:
        """A descriptor to give away and close. Its number is out of the way of those that programs count on."""
        opened = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDWR)
        try:
            _lock(opened, _F_OFD_SETLK, fcntl.F_RDLCK, _RECORDERS_BYTE)
            top = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024)
            return fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, top - top // 4)
        finally:
            os.close(opened)

    def has_recorders(self) -> bool:
        """Whether any process still has that descriptor, or a mapping made from it."""
        return _lock(self.descriptor, _F_OFD_GETLK, fcntl.F_WRLCK, _RECORDERS_BYTE) != fcntl.F_UNLCK

    def is_mapped_by(self, mapping: MemoryMapping) -> bool:
        """Whether a line of a process's maps is these buffers."""
        return mapping.inode == self.inode and mapping.path.startswith(f"/memfd:{_NAME}")

    def seems_over(self) -> bool:
        """Whether the header tells the recorders that the trace has ended. Any of them can write that there."""
        return bool(self.words[_CLOSED] or self.words[TOOL_LIFE] & _TOOL_DIED)

    def stop_recording(self) -> None:
        """Have every recorder drop its hits from now on."""
        self.words[_CLOSED] = 1

    def close(self) -> None:
        """Let go of the memory. Recorders may still have it."""
        self.ring_files.close()
        if self.has_recorders():
            self._file.discard_events()
        self._file.close()

    def words_at(self, index: int, count: int) -> tuple[int, ...]:
        """Words that another has published, read after that one."""
        return self._file.words_at(index, count)

    def notices(self) -> Notice:
        """Return all that has been reported so far."""
        return Notice(self.words[_NOTICES] & sum(Notice))

    def entry_count(self) -> int:
        """How many entries the catalog has."""
        return min(self.words[_ENTRY_COUNT], MAX_ENTRIES)

    def entry(self, index: int) -> Entry | None:
        """None if it is not published yet."""
        # Pairs with the store in markpatch_trace_publish.
        at = self.words[_ENTRIES_AT // 4 + index] if index < MAX_ENTRIES else 0
        if not 0 < at < _TEXT_SIZE:
            return None
        for size in (_USUAL_ENTRY, _TEXT_SIZE - at + 1):
            data = os.pread(self.descriptor, size, _TEXT_AT + at - 1)
            if len(parts := data[1:].split(b"\0", 2)) == 3:
                return Entry(data[0], *(part.decode(errors="surrogateescape") for part in parts[:2]))
        return Entry(DAMAGED, "", "")

    def owned(self) -> list[Ring]:
        """The rings that threads have claimed, in all the files."""
        return [ring for ring in (*self._file.used(), *self.ring_files.used()) if ring.is_owned()]

    def fullest(self) -> float:
        """The largest share of a ring that is in use. A large one counts as a usual one."""
        return max((ring.waiting() for ring in self.owned()), default=0) / min(self.size, DEFAULT_SIZE)

    def dropped(self) -> int:
        """How many hits have been lost so far."""
        in_own_rings = sum(ring.dropped() for ring in self._file.used())
        return self._file.longs[_LOST // 2] + in_own_rings + self.ring_files.dropped()


def is_over(read: Callable[[int, int], bytes], address: int) -> bool:
    """Whether the trace whose buffers a process has at this address has ended, or its tool has died."""
    closed, life = (int.from_bytes(read(address + 4 * word, 4), "little") for word in (_CLOSED, TOOL_LIFE))
    return bool(closed or life & _TOOL_DIED)


def _lock(descriptor: int, command: int, kind: int, byte: int) -> int:
    return int(_LOCK.unpack(fcntl.fcntl(descriptor, command, _LOCK.pack(kind, os.SEEK_SET, byte, 1, 0)))[0])
