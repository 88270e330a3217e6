"""The registers, system calls and signal frames of x86 threads that ptrace has stopped."""

import errno
import re
import struct
from collections.abc import Callable

from markpatch.arch.threads import (
    EndedCall,
    Registers,
    SignalFrame,
    StoppedThread,
    StubExit,
    StubExits,
    SystemCalls,
    ThreadRules,
    numbers_by_name,
    numbers_in,
    signed,
)

_RAX, _ORIG_RAX, _CS = 80, 120, 136  # in struct user
_ERESTARTSYS, _ERESTARTNOINTR, _ERESTARTNOHAND, _ERESTART_RESTARTBLOCK = 512, 513, 514, 516
_CALL_SIZE = 2  # of `syscall` and of `int $0x80`


_AMD64_CALLS = numbers_by_name(
    """read=0 write=1 readv=19 writev=20 sendfile=40 connect=42 accept=43 sendto=44 recvfrom=45 sendmsg=46 recvmsg=47
    semop=65 rt_sigtimedwait=128 io_getevents=208 semtimedop=220 epoll_wait=232 ppoll=271 splice=275 epoll_pwait=281
    accept4=288 recvmmsg=299 sendmmsg=307 getrandom=318 copy_file_range=326 preadv2=327 pwritev2=328
    io_pgetevents=333 io_uring_enter=426 epoll_pwait2=441"""
)
_I386_CALLS = numbers_by_name(
    """read=3 write=4 socketcall=102 ipc=117 readv=145 writev=146 rt_sigtimedwait=177 sendfile=187 sendfile64=239
    io_getevents=247 epoll_wait=256 ppoll=309 splice=313 epoll_pwait=319 recvmmsg=337 sendmmsg=345 getrandom=355
    connect=362 accept4=364 sendto=369 sendmsg=370 recvfrom=371 recvmsg=372 copy_file_range=377 preadv2=378
    pwritev2=379 io_pgetevents=385 io_pgetevents_time64=416 recvmmsg_time64=417 semtimedop_time64=420
    rt_sigtimedwait_time64=421 io_uring_enter=426 epoll_pwait2=441"""
)
_REGISTER_CODES = ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di", "r8", "r9", "r10")


class _X86Threads(ThreadRules):
    """The parts of the Linux ABI that x86-64 and i386 threads share."""

    number = result = "ax"
    entered_number = "call"
    clock_symbol = "__vdso_clock_gettime"
    reach = 1 << 30
    vector_sets = (2, 0x202)  # NT_PRFPREG and NT_X86_XSTATE
    can_avoid_restart_syscall = True
    restart_yields_to_handlers = True

    call_code: bytes  # the instruction that makes a system call
    word_prefix: bytes  # what makes an instruction work on whole words
    span: int  # 2 to the power of a register's width
    restart_call: int
    restored: tuple[str, ...]  # the registers that the remote-call stub restores

    def for_remote_call(self, registers: Registers) -> Registers:
        return {"call": self.span - 1}  # none, so that the kernel restarts none

    def to_restore(self, registers: Registers, landing: int) -> list[int]:
        """Return the words to restore. An interrupted system call starts again, as the kernel would have it."""
        state, error = dict(registers), self.span - registers["ax"]
        is_in_call = registers["call"] < self.span // 2
        if is_in_call and error in (_ERESTARTSYS, _ERESTARTNOINTR, _ERESTARTNOHAND, _ERESTART_RESTARTBLOCK):
            state["ax"] = self.restart_call if error == _ERESTART_RESTARTBLOCK else registers["call"]
            state["pc"] -= _CALL_SIZE
        return [state[name] for name in ("flags", "sp", *self.restored, "pc")]

    def ended_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> EndedCall | None:
        number, result = registers["call"], signed(registers["ax"], self.span.bit_length() - 1)
        if number not in self.fragile_calls or read(registers["pc"] - _CALL_SIZE, _CALL_SIZE) != self.call_code:
            return None
        result = -errno.EINTR if result == -_ERESTARTNOHAND else result  # as `undo_interruption` has found it
        return EndedCall(self.fragile_calls[number], number, [registers[name] for name in self.arguments], result)

    def without_restart_syscall(self, registers: Registers) -> Registers | None:
        is_in_call = registers["call"] < self.span // 2 and registers["call"] != self.restart_call
        if is_in_call and registers["ax"] == self.span - _ERESTART_RESTARTBLOCK:
            return registers | {"ax": -_ERESTARTNOHAND}
        return None

    def restarted_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> int | None:
        return registers["call"] if registers["ax"] == self.span - _ERESTARTNOHAND else None

    def call_instruction(self, registers: Registers) -> int:
        return registers["pc"] - _CALL_SIZE

    def about_to_call(self, registers: Registers, pointer: int) -> Registers:
        """Return registers that make the kernel step back and restart the call, unless a signal handler runs first."""
        return registers | {"call": registers["ax"], "ax": -_ERESTARTNOHAND, "pc": pointer + _CALL_SIZE}

    def call_stub(self, address: int, registers: Registers, exits: StubExits) -> bytes:
        code = self.call_code + self.word_prefix + b"\x85\xc0"  # test ax, ax
        for jump_past, way_out in (b"\x7e", exits.positive), (b"\x75", exits.zero):  # jle and jne
            leaving = self._exit_code(address + len(code) + 2, way_out)
            code += jump_past + bytes([len(leaving)]) + leaving
        return code + self._exit_code(address + len(code), exits.negative)

    def _exit_code(self, address: int, way_out: StubExit) -> bytes:
        """Return code for an address that loads the registers of one exit, and jumps to its pointer."""
        code, size = b"", self.span.bit_length() // 8
        for name, value in way_out.registers.items():
            if name == "ax" and way_out.adds_result:
                code += self.word_prefix + struct.pack("<Bi", 0x05, value)  # add
            else:
                is_extended, number = divmod(_REGISTER_CODES.index(name), 8)
                code += b"\x49" if is_extended else self.word_prefix
                code += bytes([0xB8 + number]) + (value % self.span).to_bytes(size, "little")  # mov
        return code + struct.pack("<BI", 0xE9, (way_out.pointer - address - len(code) - 5) % (1 << 32))  # jmp


class _Amd64Threads(_X86Threads):
    """The Linux ABI for x86-64 threads."""

    registers = (
        *("r15", "r14", "r13", "r12", "bp", "bx", "r11", "r10", "r9", "r8", "ax", "cx", "dx", "si", "di"),
        *("call", "pc", "cs", "flags", "sp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs"),
    )
    dwarf_registers = ("ax", "dx", "cx", "bx", "si", "di", "bp", "sp", *(f"r{n}" for n in range(8, 16)), "pc")
    callee_saved = ("bx", "bp", "r12", "r13", "r14", "r15")
    arguments = ("di", "si", "dx", "r10", "r8", "r9")
    restored = ("ax", "cx", "dx", "si", "di", "r8", "r9", "r10", "r11")
    span = 1 << 64
    restart_call = 219
    call_code, word_prefix = b"\x0f\x05", b"\x48"
    call_numbers = _AMD64_CALLS
    calls = SystemCalls(
        mmap=9,
        munmap=11,
        sigprocmask=14,
        futex=202,
        execve=59,
        execveat=322,
        set_robust_list=273,
        kcmp=312,
        getsockopt=55,
    )
    sleep_numbers = numbers_by_name(
        """poll=7 select=23 pause=34 nanosleep=35 wait4=61 rt_sigsuspend=130 restart_syscall=219 clock_nanosleep=230
        waitid=247 pselect6=270 ppoll=271"""
    )
    restarted_numbers = numbers_by_name(
        """open=2 msgsnd=69 msgrcv=70 fcntl=72 flock=73 creat=85 syslog=103 mq_timedsend=242 mq_timedreceive=243
        openat=257 openat2=437 futex_waitv=449"""
    )
    input_waits = numbers_in(
        """read=0 readv=19 accept=43 recvfrom=45 recvmsg=47 rt_sigtimedwait=128 epoll_wait=232 epoll_pwait=281
        accept4=288 io_uring_enter=426 epoll_pwait2=441"""
    )
    frame = SignalFrame(rb"\x33\0\0\0\0\0\x2b\0", pc=-16, sp=-24)  # the segment registers
    exec_code = (rb"\xb8\x3b\0\0\0\x0f\x05",)

    def undo_interruption(self, thread: StoppedThread) -> None:
        """Make a system call restart, if a ptrace stop has made it fail with EINTR.

        Most calls restart by themselves after a stop, but epoll_wait and a few others do not. With ERESTARTNOHAND as
        their result they restart too, and still fail if a signal handler runs.
        """
        rules = {0x33: BITS_64, 0x23: BITS_32}.get(thread.read(_CS))
        if rules is None or thread.read(_RAX) % rules.span != -errno.EINTR % rules.span:
            return
        if thread.read(_ORIG_RAX) % rules.span in rules.fragile_calls:
            thread.write(_RAX, -_ERESTARTNOHAND)


class _I386Threads(_X86Threads):
    """The Linux ABI for i386 threads."""

    registers = (
        *("bx", "cx", "dx", "si", "di", "bp", "ax", "ds", "es", "fs", "gs"),
        *("call", "pc", "cs", "flags", "sp", "ss"),
    )
    dwarf_registers = ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di", "pc")
    callee_saved = ("bx", "bp", "si", "di")
    arguments = ("bx", "cx", "dx", "si", "di", "bp")
    restored = ("ax", *arguments)
    span = 1 << 32
    restart_call = 0
    call_code, word_prefix = b"\xcd\x80", b""
    call_numbers = _I386_CALLS
    calls = SystemCalls(
        mmap=192,
        munmap=91,
        sigprocmask=175,
        futex=240,
        execve=11,
        execveat=358,
        set_robust_list=311,
        kcmp=349,
        getsockopt=365,
    )
    sleep_numbers = numbers_by_name(
        """restart_syscall=0 waitpid=7 pause=29 wait4=114 select=142 nanosleep=162 poll=168 rt_sigsuspend=179
        clock_nanosleep=267 waitid=284 pselect6=308 ppoll=309 clock_nanosleep_time64=407 pselect6_time64=413
        ppoll_time64=414"""
    )
    restarted_numbers = numbers_by_name(
        """open=5 creat=8 fcntl=55 syslog=103 flock=143 fcntl64=221 mq_timedsend=279 mq_timedreceive=280 openat=295
        msgsnd=400 msgrcv=401 mq_timedsend_time64=418 mq_timedreceive_time64=419 futex_time64=422
        openat2=437 futex_waitv=449"""
    )
    input_waits = numbers_in(
        """read=3 socketcall=102 readv=145 rt_sigtimedwait=177 epoll_wait=256 epoll_pwait=319 accept4=364 recvfrom=371
        recvmsg=372 io_uring_enter=426 epoll_pwait2=441"""
    )
    frame = SignalFrame(rb"[\x23\x73]\0\0\0.{8}[\x2b\x7b]\0\0\0", pc=-4, sp=8)  # from cs to ss
    exec_code = (rb"\xb8\x0b\0\0\0(?=.{0,12}(?:\xcd\x80|\x65\xff\x15\x10\0\0\0))",)

    def place_remote_call_stub(self, code: bytes, address: int) -> bytes:
        """Fill in the stub's absolute addresses, each of which i386.S marks with the bytes "mk"."""

        def placed(operand: re.Match[bytes]) -> bytes:
            return (address + int.from_bytes(operand[1], "little")).to_bytes(4, "little")

        return re.sub(rb"(.[\0\1])mk", placed, code, flags=re.DOTALL)


BITS_64, BITS_32 = _Amd64Threads(), _I386Threads()
