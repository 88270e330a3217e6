"""The catalog of a trace: the event type behind each entry number, and the probes that could not be recorded."""

from typing import Protocol

from markpatch.tracing.buffers.catalog_entries import DAMAGED, CatalogEntry
from markpatch.tracing.events.event import StackFrame
from markpatch.tracing.events.event_types import EventType, EventTypes, TracedNames
from markpatch.tracing.events.stacks import StackNames

_MOST_TEXT = 8 << 20  # Undamaged entries never add up to this many characters, so reading stops there.


class Entries(Protocol):
    """Where a catalog reads its entries: the trace buffers, or a recording."""

    def entry(self, index: int) -> CatalogEntry | None:
        """Return the entry with this index, or None if it is not there yet."""

    def entry_count(self) -> int:
        """Return one more than the highest index."""


class Catalog(EventTypes):
    """The tool's copy of the catalog. It reads each entry once: when a record first refers to it, or on `refresh`."""

    def __init__(self, entries: Entries, stacks: StackNames) -> None:
        super().__init__()
        self._entries, self.stacks = entries, stacks
        self._read: dict[int, EventType | None] = {}  # None for an entry that can have no records
        self._refreshed_count = 0  # `refresh` has read the entries before this one, but for those in `_unpublished`.
        self._unpublished: list[int] = []
        self._text_size = 0
        self.published: list[tuple[int, EventType]] = []  # each with its entry number, in the order of reading
        self.names = TracedNames()
        self.problems: list[str] = []

    def look_up(self, entry: int) -> EventType | None:
        if entry not in self._read:
            self._read_entry(entry)
        return self._read.get(entry)

    def stack(self, frames: bytes) -> tuple[StackFrame, ...]:
        return self.stacks.stack(frames)

    def refresh(self) -> None:
        """Read the entries that have not been read yet, such as those of probes with no records."""
        count = self._entries.entry_count()
        unread = [*self._unpublished, *range(self._refreshed_count, count)]
        for index in unread:
            self.look_up(index)
        self._unpublished = [index for index in unread if index not in self._read]
        self._refreshed_count = max(self._refreshed_count, count)

    def _read_entry(self, index: int) -> None:
        if self._text_size > _MOST_TEXT or (entry := self._entries.entry(index)) is None:
            return
        self._read[index] = entry.event_type
        if entry is DAMAGED:  # finding that out may have taken megabytes of reading
            self._text_size += _MOST_TEXT // 16
            return
        self.names.add_new([entry.name])
        self._text_size += entry.text_size
        if entry.event_type:
            self.published.append((index, entry.event_type))
        if entry.problem:
            self.problems.append(entry.problem)
