"""Predicts what a ptrace stop would do to the system call that a thread sleeps in, without waking the thread."""

import _socket as socket  # `socket` itself takes 2 ms to import.
import select

from markpatch import enums
from markpatch.targets.process.blocked_calls import call_arguments
from markpatch.targets.process.blocked_calls.call_arguments import (
    CallRequest,
    decode_call,
    may_change_arguments,
    read_timespec,
    read_words,
)
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.descriptors import Descriptor, FileKind, OpenFile
from markpatch.targets.process.procfs.maps import BlockedCall

SCHEDULING_DELAY = 0.1  # seconds for which any thread may have to wait for a processor, as under a CPU quota
_RESTARTED_BY_OTHER_CALL = ("nanosleep", "clock_nanosleep", "clock_nanosleep_time64", "poll")  # by restart_syscall
_TIMER_ABSTIME, _FUTEX_COMMAND, _FUTEX_WAIT = 1, 0x7F, 0


class StopEffect(enums.IntEnum):
    """What a stop does to a blocked call, from the least harm to the most."""

    NONE = enums.auto()  # the thread goes back into the same call, at the same instruction, and ends it on time
    SHORTENS_TIMEOUT = enums.auto()  # it goes back into the same call, with our estimate of the time that is left
    STUB_KEEPS_TIMEOUT = enums.auto()  # the timeout would start again, but a stub can wait for the rest of it
    STUB_FINISHES = enums.auto()  # the call would return early, but a stub can do the rest
    RESTARTS_TIMEOUT = enums.auto()  # the timeout starts again, and nothing can prevent that
    CUTS_SHORT = enums.auto()  # the call may return early or fail, and nothing can prevent that

    @property
    def is_repairable(self) -> bool:
        """Whether the call can be made to end as it would have without the stop."""
        return self <= StopEffect.STUB_FINISHES

    @property
    def needs_time_slept(self) -> bool:
        """Whether the call ends on time only if we know for how long it has waited."""
        return self in (StopEffect.SHORTENS_TIMEOUT, StopEffect.STUB_KEEPS_TIMEOUT)


def stop_effect(process: Process, thread: int, call: BlockedCall, allows_stubs: bool = True) -> StopEffect:
    """Return what a stop would do to a thread's call.

    Without `allows_stubs`, the process may neither map memory for us nor make any call but its own.
    """
    rules = process.architecture.threads
    if call.number in rules.sleeps or call.number in rules.restarted_calls or call.number == rules.calls.futex:
        return StopEffect.NONE
    if call.number not in rules.fragile_calls:
        return StopEffect.CUTS_SHORT
    request = decode_call(process, rules.fragile_calls[call.number], call.arguments)
    if request.name in call_arguments.READS | call_arguments.WRITES | call_arguments.COPIES:
        effect = _effect_on_transfer(process, thread, request)
    else:
        effect = _effect_on_wait(process, request, call.pc, allows_stubs)
    if allows_stubs or effect <= StopEffect.SHORTENS_TIMEOUT or not effect.is_repairable:
        return effect
    return StopEffect.RESTARTS_TIMEOUT if effect is StopEffect.STUB_KEEPS_TIMEOUT else StopEffect.CUTS_SHORT


def needs_restart_syscall(process: Process, call: BlockedCall) -> bool:
    """Return whether the kernel resumes this call through restart_syscall, which a seccomp filter may forbid."""
    rules = process.architecture.threads
    if call.number in (rules.calls.futex, rules.restarted_numbers.get("futex_time64")):
        return call.arguments[3] != 0  # it has a timeout
    return any(rules.sleep_numbers.get(name) == call.number for name in _RESTARTED_BY_OTHER_CALL)


def effect_without_restart_syscall(process: Process, call: BlockedCall) -> StopEffect:
    """Judge a call for which `needs_restart_syscall` holds, if the thread has to repeat the call itself instead."""
    if not process.architecture.threads.can_avoid_restart_syscall:
        return StopEffect.CUTS_SHORT
    timeout = _relative_timeout(process, call)
    return StopEffect.RESTARTS_TIMEOUT if timeout and timeout > SCHEDULING_DELAY else StopEffect.NONE


def _relative_timeout(process: Process, call: BlockedCall) -> float | None:
    """Return the seconds that a sleep, a poll or a futex wait may take, or None if it has a deadline or no limit."""
    rules, arguments = process.architecture.threads, call.arguments
    name = next((name for name, number in rules.sleep_numbers.items() if number == call.number), "futex")
    has_wide_time = name.endswith("time64") or call.number == rules.restarted_numbers.get("futex_time64")
    field_size = 8 if has_wide_time else process.architecture.pointer_size
    if name == "poll":
        milliseconds = arguments[2] & 0xFFFFFFFF
        return None if milliseconds >> 31 else milliseconds / 1000
    if name == "nanosleep":
        return read_timespec(process, arguments[0], field_size)
    if name == "futex":
        is_relative = arguments[1] & _FUTEX_COMMAND == _FUTEX_WAIT
        return read_timespec(process, arguments[3], field_size) if is_relative else None
    return None if arguments[1] & _TIMER_ABSTIME else read_timespec(process, arguments[2], field_size)


def _effect_on_wait(process: Process, request: CallRequest, pc: int, allows_stubs: bool) -> StopEffect:
    """Judge a call that waits for events, and transfers no data."""
    name, arguments = request
    if name == "io_uring_enter":
        if arguments[1] & 0xFFFFFFFF:  # it has submitted requests, and would report only those
            return StopEffect.STUB_FINISHES
        return StopEffect.STUB_KEEPS_TIMEOUT if arguments[3] & call_arguments.RING_EXT_ARG else StopEffect.NONE
    if "getevents" in name and arguments[1] > 1:
        return StopEffect.STUB_FINISHES
    timeout = request.timeout(process)
    if timeout is None:
        return StopEffect.NONE
    # The C library's own instruction can make the call again with a shorter timeout. A timespec needs new memory.
    if not may_change_arguments(process, pc) or not (allows_stubs or name in call_arguments.MILLISECOND_TIMEOUTS):
        return StopEffect.STUB_KEEPS_TIMEOUT
    return StopEffect.SHORTENS_TIMEOUT if timeout > SCHEDULING_DELAY else StopEffect.NONE


def _effect_on_transfer(process: Process, thread: int, request: CallRequest) -> StopEffect:
    """Judge a call that reads, writes, accepts or connects, by the file that it waits for."""
    name, arguments = request
    if name in call_arguments.COPIES:
        return StopEffect.STUB_FINISHES
    file = Descriptor(process.pid, thread, arguments[0] & 0xFFFFFFFF).describe()
    if file.kind in (FileKind.REGULAR, FileKind.OTHER):  # it waits for a driver, or for a file system such as FUSE
        return StopEffect.CUTS_SHORT
    if file.kind is FileKind.HIDDEN_SOCKET:
        return _effect_on_hidden_socket(process, request)
    is_read = name in call_arguments.READS
    if _may_be_partly_done(request, file, is_read):
        return _effect_on_partial_transfer(process, request)
    if not (file.read_timeout if is_read else file.write_timeout):
        return StopEffect.NONE
    # Polling cannot stand in for a terminal's VTIME, nor for the wait for a place in a Unix listener's queue.
    if file.kind is FileKind.TERMINAL or (name == "connect" and file.is_local):
        return StopEffect.RESTARTS_TIMEOUT
    return StopEffect.STUB_KEEPS_TIMEOUT


def _effect_on_partial_transfer(process: Process, request: CallRequest) -> StopEffect:
    name, arguments = request
    has_control_buffer = name == "recvmsg" and read_words(process, arguments[1], 5)[4] != 0
    has_own_flags = name in ("preadv2", "pwritev2") and arguments[5] != 0
    return StopEffect.CUTS_SHORT if has_control_buffer or has_own_flags else StopEffect.STUB_FINISHES


def _effect_on_hidden_socket(process: Process, request: CallRequest) -> StopEffect:
    """Assume the worst of a socket's options. If the stop does end the call, the thread is asked for them."""
    if request.name == "connect":
        return StopEffect.RESTARTS_TIMEOUT
    if request.name.startswith("recvmmsg"):  # the stop could be left behind as the socket's error
        return StopEffect.CUTS_SHORT
    return _effect_on_partial_transfer(process, request)


def _may_be_partly_done(request: CallRequest, file: OpenFile, is_read: bool) -> bool:
    """Return whether a call can be asleep with a part of its data transferred."""
    if request.name in ("accept", "accept4", "connect"):
        return False
    if "mmsg" in request.name:
        return request.arguments[2] > 1 and not request.message_flags & call_arguments.MSG_WAITFORONE
    if file.kind is FileKind.MESSAGE_SOCKET or file.kind is FileKind.EVENTS:
        return False
    if is_read:
        return file.least_read > 1 or bool(request.message_flags & socket.MSG_WAITALL)
    is_atomic = request.name == "write" and file.kind is FileKind.PIPE and request.arguments[2] <= select.PIPE_BUF
    return not is_atomic
