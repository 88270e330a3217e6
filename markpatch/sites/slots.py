"""The state of a site that jumps through a pointer."""

from markpatch.elf.image import Image
from markpatch.model import Slots, State


def slot_state(image: Image, slots: Slots) -> State | None:
    """None if the pointer holds none of the values that belong there."""
    value = image.pointer(slots.jump_over)
    if value == slots.off_value:
        return "off"
    if slots.jump_call is not None and value == image.pointer(slots.jump_call):
        return "call"
    if slots.jump_inline is not None and value == image.pointer(slots.jump_inline):
        return "inline"
    return None
