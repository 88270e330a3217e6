"""Reads the event types of a version 1 recording. Its other blocks and notes are as in the present version.

Version 1 has only a name and a printf format for each event type, and the types follow from the format. The format of
a function's entry or return goes on after the byte 0x1f, with a conversion for the frame. The frame is the stack
pointer at the function's entry, which pairs an entry with its return.
"""

from markpatch.probes.fields import FRAME, RESULT
from markpatch.probes.probe import ENTRY, RETURN, ProbeKind
from markpatch.tracing.events.event_types import EventType

_FRAME_MARK = "\x1f"


def event_type_of(name: str, format: str) -> EventType:
    """Return the event type for an item of the notes' `formats`. Raises ValueError if the format gives no types.

    Version 1 does not tell a USDT probe from a marker, so both come out as markers.
    """
    as_marker = EventType.of_marker(name, format)
    shown, mark, _ = format.rpartition(_FRAME_MARK)
    ends_with_frame = as_marker.codes.endswith("Q")  # an unsigned field of 64 bits
    if not mark or not name.endswith((ENTRY, RETURN)) or not ends_with_frame:
        return as_marker
    *values, frame = as_marker.fields
    if name.endswith(ENTRY):
        return EventType.of(ProbeKind.FUNCTION_ENTRY, name, shown, [*values, frame._replace(name=FRAME)])
    values = [value._replace(name=RESULT) for value in values]
    return EventType.of(ProbeKind.FUNCTION_RETURN, name, shown, [*values, frame._replace(name=FRAME)])
