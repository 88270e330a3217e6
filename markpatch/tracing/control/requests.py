"""The tool's side of c_src/tracing_agent/requests.c: threads that wait for us, and our signs of life."""

import contextlib
import ctypes
import threading
from typing import NamedTuple

from markpatch.arch import architecture_of_host
from markpatch.errors import MarkpatchError
from markpatch.kernel import system_call
from markpatch.tracing.buffers.shared_file import TOOL_LIFE, Buffers

LIBRARIES, EXEC, RING_FILE, MAPPINGS = 1, 2, 3, 4
KINDS = 256  # a request for a ring file adds its descriptor's number times this
MOST_REQUESTS = 128

# These count 32-bit words: in the header, then in a request.
_PULSE, _MISSED, _POSTED, _REQUESTS = 38, 40, 42, 64
_ANSWERED, _REQUEST_WORDS = 4, 5
_WAIT, _WAKE = 0, 1
_BEAT = 0.1  # seconds


class Waiter(NamedTuple):
    """A struct trace_request. The process may have written anything."""

    ticket: int
    kind: int
    tid: int
    pid_space: int


class Requests:
    """While this is open, a thread of ours keeps the pulse. However that ends, the kernel marks the buffers."""

    def __init__(self, buffers: Buffers) -> None:
        host = architecture_of_host()
        if host is None:
            raise MarkpatchError("tracing does not work on this kind of machine")
        self._buffers, self._words, self._calls = buffers, buffers.words, host.threads.calls
        self._words[_PULSE] = 1
        self._closing, started = threading.Event(), threading.Event()
        # A struct robust_list_head, and its one entry. The kernel reads them after the thread's last instruction.
        self._robust_list = (ctypes.c_size_t * 4)()
        self._heart = threading.Thread(target=self._beat, args=[started], name="markpatch-pulse", daemon=True)
        self._heart.start()
        started.wait()

    def _beat(self, started: threading.Event) -> None:
        head, word = ctypes.addressof(self._robust_list), ctypes.sizeof(ctypes.c_size_t)
        entry = head + 3 * word
        self._robust_list[:] = [entry, self._buffers.address + 4 * TOOL_LIFE - entry, 0, head]
        self._words[TOOL_LIFE] = threading.get_native_id()
        with contextlib.suppress(OSError):
            system_call(self._calls.set_robust_list, head, 3 * word)
        started.set()
        while not self._closing.wait(_BEAT):
            self._words[_PULSE] = self._words[_PULSE] % 2**31 + 1
        self._robust_list[0] = head  # the buffers may be unmapped before the thread has quite gone

    def close(self) -> None:
        """Call this before closing the buffers."""
        self._closing.set()
        self._heart.join()

    @property
    def missed(self) -> int:
        """How many threads have given up waiting."""
        return self._words[_MISSED]

    def waiting(self, timeout: float) -> list[Waiter]:
        """Those that have no answer yet, oldest first. If there are none, this sleeps until one comes."""
        posted = self._words[_POSTED]
        if not self._unanswered():
            seconds, fraction = divmod(timeout, 1)
            nap = (ctypes.c_long * 2)(int(seconds), int(fraction * 1e9))
            self._futex(_POSTED, _WAIT, posted, ctypes.addressof(nap))
        return sorted(self._unanswered())

    def wake(self) -> None:
        """End the sleep in `waiting`."""
        self._words[_POSTED] ^= 1 << 31
        self._futex(_POSTED, _WAKE, 1)

    def answer(self, waiter: Waiter) -> None:
        """Let it go on."""
        at = _REQUESTS + waiter.ticket % MOST_REQUESTS * _REQUEST_WORDS + _ANSWERED
        self._words[at] = waiter.ticket
        self._futex(at, _WAKE, MOST_REQUESTS)

    def _unanswered(self) -> list[Waiter]:
        words = self._words[_REQUESTS : _REQUESTS + MOST_REQUESTS * _REQUEST_WORDS]
        pairs = enumerate(zip(words[::_REQUEST_WORDS], words[_ANSWERED::_REQUEST_WORDS], strict=True))
        places = [
            place for place, (ticket, answered) in pairs if answered != ticket and ticket % MOST_REQUESTS == place
        ]
        return [
            Waiter(*self._buffers.words_at(_REQUESTS + place * _REQUEST_WORDS, len(Waiter._fields))) for place in places
        ]

    def _futex(self, word: int, operation: int, value: int, timeout: int = 0) -> None:
        with contextlib.suppress(OSError):  # the word has changed, or the time is up
            system_call(self._calls.futex, self._buffers.address + 4 * word, operation, value, timeout)
