"""The file that the tool shares with traced processes. c_src/recorder/buffers.h declares its layout.

Counters are loaded and stored as single aligned words. Python has no barriers, so what a counter
publishes is read by a system call that depends on its value, which no CPU can start early.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import resource
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from markpatch.errors import MarkpatchError
from markpatch.kernel import create_memory_file
from markpatch.targets.process.family import pid_space_of
from markpatch.targets.process.maps import MemoryMapping

VERSION = 1
DEFAULT_SIZE, MIN_SIZE, MAX_SIZE = 8 << 20, 64, 1 << 30
DEFAULT_THREADS, MAX_THREADS = 256, 4096
MAX_ENTRIES = 1 << 16
SPILL = 128 << 10
FORMAT, FAILURE = 0, 1

_NAME = "markpatch-trace"
_HEADER = struct.Struct("<4s5I")
_LOCK = struct.Struct("hhqqi4x")
_TOOL_BYTE, _RECORDERS_BYTE = 0, 1  # a runtime of the first release tells from the first that we live
_PATTERNS_AT, _ENTRIES_AT, _TEXT_SIZE, _RINGS_AT = 4096, 8192, 4 << 20, 6 << 20
_WISHES_AT = 2816
_TEXT_AT = _ENTRIES_AT + 4 * MAX_ENTRIES
_STATES_AT = _TEXT_AT + _TEXT_SIZE
# A hit that finds no page takes microseconds. So we fill in the start of the first rings, and keep ahead of busy ones.
_FIRST_RINGS, _AHEAD, _BUSY_FROM = 4, 2 << 20, 32 << 10
_USUAL_ENTRY = 4096
_CLOCKSOURCE = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
_CLOCKSOURCE_AT, _CLOCKSOURCE_SIZE = 36, 32
# These count 32-bit words: in the header, then in a ring's state.
_CLOSED, _RINGS_FREED, TOOL_LIFE, _LATER_SIZE, _LOST, _RINGS_USED, _ENTRY_COUNT = 6, 7, 8, 17, 32, 34, 35
_TID, _SIZE, _HEAD, _BUSY, _DROPPED, _TAIL, _STATE_WORDS = 2, 4, 16, 17, 18, 32, 64
_FREE, _OWNED = 0, 2
_TOOL_DIED = 1 << 30
_WRAP = 2**32 - 1
# Linux's own numbers. A Python that was built against an old libc, as conda-forge's is, does not name them.
_F_OFD_GETLK, _F_OFD_SETLK, _F_ADD_SEALS = 36, 37, 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4


class Owner(NamedTuple):
    """The thread that writes a ring."""

    pid: int
    tid: int
    pid_space: int


class Entry(NamedTuple):
    """One of the catalog: a marker's format, or why it could not be attached to."""

    kind: int
    marker: str
    text: str


class Buffers:
    """Sealed, so that neither side can shrink it under the other; sparse, so that unused rings cost nothing."""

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
        self._sizes = [self.size] * threads
        self._filled = [0] * threads  # how many of its bytes have pages
        self._tails = [0] * threads  # the shared copies are for the recorders, and are never read back
        try:
            with contextlib.ExitStack() as undo:
                self.descriptor = create_memory_file(_NAME)
                undo.callback(os.close, self.descriptor)
                os.ftruncate(self.descriptor, _RINGS_AT + threads * (self.size + SPILL))
                fcntl.fcntl(self.descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
                _lock(self.descriptor, _F_OFD_SETLK, fcntl.F_WRLCK, _TOOL_BYTE)
                self._map = mmap.mmap(self.descriptor, _RINGS_AT)
                undo.pop_all()
        except OSError as error:
            raise MarkpatchError(f"cannot make the trace buffers: {error.strerror}") from error
        _HEADER.pack_into(self._map, 0, b"mkpt", VERSION, threads, self.size, os.getpid(), self.pid_space)
        self._map[_PATTERNS_AT : _PATTERNS_AT + len(listed)] = listed
        with contextlib.suppress(OSError), open(_CLOCKSOURCE, "rb") as file:
            struct.pack_into(f"{_CLOCKSOURCE_SIZE}s", self._map, _CLOCKSOURCE_AT, file.read())
        self.inode = os.fstat(self.descriptor).st_ino
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self.words = memoryview(self._map).cast("I")
        self.words[_LATER_SIZE] = later_size
        self._longs = memoryview(self._map).cast("Q")
        self._warming = threading.Thread(target=self._warm, name="markpatch-warming")
        self._warming.start()

    def _warm(self) -> None:
        """This takes long, so it runs while the probes are sought."""
        for ring in range(min(_FIRST_RINGS, self.count)):
            self._fill(ring, _AHEAD if ring else DEFAULT_SIZE)

    def _fill(self, ring: int, end: int) -> None:
        """If memory is short, hits will find that out."""
        start, self._filled[ring] = self._start_of(ring) + self._filled[ring], min(end, self._sizes[ring])
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            size = self._start_of(ring) + self._filled[ring] - start
            mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=start).close()

    def _start_of(self, ring: int) -> int:
        return _RINGS_AT + ring * (self.size + SPILL)

    def ask_for(self, steps: Sequence[bytes], stacks: bool) -> None:
        """Fill in the struct trace_wishes, before any process joins."""
        wishes = struct.pack("<II", len(steps), stacks) + b"".join(steps)
        self._map[_WISHES_AT : _WISHES_AT + len(wishes)] = wishes

    def open_for_recorders(self) -> int:
        """A descriptor to give away and close. Its number is out of the way of those that programs count on."""
        self._warming.join()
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

    def stop_recording(self) -> None:
        """Have every recorder drop its hits from now on."""
        self.words[_CLOSED] = 1

    def close(self) -> None:
        """Let go of the memory. Recorders may still have it."""
        self._warming.join()
        if self.has_recorders():  # they write no more, and need not keep the pages
            with contextlib.suppress(OSError), mmap.mmap(self.descriptor, 0) as whole:
                whole.madvise(mmap.MADV_REMOVE, _RINGS_AT)
        self.words.release()
        self._longs.release()
        self._map.close()
        os.close(self.descriptor)

    def words_at(self, index: int, count: int) -> tuple[int, ...]:
        """Words that another has published, read after that one."""
        return struct.unpack(f"<{count}I", os.pread(self.descriptor, 4 * count, 4 * index))

    def entry_count(self) -> int:
        """How many entries the catalog has."""
        return min(self.words[_ENTRY_COUNT], MAX_ENTRIES)

    def entry(self, index: int) -> Entry | None:
        """None if it is not published yet, or is damaged."""
        # Pairs with the store in markpatch_trace_publish.
        at = self.words[_ENTRIES_AT // 4 + index] if index < MAX_ENTRIES else 0
        if not 0 < at < _TEXT_SIZE:
            return None
        for size in (_USUAL_ENTRY, _TEXT_SIZE - at + 1):
            data = os.pread(self.descriptor, size, _TEXT_AT + at - 1)
            if len(parts := data[1:].split(b"\0", 2)) == 3:
                return Entry(data[0], *(part.decode(errors="surrogateescape") for part in parts[:2]))
        return None

    def owned(self) -> list[int]:
        """The rings that threads have claimed."""
        # Pairs with the store of the state in own, in writers.c.
        return [ring for ring in self._used() if self.words[_state(ring)] == _OWNED]

    def owner(self, ring: int) -> Owner:
        """The thread that has claimed a ring. Ask before reading that, as the thread may use only a part of it."""
        *ids, size = self.words_at(_state(ring) + 1, 4)
        self._sizes[ring] = size if MIN_SIZE <= size <= self.size else self.size
        return Owner(*ids)

    def is_busy(self, ring: int) -> bool:
        """Whether its thread is in the middle of a record."""
        # Pairs with the store that ends markpatch_trace_record.
        return self.words[_state(ring) + _BUSY] != 0

    def waiting(self, ring: int) -> int:
        """How many bytes are recorded and not consumed. More than the ring holds means damage."""
        # Pairs with the store of the head in commit.
        return (self.words[_state(ring) + _HEAD] - self._tails[ring]) & _WRAP

    def fullest(self) -> float:
        """The largest share of a ring that is in use. A large one counts as a usual one."""
        return max(map(self.waiting, self.owned()), default=0) / min(self.size, DEFAULT_SIZE)

    def read(self, ring: int, size: int) -> tuple[bytes, int]:
        """A copy of the oldest bytes, and how far the ring's end is. A record can run past that, but not start."""
        own_size = self._sizes[ring]
        at = self._tails[ring] % own_size
        head = at + self.waiting(ring)
        if head >= _BUSY_FROM and self._filled[ring] < min(head + _AHEAD // 2, own_size):
            self._fill(ring, head + _AHEAD)
        return os.pread(self.descriptor, min(size, own_size + SPILL - at), self._start_of(ring) + at), own_size - at

    def consume(self, ring: int, size: int) -> None:
        """Give the oldest bytes of a ring back to its thread."""
        # Pairs with the load of the tail in reserve.
        self.words[_state(ring) + _TAIL] = self._tails[ring] = (self._tails[ring] + size) & _WRAP

    def free(self, ring: int) -> None:
        """Its positions and its count of drops carry on under the next owner."""
        self.words[_state(ring) + _TID] = self.words[_state(ring) + _SIZE] = 0
        os.sched_yield()  # a barrier
        self.words[_state(ring)] = _FREE  # pairs with the exchange in take_ring
        # A runtime of the first release looks for a ring only once this has changed.
        self.words[_RINGS_FREED] = (self.words[_RINGS_FREED] + 1) & _WRAP

    def dropped(self) -> int:
        """How many hits have been lost so far."""
        return self._longs[_LOST // 2] + sum(self._longs[(_state(ring) + _DROPPED) // 2] for ring in self._used())

    def _used(self) -> range:
        return range(min(self.words[_RINGS_USED], self.count))


def is_over(read: Callable[[int, int], bytes], address: int) -> bool:
    """Whether the trace whose buffers a process has at this address has ended, or its tool has died."""
    closed, life = (int.from_bytes(read(address + 4 * word, 4), "little") for word in (_CLOSED, TOOL_LIFE))
    return bool(closed or life & _TOOL_DIED)


def _state(ring: int) -> int:
    return _STATES_AT // 4 + ring * _STATE_WORDS


def _lock(descriptor: int, command: int, kind: int, byte: int) -> int:
    return int(_LOCK.unpack(fcntl.fcntl(descriptor, command, _LOCK.pack(kind, os.SEEK_SET, byte, 1, 0)))[0])
