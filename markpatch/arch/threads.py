"""What markpatch needs of an architecture to work on the stopped threads of a process.

The other half is the gate, at the end of its assembly file in c_src/agent/arch.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

Registers = dict[str, int]  # by the names in `ThreadRules.registers`; unsigned


class SignalFrame(NamedTuple):
    """How to find, on a stack, what the kernel saved there before it ran a signal handler."""

    mark: bytes  # a regular expression for a part that is the same in every frame
    pc: int  # distances from the start of that
    sp: int


class SystemCalls(NamedTuple):
    """The numbers of those that markpatch makes, or looks out for."""

    mmap: int
    munmap: int
    sigprocmask: int
    futex: int
    execve: int
    execveat: int
    set_robust_list: int
    kcmp: int


def numbers_in(text: str) -> frozenset[int]:
    """From words of the form NAME=NUMBER."""
    return frozenset(int(word.partition("=")[2]) for word in text.split())


class ThreadRules(abc.ABC):
    """One architecture's registers, system calls and signal frames."""

    registers: tuple[str, ...]  # in the order of NT_PRSTATUS. Two of them are called "pc" and "sp"
    number: str  # the register that selects a system call
    arguments: tuple[str, ...]
    result: str
    entered_number: str  # where ptrace shows the number of a call that has begun
    fragile_sets: tuple[int, ...] = ()  # other register sets, which a system call may not keep

    calls: SystemCalls
    sleeps: frozenset[int]  # calls that a stop does not disturb; futex is one too
    input_waits: frozenset[int]  # calls in which a program waits for work, and which a stop may disturb

    frame: SignalFrame
    exec_code: tuple[bytes, ...]  # for each mode: a regular expression for how a C library makes the execve call
    clock_symbol: str  # clock_gettime, in the vDSO
    reach: int  # how far from its module a room may be

    landing_size = 0

    @abc.abstractmethod
    def in_gate(self, registers: Registers) -> Registers:
        """The changes, apart from the pc, with which a thread can run the gate."""

    @abc.abstractmethod
    def to_restore(self, registers: Registers, landing: int) -> list[int]:
        """The words from which the gate, on its own, sends a thread back to where it was stopped."""

    def placed_gate(self, code: bytes, address: int) -> bytes:
        """The gate's code, made to run at an address."""
        return code

    def landing(self, address: int, registers: Registers) -> bytes | None:
        """Code of `landing_size` bytes that finishes that; None if the thread's place is too far from `address`."""
        return b""

    def can_resume(self, registers: Registers) -> bool:
        """Whether the gate can restore this state."""
        return True

    def is_before_system_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> bool:
        """Whether the kernel may have put the thread back before a call, and keeps to itself how that is to go on."""
        return False
