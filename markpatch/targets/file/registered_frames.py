"""Redirects a static program's unwinder, which does not read the program headers, to the copies of its tables.

A program with no search table gives libgcc an address in its .eh_frame as it starts, and libgcc reads on from there to
a terminator. So an FDE there is made into a CIE, which libgcc passes over, with a length that reaches the FDE's own
copy. That is done to the last FDE, so that the added entries are found, and to any whose copy has other rules.
"""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.unwind import UnwindEntry
from markpatch.model import Edit
from markpatch.targets.file.layout import FRAMES_SECTION, RETIRED_PREFIX

# An FDE starts with its length, the way to its CIE, and its code's distance and size. One that has been made into
# a CIE keeps its code's distance, and has its first length in place of the size, so a later extension can redo it.
_HEAD = struct.Struct("<IIiI")
_DISTANCE_AT = 8


class _Registered(NamedTuple):
    """An FDE of the .eh_frame that the linker made."""

    address: int
    length: int
    code: int
    leads_away: bool  # whether an earlier run has already redirected it to a copy


def lead_into_copy(
    elf: ElfFile, entries: Sequence[UnwindEntry], copies: Mapping[int, int], changed: Collection[int]
) -> list[Edit]:
    """Return the edits that redirect libgcc from the linker's .eh_frame into the copy.

    `entries` are those of the present one, and `copies` gives the new address of each. `changed` has the starts of the
    functions whose rules differ there.
    """
    copy_of = {entry.frame.start: copies[entry.address] for entry in entries if entry.frame}
    registered = [entry for entry in _registered_entries(elf) if entry.code in copy_of]
    edits = []
    for entry in registered:
        if entry.leads_away or entry.code in changed or entry is registered[-1]:
            at, old = entry.address, elf.read(entry.address, _HEAD.size)
            new = _HEAD.pack(copy_of[entry.code] - at - 4, 0, entry.code - at - _DISTANCE_AT, entry.length)
            edits.append(Edit("unwind entry", at, elf.offset_of(at), old, new, "as it was", "leading to its copy"))
    return edits


def move_index_bounds(elf: ElfFile, old: range, new: range) -> list[Edit]:
    """Return the edits of a static program's GOT, where libgcc finds the bounds of the architecture's unwind index."""
    got = elf.section_named(".got")
    if got is None or elf.needed:
        return []
    words = range(got.address, got.address + got.size, elf.pointer_size)
    starts = [at for at in words if elf.word_at(at) == old.start]
    ends = [at for at in words if elf.word_at(at) == old.stop]
    if len(starts) != 1 or len(ends) != 1:  # it has no unwinder, or another symbol has the same address
        return []
    edits = []
    for at, bound in ((starts[0], new.start), (ends[0], new.stop)):
        before, after = elf.read(at, elf.pointer_size), bound.to_bytes(elf.pointer_size, "little")
        edits.append(Edit("unwind index", at, elf.offset_of(at), before, after, "", ""))
    return edits


def _registered_entries(elf: ElfFile) -> Iterator[_Registered]:
    """Yield the FDEs of the .eh_frame that the linker made, including those that were redirected earlier."""
    section = elf.section_named(RETIRED_PREFIX + FRAMES_SECTION) or elf.section_named(FRAMES_SECTION)
    if section is None:
        return
    at, end = section.address, section.address + section.size
    while at + _HEAD.size <= end:
        length, common, distance, size = _HEAD.unpack(elf.read(at, _HEAD.size))
        leads_away = at + 4 + length > end
        if leads_away:
            length = size
        if length and (common or leads_away):
            yield _Registered(at, length, at + _DISTANCE_AT + distance, leads_away)
        at += 4 + length
