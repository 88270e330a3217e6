"""Writes the notes of a recording: all that its reader needs besides the records. recording/source.py reads them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from markpatch.probes.fields import describe_field
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import FRAME, EventType, EventTypes
from markpatch.tracing.events.frame_texts import FrameTable
from markpatch.tracing.events.stacks import RawFrame
from markpatch.tracing.query import Query
from markpatch.tracing.recording.file_format import RecordedBlock, notes_block

# A replay restores the true time of a held-back event only while it applies a condition, so the file stores this one.
# The user's own condition is not stored, as it may quote the very text that was to be left out.
ALWAYS_TRUE = "pid >= 0"


def opening_notes(where: str | None, query: Query) -> RecordedBlock:
    """Return the first block of a recording, which has the condition and the count that its readers are to apply."""
    return notes_block({"where": where, "count": query.count, "stack": query.stack})


class _FramesToNote(FrameTable):
    """Finds the frames that no earlier event has had. It needs no texts."""

    def __init__(self) -> None:
        super().__init__()
        self.new: list[RawFrame] = []

    def _describe(self, event_types: EventTypes, frame: bytes) -> tuple[bool, bytes]:
        self.new.append(FRAME.unpack(frame))
        return False, b""


class NotesEncoder:
    """Notes each event type, traced name, module and frame's line once, as a live trace comes to know of it."""

    def __init__(self, catalog: Catalog, traced_names: Callable[[], Sequence[str]]) -> None:
        self._catalog, self._traced_names = catalog, traced_names
        self._noted_types = self._noted_names = 0
        self._noted_modules: set[int] = set()
        self._frames = _FramesToNote()

    def add_stacks(self, batch: Batch) -> None:
        """Have the next block give the source lines of some events' stacks. Whole line tables would be too large."""
        self._frames.learn(batch)

    def new_blocks(self) -> Iterator[RecordedBlock]:
        """Yield a block with what is new, if anything is. It covers every record that was in a ring before the call."""
        self._catalog.refresh()
        notes: dict[str, Any] = {}
        if event_types := self._catalog.published[self._noted_types :]:
            notes["event_types"] = [_noted(entry, event_type) for entry, event_type in event_types]
            self._noted_types += len(event_types)
        if names := self._traced_names()[self._noted_names :]:
            notes["names"] = sorted(names)
            self._noted_names += len(names)
        if len(self._catalog.stacks.modules) > len(self._noted_modules):
            modules = self._catalog.stacks.modules.copy()  # The monitor's thread may add one meanwhile.
            numbers = modules.keys() - self._noted_modules
            notes["modules"] = [(number, *modules[number]()) for number in numbers]
            self._noted_modules |= numbers
        frames, self._frames.new = sorted(self._frames.new), []
        if lines := [(*frame, *source) for frame in frames if (source := self._catalog.stacks.line_of(frame))]:
            notes["lines"] = lines
        if notes:
            yield notes_block(notes)


def _noted(entry: int, event_type: EventType) -> list[Any]:
    """Return an event type as the notes have it. Kinds go by their names, so the file does not depend on C's enums."""
    fields = [[field.type.kind.name.lower(), field.type.size, *describe_field(field)] for field in event_type.fields]
    return [entry, event_type.kind.name.lower(), event_type.name, event_type.format, fields]
