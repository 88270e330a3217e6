"""The base class of a live trace (session.py) and of the replay of a recording (recording/replay.py)."""

import abc
import enum
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Self

from markpatch.layouts.buffers import TRACE_MAX_STRING
from markpatch.layouts.drain import MOST_SPANS_AT_ONCE
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.entry_values import EntryValues
from markpatch.tracing.events.event import Event

if TYPE_CHECKING:
    import subprocess

    from markpatch.tracing.filter.selection import Selection

_FORGOTTEN = f"more than {MOST_SPANS_AT_ONCE} spans were open at once, so --where has left out the ends of the oldest"
_DOUBTED = f"--where has kept events that it could not judge, as a string is cut after {TRACE_MAX_STRING} bytes"


class Backlog(enum.Enum):
    """How many events of a live trace can wait to be taken. More of them outlast a longer burst, but come later."""

    SMALL = enum.auto()  # as many as the default rings hold
    LARGE = enum.auto()  # The first rings are larger.
    SPOOLED = enum.auto()  # Those are also emptied while nobody takes events, into memory and then a temporary file.


class Trace(abc.ABC):
    """Iterates over events in time order. Leaving its `with` block detaches; a command then runs on."""

    def __init__(self, notices: list[str], selection: "Selection | None", count: int | None) -> None:
        self.notices = notices  # These are messages for the user. The list grows as the trace goes on.
        self.process: subprocess.Popen[bytes] | None = None
        self.pids: list[int] = []
        self.has_stacks = False
        self.repeats_entry_values = False  # Set this before reading, for a return to have its entry's named values too.
        self.clamps_times = False  # Set this before reading, for an event with a time in the future to come now.
        self.keeps_gaps = False  # Set this before reading `packed_batches`, if their events are to be paired.
        # Otherwise a span's first event may come late, just before its last.
        self.is_in_order = selection is None or not selection.may_hold_back
        self._selection, self._count, self._stopping = selection, count, False
        self._packed = self._chosen_batches()
        self._batches = self._checked_batches()
        self._events = chain.from_iterable(self._batches)

    @abc.abstractmethod
    def _all_batches(self) -> Iterator[Batch]:
        """Yield all the events, before --where and --count are applied."""

    @abc.abstractmethod
    def _end_early(self) -> None:
        """Stop recording, because no more events are wanted."""

    @abc.abstractmethod
    def close(self) -> None:
        """End the trace. It may be called again."""

    @abc.abstractmethod
    def recorded_names(self) -> Sequence[str]:
        """Return the names that its events can have, as far as they are known yet. New ones are added at the end."""

    @property
    @abc.abstractmethod
    def ended_ns(self) -> int:
        """Once all its events have been read, the time up to which they were recorded."""

    def check_refusals(self) -> None:  # noqa: B027
        """Raise RefusedError if a probe that must work could not be patched, in a file that came after the start."""

    @property
    def markers(self) -> set[str]:
        """The names that have matched so far."""
        return set(self.recorded_names())

    @property
    @abc.abstractmethod
    def dropped(self) -> int:
        """How many hits could not be recorded."""

    @property
    def pid(self) -> int:
        """The process id of the command, or the first one that was given."""
        return self.pids[0] if self.pids else 0

    @property
    def status(self) -> int | None:
        """The command's exit status, or minus its signal. None while it runs, or if there is no command."""
        return self.process.poll() if self.process else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def batches(self) -> Iterator[Sequence[Event]]:
        """Iterate over the events in batches, as they become ready. Empty batches come while there are none."""
        return self._batches

    def packed_batches(self) -> Iterator[Batch]:
        """Iterate over the batches before an object is made for each event. This is for markpatch's own verbs."""
        return self._packed

    def stop(self) -> None:
        """End the iteration after what is recorded by then. A signal handler or another thread may call this."""
        self._stopping = True

    def _notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)

    def _checked_batches(self) -> Iterator[Sequence[Event]]:
        """Yield all the events that there are, and only then raise for those that could not be had."""
        yield from map(Batch.events, self._packed)
        self.check_refusals()

    def _chosen_batches(self) -> Iterator[Batch]:
        """Yield the events that pass --where, until there are as many as --count asks for."""
        left, entry_values = self._count, EntryValues(self.recorded_names)
        for events in self._selected_batches(self._selection) if self._selection else self._all_batches():
            if self.repeats_entry_values:
                events = entry_values.added_to(events)
            if left is not None and events:
                events, _, gap_count = events.sifted(most=max(left, 0))
                left -= len(events) - gap_count
            yield events if self.keeps_gaps else events.without_gaps()
            if left is not None and left <= 0:
                self._end_early()
                return

    def _selected_batches(self, selection: "Selection") -> Iterator[Batch]:
        """Yield the events that pass --where, and last the beginnings of the spans that pass without having ended."""
        events = None
        for events in self._all_batches():
            kept = selection.keep(events) if events else events
            if selection.forgotten:
                self._notice(_FORGOTTEN)
            if selection.has_doubted:
                self._notice(_DOUBTED)
            yield kept
        if events is not None and (unfinished := selection.unfinished(events.event_types, self.ended_ns)):
            self._notice(f"spans that pass --where and were unfinished at the end of the trace: {len(unfinished)}")
            yield unfinished
