"""Writes .eh_frame entries for added code, and the search table through which unwinders find them.

A program's own unwinder takes the table from PT_GNU_EH_FRAME, but debuggers read the one section named .eh_frame. So
that section is copied, with the added entries at its end.
"""

import array
import operator
import struct
from collections.abc import Iterable
from itertools import chain, repeat

from markpatch.arch.cfi import FrameRules, FrameSeries, frames_of
from markpatch.arch.interface import AddedRow
from markpatch.classes import NamedTuple, dataclass, field
from markpatch.elf.unwind import FrameDescription, UnwindEntry
from markpatch.templates import signed_words, stamped

TERMINATOR = bytes(4)  # of an .eh_frame
_PC_RELATIVE = 0x1B  # and four bytes, signed
# The version, and the encodings of the .eh_frame pointer, the count and the rows: the form that linkers write.
TABLE_START = bytes([1, _PC_RELATIVE, 0x03, 0x3B])
_FDE_HEAD = struct.Struct("<IIiIB")  # the size, the CIE, the code's address and size, and no augmentation data


class SearchTable(NamedTuple):
    """The contents of an .eh_frame_hdr: a sorted table from functions to their FDEs."""

    eh_frame: int
    rows: list[tuple[int, int]]  # the addresses of a function and of its FDE

    def pack(self, address: int) -> bytes:
        """Return the table's bytes, to be stored at an address."""
        head = TABLE_START + struct.pack("<iI", self.eh_frame - address - 4, len(self.rows))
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
        common, entry = self._common_for(sample, pointer_size), description_entry(sample, 0, 0)
        first, size = self._address + len(self._data), len(entry)
        addresses = range(first, first + size * len(starts), size)
        locators = template.locators(starts, series.origins)
        columns = {_FDE_HEAD.size + offset: locators for offset in template.locator_offsets}
        columns[4] = signed_words(range(first + 4 - common, addresses.stop + 4 - common, size))  # to the CIE
        columns[8] = signed_words(map(operator.sub, starts, range(first + 8, addresses.stop + 8, size)))  # to the code
        self._data += stamped(entry, len(starts), columns)
        return addresses

    def contents(self) -> bytes:
        """Return the section's bytes so far, with a terminator."""
        return b"".join([self._data, TERMINATOR])
