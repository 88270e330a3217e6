"""Reads an extended file back and checks it, before it is renamed into place."""

import itertools
import struct
from collections.abc import Iterator

from markpatch.elf import headers
from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.headers import PF_W, PF_X
from markpatch.elf.unwind import dwarf_frames
from markpatch.errors import BadFileError, RefusedError
from markpatch.targets.file.layout import (
    DYNAMIC_TABLES,
    FRAMES_SECTION,
    RETIRED_PREFIX,
    TABLE_SECTION,
    own_loads,
    round_up,
)
from markpatch.targets.file.movable_sections import TABLE_TAGS
from markpatch.targets.unwind.stored_frames import outline_frames, read_search_table


def check_extended(original: ElfFile, path: str) -> None:
    """Raise RefusedError unless the file at `path` is a sound extension of `original`."""
    try:
        new = ElfFile(original.path, map_file(path)[0])
        fault = next(itertools.chain(_segment_faults(original, new), _content_faults(original, new)), None)
    except (BadFileError, struct.error) as error:
        fault = f"it cannot be read back ({error})"
    if fault:
        raise RefusedError(f"{original.path}: the extended file failed its check and was not written: {fault}")


def _segment_faults(old: ElfFile, new: ElfFile) -> Iterator[str]:
    """Yield a description of each thing that is wrong with the new file's program headers."""
    if new.added_header is None:
        yield "it has no added segment"
        return
    segment, page = new.added_header.segment, new.architecture.largest_page
    if segment != new.loads[-1] or any(round_up(load.end, page) > segment.address for load in own_loads(new)):
        yield "the added segment does not have the last pages to itself"
    if segment.align < page or (segment.address - segment.offset) % page:
        yield "the added segment is not aligned to a page"
    if any(load.flags & PF_W and load.flags & PF_X for load in new.loads):
        yield "a segment is both writable and executable"
    for before, after in itertools.zip_longest(own_loads(old), own_loads(new)):
        if not before or not after or (before.address, before.flags) != (after.address, after.flags):
            yield "its segments are not those of the original"
        elif after.size < before.size:
            yield f"the segment at {before.address:#x} has shrunk"
    index = old.architecture.unwind_index
    movable = [headers.PT_PHDR, headers.PT_INTERP, headers.PT_GNU_PROPERTY, headers.PT_GNU_EH_FRAME, headers.PT_DYNAMIC]
    movable += [index.segment_type] if index else []
    replaceable = headers.PT_NULL, headers.PT_LOAD, headers.PT_NOTE
    lost = {segment.type for segment in old.segments if segment.type not in replaceable and segment not in new.segments}
    if lost - {segment.type for segment in new.segments if segment.type in movable}:
        yield "a program header was lost"
    for moved in new.segments:
        if moved.type in lost and new.offset_of(moved.address, moved.file_size) != moved.offset:
            yield f"the program header for {moved.address:#x} has the wrong offset"
    if old.interpreter != new.interpreter or old.needed != new.needed[: len(old.needed)]:
        yield "its dynamic linker or its libraries have changed"
    if not old.dynamic.keys() <= new.dynamic.keys():
        yield "a dynamic entry was lost"
    for copy in new.segments:
        if copy.type == headers.PT_DYNAMIC and copy.type in lost and not new.holds(copy.address, copy.size, PF_W):
            yield "the new dynamic section is not in writable data"


def _content_faults(old: ElfFile, new: ElfFile) -> Iterator[str]:
    """Yield a description of each section, note or unwind entry that the new file has lost or changed."""
    if len(new.sections) < len(old.sections):
        yield "a section was lost"
    for before, after in zip(old.sections[1:], new.sections[1:], strict=False):
        is_unwinding = before.name in (FRAMES_SECTION, TABLE_SECTION)
        if is_unwinding and old.added_header and before.address > old.added_header.segment.address:
            continue  # an earlier copy, which is written again
        may_move = before.type in (headers.SHT_NOTE, *TABLE_TAGS) or before.name == ".interp"
        may_retire = is_unwinding or may_move or before.type in DYNAMIC_TABLES
        names = before.name, RETIRED_PREFIX + before.name if may_retire else before.name
        has_moved = before.address != after.address or (before.size and not after.size)
        if after.name not in names or before.flags != after.flags or (has_moved and not may_move):
            yield f"section {before.name} has moved"
        is_debug = before.name.startswith((".debug", ".zdebug", ".gnu_debug"))
        is_loaded_note = before.type == headers.SHT_NOTE and before.flags & headers.SHF_ALLOC
        holds_offsets = before.name == ".note.markpatch"
        if (is_debug or is_loaded_note or has_moved) and not holds_offsets:
            successors = (
                [after]
                if after.size
                else [section for section in new.sections if section.name.removesuffix(".moved") in names]
            )
            if old.contents(before) not in map(new.contents, successors):
                yield f"section {before.name} has changed"
    for section in new.sections[len(old.sections) :]:
        if section.flags & headers.SHF_ALLOC and new.offset_of(section.address, section.size) != section.offset:
            yield f"section {section.name} is not where its segment loads it from"
    kept = {(note.owner, note.type) for note in new.loaded_notes()}
    if any(note.owner and (note.owner, note.type) not in kept for note in old.loaded_notes()):
        yield "a note was lost"
    if new.added_ranges[: len(old.added_ranges)] != old.added_ranges:
        yield "code that was added earlier has moved"
    old_table, new_table = read_search_table(old), read_search_table(new)
    if old_table and not (new_table and new_table.has_functions_of(old_table)):
        yield "an unwind entry was lost"
    if not _has_frames_of(new, old):
        yield "an unwind entry has changed"


def _has_frames_of(new: ElfFile, old: ElfFile) -> bool:
    """Return whether a file describes every frame that another did. The entries that follow those are not read."""
    own, copy = old.section_named(FRAMES_SECTION), new.section_named(FRAMES_SECTION)
    if own and copy and own.address == copy.address and old.contents(own) == new.contents(copy):
        return True
    outline = outline_frames(old)
    if outline and own and copy:
        start = new.contents(copy._replace(size=min(copy.size, own.size)))
        if outline.has_same_frames_as(start, copy.address, new.pointer_size):
            return True
    missing = {(frame.start, frame.end, frame.handlers) for frame in dwarf_frames(old)}
    for frame in dwarf_frames(new):
        missing.discard((frame.start, frame.end, frame.handlers))
        if not missing:
            break
    return not missing
