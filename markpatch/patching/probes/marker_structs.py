"""Writes the struct markpatch_marker that switches a patched probe, as a marker's own does."""

import ctypes
import itertools
import operator
from collections.abc import Sequence

from markpatch.layouts.abi import MARKPATCH_MARKER_STRUCTS
from markpatch.patching.target import ScratchRegion
from markpatch.templates import stamped, wrapped_words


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
    texts = [name.encode() for name in names]
    first_text = region.add_code(b"\0".join([*texts, b""]), 1)
    text_addresses = itertools.accumulate([len(text) + 1 for text in texts], initial=first_text)
    template, addresses = bytes(layout(wish=wish)), list[int]()
    for size, equal in itertools.groupby(sizes):
        own = range(start, start + size * len(list(equal)), size)
        fields = range(own.start + layout.name.offset, own.stop + layout.name.offset, size)
        distances = map(operator.sub, itertools.islice(text_addresses, len(own)), fields)
        columns = {layout.name.offset: wrapped_words(distances, layout.name.size)}
        if function is not None:
            columns[layout.call.offset] = wrapped_words((function - address for address in own), layout.call.size)
        region.write_data(start, bytes(stamped(template.ljust(size, b"\0"), len(own), columns)))
        addresses += own
        start = own.stop
    return addresses
