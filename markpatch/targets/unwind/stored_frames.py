"""Reads a linked file's .eh_frame and its search table, to move or compare them without an object for each function.

Nearly every FDE has one form, in which only the distance to its code depends on where it is.
"""

from __future__ import annotations

import bisect
import struct
import weakref
from array import array
from collections.abc import Iterable

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.elf.unwind import DamagedFramesError, EntryReader, UnwindEntry, read_entries
from markpatch.native.frame_copies import PlainFrameLister, add_to_words, add_to_words_in, words_differ_by
from markpatch.targets.unwind.frames import TABLE_START


class StoredSearchTable(NamedTuple):
    """A file's .eh_frame_hdr. It can have so many rows that they are kept as they are stored."""

    address: int
    eh_frame: int
    starts: array[int]  # of the functions, as distances from `address`
    entries: array[int]  # and of their FDEs

    @property
    def rows(self) -> list[tuple[int, int]]:
        """The addresses of each function and of its FDE."""
        return [(self.address + code, self.address + fde) for code, fde in zip(self.starts, self.entries, strict=True)]

    def has_functions_of(self, other: StoredSearchTable) -> bool:
        """Return whether this table has a row for every function that another has."""
        if self == other or words_differ_by(other.starts, self.starts, self.address - other.address):
            return True
        return dict(other.rows).keys() <= dict(self.rows).keys()

    def pack_copy(self, address: int, moved: range, eh_frame: int, added: list[tuple[int, int]]) -> bytes:
        """Return a copy for an address, with more rows. The entries in `moved` have gone to `eh_frame`, as a block."""
        starts, entries = self.starts[:], self.entries[:]
        add_to_words_in(entries, eh_frame - moved.start, range(moved.start - self.address, moved.stop - self.address))
        for column in (starts, entries):
            add_to_words_in(column, self.address - address)
        for code, fde in sorted(added):
            position = bisect.bisect(starts, code - address)
            starts.insert(position, code - address)
            entries.insert(position, fde - address)
        rows = array("i", bytes(8 * len(starts)))
        rows[::2], rows[1::2] = starts, entries
        return TABLE_START + struct.pack("<iI", eh_frame - address - 4, len(starts)) + rows.tobytes()


def read_search_table(elf: ElfFile) -> StoredSearchTable | None:
    """Read a file's .eh_frame_hdr, or return None if it has none in the form that linkers write."""
    for segment in elf.segments:
        at = segment.address
        if segment.type == PT_GNU_EH_FRAME and segment.size >= 12 and elf.read_up_to(at, 4) == TABLE_START:
            eh_frame, count = struct.unpack("<iI", elf.read(at + 4, 8))
            rows = array("i", elf.read(at, 12 + 8 * count))
            return StoredSearchTable(at, at + 4 + eh_frame, rows[3::2], rows[4::2])  # after the head
    return None


class FrameOutline(NamedTuple):
    """The entries of an .eh_frame."""

    address: int
    words: array[int]  # its contents, without the terminator
    plain: array[int]  # for each FDE of the usual form: the index of the word with the distance to its code
    others: list[UnwindEntry]  # the CIEs, and the other FDEs

    @property
    def addresses(self) -> range:
        """Where its entries are."""
        return range(self.address, self.address + 4 * len(self.words))

    def copy_for(self, address: int) -> bytearray:
        """Return the entries as they must be at another address. They keep their offsets."""
        shift, copy = self.address - address, bytearray(self.words)
        add_to_words(copy, self.plain, shift)
        for entry in self.others:
            for offset, layout in entry.relative:
                at = entry.address - self.address + offset
                struct.pack_into(layout, copy, at, struct.unpack_from(layout, copy, at)[0] + shift)
        return copy

    def has_same_frames_as(self, data: bytes, address: int, pointer_size: int) -> bool:
        """Return whether another .eh_frame has, at the same offsets, entries for the same code and handlers."""
        theirs = _words_of(data)
        has_same_starts = words_differ_by(self.words, theirs, address - self.address, self.plain)
        if not (has_same_starts and words_differ_by(self.words, theirs, 0, self.plain, offset=1)):  # the sizes
            return False
        reader = EntryReader(data, address, pointer_size)
        try:
            frames = [(entry.frame, reader.entry_at(entry.address - self.address).frame) for entry in self.others]
        except DamagedFramesError:
            return False
        return all(new and old._replace(entry=new.entry) == new for old, new in frames if old)


# The check of an extended file asks for the original's outline again.
_OUTLINES: weakref.WeakKeyDictionary[ElfFile, FrameOutline | None] = weakref.WeakKeyDictionary()


def outline_frames(elf: ElfFile) -> FrameOutline | None:
    """Return the outline of a file's .eh_frame, or None unless that is a section of aligned entries without gaps."""
    if elf not in _OUTLINES:
        _OUTLINES[elf] = _outline(elf)
    return _OUTLINES[elf]


def _outline(elf: ElfFile) -> FrameOutline | None:
    section = elf.section_named(".eh_frame")
    data = elf.contents(section) if section else b""
    if section is None or not data or len(data) % 4:
        return None
    words, reader = _words_of(data), EntryReader(data, section.address, elf.pointer_size)
    plain, others, at = PlainFrameLister(words), [], 0
    try:
        while at < len(words) - 2 and (length := words[at]) > 0 and not length & 3:
            others.append(reader.entry_at(4 * at))
            if reader.is_usual_common(others[-1].address):
                plain.add_usual_common(at)
            at = plain.list_from(at + 1 + (length >> 2))
    except DamagedFramesError:
        return None
    if at > len(words) or any(words[at:]):
        return None
    del words[at:]
    return FrameOutline(section.address, words, plain.places(), others)


def _words_of(data: bytes) -> array[int]:
    words = array("i")
    words.frombytes(memoryview(data)[: len(data) & -4])
    return words


def own_entries(elf: ElfFile) -> list[UnwindEntry] | None:
    """Return the entries of a file's .eh_frame section, or None if a copy of them might not mean the same."""
    section = elf.section_named(".eh_frame")
    if section is None:
        return None if read_search_table(elf) or not elf.sections else []
    try:
        entries = list(read_entries(elf.contents(section), section.address, elf.pointer_size))
    except DamagedFramesError:
        return None
    return entries if _can_move(elf, entries) else None


def own_outline(elf: ElfFile) -> FrameOutline | None:
    """Return the outline of a file's .eh_frame, if it has one and can be copied as a block."""
    outline = outline_frames(elf)
    return outline if outline and _can_move(elf, outline.others) else None


def _can_move(elf: ElfFile, entries: Iterable[UnwindEntry]) -> bool:
    """An absolute address can stay as it is, unless the dynamic linker has to relocate it."""
    others = {encoding for entry in entries for encoding in entry.other_encodings}
    return all(not encoding & 0x70 and not elf.is_position_independent for encoding in others)
