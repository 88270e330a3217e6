"""The fields that --where tests and --by groups by."""

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError
from markpatch.layouts.buffers import TRACE_MAX_VALUES
from markpatch.regexes import regex
from markpatch.tracing.events.event_types import EventType

_ARGUMENT = regex(r"arg(0|[1-9][0-9]*)")
_BUILT_IN = "ret", "pid", "tid", "name", "duration", "stack"

FieldValue = int | float | str | tuple[str, ...] | None  # None if the span or the event has no such thing


class EventField(NamedTuple):
    """A field of a span, or of an event that is not part of a span."""

    name: str
    argument: int | None = None  # the N of argN
    is_value: bool = False  # whether it is a VALUE of the program's own, which the trace has to read

    def index_in(self, event_type: EventType) -> int | None:
        """Return which of an event's values it is, or None if it is none of them. `ret` is the first argument."""
        if self.is_value:
            from markpatch.probes.values.syntax import spelling_of

            name = spelling_of(self.name)
            return next((index for index in event_type.named if event_type.fields[index].name == name), None)
        index = 0 if self.name == "ret" else self.argument
        return index if index is not None and index < event_type.argument_count else None


def field_named(name: str) -> EventField:
    """Return the field with this name, which may be any VALUE. Raises MarkpatchError."""
    from markpatch.probes.values.syntax import parse_value

    name = name.strip()
    if name in _BUILT_IN:
        return EventField(name)
    if match := _ARGUMENT.fullmatch(name):
        if len(match[1]) > 2 or (index := int(match[1])) >= TRACE_MAX_VALUES:
            raise MarkpatchError(no_such_field(name))
        return EventField(name, index)
    parse_value(name)
    return EventField(name, is_value=True)


def no_such_field(name: str) -> str:
    """Return the message for a name that no event has."""
    return f"there is no field {name!r}{near_field(name)}; the fields are arg0, arg1 and so on, {', '.join(_BUILT_IN)}"


def near_field(name: str) -> str:
    """Return a hint to add to a message if a name is near that of a field, and otherwise nothing."""
    import difflib

    return "".join(f" (did you mean '{known}'?)" for known in difflib.get_close_matches(name, [*_BUILT_IN, "arg0"], 1))
