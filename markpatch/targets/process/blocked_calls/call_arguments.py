"""Where the system calls that a ptrace stop can cut short keep their flags and their timeouts."""

import struct
from collections.abc import Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.relocations import word_code
from markpatch.regexes import regex
from markpatch.targets.process.blocked_calls.stub_regions import read_stub_regions
from markpatch.targets.process.modules import Process

READS = {"read", "readv", "preadv2", "recv", "recvfrom", "recvmsg", "recvmmsg", "recvmmsg_time64", "accept", "accept4"}
WRITES = {"write", "writev", "pwritev2", "send", "sendto", "sendmsg", "sendmmsg", "sendfile", "sendfile64", "connect"}
COPIES = {"sendfile", "sendfile64", "splice", "copy_file_range"}
RING_GETEVENTS, RING_EXT_ARG, RING_ABS_TIMER, RING_EXT_ARG_REG = 1, 8, 32, 64  # the flags of io_uring_enter
MSG_WAITFORONE = 0x10000

# These three give the index of a call's timeout argument, by the type of that argument.
MILLISECOND_TIMEOUTS = {"epoll_wait": 3, "epoll_pwait": 3}
_TIMESPECS = {"rt_sigtimedwait": 2, "semtimedop": 3, "io_getevents": 4, "io_pgetevents": 4, "ipc": 5}
_TIMESPECS_64 = {"epoll_pwait2": 3} | {f"{name}_time64": index for name, index in _TIMESPECS.items()}
_IPC_SEMTIMEDOP = 4

# The index of the argument that holds a call's MSG_ flags.
_FLAGS = {"recvmsg": 2, "sendmsg": 2} | dict.fromkeys(
    ["send", "sendto", "sendmmsg", "recv", "recvfrom", "recvmmsg", "recvmmsg_time64"], 3
)
# By the first argument of socketcall: the call that it stands for, and how many arguments that has.
_SOCKET_CALLS = {
    3: ("connect", 3),
    5: ("accept", 3),
    9: ("send", 4),
    10: ("recv", 4),
    11: ("sendto", 6),
    12: ("recvfrom", 6),
    16: ("sendmsg", 3),
    17: ("recvmsg", 3),
    18: ("accept4", 4),
    19: ("recvmmsg", 5),
    20: ("sendmmsg", 4),
}
# In these modules each system call has a function of its own, whose callers expect nothing of the argument registers.
_C_LIBRARY = regex(r".*/(libc|libpthread|ld-musl)[-.][^/]*|\[vdso]")


class TimespecArgument(NamedTuple):
    """The argument of a system call that points to its timeout."""

    position: int
    field_size: int  # in bytes, of the seconds and of the nanoseconds


class CallRequest(NamedTuple):
    """A system call, by its name and its arguments."""

    name: str
    arguments: Sequence[int]

    @property
    def message_flags(self) -> int:
        """The call's MSG_ flags, or 0 if it takes none."""
        return self.arguments[_FLAGS[self.name]] if self.name in _FLAGS else 0

    def timespec_argument(self, pointer_size: int) -> TimespecArgument | None:
        """Return which argument points to the call's timeout, or None if it takes no timespec."""
        if self.name in _TIMESPECS_64:
            return TimespecArgument(_TIMESPECS_64[self.name], 8)
        if self.name not in _TIMESPECS or (self.name == "ipc" and self.arguments[0] & 0xFFFF != _IPC_SEMTIMEDOP):
            return None
        return TimespecArgument(_TIMESPECS[self.name], pointer_size)

    def timeout(self, process: Process) -> float | None:
        """Return the timeout among the call's arguments in seconds, or None if it has none."""
        if position := MILLISECOND_TIMEOUTS.get(self.name):
            milliseconds = self.arguments[position] & 0xFFFFFFFF
            return None if milliseconds >> 31 else milliseconds / 1000
        timespec = self.timespec_argument(process.architecture.pointer_size)
        return read_timespec(process, self.arguments[timespec.position], timespec.field_size) if timespec else None


def read_timespec(process: Process, address: int, field_size: int) -> float | None:
    """Return the seconds in a timespec, or None if it is missing or so long that it stands for no timeout."""
    data = process.read(address, 2 * field_size) if address else b""
    if len(data) != 2 * field_size:
        return None
    seconds, nanoseconds = struct.unpack(f"<2{word_code(field_size)}", data)
    return seconds + (nanoseconds & 0xFFFFFFFF) / 1e9 if seconds < 1 << 30 else None


def decode_call(process: Process, name: str, arguments: Sequence[int]) -> CallRequest:
    """Return a call as it is, or for socketcall(2) the socket call that it stands for."""
    if name != "socketcall" or arguments[0] not in _SOCKET_CALLS:
        return CallRequest(name, list(arguments))
    name, count = _SOCKET_CALLS[arguments[0]]
    return CallRequest(name, read_words(process, arguments[1], count) + [0] * (6 - count))


def read_words(process: Process, address: int, count: int) -> list[int]:
    """Read pointer-sized words from a process. Those that are not mapped read as 0."""
    pointer_size = process.architecture.pointer_size
    data = process.read(address, count * pointer_size).ljust(count * pointer_size, b"\0")
    return list(struct.unpack(f"<{count}{word_code(pointer_size)}", data))


def may_change_arguments(process: Process, pc: int) -> bool:
    """Return whether a system call at this address is sure not to need its argument registers afterwards.

    That holds in the C library, and in one of our stubs, which loads them all as it returns.
    """
    mapping = process.mapping_at(pc)
    if mapping is None or mapping.path:
        return mapping is not None and _C_LIBRARY.fullmatch(mapping.path) is not None
    return any(pc in region.span for region in read_stub_regions(process))
