"""Stops the threads of a process for a moment with ptrace, and leaves no trace of that.

If we die at any point the kernel lets the threads go, each with any signal that it was about
to take: stops are looked at with WNOWAIT, because reaping one makes the kernel forget its signal.
"""

import contextlib
import ctypes
import errno
import gc
import os
import signal
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from markpatch import enums
from markpatch.arch import architecture_of_host
from markpatch.arch.interface import Architecture
from markpatch.arch.threads import Registers
from markpatch.elf.relocations import word_code
from markpatch.errors import RefusedError
from markpatch.targets.process.procfs.maps import is_dead, status_of, threads_of, why_denied
from markpatch.targets.process.ptrace.own_filter import require_ptrace

PATIENCE = 5.0  # seconds for a thread to leave an uninterruptible sleep

_PEEKDATA, _PEEKUSER, _POKEUSER, _CONT, _DETACH, _SYSCALL = 2, 3, 6, 7, 17, 24
_GETREGSET, _SETREGSET, _SEIZE, _INTERRUPT = 0x4204, 0x4205, 0x4206, 0x4207
_GETSIGMASK, _SETSIGMASK, _GET_RSEQ_CONFIGURATION = 0x420A, 0x420B, 0x420F
_OPTIONS = 0x11  # TRACESYSGOOD and TRACEEXEC, without which a stop that outlives us would become a SIGTRAP
_EVENT_EXEC, _NT_PRSTATUS = 4, 1
_ALL_THREADS = 0x40000000  # __WALL
_LARGEST_SET, _LARGEST_GENERAL_SET = 16 << 10, 512
_BRIEF_SLEEP = 0.02  # seconds for which one sleeping thread may keep the others stopped
_BETWEEN_LOOKS = 0.002  # seconds, so that a call that cannot be finished is seen just as it begins
_DEFERRED_SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGTSTP
_HOST = architecture_of_host()
_HOST_THREADS = _HOST.threads if _HOST else None  # Their module is imported now, and not while a thread is held.

# A PyDLL keeps Python's lock, which a busy thread would otherwise take for milliseconds while the target is stopped.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
_libc.ptrace.restype = ctypes.c_long

T = TypeVar("T")


class _TracerState(threading.local):
    """The threads that the current thread has seized and not yet released."""

    def __init__(self) -> None:
        self.tracees: dict[Tracee, None] = {}  # in the order in which they were seized


_tracer = _TracerState()


class BusyError(RefusedError):
    """A thread cannot be stopped or used now, but may be later."""


class UnsafeStopError(BusyError):
    """A thread is in a system call that a stop would harm. It may leave that call later."""


class OutOfDateError(RefusedError):
    """The process has changed what a plan depends on. Planning again usually helps."""

    def __init__(self, message: str = "the process has ended, or keeps changing its memory; try again") -> None:
        super().__init__(message)


class Stop(enums.Enum):
    """Why a thread is not running."""

    INTERRUPT = enums.auto()
    SIGNAL = enums.auto()
    SYSTEM_CALL = enums.auto()  # on the way in or out
    EXEC = enums.auto()
    GONE = enums.auto()


class _IoVector(ctypes.Structure):
    """A struct iovec."""

    _fields_ = (("start", ctypes.c_void_p), ("size", ctypes.c_size_t))


def as_tracer(action: Callable[[], T]) -> T:
    """Run `action` on a thread of its own, as all code that uses a Tracee must.

    The thread's end releases even a tracee that never stopped, which PTRACE_DETACH cannot. Ctrl-C, Ctrl-Z and the like
    wait until then, so that they neither break in between two writes nor keep the process stopped.
    """
    results: list[T] = []
    errors: list[BaseException] = []
    unreleased: list[Tracee] = []

    def work() -> None:
        was_collecting = gc.isenabled()
        gc.disable()  # a collection takes milliseconds, for which the tracee would stand still
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)
        finally:
            unreleased.extend(_tracer.tracees)
            if was_collecting:
                gc.enable()

    tracer = threading.Thread(target=work, name="markpatch-ptrace")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFERRED_SIGNALS)
    try:
        tracer.start()
        tracer.join()
    except RuntimeError as error:
        raise RefusedError("no thread can be started to stop the process; memory or threads are short") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    while unreleased and os.path.exists(f"/proc/self/task/{tracer.native_id}"):  # it lets go as it leaves the kernel
        time.sleep(0.0001)
    if errors:
        raise errors[0]
    return results[0]


class Tracee:
    """One thread of another process, which we trace or are about to."""

    def __init__(self, pid: int, thread: int) -> None:
        self.pid, self.thread = pid, thread
        self.stop: Stop | None = None
        self.signal = 0  # the signal that it was about to take, or 0
        self.interrupted_at = 0.0  # when it was last asked to stop, by time.monotonic()

    def _request(self, request: int, address: object = None, data: object = None) -> int:
        result: int = _libc.ptrace(request, self.thread, address, data)
        return result

    def _require(self, request: int, address: object, data: object) -> None:
        if self._request(request, address, data) != 0:
            raise OutOfDateError  # only its death can take it out of our hands

    def seize(self) -> bool:
        """Become the thread's tracer, without stopping it. Returns False if it has gone."""
        require_ptrace(f"process {self.pid}")
        if self._request(_SEIZE, None, _OPTIONS) == 0:
            _tracer.tracees[self] = None
            return True
        if ctypes.get_errno() == errno.ESRCH or is_dead(self.pid, self.thread):
            return False
        raise why_denied(self.pid)

    def interrupt(self) -> None:
        """Have the thread stop before it runs another instruction of its own."""
        self.interrupted_at = time.monotonic()
        self._request(_INTERRUPT)

    def resume(self, to_system_call: bool = False) -> None:
        """Let the thread go on, with the signal that it was about to take. We remain its tracer."""
        self._request(_SYSCALL if to_system_call else _CONT, None, self.signal)
        self.stop, self.signal = None, 0

    def release(self) -> None:
        """Stop being the thread's tracer. That works only if it is stopped."""
        if self._request(_DETACH, None, self.signal) == 0:
            _tracer.tracees.pop(self, None)
            self.stop = None

    def poll(self) -> Stop | None:
        """Return why the thread has stopped, or None while it runs."""
        try:
            event = os.waitid(os.P_PID, self.thread, os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG | _ALL_THREADS)
        except ChildProcessError:
            self.stop = Stop.GONE
            return self.stop
        if event is None:
            return None
        if event.si_code not in (os.CLD_TRAPPED, os.CLD_STOPPED):
            self._pass_on_exit()
        elif event.si_status >> 8 == _EVENT_EXEC:
            os.waitid(os.P_PID, self.thread, os.WSTOPPED | os.WNOHANG | _ALL_THREADS)  # or its new id would not work
            self.stop = Stop.EXEC
        elif event.si_status == signal.SIGTRAP | 0x80:
            self.stop = Stop.SYSTEM_CALL
        else:
            self.stop = Stop.INTERRUPT if event.si_status >> 8 else Stop.SIGNAL
            self.signal = event.si_status if self.stop is Stop.SIGNAL else 0
            if _HOST_THREADS:
                _HOST_THREADS.undo_interruption(self)
        return self.stop

    def wait(self, patience: float = PATIENCE) -> Stop:
        """Wait until the thread stops or goes, and return why. Raises BusyError after `patience` seconds."""
        wait_for_all([self], patience, patience)
        assert self.stop
        return self.stop

    def _pass_on_exit(self) -> None:
        """Reap a thread that has exited, as its tracer must. The status of our own child is left for its owner."""
        self.stop = Stop.GONE
        if self.thread != self.pid or status_of(self.thread).get("PPid") != str(os.getpid()):
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, self.thread, os.WEXITED | os.WNOHANG | _ALL_THREADS)

    def read(self, offset: int) -> int:
        """Read a register, by its offset in the host's struct user."""
        return self._request(_PEEKUSER, offset)

    def write(self, offset: int, value: int) -> None:
        """Write a register, by its offset in the host's struct user."""
        self._request(_POKEUSER, offset, value)

    def peek(self, address: int) -> bytes:
        """Return four bytes of the memory that the thread has now."""
        return struct.pack("l", self._request(_PEEKDATA, address))[:4]

    def register_set(self, kind: int, most: int = _LARGEST_SET) -> bytes:
        """Return one of the thread's NT_ register sets, or no bytes if the machine has no such set."""
        buffer = ctypes.create_string_buffer(most)
        vector = _IoVector(ctypes.addressof(buffer), most)
        failed = self._request(_GETREGSET, kind, ctypes.addressof(vector))
        return b"" if failed else bytes(memoryview(buffer)[: vector.size])

    def set_register_set(self, kind: int, data: bytes) -> None:
        """Write a register set that `register_set` has returned."""
        buffer = ctypes.create_string_buffer(data)
        vector = _IoVector(ctypes.addressof(buffer), len(data))
        self._require(_SETREGSET, kind, ctypes.addressof(vector))

    def registers(self, architecture: Architecture) -> Registers:
        """Return the thread's general registers."""
        data, names = self.register_set(_NT_PRSTATUS, _LARGEST_GENERAL_SET), architecture.threads.registers
        if len(data) != len(names) * architecture.pointer_size:  # it has died, or runs another program
            raise OutOfDateError
        return dict(
            zip(names, struct.unpack(f"<{len(names)}{word_code(architecture.pointer_size)}", data), strict=True)
        )

    def program_counter(self, architecture: Architecture) -> int:
        """Return the thread's pc. This is quicker than `registers`, for a caller that asks at every system call."""
        size, names = architecture.pointer_size, architecture.threads.registers
        data, at = self.register_set(_NT_PRSTATUS, _LARGEST_GENERAL_SET), size * names.index("pc")
        if len(data) != len(names) * size:
            raise OutOfDateError
        return int.from_bytes(data[at : at + size], "little")

    def set_registers(self, architecture: Architecture, registers: Registers) -> None:
        """Write all of the thread's general registers at once."""
        span = 1 << 8 * architecture.pointer_size
        values = [registers[name] % span for name in architecture.threads.registers]
        self.set_register_set(
            _NT_PRSTATUS, struct.pack(f"<{len(values)}{word_code(architecture.pointer_size)}", *values)
        )

    @property
    def signal_mask(self) -> int:
        """The thread's own signal mask, as opposed to one that a call such as ppoll has set for the time being."""
        mask = ctypes.c_uint64()
        self._require(_GETSIGMASK, 8, ctypes.addressof(mask))
        return mask.value

    @signal_mask.setter
    def signal_mask(self, value: int) -> None:
        mask = ctypes.c_uint64(value)
        self._require(_SETSIGMASK, 8, ctypes.addressof(mask))

    def has_signal_to_handle(self) -> bool:
        """Return whether it will run a signal handler as soon as it goes on."""
        status = status_of(self.pid, self.thread)
        own, shared, blocked, caught = (
            int(status.get(name, "0"), 16) for name in ("SigPnd", "ShdPnd", "SigBlk", "SigCgt")
        )
        taken = 1 << self.signal >> 1
        return bool((taken | (own | shared) & ~blocked) & caught)

    def rseq_address(self) -> int:
        """Return the address of the thread's struct rseq, or 0 if it has none."""
        configuration = (ctypes.c_uint64 * 3)()
        self._request(_GET_RSEQ_CONFIGURATION, ctypes.sizeof(configuration), ctypes.addressof(configuration))
        return int(configuration[0])


class StopObserver:
    """Is told of each step by which threads are stopped and released. This base class does nothing about them."""

    def look_at(self, threads: Sequence[int]) -> None:
        """Take note that these threads are about to be stopped."""

    def should_interrupt(self, tracee: Tracee) -> bool:
        """Return whether to interrupt a thread, which would be done at once."""
        return True

    def stopped(self, tracee: Tracee) -> None:
        """Take note that a thread has been interrupted and waited for. Its registers have not been used yet."""

    def releasing(self, tracee: Tracee) -> None:
        """Take note that a thread is about to be released."""


NO_OBSERVER = StopObserver()


def stop_threads(
    tracees: Sequence[Tracee], observer: StopObserver, patience_with_sleep: float = PATIENCE
) -> list[Tracee]:
    """Interrupt threads that have been seized, and return those that have stopped. Raises BusyError."""
    interrupted = []
    try:
        for tracee in tracees:
            if observer.should_interrupt(tracee):
                tracee.interrupt()
                interrupted.append(tracee)
    finally:  # even if the observer has refused a thread, those before it have been interrupted
        _await_stops(interrupted, observer, patience_with_sleep)
    return [tracee for tracee in interrupted if tracee.stop is not Stop.GONE]


def _await_stops(tracees: list[Tracee], observer: StopObserver, patience_with_sleep: float) -> None:
    try:
        wait_for_all(tracees, PATIENCE, patience_with_sleep)
    finally:
        for tracee in tracees:
            observer.stopped(tracee)


def release_threads(tracees: Sequence[Tracee], observer: StopObserver) -> None:
    """Release each thread as soon as the observer has seen to it, since the rest of its timeout starts only then."""
    for tracee in tracees:
        try:
            observer.releasing(tracee)
        finally:
            tracee.release()


def wait_for_all(tracees: list[Tracee], patience: float, patience_with_sleep: float) -> None:
    """Wait until each thread has stopped or gone. Raises BusyError after `patience` seconds.

    `patience_with_sleep` applies instead once only threads in an uninterruptible sleep are left.
    """
    started = time.monotonic()
    while tracees := [tracee for tracee in tracees if tracee.stop is None and tracee.poll() is None]:
        waited = time.monotonic() - started
        if waited < 0.0005:
            os.sched_yield()
            continue
        if waited > 0.002:
            states = {tracee: status_of(tracee.pid, tracee.thread).get("State", "X")[0] for tracee in tracees}
            for tracee, state in states.items():
                if state == "Z" and tracee.thread == tracee.pid and tracee.poll() is None:
                    tracee.stop = Stop.GONE  # a first thread's end is not reported while others live
            # A thread that only waits for a processor is not given up on, as its system call may need mending.
            if waited > (patience_with_sleep if set(states.values()) == {"D"} else patience):
                slow = next((tracee for tracee, state in states.items() if state == "D"), tracees[0])
                raise BusyError(
                    f"process {slow.pid}: thread {slow.thread} is in an uninterruptible sleep; try again later"
                )
        time.sleep(0.00002 if waited < 0.01 else 0.002)


def traced_thread(pid: int) -> int | None:
    """Return a living thread of the process that the current thread traces, if there is one."""
    living = (tracee for tracee in _tracer.tracees if tracee.stop is not Stop.GONE)
    return next((tracee.thread for tracee in living if tracee.pid == pid), None)


def while_tracing(pid: int, action: Callable[[], T]) -> T:
    """Run `action` as the tracer of one thread of the process, which is neither stopped nor woken."""

    def work() -> T:
        # Even an ignored signal wakes a traced thread, and most signals are sent to a process's first thread.
        for thread in reversed(threads_of(pid)):
            tracee = Tracee(pid, thread)
            if not tracee.seize():
                continue
            try:
                return action()
            except OSError:
                if "VmSize" in status_of(pid, thread):
                    raise
                tracee.stop = Stop.GONE  # it has exited meanwhile, so try the next
            finally:
                if tracee.stop is None and tracee.poll():
                    tracee.release()
        raise OutOfDateError

    return as_tracer(work)


def while_stopped(
    pid: int, action: Callable[[list[Tracee]], T], patience: float = PATIENCE, observer: StopObserver = NO_OBSERVER
) -> T:
    """Run `action` while no thread of the process runs. A thread that is slow to stop does not hold up the rest."""

    def work() -> T:
        tracees: list[Tracee] = []
        try:
            _stop_all(pid, tracees, observer)
            return action([tracee for tracee in tracees if tracee.stop not in (None, Stop.GONE)])
        finally:
            release_threads(tracees, observer)

    deadline = time.monotonic() + patience
    while True:
        try:
            return as_tracer(work)
        except BusyError as error:
            if time.monotonic() > deadline:
                raise
            time.sleep(_BETWEEN_LOOKS if isinstance(error, UnsafeStopError) else 2 * _BRIEF_SLEEP)


def _stop_all(pid: int, tracees: list[Tracee], observer: StopObserver) -> None:
    """Stop every thread. A stopped thread starts no other, so we are done when a fresh list has no new one."""
    seen: set[int] = set()
    while new := [thread for thread in threads_of(pid) if thread not in seen]:
        seen.update(new)
        observer.look_at(new)
        seized = [tracee for thread in new if (tracee := Tracee(pid, thread)).seize()]
        tracees += seized
        stop_threads(seized, observer, _BRIEF_SLEEP)
    if any(tracee.stop is Stop.EXEC for tracee in tracees):
        raise OutOfDateError
    if all(tracee.stop is Stop.GONE for tracee in tracees):
        raise RefusedError(f"process {pid}: has exited")
