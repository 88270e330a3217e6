"""The byte patterns and numbers of x86-64 and i386 system calls."""

import re

from markpatch.arch import ISAS
from markpatch.arch.call_sites import CallSites, UnwinderPatterns, fixed_form, named_numbers


def _load_of(number: int) -> bytes:
    """Match `mov` of an immediate to any register. A prefix is left out, since the rest decodes alike without it."""
    return rb"(?:[\xb8-\xbf]|\xc7[\xc0-\xc7])" + re.escape(number.to_bytes(4, "little"))


def _passing_in_register(number: int) -> bytes:
    """Match `mov` of an immediate to edi."""
    return re.escape(b"\xbf" + number.to_bytes(4, "little"))


def _passing_on_stack(number: int) -> bytes:
    """Match `push` of an immediate, or its `mov` to the top of the stack."""
    short = re.escape(bytes([0x6A, number])) + b"|" if number < 0x80 else b""
    return short + rb"(?:\x68|\xc7\x04\x24)" + re.escape(number.to_bytes(4, "little"))


def _go_passing(number: int) -> bytes:
    """Match `mov` of an immediate to eax, or to the top of the stack."""
    return rb"(?:\xb8|\xc7\x04\x24)" + re.escape(number.to_bytes(4, "little"))


_UNWINDER = UnwinderPatterns(segment_type=rb"\x50\xe5\x74\x64", table_check=rb"\x80[\x78-\x7f]\x24?\x03\x3b")
_AMD64 = CallSites(
    ISAS["x86-64"],
    forms=(fixed_form(b"\x0f\x05", "rax", "rax"),),
    arguments=("rdi", "rsi", "rdx", "r10"),
    number_load_regex=_load_of,
    first_argument_regex=_passing_in_register,
    go_first_argument_regex=_go_passing,
    # These move the first argument to the accumulator: from its register, from the frame, or from a structure.
    wrapper_number_regex=rb"\x89\xf8|\x63\xc7|\x8b\x45[\x80-\xff]|\x8b[\0-\3\6\7](?=\x0f\x05)",
    watched=named_numbers(
        """prctl=157 seccomp=317 mlockall=151 prlimit64=302 capset=126 setuid=105 setreuid=113 setresuid=117
        setfsuid=122"""
    ),
    timed_waits=named_numbers("poll=7 nanosleep=35 restart_syscall=219 clock_nanosleep=230"),
    munlock=150,
    mremap=25,
    unwinder=_UNWINDER,
    zeroing=b"\x31\xff",
)
_I386 = CallSites(
    ISAS["i386"],
    forms=(fixed_form(b"\xcd\x80", "eax", "rax"), fixed_form(b"\x65\xff\x15\x10\0\0\0", "eax", "rax")),
    arguments=("ebx", "ecx", "edx", "esi"),
    number_load_regex=_load_of,
    first_argument_regex=_passing_on_stack,
    go_first_argument_regex=_go_passing,
    wrapper_number_regex=rb"(?:\x8b\x44\x24.|\x8b\x45\x08)(?=.{0,12}\xcd\x80|\x65\xff\x15)|\x8b[\0-\3\6\7](?=\x65\xff\x15)",
    watched=named_numbers(
        """prctl=172 seccomp=354 mlockall=152 prlimit64=340 capset=185 setuid32=213 setreuid32=203 setresuid32=208
        setfsuid32=215"""
    ),
    timed_waits=named_numbers(
        "restart_syscall=0 nanosleep=162 poll=168 clock_nanosleep=267 clock_nanosleep_time64=407 futex_time64=422"
    ),
    munlock=151,
    mremap=163,
    unwinder=_UNWINDER,
)

CALL_SITES = [_AMD64, _I386]
