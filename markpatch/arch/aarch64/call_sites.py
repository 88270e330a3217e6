"""The byte patterns and numbers of AArch64 system calls."""

import re

from markpatch.arch import ISAS
from markpatch.arch.call_sites import CallSites, UnwinderPatterns, fixed_form, named_numbers


def _load_of(number: int) -> bytes:
    """Match `movz` of a number below 2048 to x8 or w8."""
    return re.escape((number << 5 | 8).to_bytes(2, "little")) + rb"\x80[\x52\xd2]"


def _passing(number: int) -> bytes:
    """Match `movz` of a number below 2048 to x0 or w0."""
    return re.escape((number << 5).to_bytes(2, "little")) + rb"\x80[\x52\xd2]"


def _go_passing(number: int) -> bytes:
    """Match `movz` of a number below 2048 to any register, since Go may store it to the stack from there."""
    return b"|".join(re.escape((0xD2800000 | number << 5 | register).to_bytes(4, "little")) for register in range(31))


CALL_SITES = [
    CallSites(
        ISAS["aarch64"],
        forms=(fixed_form(b"\x01\0\0\xd4", "x8", "x8"),),
        arguments=("x0", "x1", "x2", "x3"),
        number_load_regex=_load_of,
        first_argument_regex=_passing,
        go_first_argument_regex=_go_passing,
        # The number comes from x0, or from memory.
        wrapper_number_regex=rb"\xe8\x03\0[\x2a\xaa]|\x08\x7c\x40\x93|.{2}\x80\xb9(?=\x01\0\0\xd4)",
        watched=named_numbers(
            """prctl=167 seccomp=277 mlockall=230 prlimit64=261 capset=91 setuid=146 setreuid=145 setresuid=147
            setfsuid=151"""
        ),
        timed_waits=named_numbers("nanosleep=101 clock_nanosleep=115 restart_syscall=128"),
        munlock=229,
        mremap=216,
        unwinder=UnwinderPatterns(
            segment_type=rb"[\0-\x1f]\xaa\x9c[\x52\xd2]",  # mov of its low half, 0xe550
            table_check=rb".[\x0c-\x0f]\x40\x39(?:....){0,2}.[\xec-\xef]\0\x71",  # ldrb at offset 3; cmp
        ),
    )
]
