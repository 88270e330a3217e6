"""Writes the notes of a recording: all that its reader needs besides the records. recording/source.py reads them."""

from collections.abc import Callable, Iterator
from typing import Any

from markpatch.probes.fields import describe_field
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FRAME, EventType
from markpatch.tracing.events.stacks import RawFrame
from markpatch.tracing.events.text import EVENT
from markpatch.tracing.query import Query
from markpatch.tracing.recording.file_format import RecordedBlock, notes_block


def opening_notes(where: str | None, query: Query) -> RecordedBlock:
    """Return the first block of a recording, which has the condition and the count that its readers are to apply."""
    return notes_block({"where": where, "count": query.count, "stack": query.stack})


class NotesEncoder:
    """Notes each event type, traced name, module and frame's line once, as a live trace comes to know of it."""

    def __init__(self, catalog: Catalog, traced_names: Callable[[], set[str]]) -> None:
        self._catalog, self._traced_names = catalog, traced_names
        self._noted_types = 0
        self._noted_names: set[str] = set()
        self._noted_modules: set[int] = set()
        self._seen_frames: set[RawFrame] = set()
        self._new_frames: set[RawFrame] = set()

    def add_stacks(self, batch: Batch) -> None:
        """Have the next block give the source lines of some events' stacks. Whole line tables would be too large."""
        frames = {frame for stack in _packed_stacks(batch) for frame in FRAME.iter_unpack(stack)}
        self._new_frames |= frames - self._seen_frames
        self._seen_frames |= frames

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
        frames, self._new_frames = sorted(self._new_frames), set()
        if lines := [(*frame, *source) for frame in frames if (source := self._catalog.stacks.line_of(frame))]:
            notes["lines"] = lines
        if notes:
            yield notes_block(notes)


def _packed_stacks(batch: Batch) -> set[bytes]:
    """Return the distinct stacks of some events."""
    stacks, data, end = set(), batch.data, 0
    for _ in range(len(batch)):
        size, entry, _, _, _ = EVENT.unpack_from(data, end)
        end += size
        if entry & DETAILED:
            at = end - DETAILS.size
            stacks.add(data[at - DETAILS.unpack_from(data, at)[1] * FRAME.size : at])
    return stacks


def _noted(entry: int, event_type: EventType) -> list[Any]:
    """Return an event type as the notes have it. Kinds go by their names, so the file does not depend on C's enums."""
    fields = [[field.type.kind.name.lower(), field.type.size, *describe_field(field)] for field in event_type.fields]
    return [entry, event_type.kind.name.lower(), event_type.name, event_type.format, fields]
