"""Describes how an instruction set's code makes system calls, so that a trace can find the ones it must watch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from markpatch.arch.interface import InstructionSet


class CallForm(NamedTuple):
    """One instruction sequence that enters the kernel."""

    pattern: bytes  # a regular expression, whose first group is the instruction
    number: str  # the register that selects the call
    neutral_number: str  # the same register, as the neutral form of instructions names it


class CallSites(NamedTuple):
    """The byte patterns, registers and numbers of the system calls of one instruction set."""

    isa: InstructionSet
    forms: tuple[CallForm, ...]
    arguments: tuple[str, ...]  # the registers of the first four arguments
    load_of: Callable[[int], bytes]  # gives a regular expression for putting a number in a register
    # gives a regular expression for passing a small number as a function's first argument
    passing: Callable[[int], bytes]
    go_passing: Callable[[int], bytes]  # gives the same as `passing`, for any of Go's calling conventions
    # a regular expression for the instruction with which a wrapper takes the number from its caller
    passed_number: bytes
    watched: Mapping[str, int]  # the calls that c_src/tracing_agent/confinement.c acts on, by the kernel's names
    timed_waits: Mapping[str, int]  # the calls that continue as restart_syscall after a stop, other than futex
    munlock: int
    mremap: int
    zeroing: bytes = b""  # an instruction that is too short for a jump, and only clears the first argument


def named_numbers(text: str) -> dict[str, int]:
    """Parse words of the form NAME=NUMBER."""
    return {name: int(number) for name, _, number in (word.partition("=") for word in text.split())}
