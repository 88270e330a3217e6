"""Threads that ptrace has stopped."""

import struct
from collections.abc import Callable

from markpatch.arch.interface import signed_field
from markpatch.arch.threads import Registers, SignalFrame, SystemCalls, ThreadRules, numbers_in

_BRANCH_TYPE = 3 << 10  # in pstate: the next instruction must be a landing pad
_LOAD_X16, _BRANCH, _SVC = 0x58000050, 0x14000000, b"\x01\0\0\xd4"  # the first is `ldr x16, .+8`
_NT_ARM_SVE = 0x405


class _AArch64Threads(ThreadRules):
    registers = (*(f"x{n}" for n in range(31)), "sp", "pc", "pstate")
    number = entered_number = "x8"
    arguments = tuple(f"x{n}" for n in range(6))
    result = "x0"
    fragile_sets = (_NT_ARM_SVE,)
    calls = SystemCalls(
        mmap=222, munmap=215, sigprocmask=135, futex=98, execve=221, execveat=281, set_robust_list=99, kcmp=272
    )
    sleeps = numbers_in(
        "pselect6=72 ppoll=73 waitid=95 nanosleep=101 clock_nanosleep=115 restart_syscall=128 sigsuspend=133 wait4=260"
    )
    input_waits = numbers_in(
        """epoll_pwait=22 read=63 readv=65 rt_sigtimedwait=137 accept=202 recvfrom=207 recvmsg=212 accept4=242
        io_uring_enter=426 epoll_pwait2=441"""
    )
    frame = SignalFrame(rb"\x01\x80\x50\x46\x10\x02\0\0", pc=-24, sp=-32)  # the head of the vector registers' record
    exec_code = (rb"\xa8\x1b\x80\xd2\x01\0\0\xd4",)
    clock_symbol = "__kernel_clock_gettime"
    reach = 120 << 20
    landing_size = 16

    def in_gate(self, registers: Registers) -> Registers:
        return {"pstate": registers["pstate"] & ~_BRANCH_TYPE}

    def to_restore(self, registers: Registers, landing: int) -> list[int]:
        names = ("pstate", "sp", *(f"x{n}" for n in (*range(16), 17, 18, 30)))
        return [*(registers[name] for name in names), landing]

    def landing(self, address: int, registers: Registers) -> bytes | None:
        field = signed_field(registers["pc"] - address - 4, 26, 4)
        return None if field is None else struct.pack("<IIQ", _LOAD_X16, _BRANCH | field, registers["x16"])

    def is_before_system_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> bool:
        return read(registers["pc"], 4) == _SVC


THREADS = _AArch64Threads()
