"""The rings into which threads write their events, and the files that hold them (c_src/recorder/buffers.h).

A process can reach all of any file that it maps. So processes with different privileges have different files.

Counters are loaded and stored as single aligned words. Python has no memory barriers, so the data that a counter
publishes is read by a system call that depends on the counter's value, which no CPU can start early.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os

from markpatch.classes import NamedTuple
from markpatch.layouts.buffers import (
    RING_FREE,
    RING_OWNED,
    TRACE_HELD_AT,
    TRACE_HELD_SIZE,
    TRACE_MAX_RINGS,
    TRACE_RINGS_AT,
    TRACE_SPILL,
    TraceRingFileStruct,
    TraceRingStruct,
    TraceSharedStruct,
)

MIN_SIZE = 64  # bytes of a ring
FILE_NAME = "markpatch-rings"

# A hit that touches a new page takes microseconds. So once a ring has held _BUSY_BYTES, the tool allocates its pages
# this far ahead of its thread.
ALLOCATED_AHEAD = 2 << 20
_BUSY_BYTES = 32 << 10
_ZEROS = bytes(16 << 10)

# The index of each field among the 32-bit words of a struct trace_ring.
_STATE = TraceRingStruct.state.offset // 4
_TID = TraceRingStruct.tid.offset // 4
_SIZE = TraceRingStruct.size.offset // 4
_HEAD = TraceRingStruct.head.offset // 4
_BUSY = TraceRingStruct.busy.offset // 4
_TAIL = TraceRingStruct.tail.offset // 4

_WRAP = 2**32 - 1  # Positions in a ring are counted modulo 2^32.
# These are Linux's own numbers. A Python that was built against an old libc, as conda-forge's is, does not name them.
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4

_FileHeader = type[TraceRingFileStruct | TraceSharedStruct]


class ThreadIds(NamedTuple):
    """The ids of a thread, as its own pid namespace numbers it."""

    pid: int
    tid: int
    pid_space: int  # the inode of that namespace, or 0 if it is not known


class RingFile:
    """A memory file with rings.

    It is sealed, so that neither side can shrink it under the other, and sparse, so that unused rings cost nothing.
    """

    def __init__(
        self, descriptor: int, number: int, size: int, count: int, header: _FileHeader = TraceRingFileStruct
    ) -> None:
        """Size an empty memory file for `count` rings of `size` bytes, and own its descriptor. Raises OSError."""
        self.descriptor, self.number, self.size, self.header = descriptor, number, size, header
        os.ftruncate(descriptor, TRACE_RINGS_AT + count * (size + TRACE_SPILL))
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
        if os.fstat(descriptor).st_size < TRACE_RINGS_AT:  # Its maker has shrunk it, and we would get a SIGBUS.
            raise OSError("the file has changed its size")
        self.memory = mmap.mmap(descriptor, TRACE_RINGS_AT)
        self.words, self.longs = memoryview(self.memory).cast("I"), memoryview(self.memory).cast("Q")
        self.inode = os.fstat(descriptor).st_ino
        self.is_abandoned = False  # No process has it any more.
        self._count = count
        self._rings: list[Ring] = []

    def ring(self, index: int) -> "Ring":
        """Return the ring at an index."""
        while len(self._rings) <= index:
            self._rings.append(Ring(self, len(self._rings)))
        return self._rings[index]

    def used(self) -> list["Ring"]:
        """Return the rings that have ever been claimed."""
        count = min(self.words[self.header.rings_used.offset // 4], self._count)
        return [self.ring(index) for index in range(count)]

    def open_for_recorder(self) -> int:
        """Return a descriptor to pass to a process and then close. Its lock lasts while the process maps the file."""
        opened = os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDWR)
        fcntl.flock(opened, fcntl.LOCK_SH)
        return opened

    def is_in_use(self) -> bool:
        """Whether any process still has a descriptor from `open_for_recorder`, or a mapping made from one."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def discard_events(self) -> None:
        """Free the pages of the rings, for the sake of processes that keep the file and write no more."""
        with contextlib.suppress(OSError), mmap.mmap(self.descriptor, 0) as whole:
            whole.madvise(mmap.MADV_REMOVE, TRACE_RINGS_AT)

    def close(self) -> None:
        """Unmap and close the file. Traced processes may still have it."""
        self.words.release()
        self.longs.release()
        self.memory.close()
        os.close(self.descriptor)


class Ring:
    """One thread's buffer of records. The thread moves its head, and the tool its tail."""

    def __init__(self, file: RingFile, index: int) -> None:
        self.file, self._words = file, file.words
        self.number = (file.number * TRACE_MAX_RINGS + index) & _WRAP  # A recording identifies it by this.
        self._state_at = file.header.rings.offset + index * ctypes.sizeof(TraceRingStruct)
        self._first_word = self._state_at // 4
        self._data_at = TRACE_RINGS_AT + index * (file.size + TRACE_SPILL)
        self._size = file.size  # of the part that its thread uses
        self._allocated = 0  # how many of its bytes have pages
        self._seen_head = 0  # the head as `claim_new_bytes` last found it
        self._tail = 0  # The shared copy is for the recorder, and is never read back.

    def allocate(self, end: int) -> None:
        """Allocate the ring's pages up to an offset. If memory is short, hits will find that out."""
        start, self._allocated = self._data_at + self._allocated, min(end, self._size)
        start -= start % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            size = self._data_at + self._allocated - start
            mmap.mmap(self.file.descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=start).close()

    def allocate_unused(self, end: int) -> None:
        """Allocate the pages of a ring that no process has yet, by writing zeros to them.

        `allocate` locks our address space, which would hold up our other threads.
        """
        self._allocated = min(end, self._size)
        whole, rest = divmod(self._allocated, len(_ZEROS))
        with contextlib.suppress(OSError):
            os.pwritev(self.file.descriptor, [*[_ZEROS] * whole, _ZEROS[:rest]], self._data_at)

    def is_owned(self) -> bool:
        """Whether a thread has claimed the ring."""
        return self._words[self._first_word + _STATE] == RING_OWNED  # Pairs with `own` in writers.c.

    def owner(self) -> ThreadIds:
        """Return the thread that has claimed the ring. Call this before `read`: it also learns the size in use."""
        data = os.pread(self.file.descriptor, ctypes.sizeof(TraceRingStruct), self._state_at)
        state = TraceRingStruct.from_buffer_copy(data)
        self._size = state.size if MIN_SIZE <= state.size <= self.file.size else self.file.size
        return ThreadIds(state.pid, state.tid, state.pid_space)

    def is_busy(self) -> bool:
        """Whether the thread is in the middle of a record."""
        return self._words[self._first_word + _BUSY] != 0  # Pairs with the store in end_hit.

    def waiting(self) -> int:
        """Return how many bytes are recorded and not yet consumed. More than the ring holds means damage."""
        return (self._words[self._first_word + _HEAD] - self._tail) & _WRAP

    def claim_new_bytes(self) -> int:
        """Return how many bytes have been recorded since the previous call. The caller is to consume those."""
        previous, self._seen_head = self._seen_head, self._words[self._first_word + _HEAD]  # Pairs with publish.
        return (self._seen_head - previous) & _WRAP

    def bytes_before_end(self) -> int:
        """Return how far the tail is from the ring's end. A record that starts there runs on into spare space."""
        return self._size - self._tail % self._size

    def read(self, size: int) -> bytes:
        """Return a copy of the oldest bytes, and keep the pages ahead of a busy thread allocated."""
        tail_at = self._tail % self._size
        head_at = tail_at + self.waiting()
        if head_at >= _BUSY_BYTES and self._allocated < min(head_at + ALLOCATED_AHEAD // 2, self._size):
            self._allocated = max(self._allocated, min(head_at, self._size - 1))  # The thread may have overtaken us.
            self.allocate(head_at + ALLOCATED_AHEAD)
        return os.pread(self.file.descriptor, size, self._data_at + tail_at)

    def consume(self, size: int) -> None:
        """Give the oldest bytes back to the thread."""
        # Pairs with the recorder's load of the tail, in ring_write.c.
        self._words[self._first_word + _TAIL] = self._tail = (self._tail + size) & _WRAP

    def take_held(self) -> bytes:
        """Return the records that --where holds back in a thread that writes no more, and empty their slots."""
        at = self._data_at + self._size + TRACE_HELD_AT
        slots = os.pread(self.file.descriptor, TRACE_SPILL - TRACE_HELD_AT, at)
        starts = range(0, len(slots), TRACE_HELD_SIZE)
        sizes = (min(size, TRACE_HELD_SIZE) for size in memoryview(slots).cast("I")[:: TRACE_HELD_SIZE // 4])
        if records := b"".join(slots[start : start + size] for start, size in zip(starts, sizes, strict=True)):
            with contextlib.suppress(OSError):
                os.pwrite(self.file.descriptor, bytes(len(slots)), at)
        return records

    def free(self) -> None:
        """Let another thread claim the ring. Its positions and its count of drops carry on under the next owner."""
        self._words[self._first_word + _TID] = self._words[self._first_word + _SIZE] = 0
        os.sched_yield()  # This system call serves as a memory barrier.
        self._words[self._first_word + _STATE] = RING_FREE  # Pairs with the exchange in take_ring.

    def dropped(self) -> int:
        """Return how many hits have found the ring full."""
        return self.file.longs[(self._state_at + TraceRingStruct.dropped.offset) // 8]
