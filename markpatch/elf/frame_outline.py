"""Outlines a file's .eh_frame, so that all of it can be moved or compared without an object for each function.

Nearly every FDE has one form, in which only the distance to its code depends on where it is. For PostgreSQL's 17,000
this takes a tenth of the time that reading each entry does.
"""

import array
import operator
import weakref
from collections.abc import Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.unwind import DamagedFramesError, EntryReader, UnwindEntry


class FrameOutline(NamedTuple):
    """The entries of an .eh_frame."""

    address: int
    data: bytes  # without the terminator
    plain: list[int]  # for each FDE of the usual form: the index of the 32-bit word with the distance to its code
    others: list[UnwindEntry]  # the CIEs, and the other FDEs

    def has_same_frames_as(self, data: bytes, address: int, pointer_size: int) -> bool:
        """Return whether another .eh_frame has, at the same offsets, entries for the same code and handlers."""
        if len(data) < len(self.data):
            return False
        own, theirs = memoryview(self.data).cast("i"), memoryview(data)[: len(self.data)].cast("i")
        if self.plain:
            pick = operator.itemgetter(*self.plain, self.plain[0])  # With one index, it would not give a tuple.
            moves = set(map(operator.sub, pick(own), pick(theirs)))
            if moves != {address - self.address} or pick(own[1:]) != pick(theirs[1:]):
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
    words: Sequence[int] = array.array("I", data)
    reader = EntryReader(data, section.address, elf.pointer_size)
    plain, others, usual_commons, at, last = [], [], set(), 0, len(words) - 2
    try:
        while at < last and (length := words[at]) and not length & 3:
            if 4 * at - words[at + 1] in usual_commons and words[at + 2] and length > 8:
                plain.append(at + 2)
            else:
                others.append(reader.entry_at(4 * at))
                if reader.is_usual_common(others[-1].address):
                    usual_commons.add(4 * at - 4)  # An FDE counts the way to its CIE from its second word.
            at += 1 + (length >> 2)
    except DamagedFramesError:
        return None
    if at > len(words) or any(words[at:]):
        return None
    return FrameOutline(section.address, data[: 4 * at], plain, others)
