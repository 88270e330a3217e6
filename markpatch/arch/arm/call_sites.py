"""The byte patterns and numbers of Arm and Thumb-2 system calls."""

import re

from markpatch.arch import ISAS
from markpatch.arch.call_sites import CallForm, CallSites, UnwinderPatterns, fixed_form, named_numbers

# Thumb code may need r7 as its frame pointer. So glibc puts the number in ip, and calls a helper that has the svc.
_THROUGH_HELPER = rb"(?:\x4f\xf0.\x0c|\x40\xf2.[\x0c\x1c])(?:..){0,32}?(.[\xf0-\xf7].[\xf8-\xff])"

# libgcc's search_EIT_table pushes registers, halves a signed sum with `lsr #31`, multiplies it by the size of a row
# with `lsl #3`, and calls the function that reads the row.
_ARM_INDEX_SEARCH = (
    rb".[\x40-\x4f]\x2d\xe9(?:....){0,10}[\xa0-\xaf].[\x80-\x8f]\xe0(?:....){0,3}"
    rb"[\x80-\x8f].\xa0\xe1(?:....){0,4}...\xeb"
)
_THUMB_INDEX_SEARCH = (
    rb"\x2d\xe9.[\x40-\x4f](?:..){0,14}[\0-\x0f]\xeb[\xd0-\xdf][\x70-\x7f](?:..){0,4}"
    rb"(?:\x4f\xea[\xc0-\xcf][\0-\x0f]|[\xc0-\xff]\0)(?:..){0,6}\xff\xf7.[\xf8-\xff]"
)


def _arm_load_of(number: int) -> bytes:
    """Match `mov` or `movw` to r7."""
    return re.escape((0x7000 | number).to_bytes(2, "little")) + rb"[\0\xa0]\xe3"


def _thumb_load_of(number: int) -> bytes:
    """Match `movs` to r7, or `mov.w` or `movw` to r7 or ip."""
    low, high = number % 256, number // 256 << 4
    loads = [first + bytes([low, high | register]) for first in (b"\x4f\xf0", b"\x40\xf2") for register in (7, 12)]
    if not high:
        loads.append(bytes([low, 0x27]))
    return b"|".join(map(re.escape, loads))


def _arm_passing(number: int) -> bytes:
    """Match `mov` or `movw` to r0."""
    return re.escape(number.to_bytes(2, "little")) + rb"[\0\xa0]\xe3"


def _go_passing(number: int) -> bytes:
    """Match `mov` or `movw` to any register, from which Go stores it to the stack. Go has no Thumb code."""
    loads = (re.escape((register << 12 | number).to_bytes(2, "little")) for register in range(13))
    return b"(?:" + b"|".join(loads) + rb")[\0\xa0]\xe3"


def _thumb_passing(number: int) -> bytes:
    """Match `movs` or `movw` to r0."""
    low, high = number % 256, number // 256 << 4
    return re.escape(b"\x40\xf2" + bytes([low, high]) if high else bytes([low, 0x20]))


_ARM = CallSites(
    ISAS["arm"],
    forms=(fixed_form(b"\0\0\0\xef", "r7", "r7"),),
    arguments=("r0", "r1", "r2", "r3"),
    number_load_regex=_arm_load_of,
    first_argument_regex=_arm_passing,
    go_first_argument_regex=_go_passing,
    wrapper_number_regex=rb"\0\x70\xa0\xe1",  # mov r7, r0
    watched=named_numbers(
        """prctl=172 seccomp=383 mlockall=152 prlimit64=369 capset=185 setuid32=213 setreuid32=203 setresuid32=208
        setfsuid32=215"""
    ),
    timed_waits=named_numbers(
        "restart_syscall=0 nanosleep=162 poll=168 clock_nanosleep=265 clock_nanosleep_time64=407 futex_time64=422"
    ),
    munlock=151,
    mremap=163,
    unwinder=UnwinderPatterns(index_search=_ARM_INDEX_SEARCH),
)
_THUMB = _ARM._replace(
    isa=ISAS["thumb"],
    forms=(fixed_form(b"\0\xdf", "r7", "r7"), CallForm(_THROUGH_HELPER, "ip", "r12")),
    number_load_regex=_thumb_load_of,
    first_argument_regex=_thumb_passing,
    wrapper_number_regex=rb"\x07\x46",  # mov r7, r0
    unwinder=UnwinderPatterns(index_search=_THUMB_INDEX_SEARCH),
)

CALL_SITES = [_ARM, _THUMB]
