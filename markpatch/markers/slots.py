"""The state of a site that jumps through a pointer."""

from markpatch.elf.image import Image
from markpatch.model import Pointer, Slots, State


def slot_targets(image: Image, slots: Slots) -> dict[State, Pointer]:
    """What the site's pointer holds in each state that it can have."""
    targets: dict[State, Pointer] = {} if slots.off_value is None else {"off": slots.off_value}
    sources: dict[State, int | None] = {"call": slots.jump_call, "inline": slots.jump_inline}
    return targets | {state: image.pointer(slot) for state, slot in sources.items() if slot is not None}


def slot_state(image: Image, slots: Slots) -> State | None:
    """None if the pointer holds none of the values that belong there."""
    value = image.pointer(slots.jump_over)
    return next((state for state, target in slot_targets(image, slots).items() if target == value), None)
