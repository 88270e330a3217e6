"""Reads a recording as if it were a live trace, for `trace -i` and `stat -i`."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence

from markpatch.dwarf.line_names import source_line
from markpatch.errors import BadFileError, MarkpatchError, NoSuchMarkerError
from markpatch.globs import matcher
from markpatch.layouts.buffers import TRACE_MAX_ENTRIES
from markpatch.markers.selection import near_names
from markpatch.probes.probe import ENTRY, RETURN
from markpatch.tracing.events.batches import Batch
from markpatch.tracing.events.event_types import FOR_EVER, GAP
from markpatch.tracing.events.fields import no_such_field
from markpatch.tracing.events.reader import EventReader
from markpatch.tracing.function_selector import FunctionSelector
from markpatch.tracing.query import Query
from markpatch.tracing.recording.file_format import (
    BrokenRecordingError,
    RecordedBlock,
    check_header,
    notes_in,
    read_blocks,
)
from markpatch.tracing.recording.source import RecordingSource
from markpatch.tracing.trace import Trace


class _WholeRecording(Trace):
    """The events of a recording, under the condition and the count that `record` was given."""

    def __init__(self, name: str, version: int, blocks: Iterator[RecordedBlock]) -> None:
        """Read the opening notes. Raises BadFileError."""
        self._name, self._source = name, RecordingSource(version, blocks)
        try:
            notes = notes_in(next(blocks))
            query = Query.of(
                (), (), notes["where"], notes["stack"] is True, notes["count"] and int(notes["count"]), None
            )
        except BrokenRecordingError as why:
            raise BadFileError(f"{name}: {why} before its first event") from None
        except (
            StopIteration,
            MarkpatchError,
            zlib.error,
            ValueError,
            TypeError,
            KeyError,
            OverflowError,
            RecursionError,
        ):
            raise BadFileError(f"{name}: is damaged before its first event") from None
        super().__init__([], query.selection(self.recorded_names), query.count)
        self.has_stacks, self.keeps_gaps = query.stack, True
        self.is_in_order = query.condition is None  # The condition that `record` was given is not known.

    def recorded_names(self) -> Sequence[str]:
        return self._source.traced_names

    def field_names(self) -> set[str]:
        """Return the names of the values that its events have had so far."""
        event_types = self._source.catalog.by_entry.values()
        return {event_type.fields[index].name for event_type in event_types for index in event_type.named}

    @property
    def dropped(self) -> int:
        return self._source.dropped

    @property
    def ended_ns(self) -> int:
        return self._source.ended_ns

    def close(self) -> None:
        pass

    def _end_early(self) -> None:
        pass

    def _all_batches(self) -> Iterator[Batch]:
        reader = EventReader(self._source.catalog)
        for round in self._source.rounds():
            if why := self._source.why_broken:
                self._notice(f"{self._name}: {why}; these are the events before that")
            yield from reader.read(round)
        if reader.has_found_damage:
            self._notice(f"{self._name}: some of its events are damaged; they are lost, and not counted")


class Replay(Trace):
    """The events of a recording that a query asks for. With no patterns and no functions, that is all of them."""

    def __init__(self, path: str, query: Query) -> None:
        """Open a recording; `-` is standard input. Raises BadFileError."""
        has_formats = any(selector.format is not None for selector in query.selectors)
        if has_formats or any(selector.word != selector.pattern for selector in query.functions):
            raise MarkpatchError("a recording's formats and modules were chosen as it was made; give patterns alone")
        super().__init__([], query.selection(self.recorded_names), query.count)
        self._path, self._query = path, query
        with contextlib.ExitStack() as undo:
            try:
                file = sys.stdin.buffer if path == "-" else undo.enter_context(open(path, "rb"))
                version = check_header(path, file)
                self._whole = _WholeRecording(path, version, read_blocks(file))
            except OSError as error:
                raise BadFileError(f"{path}: cannot be read: {error.strerror}") from error
            if query.stack and not self._whole.has_stacks:
                raise BadFileError(f"{path}: has no stacks; record with --stack")
            self._closing = undo.pop_all()
        self.notices, self.has_stacks = self._whole.notices, self._whole.has_stacks
        self._is_wanted = functools.cache(self._matches)
        self._names: list[str] = []
        self._names_counted = 0  # how many of the recording's names have been matched against the query
        self._deadline = FOR_EVER
        self.is_in_order &= self._whole.is_in_order

    def recorded_names(self) -> Sequence[str]:
        new = self._whole.recorded_names()[self._names_counted :]
        self._names += filter(self._is_wanted, new)
        self._names_counted += len(new)
        return self._names

    @property
    def dropped(self) -> int:
        return self._whole.dropped

    @property
    def ended_ns(self) -> int:
        return min(self._whole.ended_ns, self._deadline)

    def close(self) -> None:
        self.stop()
        self._closing.close()

    def _end_early(self) -> None:
        pass

    def _tests(self) -> dict[str, Callable[[str], bool]]:
        """Return a test of event names for each pattern and function of the query, keyed as messages name it."""
        tests = {selector.pattern: matcher(selector.pattern) for selector in self._query.selectors}
        return tests | {
            f"-f {selector.word}": functools.partial(_is_event_of, selector) for selector in self._query.functions
        }

    def _matches(self, name: str) -> bool:
        tests = self._tests().values()
        return not tests or any(test(name) for test in tests)

    def _read_batches(self) -> Iterator[Batch]:
        try:
            yield from self._whole.packed_batches()
        except OSError as error:
            raise BadFileError(f"{self._path}: cannot be read: {error.strerror}") from error

    def _all_batches(self) -> Iterator[Batch]:
        """Yield the events whose names match, until --duration has passed since the first event."""
        unwanted = bytearray(TRACE_MAX_ENTRIES)  # a flag for each catalog entry
        judged = 0  # how many event types have had their flag set
        for batch in self._read_batches():
            if self._query.duration and batch and self._deadline == FOR_EVER:
                self._deadline = min(batch.first_time + int(min(self._query.duration * 1e9, FOR_EVER)), FOR_EVER)
            for entry, event_type in batch.event_types.learned_since(judged):
                unwanted[entry] = entry != GAP and not self._is_wanted(event_type.name)
                judged += 1
            if self._query.duration or self._tests():
                batch, is_late, _ = batch.sifted(bytes(unwanted), self._deadline)
                self._stopping |= is_late
            yield batch
            if self._stopping:
                return
        self._check_matched()
        self._check_has_values()

    def _check_has_values(self) -> None:
        """Raise MarkpatchError if --where or --by names a value that no recorded event has."""
        if not self._query.request.values:
            return
        from markpatch.probes.values.syntax import spelling_of

        names = self._whole.field_names()
        for value in self._query.request.values:
            if spelling_of(value) not in names:
                raise MarkpatchError(", ".join([f"{self._path}: {no_such_field(value)}", *sorted(names)]))

    def _check_matched(self) -> None:
        """Report patterns that matched nothing. Only the end shows that, as a late library may bring a name."""
        recorded, tests = set(self._whole.recorded_names()), self._tests()
        unmatched = [word for word, test in tests.items() if not any(map(test, recorded))]
        complaints = [
            f"{self._path}: nothing that it recorded matches '{word}'{near_names(word.removeprefix('-f '), recorded)}"
            for word in unmatched
        ]
        if unmatched and len(unmatched) == len(tests):
            raise NoSuchMarkerError(*self.notices, *complaints)
        self.notices += complaints


def _is_event_of(selector: FunctionSelector, name: str) -> bool:
    if source_line(selector.pattern):
        return name == selector.pattern
    return name.endswith((ENTRY, RETURN)) and selector.takes_name(name.rpartition(":")[0])
