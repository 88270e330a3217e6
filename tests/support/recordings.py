"""Writes recordings of made-up events, in the shapes and sizes that a test chooses."""

from markpatch.probes.fields import FRAME as FRAME_NAME
from markpatch.probes.fields import Field, FieldType, TypeKind
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.events.event_types import DETAILED, DETAILS, FRAME, HEADER, EventType
from markpatch.tracing.events.rounds import LARGEST_PIECE, Piece, Producer
from markpatch.tracing.events.text import _word
from markpatch.tracing.recording import file_format
from markpatch.tracing.recording.notes import _noted

LONG = FieldType(TypeKind.SIGNED, 8)


class MadeUpRecording:
    """A file that is written in a `with` block. Each event is a nanosecond later than the one before it."""

    def __init__(self, path, has_stacks=False):
        self.path, self._has_stacks = path, has_stacks
        self._type_count, self._time_ns, self._records = 0, 0, {}

    def __enter__(self):
        self._file = open(self.path, "wb")
        file_format.write_header(self._file)
        self.note(where=None, count=None, stack=self._has_stacks)
        return self

    def __exit__(self, *_):
        self.end_round()
        file_format.write_block(self._file, file_format.RecordedBlock(file_format.BlockKind.END, b""))
        self._file.close()

    def note(self, **notes):
        file_format.write_block(self._file, file_format.notes_block(notes))

    def add_type(self, event_type):
        """Return the entry number of a new type."""
        self.note(event_types=[_noted(self._type_count, event_type)], names=[event_type.name])
        self._type_count += 1
        return self._type_count - 1

    def marker(self, name, format=""):
        return self.add_type(EventType.of_marker(name, format))

    def function(self, name, *fields):
        """Return the entries of a function's entry and return. The last value of each is the call's frame."""
        frame = Field(FRAME_NAME, FieldType(TypeKind.POINTER, 8), is_argument=False)
        entry = EventType.of(ProbeKind.FUNCTION_ENTRY, f"{name}:entry", "", [*fields, frame])
        end = EventType.of(ProbeKind.FUNCTION_RETURN, f"{name}:return", "%ld", [Field("ret", LONG), frame])
        return self.add_type(entry), self.add_type(end)

    def hit(self, entry, *values, pid=1, tid=None, frames=()):
        """Add an event. A frame is a module's number and an address."""
        body = b"".join(map(_word, values)) + b"".join(value for value in values if isinstance(value, bytes))
        body += bytes(-len(body) % 8)
        if frames:
            body += b"".join(FRAME.pack(*frame) for frame in frames) + DETAILS.pack(0, len(frames))
        self._time_ns += 1
        head = HEADER.pack(HEADER.size + len(body), entry | DETAILED * bool(frames), self._time_ns)
        pieces = self._records.setdefault(Producer(0, pid, tid or pid), [bytearray()])
        if len(pieces[-1]) > LARGEST_PIECE // 2:
            pieces.append(bytearray())
        pieces[-1] += head + body

    def end_round(self, horizon_ns=None):
        """Write the events so far. A reader may give all of them, unless there is an earlier horizon."""
        for producer, pieces in self._records.items():
            for data in pieces:
                block = file_format.piece_block(producer, Piece(bytes(data), len(data), continues=False))
                file_format.write_block(self._file, block)
        self._records = {}
        horizon_ns = self._time_ns if horizon_ns is None else horizon_ns
        file_format.write_block(self._file, file_format.round_block(horizon_ns, 0))
