"""Freeing one program header for the added segment.

The table cannot grow without moving .interp and the notes. Nor can it move: qemu 7.2 and Linux
before 5.18 take its address from its file offset, which strip changes.
"""

import itertools
import struct
from typing import NamedTuple

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_GNU_PROPERTY, PT_NOTE, PT_NULL, Machine, Segment
from markpatch.elf.image import Note, parse_notes
from markpatch.errors import RefusedError
from markpatch.sites import records

BUILD_ID = b"GNU", 3
_OFFSET_COUNTS = {records.NOTE_MODULE: 3, records.NOTE_RUNTIME: 1}


class Vacancy(NamedTuple):
    segments: list[Segment]  # the table, one entry shorter
    unlisted: list[Note]  # those that no PT_NOTE covers any more
    notices: list[str]


def free_entry(elf: ElfFile) -> Vacancy:
    """Give up the entry that is missed least."""
    segments = list(elf.segments)
    if unused := [segment for segment in segments if segment.type == PT_NULL]:
        segments.remove(unused[0])
        return Vacancy(segments, [], [])
    notes = sorted((segment for segment in segments if segment.type == PT_NOTE), key=lambda note: note.address)
    if not notes:
        raise RefusedError(
            f"{elf.path}: has no program header to spare for added code; link it with -Wl,--build-id to give it one"
        )
    properties = {(segment.address, segment.size) for segment in segments if segment.type == PT_GNU_PROPERTY}
    duplicates = [note for note in notes if (note.address, note.size) in properties]
    for first, second in itertools.pairwise([] if duplicates else notes):
        if (first.end, first.offset + first.file_size) == (second.address, second.offset):
            size = first.size + second.size
            segments[segments.index(first)] = first._replace(file_size=size, size=size, align=4)
            segments.remove(second)
            return Vacancy(segments, [], _protection_notices(elf))
    taken = duplicates[0] if duplicates else min(reversed(notes), key=lambda note: _has_build_id(elf, note))
    segments.remove(taken)
    notices = _protection_notices(elf)
    if not duplicates:
        lost = "; a core dump will not show its build ID" if _has_build_id(elf, taken) else ""
        notices.append(f"{elf.path}: a PT_NOTE header now describes the added code; the note sections remain{lost}")
    return Vacancy(segments, _notes_in(elf, taken), notices)


def _notes_in(elf: ElfFile, segment: Segment) -> list[Note]:
    notes = parse_notes(elf.bytes_at(segment.offset, segment.file_size, "a note segment"), segment.address)
    return [note for note in notes if note.owner]


def _has_build_id(elf: ElfFile, segment: Segment) -> bool:
    return any((note.owner, note.type) == BUILD_ID for note in _notes_in(elf, segment))


def _protection_notices(elf: ElfFile) -> list[str]:
    if elf.machine in (Machine.X86_64, Machine.I386) and elf.needs_landing_pads:
        return [f"{elf.path}: a loader that reads the CET marking from PT_NOTE alone may no longer turn CET on"]
    return []


def moved_contents(elf: ElfFile, note: Note, address: int) -> bytes:
    """A note's contents as they must be at another address."""
    count = _OFFSET_COUNTS.get(note.type) if note.owner == records.NOTE_OWNER else None
    if count is None:
        return note.contents
    layout = struct.Struct(f"<I{count}i")
    if len(note.contents) < layout.size:
        raise elf.corrupt("its markpatch note is cut short")
    version, *offsets = layout.unpack_from(note.contents)
    if version != records.FORMAT:
        raise RefusedError(f"{elf.path}: its markpatch note has the unknown format {version}; upgrade markpatch")
    moved = (offset + note.position - address for offset in offsets)
    return layout.pack(version, *moved) + note.contents[layout.size :]
