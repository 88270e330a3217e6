"""Threads that ptrace has stopped. The gate is in Arm mode."""

from collections.abc import Callable

from markpatch.arch.threads import Registers, SignalFrame, SystemCalls, ThreadRules, numbers_in

_THUMB, _IT_STATE = 1 << 5, 0x0600FC00  # in the CPSR
_CORE = tuple(f"r{n}" for n in range(13))


class _ArmThreads(ThreadRules):
    registers = (*_CORE, "sp", "lr", "pc", "cpsr", "first_r0")
    number = entered_number = "r7"
    arguments = _CORE[:6]
    result = "r0"
    calls = SystemCalls(
        mmap=192, munmap=91, sigprocmask=175, futex=240, execve=11, execveat=387, set_robust_list=338, kcmp=378
    )
    sleeps = numbers_in(
        """restart_syscall=0 pause=29 wait4=114 select=142 nanosleep=162 poll=168 rt_sigsuspend=179
        clock_nanosleep=265 waitid=280 pselect6=335 ppoll=336 clock_nanosleep_time64=407 pselect6_time64=413
        ppoll_time64=414"""
    )
    input_waits = numbers_in(
        """read=3 readv=145 rt_sigtimedwait=177 epoll_wait=252 accept=285 recv=291 recvfrom=292 recvmsg=297
        epoll_pwait=346 accept4=366 io_uring_enter=426 epoll_pwait2=441"""
    )
    frame = SignalFrame(rb"\x01\x50\x46\x56", pc=-140, sp=-148)  # the head of the vector registers' record
    exec_code = (rb"\x0b\x70\xa0\xe3\0\0\0\xef", rb"(?:\x0b\x27|\x4f\xf0\x0b\x07)\0\xdf")
    clock_symbol = "__vdso_clock_gettime"
    reach = 15 << 20  # that of a Thumb branch

    def in_gate(self, registers: Registers) -> Registers:
        return {"cpsr": registers["cpsr"] & ~_THUMB}

    def to_restore(self, registers: Registers, landing: int) -> list[int]:
        pointer = registers["pc"] | bool(registers["cpsr"] & _THUMB)
        return [*(registers[name] for name in ("cpsr", "sp", "lr", *_CORE)), pointer]

    def can_resume(self, registers: Registers) -> bool:
        """No instruction leads into an IT block."""
        return not registers["cpsr"] & _IT_STATE

    def is_before_system_call(self, registers: Registers, read: Callable[[int, int], bytes]) -> bool:
        call = b"\0\xdf" if registers["cpsr"] & _THUMB else b"\0\0\0\xef"
        return read(registers["pc"], len(call)) == call


THREADS = _ArmThreads()
