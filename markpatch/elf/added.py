"""The segment that markpatch adds to a linked file, as abi.h lays it out (docs/segments.md)."""

import struct
from typing import NamedTuple

from markpatch.elf.headers import Segment

MAGIC = b"markpatch added\0"
FORMAT = 1
HEADER = struct.Struct("<16s4I")  # magic, format, last_note, ranges, range_count
RANGE = struct.Struct("<2I")  # start, end
NOTE_LINK = struct.Struct("<4I")  # the previous link, then the note's owner_size, size and type


class Added(NamedTuple):
    """A struct markpatch_added. Positions count from the start of its segment."""

    segment: Segment
    last_note: int
    ranges: int
    range_count: int
