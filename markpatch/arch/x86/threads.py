"""Threads that ptrace has stopped, on an x86-64 host."""

import errno
from typing import NamedTuple

from markpatch.arch.interface import StoppedThread

_RAX, _ORIG_RAX, _CS = 80, 120, 136  # in struct user
_ERESTARTNOHAND = 514


class _Abi(NamedTuple):
    """How a process makes system calls."""

    bits: int
    interrupted_by_a_stop: str  # NAME=NUMBER of the calls that then fail with EINTR, having done nothing


_ABIS = {  # by code segment
    0x33: _Abi(
        64,
        """read=0 write=1 readv=19 writev=20 sendfile=40 connect=42 accept=43 sendto=44 recvfrom=45 sendmsg=46
        recvmsg=47 semop=65 rt_sigtimedwait=128 io_getevents=208 semtimedop=220 epoll_wait=232 splice=275
        epoll_pwait=281 accept4=288 recvmmsg=299 sendmmsg=307 preadv2=327 pwritev2=328 io_uring_enter=426
        epoll_pwait2=441""",
    ),
    0x23: _Abi(
        32,
        """read=3 write=4 socketcall=102 ipc=117 readv=145 writev=146 rt_sigtimedwait=177 sendfile=187
        sendfile64=239 io_getevents=247 epoll_wait=256 splice=313 epoll_pwait=319 recvmmsg=337 sendmmsg=345
        connect=362 accept4=364 sendto=369 sendmsg=370 recvfrom=371 recvmsg=372 preadv2=378 pwritev2=379
        recvmmsg_time64=417 semtimedop_time64=420 rt_sigtimedwait_time64=421 io_uring_enter=426 epoll_pwait2=441""",
    ),
}


def undo_interruption(thread: StoppedThread) -> None:
    """Most system calls restart by themselves after a stop; epoll_wait and a few others fail with EINTR.

    With ERESTARTNOHAND in its place they restart too, and still fail if a signal handler runs.
    """
    abi = _ABIS.get(thread.read(_CS))
    if abi is None:
        return
    mask = (1 << abi.bits) - 1
    if thread.read(_RAX) & mask != -errno.EINTR & mask:
        return
    numbers = [int(call.partition("=")[2]) for call in abi.interrupted_by_a_stop.split()]
    if thread.read(_ORIG_RAX) & mask in numbers:
        thread.write(_RAX, -_ERESTARTNOHAND)
