"""The layout of the segment that markpatch adds to a linked file (docs/segments.md)."""

import ctypes
import struct

from markpatch.classes import NamedTuple
from markpatch.elf.headers import Segment
from markpatch.layouts import abi

MAGIC = abi.MARKPATCH_ADDED_MAGIC + b"\0"
FORMAT = abi.MARKPATCH_ADDED_FORMAT
HEADER_SIZE = ctypes.sizeof(abi.MarkpatchAddedStruct)
RANGE = struct.Struct("<2I")  # the start and the end of some added code
NOTE_LINK = struct.Struct("<4I")  # the previous link, then the note's owner_size, size and type


class AddedHeader(NamedTuple):
    """The header of an added segment, struct markpatch_added. Its offsets count from the start of the segment."""

    segment: Segment
    last_note: int  # the offset of the newest note, or 0
    ranges: int  # the offset of the list of code ranges
    range_count: int


def pack_header(last_note: int, ranges: int, range_count: int) -> bytes:
    """Return the bytes with which an added segment starts."""
    header = abi.MarkpatchAddedStruct(format=FORMAT, last_note=last_note, ranges=ranges, range_count=range_count)
    header.magic[:] = list(MAGIC)
    return bytes(header)
