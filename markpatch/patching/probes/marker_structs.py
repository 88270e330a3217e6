"""Writes the struct markpatch_marker that switches a patched probe, as a marker's own does."""

import ctypes
import itertools
from collections.abc import Sequence

from markpatch.layouts.abi import MARKPATCH_MARKER_STRUCTS
from markpatch.patching.target import ScratchRegion


def marker_size(pointer_size: int) -> int:
    """Return the size of a struct markpatch_marker."""
    return ctypes.sizeof(MARKPATCH_MARKER_STRUCTS[pointer_size])


def write_markers(
    region: ScratchRegion,
    pointer_size: int,
    start: int,
    names: Sequence[str],
    sizes: Sequence[int],
    *,
    wish: int,
    function: int | None = None,
) -> list[int]:
    """Write a struct markpatch_marker for each name into a region's data, from `start` on. Returns their addresses.

    Each is followed by zeros up to its size, and the names go into the region's code. The probes call `function`, or
    print if that is None. Added data has no relocations, so pointers are distances.
    """
    layout = MARKPATCH_MARKER_STRUCTS[pointer_size]
    texts = [name.encode() + b"\0" for name in names]
    text_addresses = itertools.accumulate(map(len, texts), initial=region.add_code(b"".join(texts), 1))
    *addresses, _ = itertools.accumulate(sizes, initial=start)
    marker, name_offset, parts = layout(wish=wish), layout.name.offset, []
    for address, size, text_address in zip(addresses, sizes, text_addresses, strict=False):
        marker.name = text_address - address - name_offset
        if function is not None:
            marker.call = function - address
        parts.append(bytes(marker).ljust(size, b"\0"))
    region.write_data(start, b"".join(parts))
    return addresses
