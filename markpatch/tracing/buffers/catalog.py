"""What the recorders have published: the shape of each kind of record, and what they could not attach to."""

from typing import Protocol

from markpatch.tracing.buffers.shared_file import DAMAGED, FORMAT, Entry
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import EventType, EventTypes, shape_of
from markpatch.tracing.events.formats import refusal
from markpatch.tracing.events.stacks import StackNames

_MOST_TEXT = 8 << 20  # more than honest entries can add up to


class Entries(Protocol):
    """The trace buffers, or a recording."""

    def entry(self, index: int) -> Entry | None:
        """None if it is not there yet."""

    def entry_count(self) -> int:
        """One more than the highest index."""


class Catalog(EventTypes):
    """Each entry is read once."""

    def __init__(self, entries: Entries, stacks: StackNames) -> None:
        super().__init__()
        self._entries, self.stacks = entries, stacks
        self.formats: list[tuple[int, str, str]] = []  # the number, the name and the text of each that has a shape
        self._read: dict[int, Entry | None] = {}  # None for one that can have no records
        self._text = 0
        self.names: set[str] = set()
        self.problems: list[str] = []

    def look_up(self, entry: int) -> EventType | None:
        if entry not in self._read:
            self._read_entry(entry)
        found = self._read.get(entry)
        return shape_of(found.marker, found.text) if found else None

    def stack(self, frames: bytes) -> tuple[StackFrame, ...]:
        return self.stacks.stack(frames)

    def refresh(self) -> None:
        """Read the entries that no record has led to."""
        if len(self._read) < (count := self._entries.entry_count()):
            for index in range(count):
                if index not in self._read:
                    self._read_entry(index)

    def _read_entry(self, index: int) -> None:
        if self._text > _MOST_TEXT or (entry := self._entries.entry(index)) is None:
            return
        kind, marker, text = entry
        if kind == DAMAGED:  # finding that out may have taken megabytes of reading
            self._text += _MOST_TEXT // 16
            self._read[index] = None
            return
        self._text += len(marker) + len(text)
        self.names.add(marker)
        if kind == FORMAT:
            problem = refusal(marker, text)
        else:
            problem = f"cannot switch on '{marker}': {text}; where code cannot be written, use MARK_SLOTS"
        if problem:
            self.problems.append(problem)
        else:
            self.formats.append((index, marker, text))
        self._read[index] = None if problem else entry
