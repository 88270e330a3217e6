"""Has one thread of a process make calls for us, and then go on as if nothing had happened.

At every moment its registers lead into the gate, so it finds its own way back if we die. While we live we
put its state back ourselves, so that the kernel can restart or fail a call that it was in, exactly as it would have.
"""

import functools
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from markpatch.arch.threads import Registers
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
from markpatch.targets.process.scratch_regions import room_data

_SET_MASK, _EVERY_SIGNAL = 2, 2**64 - 1
_MOST_CONSIDERED, _MOST_CANDIDATES = 64, 16

T = TypeVar("T")


class RemoteThread:
    """A thread that is stopped at the gate, with every signal blocked."""

    def __init__(self, process: Process, tracee: Tracee, gate: RemoteCallStub, registers: Registers) -> None:
        self._architecture, self._rules = process.architecture, process.architecture.threads
        self._tracee, self._gate, self._original = tracee, gate, registers
        self._is_at_gate = True

    def system_call(self, number: int, *arguments: int) -> int:
        """Its result, or minus an errno."""
        self._enter(self._gate.system_call, number, arguments)
        return self._signed(self._run_to_tail(None)[self._rules.result])

    def call(self, function: int, argument: int, stack: int, on_system_call: Callable[[], None] | None = None) -> int:
        """The result of a function that leaves the vector registers alone. `stack` is the top of the one to use."""
        self._enter(self._gate.call, function, [argument], stack)
        return self._signed(self._run_to_tail(on_system_call)[self._rules.arguments[4]])

    def park(self) -> None:
        """Give it registers from which it would get home, whatever its signal mask is."""
        self._enter(self._gate.system_call, self._rules.calls.sigprocmask, [_SET_MASK, self._gate.every_signal, 0, 8])

    def bring_to_rest(self) -> bool:
        """Take it out of its last system call, where some registers cannot be set. False if it is still at work."""
        if not self._is_at_gate:
            return False
        self.park()
        _stop_at_interrupt(self._tracee)
        return True

    def _enter(self, pc: int, number: int, arguments: Sequence[int], stack: int | None = None) -> None:
        registers = (
            self._original | self._rules.for_remote_call(self._original) | {"pc": pc, self._rules.number: number}
        )
        registers |= dict(zip(self._rules.arguments, arguments, strict=False))
        self._tracee.set_registers(self._architecture, registers | ({} if stack is None else {"sp": stack}))

    def _run_to_tail(self, on_system_call: Callable[[], None] | None) -> Registers:
        self._is_at_gate, is_inside = False, False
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
            if not is_inside and (registers := self._tracee.registers(self._architecture))["pc"] == self._gate.tail:
                self._is_at_gate = True
                return registers
        raise RefusedError(
            f"process {self._tracee.pid}: thread {self._tracee.thread} has not finished a call that markpatch gave it; "
            "it will go back to its own work once it has"
        )

    def _signed(self, value: int) -> int:
        span = 1 << 8 * self._architecture.pointer_size
        return value - span if value > span - 4096 else value


class RemoteCalls(NamedTuple):
    """Which thread will do."""

    threads: Callable[[], Sequence[int]]  # in the order to try them
    accepts: Callable[[Tracee, Registers], bool]
    refusal: str  # if none does


def borrow(
    process: Process,
    agent: ElfFile,
    action: Callable[[RemoteThread], T],
    stopped: Sequence[Tracee] = (),
    loan: RemoteCalls | None = None,
    observer: StopObserver = NO_OBSERVER,
) -> T:
    """Run `action` with one thread, which is one of `stopped` if we hold the process already."""
    gate = RemoteCallStub(process, agent)
    _await_earlier_loan(process, gate, stopped, observer)
    loan = loan or RemoteCalls(
        lambda: _least_disturbed(process), lambda _tracee, _registers: True, "it may be in a JIT's code"
    )
    results: list[T] = []

    def with_tracee(tracee: Tracee) -> None:
        registers = _settle(process, tracee)
        if _can_leave(process, tracee, registers) and loan.accepts(tracee, registers):
            results.extend(_lend(process, gate, tracee, registers, action))

    def with_thread(thread: int) -> None:
        tracee = Tracee(process.pid, thread)
        observer.look_at([thread])
        if tracee.seize():
            try:
                if stop_threads([tracee], observer):
                    with_tracee(tracee)
            finally:
                release_threads([tracee], observer)

    for tracee in stopped:
        if not results:
            with_tracee(tracee)
    refusal = BusyError(f"process {process.pid}: no thread is in a place to make a remote call; {loan.refusal}")
    deadline = time.monotonic() + PATIENCE / 2
    while not results and not stopped and time.monotonic() < deadline:
        process.check_unchanged()
        for thread in loan.threads():
            try:
                as_tracer(functools.partial(with_thread, thread))
            except UnsafeStopError as error:
                refusal = error
            if results:
                return results[0]
        time.sleep(0.002)
    if not results:
        raise refusal
    return results[0]


def _lend(
    process: Process, gate: RemoteCallStub, tracee: Tracee, registers: Registers, action: Callable[[RemoteThread], T]
) -> list[T]:
    """The action's result, or none if the gate could not lead back to this thread's place."""
    mask, rules = tracee.signal_mask, process.architecture.threads
    fragile = {kind: data for kind in rules.fragile_sets if (data := tracee.register_set(kind))}
    with process.writing("markpatch's own code"):
        if not gate.open(registers, mask):
            return []
    if tracee.peek(gate.call) != process.read(gate.call, 4):  # a child of vfork has left the memory that we opened
        gate.close()
        raise OutOfDateError
    thread = RemoteThread(process, tracee, gate, registers)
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
            gate.close()
            if rules.is_before_system_call(registers, process.read) and tracee.has_signal_to_handle():
                _begin_call_before_handler(tracee, mask)


def _begin_call_before_handler(tracee: Tracee, mask: int) -> None:
    """Let a signal that has come during the loan interrupt the thread's call, as it would have.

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
    """From any stop. The thread runs none of its own code, though the kernel may set it up to run a handler."""
    while tracee.stop is not Stop.INTERRUPT:
        if tracee.stop is Stop.GONE:
            raise OutOfDateError
        tracee.interrupt()
        tracee.resume()
        tracee.wait()


def _settle(process: Process, tracee: Tracee) -> Registers:
    """Stop the thread where its registers say all that there is to know of it."""
    _stop_at_interrupt(tracee)
    rules, registers = process.architecture.threads, tracee.registers(process.architecture)
    if not rules.is_before_system_call(registers, process.read) or registers[rules.number] in rules.fragile_calls:
        return registers
    # Once it has begun the call again, its registers show whether that is the same call or restart_syscall.
    tracee.resume(to_system_call=True)
    tracee.wait()
    _stop_at_interrupt(tracee)
    return tracee.registers(process.architecture)


def _can_leave(process: Process, tracee: Tracee, registers: Registers) -> bool:
    """The kernel abandons a restartable sequence that is interrupted, but only if it finds the thread there."""
    if rseq := tracee.rseq_address():
        sequence = process.read(int.from_bytes(process.read(rseq + 8, 8), "little"), 24)
        start, size = struct.unpack("<8xQQ", sequence) if len(sequence) == 24 else (0, 0)
        if 0 <= registers["pc"] - start < size:
            return False
    return process.architecture.threads.can_resume(registers)


def _least_disturbed(process: Process) -> list[int]:
    """Threads that sleep come first, then those that run or wait for work, and last those that a stop may cut short."""
    rules = process.architecture.threads

    def disturbance(thread: int) -> int:
        call = blocked_call(process.pid, thread)
        if call is None:
            return 1
        if call.number in rules.sleeps or call.number == rules.calls.futex:
            return 0
        return 1 + stop_effect(process, thread, call)

    return sorted(threads_of(process.pid)[:_MOST_CONSIDERED], key=disturbance)[:_MOST_CANDIDATES]


def _await_earlier_loan(
    process: Process, gate: RemoteCallStub, stopped: Sequence[Tracee], observer: StopObserver
) -> None:
    """A thread of a markpatch that was killed may be in the gate, or in a function that returns there."""
    code = gate.left_behind()
    if not code:
        return
    stacks = room_data(process)

    def clear(tracees: Sequence[Tracee]) -> bool:
        for position in positions(process, tracees):
            if any(position.pc in span for span in code) or any(position.sp in span for span in stacks):
                return False
        gate.close()
        return True

    deadline = time.monotonic() + PATIENCE / 2
    while not (clear(stopped) if stopped else while_stopped(process.pid, clear, observer=observer)):
        if stopped or time.monotonic() > deadline:
            raise RefusedError(
                f"process {process.pid}: a thread has not yet left the code of a markpatch that was killed; "
                "if the process is stopped, let it continue"
            )
        time.sleep(0.005)
