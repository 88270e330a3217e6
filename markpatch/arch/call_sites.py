"""How an instruction set's code makes system calls, so that a trace can find those that it must see coming."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from markpatch.arch.interface import InstructionSet


class CallForm(NamedTuple):
    """One way to enter the kernel."""

    pattern: bytes  # a regular expression, whose first group is the instruction
    number: str  # the register that selects the call


class CallSites(NamedTuple):
    """Those of one instruction set."""

    isa: InstructionSet
    forms: tuple[CallForm, ...]
    arguments: tuple[str, ...]  # the registers of the first four
    load_of: Callable[[int], bytes]  # gives a regular expression for putting a number in a register
    passing: Callable[[int], bytes]  # and one for making a small number the first argument of a function
    passed_number: bytes  # and this is one for the instruction with which a wrapper takes the number from its caller
    watched: Mapping[str, int]  # the calls that c_src/tracing_agent/watching.c acts on, by the kernel's names
    timed_waits: Mapping[str, int]  # those that go on as restart_syscall after a stop, apart from futex
    munlock: int
    mremap: int
    zeroing: bytes = b""  # an instruction that is too short for a jump, and only clears the first argument


def named_numbers(text: str) -> dict[str, int]:
    """Parse words of the form NAME=NUMBER."""
    return {name: int(number) for name, _, number in (word.partition("=") for word in text.split())}
