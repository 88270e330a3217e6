"""The registers, system calls and signal frames of Arm threads that ptrace has stopped.

The remote-call stub runs in Arm mode.
"""

import struct
from collections.abc import Callable

from markpatch.arch.threads import (
    EndedCall,
    Registers,
    SignalFrame,
    StubExits,
    SystemCalls,
    ThreadRules,
    numbers_by_name,
    numbers_in,
    signed,
)

_THUMB, _IT_STATE = 1 << 5, 0x0600FC00  # in the CPSR
_CORE = tuple(f"r{n}" for n in range(13))
_SVC, _THUMB_SVC = b"\0\0\0\xef", b"\0\xdf"
_COMPARE_R0_WITH_ZERO, _IF_LESS, _IF_EQUAL = 0xE3500000, 0xBA000000, 0x0A000000
_ADD_R2_TO_R0, _MOVE_R2_TO_R0 = 0xE0800002, 0xE1A00002
_LOAD_FLAGS = 0xE28F700C, 0xE8B70006, 0xE128F001  # adr r7, values; ldm r7!, {r1, r2}; msr APSR_nzcvq, r1
_LOAD_AND_JUMP = 0xE89780BE  # ldm r7, {r1-r5, r7, pc}
_EXIT = struct.Struct("<5I9I")  # the instructions, and then the values that they load


class _ArmThreads(ThreadRules):
    """The Linux EABI for 32-bit Arm threads, in either mode."""

    registers = (*_CORE, "sp", "lr", "pc", "cpsr", "first_r0")
    dwarf_registers, callee_saved = registers[:16], registers[4:12]
    vector_sets = (0x400,)  # NT_ARM_VFP
    number = entered_number = "r7"
    arguments = _CORE[:6]
    result = "r0"
    calls = SystemCalls(
        mmap=192,
        munmap=91,
        sigprocmask=175,
        futex=240,
        execve=11,
        execveat=387,
        set_robust_list=338,
        kcmp=378,
        getsockopt=295,
    )
    sleep_numbers = numbers_by_name(
        """restart_syscall=0 pause=29 wait4=114 select=142 nanosleep=162 poll=168 rt_sigsuspend=179
        clock_nanosleep=265 waitid=280 pselect6=335 ppoll=336 clock_nanosleep_time64=407 pselect6_time64=413
        ppoll_time64=414"""
    )
    restarted_numbers = numbers_by_name(
        """open=5 creat=8 fcntl=55 syslog=103 flock=143 fcntl64=221 mq_timedsend=276 mq_timedreceive=277 msgsnd=301
        msgrcv=302 openat=322 mq_timedsend_time64=418 mq_timedreceive_time64=419 futex_time64=422
        openat2=437 futex_waitv=449"""
    )
    input_waits = numbers_in(
        """read=3 readv=145 rt_sigtimedwait=177 epoll_wait=252 accept=285 recv=291 recvfrom=292 recvmsg=297
        epoll_pwait=346 accept4=366 io_uring_enter=426 epoll_pwait2=441"""
    )
    call_numbers = numbers_by_name(
        """read=3 write=4 readv=145 writev=146 rt_sigtimedwait=177 sendfile=187 sendfile64=239 io_getevents=245
        epoll_wait=252 connect=283 accept=285 send=289 sendto=290 recv=291 recvfrom=292 sendmsg=296 recvmsg=297
        semop=298 semtimedop=312 ppoll=336 splice=340 epoll_pwait=346 recvmmsg=365 accept4=366 sendmmsg=374
        getrandom=384 copy_file_range=391 preadv2=392 pwritev2=393 io_pgetevents=399 io_pgetevents_time64=416
        recvmmsg_time64=417 semtimedop_time64=420 rt_sigtimedwait_time64=421 io_uring_enter=426 epoll_pwait2=441"""
    )
    frame = SignalFrame(rb"\x01\x50\x46\x56", pc=-140, sp=-148)  # the head of the vector registers' record
    exec_code = (rb"\x0b\x70\xa0\xe3\0\0\0\xef", rb"(?:\x0b\x27|\x4f\xf0\x0b\x07)\0\xdf")
    clock_symbol = "__vdso_clock_gettime"
    reach = 15 << 20  # that of a Thumb branch

    def for_remote_call(self, registers: Registers) -> Registers:
        return {"cpsr": registers["cpsr"] & ~_THUMB}

    def to_restore(self, registers: Registers, landing: int) -> list[int]:
        return [*(registers[name] for name in ("cpsr", "sp", "lr", *_CORE)), self.next_instruction(registers)]

    def can_resume(self, registers: Registers) -> bool:
        """Return whether a thread is outside an IT block, since no branch can lead into one."""
        return not registers["cpsr"] & _IT_STATE

    def is_before_system_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> bool:
        call = _call_code(registers)
        return read(registers["pc"], len(call)) == call

    def ended_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> EndedCall | None:
        number, code = registers["r7"], _call_code(registers)
        if number not in self.fragile_calls or read(registers["pc"] - len(code), len(code)) != code:
            return None
        if not self.can_resume(registers):
            return None
        arguments = [registers[name] for name in ("first_r0", *self.arguments[1:])]
        return EndedCall(self.fragile_calls[number], number, arguments, signed(registers["r0"], 32), is_certain=False)

    def call_instruction(self, registers: Registers) -> int:
        return self.next_instruction(registers) - len(_call_code(registers))

    def next_instruction(self, registers: Registers) -> int:
        return registers["pc"] | bool(registers["cpsr"] & _THUMB)

    def about_to_call(self, registers: Registers, pointer: int) -> Registers:
        return registers | {"pc": pointer & ~1, "cpsr": registers["cpsr"] & ~_THUMB | (_THUMB if pointer & 1 else 0)}

    def call_stub(self, address: int, registers: Registers, exits: StubExits) -> bytes:
        words = _EXIT.size // 4
        code = _SVC + struct.pack("<3I", _COMPARE_R0_WITH_ZERO, _IF_LESS | 2 * words, _IF_EQUAL | words - 1)
        for way_out in exits:
            values = [way_out.registers[name] % (1 << 32) for name in (*self.arguments, "r7")]
            result = _ADD_R2_TO_R0 if way_out.adds_result else _MOVE_R2_TO_R0
            code += _EXIT.pack(*_LOAD_FLAGS, result, _LOAD_AND_JUMP, registers["cpsr"], *values, way_out.pointer)
        return code


def _call_code(registers: Registers) -> bytes:
    """Return the svc instruction of the mode that a thread is in."""
    return _THUMB_SVC if registers["cpsr"] & _THUMB else _SVC


THREADS = _ArmThreads()
