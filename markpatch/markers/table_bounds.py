"""Finds an image's marker tables. c_src/runtime/tables.c does the same in C.

A note's offsets count from where it was linked, and tools such as patchelf move notes. So a note is followed only if a
table is where it points. If none is, the table is searched for.
"""

import re
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.elf.headers import PF_W, PF_X
from markpatch.elf.image import Image, Note
from markpatch.elf.objects import ObjectFile
from markpatch.errors import BadFileError
from markpatch.markers import records
from markpatch.regexes import regex

_RECORD_START = regex(rb"(?=[\1-\5]..\0)", re.DOTALL)  # kind, flags, width, reserved
_MOST_SEARCHES = 2  # a module's own note, and its copy in an added segment


class Bounds(NamedTuple):
    """The addresses of a table's first byte, and of the one after its last."""

    start: int
    end: int


def table_bounds(image: Image) -> list[Bounds]:
    """Return the bounds of each marker table.

    For a table that cannot be found, the bounds that its note gives are returned, for the caller to check.
    """
    notes = [n for n in image.loaded_notes() if (n.owner, n.type) == (records.NOTE_OWNER, records.NOTE_MODULE)]
    claimed = {_claimed_by(image, note): note for note in notes}
    if claimed and isinstance(image, ObjectFile):  # the pieces are not yet gathered
        return [Bounds(s.address, s.address + s.size) for s in image.sections if s.name == records.SECTION]
    found = {bounds for bounds in claimed if bounds.start == bounds.end or _is_table(image, bounds)}
    lost = sorted(claimed.keys() - found)
    for bounds in lost[:_MOST_SEARCHES]:
        found.add(next(_search(image, bounds, claimed[bounds]), bounds))
    return sorted({*found, *lost[_MOST_SEARCHES:]})


def _claimed_by(image: Image, note: Note) -> Bounds:
    """Return the bounds that a module's note gives for its table."""
    version = int.from_bytes(note.contents[:4], "little")
    if version != records.FORMAT:
        raise BadFileError(
            f"{image.path}: its marker table has format {version}, and this markpatch reads "
            f"format {records.FORMAT}; upgrade markpatch"
        )
    if len(note.contents) < records.MODULE.size:
        raise image.corrupt("its markpatch note is cut short")
    _, start, end, _ = records.MODULE.unpack_from(note.contents)
    return Bounds(note.position + 4 + start, note.position + 8 + end)


def _is_table(image: Image, bounds: Bounds) -> bool:
    """Return whether a range starts and ends with a plausible record."""
    size = bounds.end - bounds.start
    if size <= 0 or size % records.RECORD.size or bounds.start % 4 or not image.holds(bounds.start, size):
        return False
    return _is_record(image, bounds.start) and _is_record(image, bounds.end - records.RECORD.size)


def _is_record(image: Image, address: int) -> bool:
    """Return whether the bytes at an address are a record of a known kind, whose marker has a name."""
    kind, _, _, reserved, _, to_marker, *_ = records.RECORD.unpack(image.read(address, records.RECORD.size))
    marker = address + 8 + to_marker
    name_field = marker + records.marker_field("name", image.pointer_size)
    if not records.USE <= kind <= records.SEMAPHORE or reserved or marker % image.pointer_size:
        return False
    is_in_data = image.holds(address, 1, PF_W) and not image.holds(address, 1, PF_X)
    if is_in_data or not image.holds(name_field, 4, PF_W):
        return False
    to_name = int.from_bytes(image.read(name_field, 4), "little", signed=True)
    return to_name != 0 and image.holds(name_field + to_name)


def _search(image: Image, claimed: Bounds, note: Note) -> Iterator[Bounds]:
    """Yield the tables that a moved note could have pointed to from somewhere near the start of the image."""
    low = min(load.address for load in image.loads) + claimed.start - note.position
    for load in image.loads:
        start = max(low, load.address)
        size = min(low + records.NOTE_REACH, load.address + load.file_size) - start
        for match in _RECORD_START.finditer(image.read_up_to(start, size) if size > 0 else b""):
            candidate = Bounds(start + match.start(), start + match.start() + claimed.end - claimed.start)
            if _is_table(image, candidate):
                yield candidate
