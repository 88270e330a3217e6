"""Has a process map memory for us without locking it.

After mlockall(MCL_FUTURE), each new mapping is filled in and counts against the program's own RLIMIT_MEMLOCK. But one
that is unlocked stays so as it grows. So where the limit is in the way, one page is mapped, unlocked, and extended.
"""

import errno
import mmap
from collections.abc import Callable

from markpatch.arch.code import CALL_SITES
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import status_of

_ANONYMOUS, _FIXED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0x10
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE and MREMAP_FIXED


def map_unlocked(process: Process, call: Callable[..., int], span: range, protection: int, replace: bool) -> int:
    """Map anonymous memory, and return its address or minus an errno.

    `call` makes a system call in the process. With `replace` the memory takes the place of what is there. Otherwise
    the kernel may choose another address.
    """
    calls = process.architecture.threads.calls
    sites = CALL_SITES[process.architecture.instruction_sets[0].name]
    locked_before = _locked_size(process)
    result = call(calls.mmap, span.start, len(span), protection, _ANONYMOUS | (_FIXED if replace else 0), -1, 0)
    if result >= 0 and _locked_size(process) != locked_before:
        call(sites.munlock, result, len(span))
    if result != -errno.EAGAIN:  # EAGAIN says that RLIMIT_MEMLOCK does not allow it even for a moment
        return result
    page = call(calls.mmap, 0 if replace else span.start, 1, protection, _ANONYMOUS, -1, 0)
    if page < 0:
        return page
    call(sites.munlock, page, 1)
    result = call(sites.mremap, page, 1, len(span), _MOVE_TO_ADDRESS if replace else 0, span.start)
    if result < 0:
        call(calls.munmap, page, 1)
    return result


def _locked_size(process: Process) -> str | None:
    """Return how much memory the process has locked, as /proc words it."""
    return status_of(int(process.directory.rpartition("/")[2])).get("VmLck")
