"""The registers, system calls and signal frames of AArch64 threads that ptrace has stopped."""

import struct
from collections.abc import Callable

from markpatch.arch.interface import signed_field
from markpatch.arch.threads import (
    EndedCall,
    Registers,
    SignalFrame,
    StubExit,
    StubExits,
    SystemCalls,
    ThreadRules,
    numbers_by_name,
    numbers_in,
    signed,
)

_BRANCH_TYPE = 3 << 10  # in pstate: the next instruction must be a landing pad
_BRANCH, _SVC = 0x14000000, b"\x01\0\0\xd4"
_LANDING_PAD, _LOAD_X16 = 0xD503249F, 0x58000070  # `bti j` and `ldr x16, .+12`
_NT_ARM_SVE = 0x405
_LOAD_LITERAL, _ADD_X1_TO_X0, _MOVE_X1_TO_X0 = 0x58000000, 0x8B010000, 0xAA0103E0
_IF_X0_NEGATIVE, _IF_X0_ZERO = 0xB7F80000, 0xB4000000  # `tbnz x0, #63` and `cbz x0`
_RELOADED = (1, 2, 3, 4, 5, 8)
_EXIT = struct.Struct("<9I7Q")  # the instructions, and then the values that they load


class _AArch64Threads(ThreadRules):
    """The Linux ABI for AArch64 threads."""

    registers = (*(f"x{n}" for n in range(31)), "sp", "pc", "pstate")
    dwarf_registers, callee_saved = registers[:33], registers[19:30]
    number = entered_number = "x8"
    arguments = tuple(f"x{n}" for n in range(6))
    result = "x0"
    # Setting NT_ARM_SYSTEM_CALL would make /proc show orig_x0 after the call, but current kernels then overwrite that.
    forgets_first_argument = True
    vector_sets = (2,)  # NT_PRFPREG
    fragile_sets = (_NT_ARM_SVE,)
    calls = SystemCalls(
        mmap=222,
        munmap=215,
        sigprocmask=135,
        futex=98,
        execve=221,
        execveat=281,
        set_robust_list=99,
        kcmp=272,
        getsockopt=209,
    )
    sleep_numbers = numbers_by_name(
        "pselect6=72 ppoll=73 waitid=95 nanosleep=101 clock_nanosleep=115 restart_syscall=128 sigsuspend=133 wait4=260"
    )
    restarted_numbers = numbers_by_name(
        """fcntl=25 flock=32 openat=56 syslog=116 mq_timedsend=182 mq_timedreceive=183 msgrcv=188 msgsnd=189
        openat2=437 futex_waitv=449"""
    )
    input_waits = numbers_in(
        """epoll_pwait=22 read=63 readv=65 rt_sigtimedwait=137 accept=202 recvfrom=207 recvmsg=212 accept4=242
        io_uring_enter=426 epoll_pwait2=441"""
    )
    call_numbers = numbers_by_name(
        """io_getevents=4 epoll_pwait=22 read=63 write=64 readv=65 writev=66 sendfile=71 ppoll=73 splice=76
        rt_sigtimedwait=137 semtimedop=192 semop=193 accept=202 connect=203 sendto=206 recvfrom=207 sendmsg=211
        recvmsg=212 accept4=242 recvmmsg=243 sendmmsg=269 getrandom=278 copy_file_range=285 preadv2=286 pwritev2=287
        io_pgetevents=292 io_uring_enter=426 epoll_pwait2=441"""
    )
    frame = SignalFrame(rb"\x01\x80\x50\x46\x10\x02\0\0", pc=-24, sp=-32)  # the head of the vector registers' record
    exec_code = (rb"\xa8\x1b\x80\xd2\x01\0\0\xd4",)
    clock_symbol = "__kernel_clock_gettime"
    reach = 120 << 20
    landing_size = 24

    def for_remote_call(self, registers: Registers) -> Registers:
        return {"pstate": registers["pstate"] & ~_BRANCH_TYPE}

    def to_restore(self, registers: Registers, landing: int) -> list[int]:
        names = ("pstate", "sp", *(f"x{n}" for n in (*range(16), 17, 18, 30)))
        return [*(registers[name] for name in names), landing]

    def landing(self, address: int, registers: Registers) -> bytes | None:
        field = signed_field(registers["pc"] - address - 8, 26, 4)
        if field is None:
            return None
        return struct.pack("<3I4xQ", _LANDING_PAD, _LOAD_X16, _BRANCH | field, registers["x16"])

    def is_before_system_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> bool:
        return read(registers["pc"], 4) == _SVC

    def ended_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> EndedCall | None:
        number = registers["x8"]
        if number not in self.fragile_calls or read(registers["pc"] - 4, 4) != _SVC:
            return None
        arguments = [registers[name] for name in self.arguments]
        return EndedCall(self.fragile_calls[number], number, arguments, signed(registers["x0"], 64), is_certain=False)

    def call_instruction(self, registers: Registers) -> int:
        return registers["pc"] - 4

    def call_stub(self, address: int, registers: Registers, exits: StubExits) -> bytes:
        words = _EXIT.size // 4
        code = _SVC + struct.pack("<2I", _IF_X0_NEGATIVE | 2 + 2 * words << 5, _IF_X0_ZERO | 1 + words << 5)
        for way_out in exits:
            code += _exit_code(address + len(code), way_out)
        return code


def _exit_code(address: int, way_out: StubExit) -> bytes:
    """Return code for an address that loads the registers of one exit, and branches to its pointer."""

    def load(register: int, position: int, value_index: int) -> int:
        return _LOAD_LITERAL | 9 + 2 * value_index - position << 5 | register

    distance = signed_field(way_out.pointer - address - 32, 26, 4)
    assert distance is not None  # The stub's scratch region is within reach.
    code = [load(1, 0, 0), _ADD_X1_TO_X0 if way_out.adds_result else _MOVE_X1_TO_X0]
    code += [load(register, 2 + index, 1 + index) for index, register in enumerate(_RELOADED)]
    values = (way_out.registers[f"x{register}"] % (1 << 64) for register in (0, *_RELOADED))
    return _EXIT.pack(*code, _BRANCH | distance, *values)


THREADS = _AArch64Threads()
