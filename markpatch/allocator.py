"""Tells the C library's allocator when to give memory back, and when to keep it. Only glibc needs to be told."""

import contextlib
import ctypes
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE = 256 << 10
_HIGHEST_THRESHOLD = 32 << 20  # glibc raises its own threshold up to this, as large blocks are freed


@contextlib.contextmanager
def freeing_eagerly() -> Iterator[None]:
    """Return the memory that is free now to the system, and during the block each large buffer as it is freed.

    glibc would keep those buffers in the heap of the thread that made them. With every function of PostgreSQL traced,
    that adds 50 MB to the peak.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.malloc_trim(ctypes.c_size_t(0))
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE)
    try:
        yield
    finally:
        # glibc no longer adapts the thresholds once they have been set, and low ones would slow the reading of events.
        keep_freed_memory()


def keep_freed_memory() -> None:
    """From now on, use large buffers again once they are freed. Each new page costs a page fault."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, _HIGHEST_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _HIGHEST_THRESHOLD)
