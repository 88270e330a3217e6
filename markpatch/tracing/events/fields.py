"""The fields that --where tests and --by groups by."""

import functools
from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError
from markpatch.layouts.buffers import TRACE_MAX_VALUES
from markpatch.probes.fields import TypeKind
from markpatch.regexes import regex
from markpatch.tracing.events.event import DetailedEvent, Event, label_of
from markpatch.tracing.events.text import CutString

_ARGUMENT = regex(r"arg(0|[1-9][0-9]*)")
_NEGATIVE_INTS = range(1 << 31, 1 << 32)  # as they are in a register of 64 bits

FieldValue = int | float | str | tuple[str, ...] | None  # None if the subject has no such thing


class Enumerator(str):
    """The name of an enumeration's value. It can also be compared as its number."""

    number: int


class CutText(str):
    """The start of a string that was too long to record."""


class Address(int):
    """A pointer. Compared with a negative number it is signed, so that MAP_FAILED is -1."""

    size: int


class Subject(NamedTuple):
    """What a field is read from: a span, or an event that is not part of a span."""

    name: str
    first: Event
    last: Event | None = None  # None also for a span that has not ended
    running_ns: int | None = None  # for a span that is open at the end of the trace, how long it has taken so far
    has_ints: bool = False  # whether a value of no known type is taken for an `int` where it can be a negative one

    @property
    def is_ambiguous(self) -> bool:
        """Whether `has_ints` would make a difference."""
        return _has_doubtful_sign(self.first) or _has_doubtful_sign(self.last)


def _has_doubtful_sign(event: Event | None) -> bool:
    if not isinstance(event, DetailedEvent) or event.event_type is None:
        return False
    pairs = zip(event.event_type.fields, event.values, strict=True)
    return any(field.type.kind is TypeKind.UNTYPED and value in _NEGATIVE_INTS for field, value in pairs)


def _value(subject: Subject, event: Event, index: int) -> FieldValue:
    """Return one of an event's values, as a test is to see it."""
    event_type = event.event_type if isinstance(event, DetailedEvent) else None
    value = event.values[index] if isinstance(event, DetailedEvent) and event_type else event.args[index]
    if isinstance(value, bytes):
        text = value.decode(errors="backslashreplace")
        return CutText(text) if isinstance(value, CutString) else text
    if event_type is None or not isinstance(value, int):
        return value
    field_type = event_type.fields[index].type
    if field_type.kind is TypeKind.POINTER:
        address = Address(value)
        address.size = field_type.size
        return address
    is_negative_int = subject.has_ints and field_type.kind is TypeKind.UNTYPED and value in _NEGATIVE_INTS
    return value - (1 << 32) if is_negative_int else value


def _argument(subject: Subject, event: Event | None, index: int) -> FieldValue:
    return _value(subject, event, index) if event and index < len(event.args) else None


def _named_value(name: str, subject: Subject) -> FieldValue:
    """Return a named value of the first event, or else of the last."""
    for event in (subject.first, subject.last):
        if not isinstance(event, DetailedEvent) or event.event_type is None:
            continue
        for index in event.event_type.named:
            if (field := event.event_type.fields[index]).name == name:
                value = _value(subject, event, index)
                if not isinstance(value, int) or (label := label_of(field, value)) is None:
                    return value
                enumerator = Enumerator(label)
                enumerator.number = value
                return enumerator
    return None


_READERS: dict[str, Callable[[Subject], FieldValue]] = {
    "ret": lambda subject: _argument(subject, subject.last, 0),
    "pid": lambda subject: subject.first.pid,
    "tid": lambda subject: subject.first.tid,
    "name": lambda subject: subject.name,
    "duration": lambda subject: subject.last.time_ns - subject.first.time_ns if subject.last else None,
    "stack": lambda subject: tuple(frame.function or hex(frame.address) for frame in subject.first.stack),
}


class EventField(NamedTuple):
    """A field by its name, and how to read it from a subject."""

    name: str
    argument: int | None  # the N of argN
    read: Callable[[Subject], FieldValue]
    is_value: bool = False  # whether it is a VALUE of the program's own, which the trace has to read


def field_named(name: str) -> EventField:
    """Return the field with this name, which may be any VALUE. Raises MarkpatchError."""
    from markpatch.probes.values.syntax import parse_value, spelling_of

    name = name.strip()
    if name in _READERS:
        return EventField(name, None, _READERS[name])
    if match := _ARGUMENT.fullmatch(name):
        if len(match[1]) > 2 or (index := int(match[1])) >= TRACE_MAX_VALUES:
            raise MarkpatchError(no_such_field(name))
        return EventField(name, index, lambda subject: _argument(subject, subject.first, index))
    parse_value(name)
    return EventField(name, None, functools.partial(_named_value, spelling_of(name)), is_value=True)


def no_such_field(name: str) -> str:
    """Return the message for a name that no event has."""
    return f"there is no field {name!r}{near_field(name)}; the fields are arg0, arg1 and so on, {', '.join(_READERS)}"


def near_field(name: str) -> str:
    """Return a hint to add to a message if a name is near that of a field, and otherwise nothing."""
    import difflib

    return "".join(f" (did you mean '{known}'?)" for known in difflib.get_close_matches(name, [*_READERS, "arg0"], 1))
