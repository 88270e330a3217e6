"""The interface to an architecture's registers and system calls, for working on threads that ptrace has stopped.

The remote-call stub that such threads run is at the end of the assembly file in c_src/dispatcher/arch.
"""

import abc
import functools
from collections.abc import Callable
from typing import Protocol

from markpatch.classes import NamedTuple

Registers = dict[str, int]  # by the names in `ThreadRules.registers`; unsigned


class SignalFrame(NamedTuple):
    """A pattern that finds, on a stack, the registers that the kernel saved before it ran a signal handler."""

    mark: bytes  # a regular expression for a part that is the same in every frame
    pc: int  # the offsets of the saved pc and sp from the start of the mark
    sp: int


class SystemCalls(NamedTuple):
    """The numbers of the system calls that markpatch makes or looks out for."""

    mmap: int
    munmap: int
    sigprocmask: int
    futex: int
    execve: int
    execveat: int
    set_robust_list: int
    kcmp: int
    getsockopt: int


class EndedCall(NamedTuple):
    """A system call that a thread had just ended when it stopped."""

    name: str
    number: int
    arguments: list[int]  # all six registers, as they were when it began
    result: int  # or minus an errno
    is_certain: bool = True  # False if the same registers could have been restored by a signal handler's return


class StubExit(NamedTuple):
    """One way for a thread to leave a stub that has made a system call."""

    registers: Registers  # the values for the call's number, its arguments and its result
    pointer: int  # the code pointer at which the thread goes on
    adds_result: bool = False  # the result register gets the sum of its value and the call's own result


class StubExits(NamedTuple):
    """The exit that a stub takes for each sign of its system call's result."""

    positive: StubExit
    zero: StubExit
    negative: StubExit


def numbers_by_name(text: str) -> dict[str, int]:
    """Parse words of the form NAME=NUMBER."""
    return {name: int(number) for name, _, number in (word.partition("=") for word in text.split())}


def numbers_in(text: str) -> frozenset[int]:
    """Return the numbers in words of the form NAME=NUMBER."""
    return frozenset(numbers_by_name(text).values())


def signed(value: int, bits: int) -> int:
    """Return a register's value as a two's complement number."""
    return value - (1 << bits) if value >> bits - 1 else value


class StoppedThread(Protocol):
    """The registers of a thread that ptrace has stopped, by their offsets in the host's struct user."""

    def read(self, offset: int) -> int:
        """Return the register at an offset, as a signed number."""

    def write(self, offset: int, value: int) -> None:
        """Set the register at an offset."""


class ThreadRules(abc.ABC):
    """One architecture's registers, system calls and signal frames."""

    registers: tuple[str, ...]  # in the order of NT_PRSTATUS. Two of them are called "pc" and "sp"
    dwarf_registers: tuple[str, ...]  # the general ones again, in the order of their DWARF numbers
    callee_saved: tuple[str, ...]  # those that a function gives back to its caller as it got them
    number: str  # the register that selects a system call
    arguments: tuple[str, ...]
    result: str
    entered_number: str  # where ptrace shows the number of a call that has begun
    # the register sets, besides the general one, that a system call may not preserve
    fragile_sets: tuple[int, ...] = ()
    vector_sets: tuple[int, ...]  # the register sets that hold the vector and floating-point registers

    calls: SystemCalls
    sleep_numbers: dict[str, int]  # calls that a stop does not disturb; futex is one too
    restarted_numbers: dict[str, int]  # other calls that the kernel starts again after a stop, unchanged
    input_waits: frozenset[int]  # calls in which a program waits for work, and which a stop may disturb
    call_numbers: dict[str, int]  # the numbers of ppoll and of the calls that a stop can cut short
    forgets_first_argument = False  # whether the result replaces it, and the kernel shows its copy only during the call
    can_avoid_restart_syscall = False  # whether `without_restart_syscall` ever gives registers
    restart_yields_to_handlers = False  # after `about_to_call`, a signal handler makes the call fail with EINTR

    frame: SignalFrame
    exec_code: tuple[bytes, ...]  # for each mode: a regular expression for how a C library makes the execve call
    clock_symbol: str  # clock_gettime, in the vDSO
    reach: int  # how far from its module a scratch region may be

    landing_size = 0  # the size of the code that `landing` returns

    @abc.abstractmethod
    def for_remote_call(self, registers: Registers) -> Registers:
        """Return the register changes, apart from the pc, that let a thread run the remote-call stub."""

    @abc.abstractmethod
    def to_restore(self, registers: Registers, landing: int) -> list[int]:
        """Return the words from which the remote-call stub, unaided, sends a thread back to where it was stopped."""

    @functools.cached_property
    def sleeps(self) -> frozenset[int]:
        """The numbers of the system calls that a stop does not disturb."""
        return frozenset(self.sleep_numbers.values())

    @functools.cached_property
    def restarted_calls(self) -> frozenset[int]:
        """The numbers in `restarted_numbers`."""
        return frozenset(self.restarted_numbers.values())

    def without_restart_syscall(self, registers: Registers) -> Registers | None:
        """If a thread would continue by restart_syscall, return registers that repeat its own call, where any can."""
        return None

    def restarted_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> int | None:
        """Return the number of the call that a stopped thread will start again, unless a handler runs first."""
        return registers[self.number] if self.is_before_system_call(registers, read) else None

    @functools.cached_property
    def fragile_calls(self) -> dict[int, str]:
        """The names of the calls that a stop can cut short, by their numbers."""
        return {number: name for name, number in self.call_numbers.items() if name != "ppoll"}

    @abc.abstractmethod
    def ended_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> EndedCall | None:
        """Return the call that a thread stopped on its way out of, if that is one of `fragile_calls`.

        With `forgets_first_argument`, the caller has to supply that.
        """

    @abc.abstractmethod
    def call_instruction(self, registers: Registers) -> int:
        """Return the code pointer to the instruction that made the system call which a thread has just ended."""

    def next_instruction(self, registers: Registers) -> int:
        """Return the code pointer to the instruction that the thread is to run next."""
        return registers["pc"]

    def about_to_call(self, registers: Registers, pointer: int) -> Registers:
        """Return registers that make a thread run the system call they describe, by the instruction at `pointer`."""
        return registers | {"pc": pointer}

    @abc.abstractmethod
    def call_stub(self, address: int, registers: Registers, exits: StubExits) -> bytes:
        """Return code that makes a system call and leaves by one of the exits. It uses no stack.

        `registers` are those after the call that it stands in for. It changes only what its exit sets, and what any
        system call may.
        """

    def place_remote_call_stub(self, code: bytes, address: int) -> bytes:
        """Return the remote-call stub's code, adjusted to run at an address."""
        return code

    def landing(self, address: int, registers: Registers) -> bytes | None:
        """Return the `landing_size` bytes of code, for `address`, that finish sending a thread back from the stub.

        The result is None if the thread's own code is too far from that address.
        """
        return b""

    def undo_interruption(self, thread: StoppedThread) -> None:  # noqa: B027 - most have nothing to do
        """Make a system call restart, if a ptrace stop made it fail with EINTR.

        The host must be of this architecture.
        """

    def can_resume(self, registers: Registers) -> bool:
        """Return whether the remote-call stub can restore a thread with these registers."""
        return True

    def is_before_system_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> bool:
        """Return whether the kernel may have rewound a thread to a system call, without showing how it will restart."""
        return False
