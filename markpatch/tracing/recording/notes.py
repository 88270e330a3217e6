"""Writes the notes of a recording: all that its reader needs besides the records. recording/source.py reads them."""

from collections.abc import Callable, Iterator
from typing import Any

from markpatch.probes.fields import describe_field
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.events.event_types import EventType
from markpatch.tracing.query import Query
from markpatch.tracing.recording.file_format import RecordedBlock, notes_block


def opening_notes(where: str | None, query: Query) -> RecordedBlock:
    """Return the first block of a recording, which has the condition and the count that its readers are to apply."""
    return notes_block({"where": where, "count": query.count, "stack": query.stack})


class NotesEncoder:
    """Notes each event type, traced name and module once, as a live trace comes to know of it."""

    def __init__(self, catalog: Catalog, traced_names: Callable[[], set[str]]) -> None:
        self._catalog, self._traced_names = catalog, traced_names
        self._noted_types = 0
        self._noted_names: set[str] = set()
        self._noted_modules: set[int] = set()

    def new_blocks(self) -> Iterator[RecordedBlock]:
        """Yield a block with what is new, if anything is. It covers every record that was in a ring before the call."""
        self._catalog.refresh()
        notes: dict[str, Any] = {}
        if event_types := self._catalog.published[self._noted_types :]:
            notes["event_types"] = [_noted(entry, event_type) for entry, event_type in event_types]
            self._noted_types += len(event_types)
        if len(names := self._traced_names()) != len(self._noted_names):
            notes["names"] = sorted(names - self._noted_names)
            self._noted_names.update(notes["names"])
        modules = self._catalog.stacks.modules.copy()  # The monitor's thread may add one meanwhile.
        if numbers := modules.keys() - self._noted_modules:
            notes["modules"] = [(number, *modules[number]()) for number in numbers]
            self._noted_modules |= numbers
        if notes:
            yield notes_block(notes)


def _noted(entry: int, event_type: EventType) -> list[Any]:
    """Return an event type as the notes have it. Kinds go by their names, so the file does not depend on C's enums."""
    fields = [[field.type.kind.name.lower(), field.type.size, *describe_field(field)] for field in event_type.fields]
    return [entry, event_type.kind.name.lower(), event_type.name, event_type.format, fields]
