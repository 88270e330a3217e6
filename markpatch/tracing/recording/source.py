"""A recording, as a source of rounds. Its blocks may hold any bytes at all."""

import functools
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from markpatch.probes.fields import Field, FieldType, TypeKind, described_field
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.catalog_entries import CatalogEntry
from markpatch.tracing.events.event_types import FOR_EVER, EventType, TracedNames
from markpatch.tracing.events.rounds import NewRecords, Piece, Round
from markpatch.tracing.events.stacks import ModuleNames, StackNames
from markpatch.tracing.recording import version1
from markpatch.tracing.recording.file_format import (
    ROUND,
    BlockKind,
    BrokenRecordingError,
    RecordedBlock,
    notes_in,
    piece_in,
    producer_of,
    unpacked,
)

T = TypeVar("T")


class RecordingSource:
    """Groups the pieces of a recording into rounds, and fills a catalog from its notes."""

    def __init__(self, version: int, blocks: Iterable[RecordedBlock]) -> None:
        """`blocks` are those that follow the opening notes."""
        self._version, self._blocks = version, blocks
        self._entries: dict[int, CatalogEntry] = {}
        self.catalog = Catalog(self, StackNames())
        self.traced_names = TracedNames()
        self.dropped = 0  # how many hits the trace had dropped by the latest round
        self.ended_ns = 0  # the latest time up to which a round has had all events
        self.why_broken: str | None = None  # why the rest of the file cannot be read, as in "is truncated"

    def rounds(self) -> Iterator[Round]:
        """Yield each round. The last has all that is left, and no horizon, even if the file is broken."""
        records: list[NewRecords] = []
        try:
            for block in self._blocks:
                if (horizon_ns := self._take_block(block, records)) is not None:
                    self.ended_ns = max(self.ended_ns, horizon_ns if horizon_ns != FOR_EVER else 0)
                    yield Round(records, horizon_ns)
                    records = []
        except BrokenRecordingError as why:
            self.why_broken = str(why)
        yield Round(records, FOR_EVER)

    def entry(self, index: int) -> CatalogEntry | None:
        """Return the catalog entry with this index, or None if the notes so far have none."""
        return self._entries.get(index)

    def entry_count(self) -> int:
        """Return one more than the highest catalog index seen so far."""
        return max(self._entries, default=-1) + 1

    def _take_block(self, block: RecordedBlock, records: list[NewRecords]) -> int | None:
        """Add a piece to `records`, or learn some notes. Return the horizon if the block ends a round."""
        horizon_ns = None
        try:
            if block.kind == BlockKind.NOTES:
                self._learn(notes_in(block))
            elif block.is_piece:
                records.append(NewRecords(producer_of(block), _when_needed(block)))
            elif block.kind == BlockKind.ROUND:
                horizon_ns, self.dropped = ROUND.unpack(block.contents)
        except (struct.error, zlib.error, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise BrokenRecordingError("is damaged") from None
        return horizon_ns

    def _learn(self, notes: Any) -> None:
        """Take in the event types, names, modules and source lines of a block of notes."""
        for index, event_type in self._event_types_in(notes):
            self._entries.setdefault(_all_of(int, [index])[0], CatalogEntry.of(event_type))
        self.traced_names.add_new(_all_of(str, notes.get("names", ())))
        for number, path, starts, ends, symbols in notes.get("modules", ()):
            columns = _all_of(int, starts), _all_of(int, ends), _all_of(str, symbols)
            if len({len(column) for column in columns}) > 1:
                raise ValueError
            self.catalog.stacks.modules[number] = functools.partial(ModuleNames, _all_of(str, [path])[0], *columns)
        for number, address, file, line in notes.get("lines", ()):
            number, address, line = _all_of(int, [number, address, line])
            self.catalog.stacks.lines[number, address] = _all_of(str, [file])[0], line

    def _event_types_in(self, notes: Any) -> Iterator[tuple[Any, EventType]]:
        """Yield each event type of some notes, with what they give as its entry number."""
        if self._version == 1:
            for index, name, format in notes.get("formats", ()):
                yield index, version1.event_type_of(*_all_of(str, [name, format]))
            return
        for index, kind, name, format, noted_fields in notes.get("event_types", ()):
            name, format = _all_of(str, [name, format])
            fields = [_field(*noted) for noted in noted_fields]
            yield index, EventType.of(ProbeKind[kind.upper()], name, format, fields)


def _when_needed(block: RecordedBlock) -> Iterator[Piece]:
    """Yield the piece in a block. It is unpacked only then, since a round may hold all that the rings did."""
    yield piece_in(unpacked(block))


def _field(kind: Any, size: Any, *described: Any) -> Field:
    return described_field(FieldType(TypeKind[kind.upper()], _all_of(int, [size])[0]), described)


def _all_of(kind: type[T], values: Any) -> list[T]:
    """Return the values as a list. Raise TypeError for another type, or ValueError for text that cannot be encoded."""
    if not all(type(value) is kind for value in values):
        raise TypeError
    if kind is str:
        "".join(values).encode(errors="surrogateescape")
    return list(values)
