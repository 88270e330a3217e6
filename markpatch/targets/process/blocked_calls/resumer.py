"""Makes a stop invisible to the system calls that it cuts short (docs/live.md).

A thread is set up to make the rest of its call as it is released. Where the call only needs a shorter timeout, it is
made from the C library's own instruction. Otherwise it is made from a stub, which then adds what was done before,
puts back the argument registers, and jumps to where the call would have returned. Nothing depends on us after that.
"""

import _socket as socket  # `socket` itself takes 2 ms to import.
import contextlib
import errno
import functools
import struct
import time
from collections.abc import Callable, Sequence

from markpatch.arch.threads import EndedCall, Registers, StubExit, StubExits
from markpatch.classes import NamedTuple
from markpatch.elf.relocations import word_code
from markpatch.errors import RefusedError
from markpatch.targets.process.blocked_calls.call_arguments import CallRequest, may_change_arguments
from markpatch.targets.process.blocked_calls.remainders import CutCall, Remainder
from markpatch.targets.process.blocked_calls.selects import shorten_timeout, timed_select
from markpatch.targets.process.blocked_calls.stop_effects import (
    SCHEDULING_DELAY,
    StopEffect,
    effect_without_restart_syscall,
    needs_restart_syscall,
    stop_effect,
)
from markpatch.targets.process.blocked_calls.stub_regions import CODE_SIZE, DATA_SIZE, read_stub_regions, record_stubs
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.maps import (
    BlockedCall,
    blocked_call,
    check_seccomp,
    has_unknown_filter,
    status_of,
)
from markpatch.targets.process.procfs.sleeps import WATCHING, Sleep, SleepFinder, await_call, last_run, sleep_count
from markpatch.targets.process.ptrace.positions import has_returned_from_handler
from markpatch.targets.process.ptrace.remote_calls import RemoteThread
from markpatch.targets.process.ptrace.tracee import OutOfDateError, Stop, StopObserver, Tracee, UnsafeStopError
from markpatch.targets.process.scratch_regions import ProcessRegion, free_address, map_region, read_regions

_MOST_DATA, _MOST_CODE = 17 << 10, 4 << 10  # for one call, which may have 1024 buffers

_TRIES = 4
_YOUNG_SLEEP = 0.01  # seconds; a timeout that has run for less may start again

# Runs an action in which a stopped thread makes remote calls.
RemoteCaller = Callable[[Tracee, Callable[[RemoteThread], object]], None]


class _StoppedCall(NamedTuple):
    """A thread that has stopped just after one of the calls that a stop can cut short."""

    registers: Registers
    call: EndedCall
    began: float | None  # by time.monotonic(), if it was seen asleep in the call


class _Prediction(NamedTuple):
    """What a stop would do to one call."""

    call: BlockedCall
    effect: StopEffect


class _Look(NamedTuple):
    """How often a thread had gone to sleep by some moment."""

    sleeps: int
    time: float  # by time.monotonic()


class CallResumer(StopObserver):
    """Finishes the calls that stops cut short in one process, and refuses to stop a thread where it could not."""

    def __init__(self, process: Process, check_calls: Callable[[], None], call_with: RemoteCaller) -> None:
        """`check_calls` raises if the process may be killed for calls that are not its own."""
        self._process, self._check_calls, self._call_with = process, check_calls, call_with
        self._rules = process.architecture.threads
        self._sleeps: dict[int, Sleep] = {}  # by thread
        self._looks: dict[int, _Look] = {}  # by thread, where the kernel does not tell when a sleep began
        self._effects: dict[int, _Prediction] = {}  # by thread
        self._region: ProcessRegion | None = None  # the scratch region that took the last stub
        self._selecting_since: dict[Tracee, float] = {}  # when each thread that is in a select was stopped
        self._interruptions: dict[Tracee, _StoppedCall] = {}

    @functools.cached_property
    def _is_filtered(self) -> bool:
        """Whether a seccomp filter may forbid even restart_syscall, by which a sleep goes on after a stop."""
        try:
            self._check_calls()
        except RefusedError:
            return True
        return False

    @functools.cached_property
    def _allows_stubs(self) -> bool:
        """Whether stubs may be used. Any unknown seccomp filter rules them out, even one that the user vouches for."""
        return not has_unknown_filter(self._process.pid)

    def look_at(self, threads: Sequence[int]) -> None:
        finder = SleepFinder(self._process.pid)
        for thread in threads:
            self._sleeps.pop(thread, None)
            call = (
                blocked_call(self._process.pid, thread) if self._allows_stubs else await_call(self._process.pid, thread)
            )
            if call and self._is_fragile(call) and (sleep := finder.sleep_of(thread)):
                self._sleeps[thread] = (
                    sleep if sleep.is_dated else sleep._replace(is_dated=self._has_just_slept(thread))
                )
            if call:
                self._may_wake(thread, call)  # this refuses early, and does the slow part before any thread stops

    def _is_fragile(self, call: BlockedCall) -> bool:
        """Return whether a stop may disturb a call, so that we need to know when it began."""
        is_repeated = needs_restart_syscall(self._process, call) and self._is_filtered
        return is_repeated or call.number in self._rules.fragile_calls

    def _has_just_slept(self, thread: int) -> bool:
        """Return whether a thread has gone to sleep since we last looked at it, and that was only a moment ago."""
        earlier = self._looks.get(thread)
        now = self._looks[thread] = _Look(sleep_count(self._process.pid, thread), time.monotonic())
        return earlier is not None and earlier.sleeps != now.sleeps and now.time - earlier.time < SCHEDULING_DELAY

    def should_interrupt(self, tracee: Tracee) -> bool:
        sleep = self._sleeps.get(tracee.thread)
        if sleep and last_run(tracee.pid, tracee.thread) != sleep.last_run:
            del self._sleeps[tracee.thread]
        if self._rules.forgets_first_argument and tracee.thread not in self._sleeps:
            self._watch_for_call(tracee)
        known = self._effects.get(tracee.thread)
        if known and not known.effect.is_repairable:  # it is likely to be in such a call again, or still
            call = await_call(tracee.pid, tracee.thread)
        else:
            call = blocked_call(tracee.pid, tracee.thread)
        return call is None or self._may_wake(tracee.thread, call)

    def _may_wake(self, thread: int, call: BlockedCall) -> bool:
        """Return whether to wake a blocked thread or leave it asleep. Raises UnsafeStopError if neither will do."""
        pid, effect = self._process.pid, self._effect_on(thread, call)
        # A stop breaks only an interruptible sleep. A thread that has just woken from one may still be in its call.
        if effect is StopEffect.NONE or not status_of(pid, thread).get("State", "").startswith(("S", "R")):
            return True
        sleep = self._sleeps.get(thread)  # it is None if the thread has only just gone to sleep
        if effect.needs_time_slept and sleep and not sleep.is_dated:
            effect = StopEffect.RESTARTS_TIMEOUT
        if self._stays_asleep(thread, call):
            return False
        if effect.is_repairable:
            return True
        is_young = sleep is None or (sleep.is_dated and time.monotonic() - sleep.began < _YOUNG_SLEEP)
        if effect is StopEffect.RESTARTS_TIMEOUT and is_young:
            return True
        name = self._rules.fragile_calls.get(call.number, f"number {call.number}")
        harm = "start its timeout again" if effect is StopEffect.RESTARTS_TIMEOUT else "cut it short"
        raise UnsafeStopError(
            f"process {pid}: thread {thread} is blocked in a system call ({name}), and a stop could {harm}; "
            "try again once the call has returned, or start the program with `markpatch trace` or `markpatch run`"
        )

    def _stays_asleep(self, thread: int, call: BlockedCall) -> bool:
        """Return whether to leave a thread asleep whose call a stop would disturb. Only SleeperWatch ever does."""
        return False

    def _effect_on(self, thread: int, call: BlockedCall) -> StopEffect:
        """Return what a stop would do to a thread's call. The answer is kept for as long as it stays in that call."""
        known = self._effects.get(thread)
        if known is None or known.call != call:
            effect = stop_effect(self._process, thread, call, self._allows_stubs)
            if needs_restart_syscall(self._process, call) and self._is_filtered and not self._is_ours(call):
                effect = effect_without_restart_syscall(self._process, call)
            known = self._effects[thread] = _Prediction(call, effect)
        return known.effect

    def _is_ours(self, call: BlockedCall) -> bool:
        """Return whether our own code has made a call. Its waits may start again."""
        return any(call.pc in region.span for region in read_regions(self._process))

    def _watch_for_call(self, tracee: Tracee) -> None:
        """Wait briefly for a running thread to sleep, so that we know which call, if any, the stop interrupts."""
        deadline = time.monotonic() + WATCHING
        while True:
            before, call = last_run(tracee.pid, tracee.thread), blocked_call(tracee.pid, tracee.thread)
            if call:
                self._sleeps[tracee.thread] = Sleep(call, before, time.monotonic(), is_dated=True)
            if call or time.monotonic() > deadline:
                return

    def stopped(self, tracee: Tracee) -> None:
        if tracee.stop not in (Stop.INTERRUPT, Stop.SIGNAL):
            return
        with contextlib.suppress(OutOfDateError):
            registers = tracee.registers(self._process.architecture)
            if (again := self._rules.without_restart_syscall(registers)) and self._is_filtered:
                tracee.set_registers(self._process.architecture, again)
            if timed_select(self._process, registers):
                self._selecting_since[tracee] = time.monotonic()
            call = self._rules.ended_call(registers, self._process.read)
            if call is None:
                return
            if sleep := self._sleep_in(tracee, call, registers):
                call = call._replace(arguments=[sleep.call.arguments[0], *call.arguments[1:]])
                self._interruptions[tracee] = _StoppedCall(registers, call, sleep.began)
            elif self._rules.forgets_first_argument:
                return
            elif call.is_certain or not has_returned_from_handler(self._process, registers):
                self._interruptions[tracee] = _StoppedCall(registers, call, None)

    def _sleep_in(self, tracee: Tracee, call: EndedCall, registers: Registers) -> Sleep | None:
        """Return the sleep that the stop has broken, if it is the one that we saw. The stop counts as a sleep too."""
        sleep = self._sleeps.pop(tracee.thread, None)
        if sleep is None or (sleep.call.number, sleep.call.sp) != (call.number, registers["sp"]):
            return None
        if sleep.call.arguments[1:3] != call.arguments[1:3]:
            return None
        if sleep.last_run and (now := last_run(tracee.pid, tracee.thread)) and now.sleeps > sleep.last_run.sleeps + 1:
            return None
        return sleep

    def releasing(self, tracee: Tracee) -> None:
        if since := self._selecting_since.pop(tracee, None):
            with contextlib.suppress(OutOfDateError, OSError):
                registers = tracee.registers(self._process.architecture)
                if name := timed_select(self._process, registers):
                    shorten_timeout(self._process, registers, name, time.monotonic() - since)
        interruption = self._interruptions.pop(tracee, None)
        if interruption is None or tracee.stop not in (Stop.INTERRUPT, Stop.SIGNAL):
            return
        with contextlib.suppress(OutOfDateError):
            registers = tracee.registers(self._process.architecture)
            # A thread that is elsewhere now is in a signal's handler, or has been left to finish a call of ours.
            if registers["sp"] != interruption.registers["sp"] or registers["pc"] != interruption.registers["pc"]:
                return
            if self._rules.restart_yields_to_handlers or not tracee.has_signal_to_handle():
                self._resume(tracee, interruption)

    def _resume(self, tracee: Tracee, interruption: _StoppedCall) -> None:
        """Set a thread up to finish its call. If that cannot be done, a call that has failed is at least repeated."""
        with contextlib.suppress(RefusedError, OSError):
            for _ in range(_TRIES):
                # A thread that is running may take the place that was chosen for a region.
                with contextlib.suppress(OutOfDateError):
                    if self._finish_call(tracee, interruption):
                        return
        registers, call, _ = interruption
        if call.result == -errno.EINTR:
            self._set_registers(tracee, _Resumption(self._process, registers, call, None).plan(Remainder()))

    def _finish_call(self, tracee: Tracee, interruption: _StoppedCall) -> bool:
        """Plan the rest of a call, and set the thread's registers for it.

        Returns False if a scratch region had to be mapped first. That takes time, so the call must be planned again.
        """
        registers, call, began = interruption
        resumption, self._region = _Resumption(self._process, registers, call, self._region), None
        slept = None if began is None else time.monotonic() - began
        ask_option = functools.partial(self._ask_option, tracee, resumption)
        remainder = CutCall(self._process, tracee.thread, call, slept, resumption.store, ask_option).remainder()
        resumed = resumption.plan(remainder) if remainder else None
        region, was_mapped = resumption.region, True
        if region:
            check_seccomp(self._process.pid)
            record_stubs(self._process, region, tracee.thread, resumption.code, self._rules.call_instruction(registers))
            was_mapped = region.is_mapped
            if not was_mapped:
                self._call_with(tracee, lambda thread: map_region(self._process, region, thread.system_call))
                self._process.read_mappings()
            region.fill(self._process)
        self._region = region or resumption.earlier_region
        if resumed and was_mapped:
            self._set_registers(tracee, resumed)
        return was_mapped

    def _ask_option(
        self, tracee: Tracee, resumption: "_Resumption", descriptor: int, name: int, layout: str
    ) -> tuple[int, ...]:
        """Have a thread read an option of one of its sockets.

        The option is zero while there is no scratch region to read it into. The call is then planned again anyway.
        """
        process = self._process
        value = struct.Struct("<" + layout.replace("l", word_code(process.architecture.pointer_size)))
        request = bytes(value.size) + value.size.to_bytes(4, "little")
        address = resumption.store(request)
        if not (resumption.region and resumption.region.is_mapped):
            return value.unpack(bytes(value.size))
        check_seccomp(process.pid)
        process.write(address, request)
        arguments = descriptor, socket.SOL_SOCKET, name, address, address + value.size
        self._call_with(tracee, lambda thread: thread.system_call(self._rules.calls.getsockopt, *arguments))
        return value.unpack(process.read(address, value.size).ljust(value.size, b"\0"))

    def _set_registers(self, tracee: Tracee, registers: Registers) -> None:
        """Set a thread up to go on, unless a remote call has let it enter a signal handler, which ends its call."""
        if tracee.registers(self._process.architecture)["sp"] == registers["sp"]:
            tracee.set_registers(self._process.architecture, registers)


class _Resumption:
    """Plans the registers, the data and the stubs with which one thread finishes one call."""

    def __init__(
        self, process: Process, registers: Registers, call: EndedCall, earlier_region: ProcessRegion | None
    ) -> None:
        """`earlier_region` is tried first, which spares reading all the process's regions."""
        self.earlier_region = earlier_region
        self._process, self._rules = process, process.architecture.threads
        self._registers, self._call = registers, call
        self.region: ProcessRegion | None = None  # chosen once something has to go there
        self.code = range(0)  # the addresses of the stubs

    def store(self, data: bytes) -> int:
        """Add writable data to the scratch region, and return its address."""
        region = self._region()
        region.allot_data(len(data))
        region.write_data(region.data_address, data)
        return region.data_address

    def plan(self, remainder: Remainder) -> Registers:
        """Return the registers with which the thread is to be released."""
        rules, original, (request, done, wait) = self._rules, self._registers, remainder
        same = self._loaded(CallRequest(self._call.name, self._call.arguments))
        loaded = self._loaded(request) if request else same
        instruction = rules.call_instruction(original)
        is_same_call = loaded[rules.number] == same[rules.number]
        if request and (done or not is_same_call or not may_change_arguments(self._process, original["pc"])):
            returned = self._returning(done, adds_result=True)
            failed = self._returning(done) if done else returned
            instruction = self._add_stub(StubExits(returned, returned, failed))
        if wait:
            failed = self._returning(done, adds_result=not done)
            exits = StubExits(StubExit(loaded, instruction), self._returning(done or wait.result), failed)
            loaded, instruction = self._loaded(wait.request), self._add_stub(exits)
        return rules.about_to_call(original | loaded, instruction)

    def _loaded(self, request: CallRequest) -> Registers:
        """Return what the registers that carry a system call hold for this one."""
        arguments = [*request.arguments, *self._call.arguments[len(request.arguments) :]]
        number = self._rules.call_numbers[request.name]
        return {self._rules.number: number, **dict(zip(self._rules.arguments, arguments, strict=True))}

    def _returning(self, result: int, adds_result: bool = False) -> StubExit:
        """Return the exit to where the original call would have returned, with its registers."""
        registers = self._loaded(CallRequest(self._call.name, self._call.arguments)) | {self._rules.result: result}
        return StubExit(registers, self._rules.next_instruction(self._registers), adds_result)

    def _add_stub(self, exits: StubExits) -> int:
        """Add a stub that makes a system call and leaves by one of `exits`, and return its address."""
        region = self._region()
        start = region.add_code(self._rules.call_stub(region.next_address(), self._registers, exits))
        self.code = range(self.code.start or start, region.next_address(1))
        return start

    def _region(self) -> ProcessRegion:
        """Return a scratch region that is within a jump's reach of the call."""
        self.region = self.region or self._find_region()
        return self.region

    def _suits(self, region: ProcessRegion) -> bool:
        pc = self._registers["pc"]
        is_near = max(region.span.stop, pc) - min(region.span.start, pc) <= self._rules.reach
        return is_near and region.has_free(_MOST_DATA, _MOST_CODE)

    def _find_region(self) -> ProcessRegion:
        if self.earlier_region and self._suits(self.earlier_region):
            return self.earlier_region
        process, pc, reach = self._process, self._registers["pc"], self._rules.reach
        process.read_mappings()
        if region := next(filter(self._suits, read_stub_regions(process)), None):
            return region
        start = free_address(process, DATA_SIZE + CODE_SIZE, range(pc, pc + 1), reach, [])
        if start is None:
            raise RefusedError(f"process {process.pid}: it has no free addresses within a jump's reach of {pc:#x}")
        return ProcessRegion(process.architecture, start + DATA_SIZE, DATA_SIZE, CODE_SIZE)
