"""Stopping every thread of a process for a moment, and leaving no trace of that.

If we die at any point the kernel lets the threads go, each with any signal that it was about
to take: stops are looked at with WNOWAIT, because reaping one makes the kernel forget its signal.
"""

import contextlib
import ctypes
import errno
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from markpatch.arch import architecture_of_host
from markpatch.errors import RefusedError
from markpatch.targets.process.maps import is_dead, status_of, threads_of, why_denied

_PEEKUSER, _POKEUSER, _DETACH, _SEIZE, _INTERRUPT = 3, 6, 17, 0x4206, 0x4207
_ALL_THREADS = 0x40000000  # __WALL
_PATIENCE = 5.0  # seconds for a thread to leave an uninterruptible sleep
_HOST = architecture_of_host()

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_long]
_libc.ptrace.restype = ctypes.c_long

T = TypeVar("T")


def while_stopped(pid: int, action: Callable[[], T]) -> T:
    """Run `action` while no thread of the process runs.

    The tracer is a thread of its own. Its end releases even a thread that never stopped, which
    PTRACE_DETACH cannot, and Ctrl-C does not break in between two of the action's writes.
    """
    results: list[T] = []
    errors: list[BaseException] = []

    def work() -> None:
        stop = _Stop(pid)
        try:
            stop.seize_all()
            results.append(action())
        except BaseException as error:
            errors.append(error)
        finally:
            stop.release_all()

    tracer = threading.Thread(target=work, name="markpatch-ptrace")
    try:
        tracer.start()
    except RuntimeError as error:
        raise RefusedError(
            f"process {pid}: no thread can be started to stop it; memory or threads are short"
        ) from error
    tracer.join()
    if errors:
        raise errors[0]
    return results[0]


class _Stop:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._signals: dict[int, int] = {}  # of each stopped thread: what it was about to take, or 0

    def seize_all(self) -> None:
        """A stopped thread starts no other, so when a fresh list has no new thread, all are stopped."""
        passed_over: set[int] = set()
        while new := [t for t in threads_of(self._pid) if t not in self._signals and t not in passed_over]:
            seized = []
            try:
                for thread in new:
                    if self._seize(thread):
                        seized.append(thread)
            finally:
                for thread in seized:
                    self._await(thread)
            passed_over.update(new)
        if not self._signals:
            raise RefusedError(f"process {self._pid}: has exited")

    def _seize(self, thread: int) -> bool:
        if _libc.ptrace(_SEIZE, thread, None, 0) == 0:
            _libc.ptrace(_INTERRUPT, thread, None, 0)
            return True
        if ctypes.get_errno() == errno.ESRCH or is_dead(self._pid, thread):
            return False
        raise why_denied(self._pid)

    def _await(self, thread: int) -> None:
        started = time.monotonic()
        while True:
            try:
                event = os.waitid(os.P_PID, thread, os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG | _ALL_THREADS)
            except ChildProcessError:
                return
            if event and event.si_code in (os.CLD_TRAPPED, os.CLD_STOPPED):
                self._signals[thread] = 0 if event.si_status >> 8 else event.si_status
                if _HOST:
                    _HOST.undo_interruption(_Registers(thread))
                return
            waited = time.monotonic() - started
            if event or (waited > 0.001 and is_dead(self._pid, thread)):
                self._pass_on_exit(thread)
                return
            if waited > _PATIENCE:
                raise RefusedError(
                    f"process {self._pid}: thread {thread} is in an uninterruptible sleep; try again later"
                )
            time.sleep(0.00002 if waited < 0.01 else 0.002)

    def _pass_on_exit(self, thread: int) -> None:
        """A traced thread lingers until its tracer reaps it. Our own child's status is its owner's to collect."""
        if thread != self._pid or status_of(thread).get("PPid") != str(os.getpid()):
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | _ALL_THREADS)

    def release_all(self) -> None:
        for thread, signal in self._signals.items():
            _libc.ptrace(_DETACH, thread, None, signal)


class _Registers(NamedTuple):
    """Those of a stopped thread."""

    thread: int

    def read(self, offset: int) -> int:
        value: int = _libc.ptrace(_PEEKUSER, self.thread, offset, 0)
        return value

    def write(self, offset: int, value: int) -> None:
        _libc.ptrace(_POKEUSER, self.thread, offset, value)
