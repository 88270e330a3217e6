"""Has one thread of a process make calls for us, and then go on as if nothing had happened.

At every moment the thread's registers lead into the remote-call stub, so it finds its own way back if we die. While
we live we put its state back ourselves, so that the kernel can restart or fail a call that it was in, exactly as it
would have.
"""

import contextlib
import functools
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from markpatch.arch.threads import Registers
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.targets.process.blocked_calls.stop_effects import stop_effect
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import blocked_call, threads_of
from markpatch.targets.process.ptrace.positions import positions
from markpatch.targets.process.ptrace.remote_call_stub import RemoteCallStub
from markpatch.targets.process.ptrace.tracee import (
    NO_OBSERVER,
    PATIENCE,
    BusyError,
    OutOfDateError,
    Stop,
    StopObserver,
    Tracee,
    UnsafeStopError,
    as_tracer,
    release_threads,
    stop_threads,
    while_stopped,
)
from markpatch.targets.process.scratch_regions import writable_region_spans

_SET_MASK, _EVERY_SIGNAL = 2, 2**64 - 1
_MOST_CONSIDERED, _MOST_CANDIDATES = 64, 16

T = TypeVar("T")


class RemoteThread:
    """A thread that is stopped in the remote-call stub, with every signal blocked, and that makes calls for us."""

    def __init__(self, process: Process, tracee: Tracee, stub: RemoteCallStub, registers: Registers) -> None:
        self._architecture, self._rules = process.architecture, process.architecture.threads
        self._tracee, self._stub, self._original = tracee, stub, registers
        self._is_between_calls = True

    def system_call(self, number: int, *arguments: int) -> int:
        """Make a system call, and return its result or minus an errno."""
        self._enter(self._stub.system_call, number, arguments)
        return self._signed(self._run_to_tail(None)[self._rules.result])

    def call(self, function: int, argument: int, stack: int, on_system_call: Callable[[], None] | None = None) -> int:
        """Call a function that leaves the vector registers alone, and return its result.

        `stack` is the top of the stack to use. `on_system_call` runs whenever the function begins a system call.
        """
        self._enter(self._stub.call, function, [argument], stack)
        return self._signed(self._run_to_tail(on_system_call)[self._rules.arguments[4]])

    @contextlib.contextmanager
    def keeping_vector_registers(self) -> Iterator[None]:
        """Let the block call functions that may change the vector registers, and put those back after it."""
        saved = {kind: data for kind in self._rules.vector_sets if (data := self._tracee.register_set(kind))}
        yield
        for kind, data in saved.items():
            self._tracee.set_register_set(kind, data)

    def park(self) -> None:
        """Set the thread's registers so that, if we die now, it goes through the stub and back to its own work."""
        self._enter(self._stub.system_call, self._rules.calls.sigprocmask, [_SET_MASK, self._stub.every_signal, 0, 8])

    def bring_to_rest(self) -> bool:
        """Take the thread out of its last system call, where some registers cannot be set.

        Returns False if it is still busy with a call of ours.
        """
        if not self._is_between_calls:
            return False
        self.park()
        _stop_at_interrupt(self._tracee)
        return True

    def _enter(self, pc: int, number: int, arguments: Sequence[int], stack: int | None = None) -> None:
        """Set the registers with which the thread enters the stub."""
        registers = self._original | self._rules.for_remote_call(self._original)
        registers |= {"pc": pc, self._rules.number: number}
        registers |= dict(zip(self._rules.arguments, arguments, strict=False))
        if stack is not None:
            registers["sp"] = stack
        self._tracee.set_registers(self._architecture, registers)

    def _run_to_tail(self, on_system_call: Callable[[], None] | None) -> Registers:
        """Run the thread until it has made the stub's last system call, and return its registers there."""
        self._is_between_calls, is_inside = False, False
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            self._tracee.resume(to_system_call=True)
            try:
                stop = self._tracee.wait()
            except BusyError:
                break
            if stop in (Stop.GONE, Stop.EXEC):
                raise OutOfDateError
            if stop is not Stop.SYSTEM_CALL:  # only job control gets through the mask
                continue
            is_inside = not is_inside
            if is_inside and on_system_call:
                on_system_call()
            if not is_inside and self._tracee.program_counter(self._architecture) == self._stub.tail:
                self._is_between_calls = True
                return self._tracee.registers(self._architecture)
        raise RefusedError(
            f"process {self._tracee.pid}: thread {self._tracee.thread} has not finished a call that markpatch gave it; "
            "it will go back to its own work once it has"
        )

    def _signed(self, value: int) -> int:
        """Return a result as the C library reads it: the top 4095 values are negative."""
        span = 1 << 8 * self._architecture.pointer_size
        return value - span if value > span - 4096 else value


class ThreadChoice(NamedTuple):
    """Says which threads may make a remote call."""

    candidates: Callable[[], Sequence[int]]  # gives their ids, in the order to try them
    accepts: Callable[[Tracee, Registers], bool]  # judges a candidate once it has stopped
    refusal: str  # ends the error message if no thread is accepted


def call_remotely(
    process: Process,
    dispatcher: ElfFile,
    action: Callable[[RemoteThread], T],
    stopped: Sequence[Tracee] = (),
    choice: ThreadChoice | None = None,
    observer: StopObserver = NO_OBSERVER,
) -> T:
    """Stop one thread, run `action` with it, and let it go on. Raises BusyError if no thread will do.

    If we hold the process already, the thread is one of `stopped`. `dispatcher` is the file that has the stub's code.
    """
    stub = RemoteCallStub(process, dispatcher)
    _clear_abandoned_stub(process, stub, stopped, observer)
    choice = choice or ThreadChoice(lambda: _least_disturbed(process), lambda *_: True, "it may be in a JIT's code")
    results: list[T] = []  # it stays empty until a thread has been accepted

    def try_stopped(tracee: Tracee) -> None:
        registers = _settle(process, tracee)
        if _can_be_diverted(process, tracee, registers) and choice.accepts(tracee, registers):
            results.extend(_run_in_stub(process, stub, tracee, registers, action))

    def try_running(thread: int) -> None:
        tracee = Tracee(process.pid, thread)
        observer.look_at([thread])
        if tracee.seize():
            try:
                if stop_threads([tracee], observer):
                    try_stopped(tracee)
            finally:
                release_threads([tracee], observer)

    for tracee in stopped:
        try_stopped(tracee)
        if results:
            return results[0]
    refusal = BusyError(f"process {process.pid}: no thread is in a place to make a remote call; {choice.refusal}")
    deadline = time.monotonic() + PATIENCE / 2
    while not stopped and time.monotonic() < deadline:
        process.check_unchanged()
        for thread in choice.candidates():
            try:
                as_tracer(functools.partial(try_running, thread))
            except UnsafeStopError as error:
                refusal = error
            if results:
                return results[0]
        time.sleep(0.002)
    raise refusal


def _run_in_stub(
    process: Process, stub: RemoteCallStub, tracee: Tracee, registers: Registers, action: Callable[[RemoteThread], T]
) -> list[T]:
    """Return the action's result in a list, which is empty if the stub could not lead back to this thread's place."""
    mask, rules = tracee.signal_mask, process.architecture.threads
    fragile = {kind: data for kind in rules.fragile_sets if (data := tracee.register_set(kind))}
    with process.writing("markpatch's own code"):
        if not stub.install(registers, mask):
            return []
    if tracee.peek(stub.call) != process.read(stub.call, 4):  # a child of vfork has left the memory that we opened
        stub.remove()
        raise OutOfDateError
    thread = RemoteThread(process, tracee, stub, registers)
    thread.park()
    tracee.signal_mask = _EVERY_SIGNAL
    try:
        return [action(thread)]
    finally:
        if thread.bring_to_rest():
            for kind, data in fragile.items():
                tracee.set_register_set(kind, data)
            tracee.signal_mask = mask
            tracee.set_registers(process.architecture, registers)
            stub.remove()
            if rules.is_before_system_call(registers, process.read) and tracee.has_signal_to_handle():
                _begin_call_before_handler(tracee, mask)


def _begin_call_before_handler(tracee: Tracee, mask: int) -> None:
    """Let a signal that has come during the remote calls interrupt the thread's own call, as it would have.

    The kernel has put the thread back before its call. If the handler ran from there, the call would then sleep on.
    """
    tracee.signal_mask = _EVERY_SIGNAL
    try:
        tracee.resume(to_system_call=True)
        tracee.wait()
    finally:
        tracee.signal_mask = mask
    _stop_at_interrupt(tracee)


def _stop_at_interrupt(tracee: Tracee) -> None:
    """Bring a thread from any kind of stop to an interrupt stop.

    It runs none of its own code on the way, though the kernel may set it up to run a signal handler.
    """
    while tracee.stop is not Stop.INTERRUPT:
        if tracee.stop is Stop.GONE:
            raise OutOfDateError
        tracee.interrupt()
        tracee.resume()
        tracee.wait()


def _settle(process: Process, tracee: Tracee) -> Registers:
    """Stop the thread where its registers hold all of its state, and return them."""
    _stop_at_interrupt(tracee)
    rules, registers = process.architecture.threads, tracee.registers(process.architecture)
    if not rules.is_before_system_call(registers, process.read) or registers[rules.number] in rules.fragile_calls:
        return registers
    # Once it has begun the call again, its registers show whether that is the same call or restart_syscall.
    tracee.resume(to_system_call=True)
    tracee.wait()
    _stop_at_interrupt(tracee)
    return tracee.registers(process.architecture)


def _can_be_diverted(process: Process, tracee: Tracee, registers: Registers) -> bool:
    """Return whether a thread can be taken from its place, and later be put back there.

    The kernel abandons a restartable sequence that is interrupted, but only if it finds the thread inside it.
    """
    if rseq := tracee.rseq_address():
        sequence = process.read(int.from_bytes(process.read(rseq + 8, 8), "little"), 24)
        start, size = struct.unpack("<8xQQ", sequence) if len(sequence) == 24 else (0, 0)
        if 0 <= registers["pc"] - start < size:
            return False
    return process.architecture.threads.can_resume(registers)


def _least_disturbed(process: Process) -> list[int]:
    """Return some threads: first those that only sleep, then those that run, then the rest by a stop's effect."""
    rules = process.architecture.threads

    def disturbance(thread: int) -> int:
        call = blocked_call(process.pid, thread)
        if call is None:
            return 1
        if call.number in rules.sleeps or call.number == rules.calls.futex:
            return 0
        return 1 + stop_effect(process, thread, call)

    return sorted(threads_of(process.pid)[:_MOST_CONSIDERED], key=disturbance)[:_MOST_CANDIDATES]


def _clear_abandoned_stub(
    process: Process, stub: RemoteCallStub, stopped: Sequence[Tracee], observer: StopObserver
) -> None:
    """Remove the stub of a markpatch that was killed, once no thread is in it or in a function that returns there."""
    code = stub.left_behind()
    if not code:
        return
    stacks = writable_region_spans(process)

    def clear(tracees: Sequence[Tracee]) -> bool:
        for position in positions(process, tracees):
            if any(position.pc in span for span in code) or any(position.sp in span for span in stacks):
                return False
        stub.remove()
        return True

    deadline = time.monotonic() + PATIENCE / 2
    while not (clear(stopped) if stopped else while_stopped(process.pid, clear, observer=observer)):
        if stopped or time.monotonic() > deadline:
            raise RefusedError(
                f"process {process.pid}: a thread has not yet left the code of a markpatch that was killed; "
                "if the process is stopped, let it continue"
            )
        time.sleep(0.005)
