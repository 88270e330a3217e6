"""Gives the memory of finished tests back to the system."""

import ctypes
import gc
from pathlib import Path

_GROWTH_IN_PAGES = 8000
_pages_when_clean = 0


def release_garbage():
    """Collect garbage and trim the heap, if the process has grown enough since the last time for that to pay."""
    global _pages_when_clean
    if _anonymous_pages() > _pages_when_clean + _GROWTH_IN_PAGES:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        _pages_when_clean = _anonymous_pages()


def _anonymous_pages():
    resident, shared = Path("/proc/self/statm").read_text().split()[1:3]
    return int(resident) - int(shared)
