"""Works out what is left to do of a system call that a ptrace stop has cut short.

The kernel restarts most calls by itself. Those here fail with EINTR and forget how long they have waited, or
return the part of a transfer that they have done (see signal(7), and docs/live.md).
"""

import _socket as socket  # `socket` itself takes 2 ms to import.
import errno
import functools
import math
import os
import re
import select
import struct
from collections.abc import Callable, Sequence

from markpatch.arch.threads import EndedCall
from markpatch.classes import NamedTuple
from markpatch.elf.relocations import word_code
from markpatch.targets.process.blocked_calls.call_arguments import (
    COPIES,
    MILLISECOND_TIMEOUTS,
    MSG_WAITFORONE,
    READS,
    RING_ABS_TIMER,
    RING_EXT_ARG,
    RING_EXT_ARG_REG,
    RING_GETEVENTS,
    WRITES,
    CallRequest,
    decode_call,
    read_timespec,
    read_words,
)
from markpatch.targets.process.blocked_calls.stub_regions import may_miss_cancellation
from markpatch.targets.process.modules import Process
from markpatch.targets.process.procfs.descriptors import Descriptor, FileKind, OpenFile
from markpatch.targets.process.procfs.maps import read_text

_LONGEST_TRANSFER = 0x7FFFF000  # the kernel cuts any longer one to this
_MOST_BUFFERS = 1024
_ERESTARTSYS = 512
_IO_EVENT_SIZE = 32
_UNFINISHED_OUTPUTS = FileKind.PIPE, FileKind.EVENTS, FileKind.OTHER  # a copy to one of these may end short by itself
_RING_ARGUMENT = struct.Struct("<16sQ")  # a struct io_uring_getevents_arg, which ends in a pointer to its timeout


class Wait(NamedTuple):
    """A wait for a file to be ready.

    It stands in for the rest of a timeout that is a setting of that file, or lets a cancellation end a transfer.
    """

    request: CallRequest
    result: int  # what the call gives if the time runs out before it has transferred anything


class Remainder(NamedTuple):
    """What is left to do of a call."""

    request: CallRequest | None = None  # None to make the very same call again
    done: int = 0  # what it has transferred already, which is added to the result
    wait: Wait | None = None  # it is made before `request`


class _Buffer(NamedTuple):
    address: int
    size: int


class CutCall:
    """A system call that has just returned, perhaps early because we stopped its thread."""

    def __init__(
        self,
        process: Process,
        thread: int,
        call: EndedCall,
        slept: float | None,
        store: Callable[[bytes], int],
        ask_option: Callable[[int, int, str], tuple[int, ...]],
    ) -> None:
        """`slept` is the time in seconds that it has waited, or None if it was not seen asleep.

        `store` puts bytes into the process's writable memory, and returns their address. `ask_option` has the
        thread read an option of a socket, given the descriptor, the option's name and its layout.
        """
        self._process, self._thread, self._slept, self._store = process, thread, slept, store
        self._ask_option = ask_option
        self._pointer_size = process.architecture.pointer_size
        self._request, self._result = decode_call(process, call.name, call.arguments), call.result
        self._name, self._arguments = self._request
        self._flags = self._request.message_flags

    def remainder(self) -> Remainder | None:
        """Return what is left to do, or None if the call has ended as it would have anyway."""
        if self._name == "io_uring_enter":
            return self._rest_of_ring_wait()
        if self._result == -errno.EINTR:
            return self._rest_of_wait()
        if self._result <= 0 or self._flags & socket.MSG_DONTWAIT:
            return None
        if "getevents" in self._name:
            return self._rest_of_events()
        if "mmsg" in self._name:
            return self._rest_of_messages()
        if self._name in COPIES:
            return self._rest_of_copy()
        if self._name == "getrandom" and self._result < min(self._arguments[1], _LONGEST_TRANSFER):
            address, size, flags = self._arguments[:3]
            return Remainder(
                CallRequest(self._name, [address + self._result, size - self._result, flags]), self._result
            )
        return self._rest_of_transfer()

    def _store_words(self, *words: int) -> int:
        return self._store(struct.pack(f"<{len(words)}{word_code(self._pointer_size)}", *words))

    def _descriptor(self, index: int = 0) -> Descriptor:
        return Descriptor(self._process.pid, self._thread, self._arguments[index] & 0xFFFFFFFF)

    def _file(self, index: int = 0) -> OpenFile:
        descriptor = self._descriptor(index)
        return descriptor.describe(functools.partial(self._ask_option, descriptor.number))

    def _with(self, changes: dict[int, int]) -> CallRequest:
        """Return the same call with some arguments changed, by their positions."""
        return CallRequest(self._name, [changes.get(index, old) for index, old in enumerate(self._arguments)])

    def _time_left(self, timeout: float) -> float:
        return max(timeout - (self._slept or 0), 0)

    def _store_time_left(self, timeout: float, field_size: int) -> int:
        """Store a timespec for what is left of a timeout, and return its address."""
        fields = divmod(math.ceil(self._time_left(timeout) * 1e9), 10**9)
        return self._store(struct.pack(f"<2{word_code(field_size)}", *fields))

    def _shortened_timespec(self, address: int, field_size: int) -> int:
        """Return the address of a timespec for the time that is left of the one at `address`."""
        timeout = read_timespec(self._process, address, field_size)
        return self._store_time_left(timeout, field_size) if timeout and self._slept else address

    def _shortened_timeout(self) -> dict[int, int]:
        """Return the changes to the arguments that leave the call only the rest of its timeout."""
        if position := MILLISECOND_TIMEOUTS.get(self._name):
            timeout = self._request.timeout(self._process)
            return {position: math.ceil(self._time_left(timeout) * 1000)} if timeout else {}
        if timespec := self._request.timespec_argument(self._pointer_size):
            position, field_size = timespec
            return {position: self._shortened_timespec(self._arguments[position], field_size)}
        return {}

    def _rest_of_wait(self) -> Remainder:
        """Finish a call that has failed with EINTR, and so has transferred nothing."""
        if not self._slept:
            return Remainder()
        if changes := self._shortened_timeout():
            request = self._with(changes)
            return Remainder(None if request.arguments == self._arguments else request)
        if self._name == "splice":
            return Remainder(wait=self._wait_for(0, is_read=True) or self._wait_for(2, is_read=False))
        if self._name in READS | WRITES:
            return Remainder(wait=self._wait_for(0, is_read=self._name in READS))
        return Remainder()

    def _wait_for(self, index: int, is_read: bool, file: OpenFile | None = None) -> Wait | None:
        """Return the wait for the descriptor that is an argument, if its file has a timeout."""
        file = file or self._file(index)
        timeout = file.read_timeout if is_read else file.write_timeout
        # Nothing can be polled for a place in a Unix listener's queue.
        if not timeout or not self._slept or (self._name == "connect" and file.is_local):
            return None
        return self._poll(index, is_read, self._store_time_left(timeout, self._pointer_size))

    def _wait_to_go_on(self, index: int, is_read: bool, file: OpenFile) -> Wait | None:
        """Return the wait, if any, that comes before the rest of a transfer.

        A signal ends a call that has transferred something. But the rest has not, so with SA_RESTART it would start
        again, and the C library might never act on a cancellation. A poll does not start again after a handler.
        """
        if file.read_timeout if is_read else file.write_timeout:
            return self._wait_for(index, is_read, file)
        if is_read and file.least_read > 1:  # a poll would wait for that many more bytes
            return None
        return self._poll(index, is_read, 0) if may_miss_cancellation(self._process) else None

    def _poll(self, index: int, is_read: bool, timespec: int) -> Wait | None:
        """Return a poll of the descriptor that is an argument, unless the process's limit would make that fail."""
        if re.search(r"Max open files +0 ", read_text(f"{self._process.directory}/limits")):
            return None
        events = select.POLLIN if is_read else select.POLLOUT
        watched = self._store(struct.pack("<IHH", self._descriptor(index).number, events, 0))
        request = CallRequest("ppoll", [watched, 1, timespec, 0, 8])
        return Wait(request, -errno.EINPROGRESS if self._name == "connect" else -errno.EAGAIN)

    def _rest_of_ring_wait(self) -> Remainder | None:
        """Finish an io_uring_enter, which reports what it has submitted however its wait for the results has ended."""
        flags, argument = self._arguments[3:5]
        if not flags & RING_GETEVENTS or (self._result < 0 and self._result != -errno.EINTR):
            return None
        if self._slept is None:
            return Remainder() if self._result < 0 else None
        changes = {1: 0}
        if flags & (RING_EXT_ARG | RING_ABS_TIMER | RING_EXT_ARG_REG) == RING_EXT_ARG:
            data = self._process.read(argument, _RING_ARGUMENT.size).ljust(_RING_ARGUMENT.size, b"\0")
            others, timeout = _RING_ARGUMENT.unpack(data)
            changes[4] = self._store(_RING_ARGUMENT.pack(others, self._shortened_timespec(timeout, 8)))
        request = self._with(changes)
        return Remainder(None if request.arguments == self._arguments else request, max(self._result, 0))

    def _rest_of_events(self) -> Remainder | None:
        """Finish an io_getevents that has fewer events than it waits for."""
        (least, most, events), done = self._arguments[1:4], self._result
        if done >= least or (self._slept is None and self._arguments[4]):  # or its time has run out
            return None
        changes = {1: least - done, 2: most - done, 3: events + done * _IO_EVENT_SIZE}
        return Remainder(self._with(changes | self._shortened_timeout()), done)

    def _rest_of_messages(self) -> Remainder | None:
        """Finish a recvmmsg or a sendmmsg that has done some of its messages."""
        (vector, count), done, is_read = self._arguments[1:3], self._result, self._name in READS
        if done >= min(count, _MOST_BUFFERS) or self._flags & MSG_WAITFORONE:
            return None
        file = self._file()
        if file.kind is not FileKind.MESSAGE_SOCKET:
            return None
        # Some kernels keep recvmmsg's interruption as the socket's error, and the next call would fail with that.
        if is_read and self._descriptor().take_socket_error() not in (0, _ERESTARTSYS, errno.EINTR):
            return None
        has_timeout = (file.read_timeout or self._arguments[4]) if is_read else file.write_timeout
        if has_timeout and self._slept is None:  # its time may have run out
            return None
        request = self._with({1: vector + done * 8 * self._pointer_size, 2: count - done})
        return Remainder(request, done, self._wait_to_go_on(0, is_read, file))

    def _rest_of_copy(self) -> Remainder | None:
        """Finish a copy, whose offsets the kernel has advanced. A copy into a pipe ends anyway once that is full."""
        output, size = (0, 3) if self._name.startswith("sendfile") else (2, 4)
        left = min(self._arguments[size], _LONGEST_TRANSFER) - self._result
        if left <= 0 or (file := self._file(output)).kind in _UNFINISHED_OUTPUTS:
            return None
        changes = {size: left}
        if self._name == "splice":  # once it has copied anything, it does not wait for its pipe to be filled again
            changes[5] = self._arguments[5] | os.SPLICE_F_NONBLOCK
        return Remainder(self._with(changes), self._result, self._wait_to_go_on(output, is_read=False, file=file))

    def _buffers(self) -> list[_Buffer]:
        """Return what the call transfers to or from; nothing if it is not a call that we can finish."""
        name, (address, count) = self._name, self._arguments[1:3]
        if name in ("read", "write", "recv", "recvfrom", "send", "sendto"):
            return [_Buffer(address, count)]
        if name in ("recvmsg", "sendmsg"):
            _, _, address, count, control = read_words(self._process, address, 5)
            if name == "recvmsg" and control:  # the kernel has overwritten the size of that, and more may come for it
                return []
        elif name not in ("readv", "writev") and not (name in ("preadv2", "pwritev2") and not self._arguments[5]):
            return []
        words = read_words(self._process, address, 2 * min(count, _MOST_BUFFERS))
        return list(map(_Buffer, words[::2], words[1::2]))

    def _least_transferred(self, file: OpenFile, size: int) -> int:
        """Return how many of `size` bytes the call transfers if nothing interrupts it."""
        if self._name in WRITES:
            return size if file.kind in (FileKind.PIPE, FileKind.STREAM_SOCKET, FileKind.TERMINAL) else 0
        if file.kind is FileKind.ENDLESS or (file.kind is FileKind.STREAM_SOCKET and self._flags & socket.MSG_WAITALL):
            return size
        return min(size, file.least_read) if file.kind in (FileKind.STREAM_SOCKET, FileKind.TERMINAL) else 0

    def _rest_of_transfer(self) -> Remainder | None:
        """Finish a read or a write that has transferred some of its bytes."""
        buffers, done, is_read = self._buffers(), self._result, self._name in READS
        size = min(sum(buffer.size for buffer in buffers), _LONGEST_TRANSFER)
        if done >= size or self._flags & (socket.MSG_OOB | socket.MSG_ERRQUEUE):
            return None
        file = self._file()
        end = self._least_transferred(file, size)
        if done >= end or (self._slept is None and (file.read_timeout if is_read else file.write_timeout)):
            return None  # it has enough, or its time may have run out
        if self._flags & socket.MSG_PEEK:
            return Remainder()
        rest = _part_of(buffers, done, end)
        vector, number = self._store_words(*(word for buffer in rest for word in buffer)), self._arguments[0]
        if not file.is_socket:
            request = CallRequest("readv" if is_read else "writev", [number, vector, len(rest)])
        else:
            header = self._store_words(0, 0, vector, len(rest), 0, 0, 0)
            # A call that has sent something raises no SIGPIPE, and has made its connection.
            flags = self._flags & ~socket.MSG_FASTOPEN | (socket.MSG_WAITALL if is_read else socket.MSG_NOSIGNAL)
            request = CallRequest("recvmsg" if is_read else "sendmsg", [number, header, flags])
        return Remainder(request, done, self._wait_to_go_on(0, is_read, file))


def _part_of(buffers: Sequence[_Buffer], start: int, end: int) -> list[_Buffer]:
    """Return the buffers that hold the bytes from `start` to `end` of a transfer."""
    part, offset = [], 0
    for address, size in buffers:
        first, last = max(start - offset, 0), min(end - offset, size)
        if first < last:
            part.append(_Buffer(address + first, last - first))
        offset += size
    return part
