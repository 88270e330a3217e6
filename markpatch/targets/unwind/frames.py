"""Writes .eh_frame entries for added code, and the search table through which unwinders find them.

A program's own unwinder takes the table from PT_GNU_EH_FRAME, but debuggers read the one section named .eh_frame. So
that section is copied, with the added entries at its end.
"""

import array
import bisect
import operator
import struct
from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from markpatch.arch.cfi import FrameRules, FrameSeries, frames_of
from markpatch.arch.interface import AddedRow
from markpatch.classes import NamedTuple, dataclass, field
from markpatch.elf.file import ElfFile
from markpatch.elf.frame_outline import FrameOutline, outline_frames
from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.elf.unwind import DamagedFramesError, FrameDescription, UnwindEntry, read_entries

TERMINATOR = bytes(4)  # of an .eh_frame
_PC_RELATIVE = 0x1B  # and four bytes, signed
# The version, and the encodings of the .eh_frame pointer, the count and the rows: the form that linkers write.
_TABLE_START = bytes([1, _PC_RELATIVE, 0x03, 0x3B])
_FDE_HEAD = struct.Struct("<IIiIB")  # the size, the CIE, the code's address and size, and no augmentation data


class SearchTable(NamedTuple):
    """The contents of an .eh_frame_hdr: a sorted table from functions to their FDEs."""

    eh_frame: int
    rows: list[tuple[int, int]]  # the addresses of a function and of its FDE

    def pack(self, address: int) -> bytes:
        """Return the table's bytes, to be stored at an address."""
        head = _TABLE_START + struct.pack("<iI", self.eh_frame - address - 4, len(self.rows))
        distances = map(operator.sub, chain.from_iterable(sorted(self.rows)), repeat(address))
        return head + array.array("i", distances).tobytes()


@dataclass
class AddedFrames:
    """The unwind rules of the code that is added to a linked file or a process."""

    single: list[FrameRules] = field(default_factory=list)
    series: list[FrameSeries] = field(default_factory=list)
    compiled: list[UnwindEntry] = field(default_factory=list)  # a linked fix's .eh_frame, each FDE after its CIE
    compiled_rows: list[AddedRow] = field(default_factory=list)  # its rows for the architecture's own index

    def __bool__(self) -> bool:
        return bool(self.single or self.series or self.compiled or self.compiled_rows)

    @property
    def start(self) -> int:
        """The lowest address that any of them is for."""
        starts = [*(frame.start for frame in self.single), *(min(series.starts) for series in self.series)]
        starts += (entry.frame.start for entry in self.compiled if entry.frame)
        return min([*starts, *(row.start for row in self.compiled_rows)])

    def each(self) -> list[FrameRules]:
        """Return the rules of every piece of code."""
        return [*self.single, *frames_of(self.series)]

    def for_debuggers(self) -> list[FrameRules]:
        """Return the rules that need the load address."""
        single = [frame for frame in self.single if frame.is_for_debuggers]
        return single + frames_of(series for series in self.series if series.template.is_for_debuggers)


class StoredSearchTable(NamedTuple):
    """A file's .eh_frame_hdr. It can have so many rows that they are kept as they are stored."""

    address: int
    eh_frame: int
    starts: Sequence[int]  # of the functions, as distances from `address`
    entries: Sequence[int]  # and of their FDEs

    @property
    def rows(self) -> list[tuple[int, int]]:
        """The addresses of each function and of its FDE."""
        return [(self.address + code, self.address + fde) for code, fde in zip(self.starts, self.entries, strict=True)]

    def has_functions_of(self, other: "StoredSearchTable") -> bool:
        """Return whether this table has a row for every function that another has."""
        moves = set(map(operator.sub, other.starts, self.starts))
        if len(self.starts) >= len(other.starts) and moves <= {self.address - other.address}:
            return True
        return dict(other.rows).keys() <= dict(self.rows).keys()

    def pack_copy(self, address: int, moved: range, eh_frame: int, added: list[tuple[int, int]]) -> bytes:
        """Return a copy for an address, with more rows. The entries in `moved` have gone to `eh_frame`, as a block."""
        shift, first, end = self.address - address, moved.start - self.address, moved.stop - self.address
        further = shift + eh_frame - moved.start
        starts = [start + shift for start in self.starts]
        entries = [entry + (further if first <= entry < end else shift) for entry in self.entries]
        for code, fde in sorted(added):
            position = bisect.bisect(starts, code - address)
            starts.insert(position, code - address)
            entries.insert(position, fde - address)
        rows = array.array("i", bytes(8 * len(starts)))
        rows[::2], rows[1::2] = array.array("i", starts), array.array("i", entries)
        return _TABLE_START + struct.pack("<iI", eh_frame - address - 4, len(starts)) + rows.tobytes()


def read_search_table(elf: ElfFile) -> StoredSearchTable | None:
    """Read a file's .eh_frame_hdr, or return None if it has none in the form that linkers write."""
    for segment in elf.segments:
        at = segment.address
        if segment.type == PT_GNU_EH_FRAME and segment.size >= 12 and elf.read_up_to(at, 4) == _TABLE_START:
            eh_frame, count = struct.unpack("<iI", elf.read(at + 4, 8))
            rows = array.array("i", elf.read(at, 12 + 8 * count)[12:])
            return StoredSearchTable(at, at + 4 + eh_frame, rows[::2], rows[1::2])
    return None


def common_entry(frame: FrameRules, pointer_size: int) -> bytes:
    """Return the CIE that goes with the rules for some added code."""
    data_unit = -pointer_size if frame.data_unit is None else frame.data_unit
    body = bytes(4) + b"\1zR\0" + bytes([frame.code_unit, data_unit & 0x7F, frame.return_column, 1, _PC_RELATIVE])
    body += bytes(-len(body) % 4)
    return struct.pack("<I", len(body)) + body


def description_entry(frame: FrameRules, address: int, common: int) -> bytes:
    """Return the FDE with the rules for some added code, to be stored at an address. `common` is that of its CIE."""
    size = _FDE_HEAD.size + len(frame.rules) + 3 & -4
    head = _FDE_HEAD.pack(size - 4, address + 4 - common, frame.start - address - 8, frame.end - frame.start, 0)
    return (head + frame.rules).ljust(size, b"\0")


def with_rules(description: FrameDescription, rules: bytes) -> UnwindEntry:
    """Return an FDE with other instructions."""
    body = description.entry.data[4 : description.head_size] + rules
    body += bytes(-len(body) % 4)
    return description.entry._replace(data=struct.pack("<I", len(body)) + body)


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


class FrameSection:
    """Builds an .eh_frame at an address, from copies of existing entries."""

    def __init__(self, address: int, data: bytearray | None = None) -> None:
        """If `data` is given, it is what lies at the address, and the entries are appended to it."""
        self._address = address
        self._data = bytearray() if data is None else data
        self._commons: dict[bytes, int] = {}  # where each CIE that holds no relative address is

    def add(self, entries: Iterable[UnwindEntry]) -> dict[int, int]:
        """Append copies of entries, each FDE after its CIE. Returns the new address of each, by its old one."""
        placed: dict[int, int] = {}
        for entry in entries:
            address, data = self._address + len(self._data), bytearray(entry.data)
            if entry.common is not None:
                struct.pack_into("<I", data, 4, address + 4 - placed[entry.common])
            elif not entry.relative and (earlier := self._commons.setdefault(entry.data, address)) != address:
                placed[entry.address] = earlier
                continue
            for offset, layout in entry.relative:
                (distance,) = struct.unpack_from(layout, data, offset)
                struct.pack_into(layout, data, offset, distance + entry.address - address)
            placed[entry.address] = address
            self._data += data
        return placed

    def add_block(self, outline: FrameOutline) -> None:
        """Append a copy of a whole .eh_frame, whose entries so keep their offsets."""
        shift, words = outline.address - self._address - len(self._data), array.array("i", outline.data)
        for index in outline.plain:
            words[index] += shift
        for entry in outline.others:
            for offset, layout in entry.relative:
                at = entry.address - outline.address + offset
                struct.pack_into(layout, words, at, struct.unpack_from(layout, words, at)[0] + shift)
        self._data += words

    def add_rules(self, frames: AddedFrames, pointer_size: int) -> list[tuple[int, int]]:
        """Append an FDE for each piece of added code. Returns the rows for the search table."""
        copies = self.add(frames.compiled)
        rows = [(entry.frame.start, copies[entry.address]) for entry in frames.compiled if entry.frame]
        for frame in frames.single:
            common = self._common_for(frame, pointer_size)
            if frame.end > frame.start:
                rows.append((frame.start, self._address + len(self._data)))
            self._data += description_entry(frame, self._address + len(self._data), common)
        for series in frames.series:
            rows += zip(series.starts, self._add_series(series, pointer_size), strict=True)
        return rows

    def _common_for(self, frame: FrameRules, pointer_size: int) -> int:
        """Return the address of the CIE for some added code, and append that unless it is there."""
        entry = common_entry(frame, pointer_size)
        return self._commons.get(entry) or self.add([UnwindEntry(0, entry, None, None, [], set())])[0]

    def _add_series(self, series: FrameSeries, pointer_size: int) -> range:
        """Append the FDEs of a series, which all have one size. Returns their addresses."""
        template, starts = series.template, series.starts
        sample = template.filled(0, 0)
        common, size = self._common_for(sample, pointer_size), len(description_entry(sample, 0, 0))
        first = self._address + len(self._data)
        addresses = range(first, first + size * len(starts), size)
        to_common = range(first + 4 - common, addresses.stop + 4 - common, size)
        to_code = map(operator.sub, starts, range(first + 8, addresses.stop + 8, size))
        rules = template.rules(starts, series.origins)
        pack = struct.Struct(f"{_FDE_HEAD.format}{size - _FDE_HEAD.size}s").pack  # This pads the rules with zeros.
        for entry in map(pack, repeat(size - 4), to_common, to_code, repeat(template.size), repeat(0), rules):
            self._data += entry
        return addresses

    def contents(self) -> bytes:
        """Return the section's bytes so far, with a terminator."""
        return b"".join([self._data, TERMINATOR])
