"""The fields that --where tests and --by groups by."""

from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError
from markpatch.layouts.buffers import TRACE_MAX_VALUES
from markpatch.regexes import regex
from markpatch.tracing.events.event import Event

_ARGUMENT = regex(r"arg(0|[1-9][0-9]?)")

FieldValue = int | float | str | tuple[str, ...] | None  # None if the subject has no such thing


class Subject(NamedTuple):
    """What a field is read from: a span, or an event that is not part of a span."""

    name: str
    first: Event
    last: Event | None = None  # None also for a span that has not ended


def _argument(event: Event | None, index: int) -> FieldValue:
    value = event.args[index] if event and index < len(event.args) else None
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


_READERS: dict[str, Callable[[Subject], FieldValue]] = {
    "ret": lambda subject: _argument(subject.last, 0),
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


def field_named(name: str) -> EventField:
    """Return the field with this name. Raises MarkpatchError."""
    import difflib

    if name in _READERS:
        return EventField(name, None, _READERS[name])
    if (match := _ARGUMENT.fullmatch(name)) and (index := int(match[1])) < TRACE_MAX_VALUES:
        return EventField(name, index, lambda subject: _argument(subject.first, index))
    near = "".join(f" (did you mean '{known}'?)" for known in difflib.get_close_matches(name, [*_READERS, "arg0"], 1))
    raise MarkpatchError(
        f"there is no field {name!r}{near}; the fields are arg0, arg1 and so on, {', '.join(_READERS)}"
    )
