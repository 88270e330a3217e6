"""System calls for which Python has no function, or has none if it was built against an old C library."""

import ctypes
import os

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


def system_call(number: int, *arguments: int) -> int:
    """Other threads run meanwhile. Raises OSError."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def create_memory_file(name: str) -> int:
    """A descriptor for a new file that has no path, and that can be sealed. Raises OSError."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def become_subreaper() -> None:
    """Have orphans among our descendants become our children. Raises OSError."""
    _checked(_libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
