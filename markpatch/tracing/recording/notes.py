"""Writes the notes of a recording: all that its reader needs besides the records. recording/source.py reads them."""

from collections.abc import Callable, Iterator
from typing import Any

from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.query import Query
from markpatch.tracing.recording.file_format import RecordedBlock, notes_block


def opening_notes(where: str | None, query: Query) -> RecordedBlock:
    """Return the first block of a recording, which has the condition and the count that its readers are to apply."""
    return notes_block({"where": where, "count": query.count, "stack": query.stack})


class NotesEncoder:
    """Notes each event type, traced name and module once, as a live trace comes to know of it."""

    def __init__(self, catalog: Catalog, traced_names: Callable[[], set[str]]) -> None:
        self._catalog, self._traced_names = catalog, traced_names
        self._noted_formats = 0
        self._noted_names: set[str] = set()
        self._noted_modules: set[int] = set()

    def new_blocks(self) -> Iterator[RecordedBlock]:
        """Yield a block with what is new, if anything is. It covers every record that was in a ring before the call."""
        self._catalog.refresh()
        notes: dict[str, Any] = {}
        if formats := self._catalog.formats[self._noted_formats :]:
            notes["formats"] = formats
            self._noted_formats += len(formats)
        if len(names := self._traced_names()) != len(self._noted_names):
            notes["names"] = sorted(names - self._noted_names)
            self._noted_names.update(notes["names"])
        modules = self._catalog.stacks.modules.copy()  # The monitor's thread may add one meanwhile.
        if numbers := modules.keys() - self._noted_modules:
            notes["modules"] = [(number, *modules[number]()) for number in numbers]
            self._noted_modules |= numbers
        if notes:
            yield notes_block(notes)
