"""Writes the struct markpatch_marker that switches a patched probe, as a marker's own does."""

import ctypes

from markpatch.layouts.abi import MARKPATCH_MARKER_STRUCTS
from markpatch.patching.target import ScratchRegion


def marker_size(pointer_size: int) -> int:
    """Return the size of a struct markpatch_marker."""
    return ctypes.sizeof(MARKPATCH_MARKER_STRUCTS[pointer_size])


def write_marker(
    region: ScratchRegion, pointer_size: int, address: int, name: str, *, wish: int, function: int | None = None
) -> None:
    """Write a struct markpatch_marker into a region's data, and its name into the region's code.

    The probe calls `function`, or prints if that is None. Added data has no relocations, so pointers are distances.
    """
    layout = MARKPATCH_MARKER_STRUCTS[pointer_size]
    to_name = region.add_code(name.encode() + b"\0", 1) - (address + layout.name.offset)
    to_function = 0 if function is None else function - address
    region.write_data(address, bytes(layout(call=to_function, name=to_name, wish=wish)))
