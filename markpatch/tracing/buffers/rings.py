"""The rings into which threads write their events, and the files that hold them (c_src/recorder/buffers.h).

A process can reach all of any file that it maps. So processes with different privileges have different files.

Counters are loaded and stored as single aligned words. Python has no barriers, so what a counter
publishes is read by a system call that depends on its value, which no CPU can start early.
"""

import contextlib
import fcntl
import mmap
import os
import struct
from typing import NamedTuple

MIN_SIZE, MAX_THREADS = 64, 4096
SPILL = 128 << 10
RINGS_AT = 6 << 20
FILE_NAME = "markpatch-rings"

# A hit that finds no page takes microseconds. So we fill in the start of the first rings, and keep ahead of busy ones.
AHEAD, _BUSY_FROM = 2 << 20, 32 << 10
# These count the 32-bit words of a ring's state.
_TID, _SIZE, _HEAD, _BUSY, _DROPPED, _TAIL, _STATE_WORDS = 2, 4, 16, 17, 18, 32, 64
_FREE, _OWNED = 0, 2
_WRAP = 2**32 - 1
# Linux's own numbers. A Python that was built against an old libc, as conda-forge's is, does not name them.
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4


class Owner(NamedTuple):
    """The thread that writes a ring."""

    pid: int
    tid: int
    pid_space: int


class RingLayout(NamedTuple):
    """Where a file keeps the state of its rings, in bytes from its start."""

    used_at: int  # the count of rings that have ever been claimed
    states_at: int


RING_FILE = RingLayout(used_at=4, states_at=256)  # a struct trace_ring_file


class RingFile:
    """Sealed, so that neither side can shrink it under the other; sparse, so that unused rings cost nothing."""

    def __init__(self, descriptor: int, number: int, size: int, count: int, layout: RingLayout = RING_FILE) -> None:
        """Give an empty memory file its size, and own its descriptor from then on. Raises OSError."""
        self.descriptor, self.number, self.size, self.layout = descriptor, number, size, layout
        os.ftruncate(descriptor, RINGS_AT + count * (size + SPILL))
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
        if os.fstat(descriptor).st_size < RINGS_AT:  # its maker has shrunk it meanwhile, and we would get a SIGBUS
            raise OSError("the file has changed its size")
        self.memory = mmap.mmap(descriptor, RINGS_AT)
        self.words, self.longs = memoryview(self.memory).cast("I"), memoryview(self.memory).cast("Q")
        self.inode = os.fstat(descriptor).st_ino
        self.is_abandoned = False  # no process has it any more
        self._count = count
        self._rings: list[Ring] = []

    def ring(self, index: int) -> "Ring":
        """Return the ring at an index."""
        while len(self._rings) <= index:
            self._rings.append(Ring(self, len(self._rings)))
        return self._rings[index]

    def used(self) -> list["Ring"]:
        """Return the rings that have ever been claimed."""
        return [self.ring(index) for index in range(min(self.words[self.layout.used_at // 4], self._count))]

    def words_at(self, index: int, count: int) -> tuple[int, ...]:
        """Read words that another process has published, after the word that has published them."""
        return struct.unpack(f"<{count}I", os.pread(self.descriptor, 4 * count, 4 * index))

    def open_for_recorder(self) -> int:
        """Return a descriptor to give away and close. Its lock lasts as long as any mapping that is made from it."""
        opened = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDWR)
        fcntl.flock(opened, fcntl.LOCK_SH)
        return opened

    def is_in_use(self) -> bool:
        """Whether any process still holds such a lock."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def discard_events(self) -> None:
        """Free the pages of the rings, for the sake of processes that keep the file and write no more."""
        with contextlib.suppress(OSError), mmap.mmap(self.descriptor, 0) as whole:
            whole.madvise(mmap.MADV_REMOVE, RINGS_AT)

    def close(self) -> None:
        """Let go of the file. Recorders may still have it."""
        self.words.release()
        self.longs.release()
        self.memory.close()
        os.close(self.descriptor)


class Ring:
    """One thread's buffer of events."""

    def __init__(self, file: RingFile, index: int) -> None:
        self.file, self._words = file, file.words
        self.number = (file.number * MAX_THREADS + index) & _WRAP  # by which a recording knows it
        self._state = file.layout.states_at // 4 + index * _STATE_WORDS
        self._start = RINGS_AT + index * (file.size + SPILL)
        self._size = file.size  # of the part that its thread uses
        self._filled = 0  # how many of its bytes have pages
        self._tail = 0  # the shared copy is for the recorder, and is never read back

    def fill(self, end: int) -> None:
        """Allocate its pages up to an offset. If memory is short, hits will find that out."""
        start, self._filled = self._start + self._filled, min(end, self._size)
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            size = self._start + self._filled - start
            mmap.mmap(self.file.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=start).close()

    def is_owned(self) -> bool:
        """Whether a thread has claimed it."""
        return self._words[self._state] == _OWNED  # pairs with the store of the state in own, in writers.c

    def owner(self) -> Owner:
        """Return the thread that has claimed it. Ask before reading, as the thread may use only a part of it."""
        *ids, size = self.file.words_at(self._state + 1, 4)
        self._size = size if MIN_SIZE <= size <= self.file.size else self.file.size
        return Owner(*ids)

    def is_busy(self) -> bool:
        """Whether its thread is in the middle of a record."""
        return self._words[self._state + _BUSY] != 0  # pairs with the store in end_hit

    def waiting(self) -> int:
        """Return how many bytes are recorded and not consumed. More than the ring holds means damage."""
        return (self._words[self._state + _HEAD] - self._tail) & _WRAP  # pairs with the store in publish

    def read(self, size: int) -> tuple[bytes, int]:
        """Return a copy of the oldest bytes, and how far the ring's end is. No record starts past that."""
        at = self._tail % self._size
        head = at + self.waiting()
        if head >= _BUSY_FROM and self._filled < min(head + AHEAD // 2, self._size):
            self.fill(head + AHEAD)
        return os.pread(self.file.descriptor, min(size, self._size + SPILL - at), self._start + at), self._size - at

    def consume(self, size: int) -> None:
        """Give the oldest bytes back to its thread."""
        # Pairs with the load of the tail in find_room.
        self._words[self._state + _TAIL] = self._tail = (self._tail + size) & _WRAP

    def free(self) -> None:
        """Let another thread claim it. Its positions and its count of drops carry on under the next owner."""
        self._words[self._state + _TID] = self._words[self._state + _SIZE] = 0
        os.sched_yield()  # a barrier
        self._words[self._state] = _FREE  # pairs with the exchange in take_ring

    def dropped(self) -> int:
        """Return how many hits have found it full."""
        return self.file.longs[(self._state + _DROPPED) // 2]
