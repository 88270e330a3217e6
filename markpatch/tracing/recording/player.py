"""Turns a recording's blocks back into events, in order of time. It takes any blocks at all."""

import functools
import struct
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from markpatch.tracing.buffers.catalog import Catalog
from markpatch.tracing.buffers.rings import SPILL
from markpatch.tracing.buffers.shared_file import FORMAT, Entry
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import parse
from markpatch.tracing.events.merger import LEAST_BYTES, ROUND_BYTES
from markpatch.tracing.events.order import Lane, Order
from markpatch.tracing.events.stacks import ModuleNames, StackNames
from markpatch.tracing.recording.file_format import (
    PIECE,
    ROUND,
    BlockKind,
    BrokenRecordingError,
    RecordedBlock,
    notes_in,
)

T = TypeVar("T")


class _RingUser(NamedTuple):
    ring: int
    pid: int
    tid: int


@dataclass(slots=True)
class _Track:
    """One writer's pieces, of which the first is partly read."""

    pieces: deque[bytes] = field(default_factory=deque)
    done: int = 0  # bytes of the first piece's records; between pieces, how far the last record ran on
    is_begun: bool = False
    lane: Lane = field(default_factory=Lane)


class Player:
    """Give it each block in turn."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self.catalog = Catalog(self, StackNames())
        self._tracks: dict[_RingUser, _Track] = defaultdict(_Track)
        self._order = Order(self.catalog)
        self.names: set[str] = set()  # of the events that were being recorded
        self.dropped = 0
        self.has_lost_pieces = False

    def entry(self, index: int) -> Entry | None:
        """For its catalog."""
        return self._entries.get(index)

    def entry_count(self) -> int:
        """The same."""
        return max(self._entries, default=-1) + 1

    def play(self, block: RecordedBlock) -> Iterator[Batch]:
        """The batches that the block completes. Raises BrokenRecordingError."""
        try:
            if block.kind == BlockKind.NOTES:
                self._learn(notes_in(block))
            elif block.kind == BlockKind.PIECE:
                self._tracks[_RingUser(*PIECE.unpack_from(block.contents)[:3])].pieces.append(block.contents)
            elif block.kind == BlockKind.ROUND:
                horizon, self.dropped = ROUND.unpack(block.contents)
        except (struct.error, zlib.error, ValueError, TypeError, AttributeError, RecursionError):
            raise BrokenRecordingError("is damaged") from None
        if block.kind == BlockKind.ROUND:
            yield from self.up_to(horizon)

    def up_to(self, horizon: int) -> Iterator[Batch]:
        """The batches of all that it has up to a time."""
        while True:
            share = max(ROUND_BYTES // (len(self._tracks) or 1), LEAST_BYTES)
            limit = horizon
            for writer, track in self._tracks.items():
                while track.pieces and not track.lane.held:
                    self._read(writer, track, share)
                limit = min(limit, track.lane.latest) if track.pieces else limit
            events = self._order.release((track.lane for track in self._tracks.values()), limit)
            for writer in [writer for writer, it in self._tracks.items() if not it.pieces and not it.lane.held]:
                del self._tracks[writer]
            if not events:
                return
            yield events

    def _read(self, writer: _RingUser, track: _Track, share: int) -> None:
        piece = track.pieces[0]
        *_, starts_before, goes_on = PIECE.unpack_from(piece)
        if not track.is_begun:
            track.done, track.is_begun = track.done if goes_on else 0, True
        at, size, damaged = PIECE.size + track.done, 0, False
        for most in (share, SPILL):  # the second is for one long record
            if not size and not damaged and track.done < starts_before:
                data, before = piece[at : at + most], starts_before - track.done
                track.lane.fill(parsed := parse(data, before, self.catalog, *writer[1:], track.lane.latest))
                size, damaged = parsed.size, parsed.damaged
        track.done += size
        if damaged or not size or track.done >= starts_before:
            self.has_lost_pieces |= damaged
            track.pieces.popleft()
            track.done, track.is_begun = max(track.done - starts_before, 0), False

    def _learn(self, notes: Any) -> None:
        for index, name, text in notes.get("formats", ()):
            self._entries.setdefault(_all_of(int, [index])[0], Entry(FORMAT, *_all_of(str, [name, text])))
        self.names.update(_all_of(str, notes.get("names", ())))
        for number, path, starts, ends, symbols in notes.get("modules", ()):
            columns = _all_of(int, starts), _all_of(int, ends), _all_of(str, symbols)
            if len({len(column) for column in columns}) > 1:
                raise ValueError
            self.catalog.stacks.modules[number] = functools.partial(ModuleNames, _all_of(str, [path])[0], *columns)


def _all_of(kind: type[T], values: Any) -> list[T]:
    """Raises TypeError or ValueError unless they are. Text must be such as a file's bytes give."""
    if not all(type(value) is kind for value in values):
        raise TypeError
    if kind is str:
        "".join(values).encode(errors="surrogateescape")
    return list(values)
