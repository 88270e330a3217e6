"""Finds the sections just after the program header table that can move out of its way when it grows."""

import struct
from collections.abc import Sequence

from markpatch import enums
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf import relocations as dt
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import Section
from markpatch.elf.image import Note, parse_notes
from markpatch.elf.symbols import STT_SECTION
from markpatch.errors import RefusedError
from markpatch.markers import records

_BUILD_ID = b"GNU", 3
# The dynamic linker finds these through their tags alone.
TABLE_TAGS = {
    headers.SHT_HASH: dt.DT_HASH,
    headers.SHT_GNU_HASH: dt.DT_GNU_HASH,
    headers.SHT_DYNSYM: dt.DT_SYMTAB,
    headers.SHT_STRTAB: dt.DT_STRTAB,
    headers.SHT_GNU_VERSYM: dt.DT_VERSYM,
    headers.SHT_GNU_VERDEF: dt.DT_VERDEF,
    headers.SHT_GNU_VERNEED: dt.DT_VERNEED,
}
_KNOWN_OWNERS = (b"GNU", b"FDO", b"Go", b"", records.NOTE_OWNER)  # another's note could hold its own address
_UNUSED_SYMBOLS = ("__abi_tag", "__markpatch1_", "$", ".L")
_OFFSET_COUNTS = {records.NOTE_MODULE: 3, records.NOTE_RUNTIME: 1}


class SectionRole(enums.IntEnum):
    """The kinds of movable section, in the order in which they give up their place on the first page."""

    LOADER_DATA = enums.auto()  # the dynamic linker's name, or one of its tables
    NOTE = enums.auto()
    BUILD_ID = enums.auto()


class MovableSection(NamedTuple):
    """A section that can move. In a file without section headers it is the interpreter's name, or one note."""

    address: int
    size: int
    role: SectionRole

    @property
    def end(self) -> int:
        """The address after its last byte."""
        return self.address + self.size


class MovableRun(NamedTuple):
    """The run of movable sections that follows the program header table."""

    movables: list[MovableSection]  # in order
    limit: int  # the first address that cannot be used


def find_movable_sections(elf: ElfFile, start: int, end: int) -> MovableRun:
    """Find the movable sections from `start`, the end of the table, up to `end`, the end of its segment's bytes."""
    if not elf.sections:
        return _from_segments(elf, start)
    movables: list[MovableSection] = []
    loaded = [(index, section) for index, section in enumerate(elf.sections) if section.flags & headers.SHF_ALLOC]
    for index, section in sorted(loaded, key=lambda pair: pair[1].address):
        if not section.size or section.address + section.size <= start or section.address >= end:
            continue
        if section.address < start or (role := _role(elf, index, section)) is None:
            return MovableRun(movables, section.address)
        movables.append(MovableSection(section.address, section.size, role))
    return MovableRun(movables, end)


def notes_in(elf: ElfFile, address: int, size: int) -> list[Note]:
    """Return the notes in `size` loaded bytes at an address."""
    return list(parse_notes(elf.read_up_to(address, size), address))


def has_build_id(notes: Sequence[Note]) -> bool:
    """Return whether one of these notes is the GNU build ID."""
    return any((note.owner, note.type) == _BUILD_ID for note in notes)


def _note_role(notes: list[Note]) -> SectionRole | None:
    if any(note.owner not in _KNOWN_OWNERS for note in notes):
        return None
    return SectionRole.BUILD_ID if has_build_id(notes) else SectionRole.NOTE


def _role(elf: ElfFile, index: int, section: Section) -> SectionRole | None:
    """Return the kind of a section that can move, or None if it cannot."""
    if section.type in TABLE_TAGS:
        return SectionRole.LOADER_DATA if elf.dynamic.get(TABLE_TAGS[section.type]) == section.address else None
    is_note = section.type == headers.SHT_NOTE
    if not is_note and section.name != ".interp":
        return None
    for symbol in elf.own_symbols.in_section(index):
        is_inside = symbol.type != STT_SECTION and 0 <= symbol.value - section.address <= section.size
        if is_inside and not symbol.name.startswith(_UNUSED_SYMBOLS):
            return None  # code may refer to it
    return _note_role(notes_in(elf, section.address, section.size)) if is_note else SectionRole.LOADER_DATA


def _from_segments(elf: ElfFile, start: int) -> MovableRun:
    """Find what can move in a file without section headers, from its program headers.

    Nothing is known of the bytes between those, so only padding is taken to be free.
    """
    found: dict[int, tuple[int, SectionRole | None]] = {}
    for segment in elf.segments:
        if segment.type == headers.PT_INTERP:
            found[segment.address] = segment.file_size, SectionRole.LOADER_DATA
        elif segment.type == headers.PT_NOTE:
            at = segment.address
            for note in notes_in(elf, segment.address, segment.file_size):
                end = note.position + len(note.contents) + 3 & ~3
                found[at], at = (end - at, _note_role([note])), end
    run = MovableRun([], start)
    for address, (size, role) in sorted(found.items()):
        if role is not None and 0 <= address - run.limit < 8:
            run = MovableRun([*run.movables, MovableSection(address, size, role)], address + size)
    return run


def moved_bytes(elf: ElfFile, movable: MovableSection, address: int) -> bytes:
    """Return the bytes of a movable section, adjusted for another address."""
    data = bytearray(elf.read(movable.address, movable.size))
    if movable.role is not SectionRole.LOADER_DATA:
        for note in notes_in(elf, movable.address, movable.size):
            at = note.position - movable.address
            data[at : at + len(note.contents)] = moved_contents(elf, note, address + at)
    return bytes(data)


def moved_contents(elf: ElfFile, note: Note, address: int) -> bytes:
    """Return the contents of a note, adjusted for another address. Only markpatch's notes hold relative offsets."""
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
