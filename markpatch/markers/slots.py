"""Reads the state of a site that jumps through a pointer, or slot."""

from markpatch.elf.image import Image
from markpatch.model import Pointer, Slots, State


def slot_targets(image: Image, slots: Slots) -> dict[State, Pointer]:
    """Return the value that a site's jump_over slot holds in each state that the site can have."""
    targets: dict[State, Pointer] = {} if slots.off_value is None else {"off": slots.off_value}
    sources: dict[State, int | None] = {"call": slots.jump_call, "inline": slots.jump_inline}
    return targets | {state: image.pointer(slot) for state, slot in sources.items() if slot is not None}


def slot_state(image: Image, slots: Slots) -> State | None:
    """Return a site's state, or None if its jump_over slot holds none of the site's targets."""
    value = image.pointer(slots.jump_over)
    return next((state for state, target in slot_targets(image, slots).items() if target == value), None)
