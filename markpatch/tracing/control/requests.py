"""The queue of threads that wait for markpatch at a lifecycle hook. c_src/tracing_agent/requests.c fills it."""

import contextlib
import ctypes
import os
import threading

from markpatch.arch import architecture_of_host
from markpatch.errors import MarkpatchError
from markpatch.kernel import system_call
from markpatch.layouts.buffers import TRACE_MAX_REQUESTS, TraceRequestStruct, TraceSharedStruct
from markpatch.native.drain import drain
from markpatch.tracing.buffers.shared_file import Buffers

_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_PULSE_MILLISECONDS = 100


class _RobustList(ctypes.Structure):
    """The kernel's struct robust_list_head, followed by the one entry of its list."""

    _fields_ = (
        ("first", ctypes.c_size_t),
        ("futex_offset", ctypes.c_size_t),
        ("pending", ctypes.c_size_t),
        ("entry", ctypes.c_size_t),
    )


class RequestQueue:
    """Gives the requests of traced threads, and lets those threads go on.

    So that none waits for ever, a thread of ours changes the shared `pulse` while markpatch runs. It also holds the
    robust futex `tool_life`, which the kernel marks when markpatch dies.
    """

    def __init__(self, buffers: Buffers) -> None:
        host = architecture_of_host()
        if host is None:
            raise MarkpatchError("tracing does not work on this kind of machine")
        self._calls = host.threads.calls
        self._buffers = buffers
        self._shared = TraceSharedStruct.from_address(buffers.address)
        self._shared.pulse = 1
        self._robust_list = _RobustList()  # The kernel reads this after the thread's last instruction.
        self._drain = drain()
        self._closing = os.eventfd(0)
        started = threading.Event()
        self._thread = threading.Thread(target=self._keep_pulse, args=[started], name="markpatch-pulse", daemon=True)
        self._thread.start()
        started.wait()

    def close(self) -> None:
        """Stop the pulse. Call this before the buffers are closed, and use the queue no more."""
        os.eventfd_write(self._closing, 1)
        self._thread.join()
        os.close(self._closing)

    @property
    def missed(self) -> int:
        """How many threads have given up waiting."""
        return self._shared.missed

    def waiting(self, timeout: float) -> list[TraceRequestStruct]:
        """Return copies of the unanswered requests, oldest first. If there are none, sleep until one comes.

        A traced process may have written anything into them.
        """
        posted = self._shared.posted
        if not self._unanswered():
            seconds, fraction = divmod(timeout, 1)
            timespec = (ctypes.c_long * 2)(int(seconds), int(fraction * 1e9))
            self._futex(TraceSharedStruct.posted.offset, _FUTEX_WAIT, posted, ctypes.addressof(timespec))
        return sorted(self._unanswered(), key=lambda request: request.ticket)

    def wake(self) -> None:
        """End the sleep in `waiting`."""
        self._shared.posted ^= 1 << 31
        self._futex(TraceSharedStruct.posted.offset, _FUTEX_WAKE, 1)

    def answer(self, request: TraceRequestStruct) -> None:
        """Let the thread that made a request go on."""
        place = request.ticket % TRACE_MAX_REQUESTS
        self._shared.requests[place].answered = request.ticket
        self._futex(_offset_of(place) + TraceRequestStruct.answered.offset, _FUTEX_WAKE, TRACE_MAX_REQUESTS)

    def _unanswered(self) -> list[TraceRequestStruct]:
        requests = []
        for place, request in enumerate(self._shared.requests):
            ticket = request.ticket
            if request.answered != ticket and ticket % TRACE_MAX_REQUESTS == place:
                # Copying through a system call orders the loads of the other fields after that of the ticket.
                data = os.pread(self._buffers.descriptor, ctypes.sizeof(TraceRequestStruct), _offset_of(place))
                requests.append(TraceRequestStruct.from_buffer_copy(data))
        return requests

    def _keep_pulse(self, started: threading.Event) -> None:
        """Register `tool_life` as this thread's robust futex, and then change `pulse` until the queue is closed."""
        robust_list = self._robust_list
        head = ctypes.addressof(robust_list)
        robust_list.first = head + _RobustList.entry.offset
        robust_list.futex_offset = self._buffers.address + TraceSharedStruct.tool_life.offset - robust_list.first
        robust_list.entry = head
        self._shared.tool_life = threading.get_native_id()
        with contextlib.suppress(OSError):
            system_call(self._calls.set_robust_list, head, _RobustList.entry.offset)
        started.set()
        pulse = self._buffers.address + TraceSharedStruct.pulse.offset
        self._drain.drain_keep_pulse(pulse, self._closing, _PULSE_MILLISECONDS)
        robust_list.first = head  # This empties the list, as the buffers may be unmapped before the thread has gone.

    def _futex(self, offset: int, operation: int, value: int, timeout: int = 0) -> None:
        with contextlib.suppress(OSError):  # The value has changed, or the time is up.
            system_call(self._calls.futex, self._buffers.address + offset, operation, value, timeout)


def _offset_of(place: int) -> int:
    """Return where a place of the queue is in the shared file."""
    return TraceSharedStruct.requests.offset + place * ctypes.sizeof(TraceRequestStruct)
