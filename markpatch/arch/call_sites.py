"""Describes how an instruction set's code makes system calls, so that they can be found in a file.

A trace hooks the calls with which a process installs a seccomp filter, changes its user, or locks or limits its memory.
It also hooks a few calls of a static program's unwinder.
"""

import re
from collections.abc import Callable, Mapping

from markpatch.arch.interface import InstructionSet
from markpatch.classes import NamedTuple


class CallForm(NamedTuple):
    """One instruction sequence that enters the kernel."""

    pattern: bytes  # a regular expression, whose first group is the instruction
    number: str  # the register that selects the call
    neutral_number: str  # the same register, as arch/neutral.py names it
    fixed_bytes: bytes = b""  # all that the pattern matches, if that is always the same; these are far quicker to find


def fixed_form(code: bytes, number: str, neutral_number: str) -> CallForm:
    """Return the form of an instruction that always has the same bytes."""
    return CallForm(b"(" + re.escape(code) + b")", number, neutral_number, code)


class UnwinderPatterns(NamedTuple):
    """Regular expressions for the code by which analysis/unwinder_code.py knows an unwinder."""

    segment_type: bytes | None = None  # forms the constant PT_GNU_EH_FRAME
    table_check: bytes | None = None  # compares the fourth byte of an .eh_frame_hdr with its usual value, 0x3b
    index_search: bytes | None = None  # begins libgcc's search of an unwind index


class CallSites(NamedTuple):
    """The byte patterns, registers and numbers of the system calls of one instruction set."""

    isa: InstructionSet
    forms: tuple[CallForm, ...]
    arguments: tuple[str, ...]  # the registers of the first four arguments
    number_load_regex: Callable[[int], bytes]  # matches code that puts a number in a register
    # matches code that passes a small number as a function's first argument
    first_argument_regex: Callable[[int], bytes]
    go_first_argument_regex: Callable[[int], bytes]  # matches the same in any of Go's calling conventions
    # matches the instruction with which a wrapper such as syscall() takes the number from its caller
    wrapper_number_regex: bytes
    watched: Mapping[str, int]  # the calls that c_src/tracing_agent/confinement.c acts on, by the kernel's names
    timed_waits: Mapping[str, int]  # the calls that continue as restart_syscall after a stop, other than futex
    munlock: int
    mremap: int
    unwinder: UnwinderPatterns
    # an instruction that only clears the first argument, such as `xor edi, edi`, and is too short to hold a hook's jump
    zeroing: bytes = b""


def named_numbers(text: str) -> dict[str, int]:
    """Parse words of the form NAME=NUMBER."""
    return {name: int(number) for name, _, number in (word.partition("=") for word in text.split())}
