"""An event: one hit of a probe, as the API gives it."""

from typing import TYPE_CHECKING, Any

from markpatch.classes import NamedTuple
from markpatch.probes.fields import Field
from markpatch.tracing.events.display import nested
from markpatch.tracing.events.text import CutString, EventValue, EventValues, text_of

if TYPE_CHECKING:
    from markpatch.tracing.events.event_types import EventType


class StackFrame(NamedTuple):
    """One function on a hit's stack."""

    address: int  # as it was linked, and inside the call; in code that has no file, as it is in the process
    function: str | None
    module: str | None  # the path of its file
    file: str | None = None  # the source file and line of the hit or of the call, from debug information
    line: int | None = None


class Event(NamedTuple):
    """One hit of a marker, a USDT probe or a function.

    `args` has an item for each value that the format consumes, `*` included, in argument order.

    Integers are narrowed and signed as their conversion says. A string is bytes (UTF-8 for `%ls`), or None for a
    null pointer. `%p` and `%c` are integers, and so is the errno of `%m`, which follows any numbered arguments.
    """

    time_ns: int
    pid: int
    tid: int
    marker: str
    format: str
    args: tuple[int | float | bytes | None, ...]

    @property
    def text(self) -> str:
        """What printf would print, with bytes that are not UTF-8 as `\\xNN`."""
        return text_of(self.format, self.args)

    @property
    def cut(self) -> tuple[int, ...]:
        """The indexes of the strings in `args` that were too long to record whole."""
        return tuple(index for index, value in enumerate(self.args) if isinstance(value, CutString))

    @property
    def stack(self) -> tuple[StackFrame, ...]:
        """The function that had the hit, and then its callers. Empty unless the trace asked for it."""
        return getattr(self, "frames", ())

    @property
    def fields(self) -> dict[str, Any]:
        """The values that the trace has asked for by name. Each is like an item of `args`, and None if it is unknown.

        But an enumeration is its name, if it has one. A structure is a dictionary, and an array is a list.
        """
        return {}


class DetailedEvent(Event):
    """An event with attributes that only some events have. They are outside the tuple, which keeps six items."""

    call: int = 0  # for a function's entry or return: the stack pointer that the call began with
    frames: tuple[StackFrame, ...] = ()
    began_ns: int = 0  # its true time, if the recorder held it back until its span ended
    event_type: "EventType | None" = None  # given for a function, and for an event with named values
    values: EventValues = ()  # with `event_type`, one for each of its fields

    @property
    def text(self) -> str:
        if self.event_type and self.event_type.named:
            return text_of(self.format, self.values, self.event_type.named_text)
        return super().text

    @property
    def fields(self) -> dict[str, Any]:
        if self.event_type is None:
            return {}
        named = ((self.event_type.fields[index], self.values[index]) for index in self.event_type.named)
        return nested((field.path, _label_of(field, value) or value) for field, value in named)


def _label_of(field: Field, value: EventValue) -> str | None:
    """Return the name of a field's value, if the field is an enumeration that has one for it."""
    return next((label for number, label in field.labels if number == value), None)


def labels_by_value(field: Field, code: str) -> dict[int, str]:
    """Return the name of each value of an enumeration that has one. `code` is the field's letter of `struct`."""
    if code in "sd":
        return {}
    possible = range(-(2**63), 2**63) if code.islower() else range(2**64)
    return {number: label for number, label in reversed(field.labels) if number in possible}
