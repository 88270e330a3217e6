"""Reads unwind tables, to learn where functions are and where their exception tables are.

pyelftools interprets every entry's instructions as it reads .eh_frame; only the entries' bounds are needed here, and
reading just those is about a hundred times faster.
"""

import bisect
import contextlib
import functools
import struct
from collections.abc import Iterator, Mapping, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_GNU_EH_FRAME, Segment

OMITTED, _PC_RELATIVE, _ULEB, _SLEB = 0xFF, 0x10, 1, 9  # DW_EH_PE encodings
_FIXED = {2: "<H", 3: "<I", 4: "<Q", 10: "<h", 11: "<i", 12: "<q"}
_DEBUG_CIE = 0xFFFFFFFF
USUAL_TABLE = b"\x01\x1b\x03\x3b"  # version 1, and pairs of 32-bit distances from the table
_USUAL_ENCODING = 0x1B  # a signed 32-bit distance from the field
_USUAL_HEAD = struct.Struct("<IIiI")  # of an FDE in that encoding: its length, its CIE, its code and the size of that
_LONGEST_HEAD = 128  # of an entry, before its instructions
DAMAGE = (struct.error, IndexError, KeyError, ValueError)  # what a Cursor raises on bad bytes


class DamagedFramesError(Exception):
    """An entry of .eh_frame cannot be read."""


class Frame(NamedTuple):
    """The code that one unwind entry covers."""

    start: int
    end: int
    entry: int  # the address of its FDE or index entry
    handlers: int | None  # the address of its language-specific data (LSDA), if that is in DWARF's format


class Cursor:
    """Reads DWARF's encodings of numbers and pointers from some bytes that lie at an address."""

    def __init__(self, data: bytes, address: int, pointer_size: int) -> None:
        self.data, self.address, self.pointer_size, self.at = data, address, pointer_size, 0
        self.start_entry(0)

    def start_entry(self, at: int) -> None:
        """Begin a CIE or an FDE at offset `at`, and forget the pointers that were noted for the last one."""
        self._entry = at
        self.relative: list[PcRelative] = []
        self.other_encodings: set[int] = set()

    def fixed(self, layout: str) -> int:
        """Read a number of fixed size, given its `struct` format."""
        value: int = struct.unpack_from(layout, self.data, self.at)[0]
        self.at += struct.calcsize(layout)
        return value

    def leb(self, signed: bool = False) -> int:
        """Read a LEB128 number."""
        if (byte := self.data[self.at]) < 0x40:
            self.at += 1
            return byte
        value = 0
        for bits in range(0, 70, 7):
            byte = self.fixed("B")
            value |= (byte & 0x7F) << bits
            if byte < 0x80:
                return value - (1 << bits + 7) if signed and byte & 0x40 else value
        raise ValueError("a number does not end")

    def encoded(self, encoding: int) -> int:
        """Read a value in one of the DW_EH_PE encodings."""
        here, form = self.address + self.at, encoding & 15
        if form in (_ULEB, _SLEB):
            value = self.leb(signed=form == _SLEB)
        else:  # The form 0 has the size of a pointer.
            value = self.fixed(_FIXED[form or (4 if self.pointer_size == 8 else 3)])
        return (value + here) % (1 << 8 * self.pointer_size) if value and encoding & 0x70 == _PC_RELATIVE else value

    def pointer(self, encoding: int) -> int:
        """Read an encoded address, and note the field, since a copy of the entry may have to adjust it."""
        offset, form = self.at - self._entry, encoding & 15
        value = self.encoded(encoding)
        if value and encoding & 0x70 == _PC_RELATIVE and form in (11, 12):
            self.relative.append(PcRelative(offset, _FIXED[form]))
        elif value:
            self.other_encodings.add(encoding)
        return value


def eh_frame_address(elf: ElfFile) -> int | None:
    """Return the address of .eh_frame, from its section header or else from .eh_frame_hdr."""
    if section := elf.section_named(".eh_frame"):
        return section.address
    for segment in elf.segments:
        if segment.type == PT_GNU_EH_FRAME and len(header := elf.read_up_to(segment.address, 12)) >= 8:
            cursor = Cursor(header, segment.address, elf.pointer_size)
            cursor.at = 4
            try:
                return cursor.encoded(header[1])
            except DAMAGE:
                return None
    return None


class PcRelative(NamedTuple):
    """A field of an entry that holds an address as its distance from the field."""

    offset: int  # in the entry
    layout: str  # for struct


_USUAL_CODE_FIELD = PcRelative(8, "<i")


class UnwindEntry(NamedTuple):
    """A CIE or an FDE of .eh_frame."""

    address: int
    data: bytes
    common: int | None  # the address of an FDE's CIE
    frame: Frame | None  # None for a CIE, and for an FDE whose code the linker dropped
    relative: list[PcRelative]
    other_encodings: set[int]  # the encodings of the addresses that it holds in other ways


def dwarf_frames(elf: ElfFile) -> Iterator[Frame]:
    """Yield the frames that .eh_frame describes, up to the first entry that is damaged."""
    address = eh_frame_address(elf)
    if address is None:
        return
    section = elf.section_named(".eh_frame")
    data = elf.read_up_to(address, section.size if section else 1 << 28)
    with contextlib.suppress(DamagedFramesError):
        yield from (
            entry.frame for entry in read_entries(data, address, elf.pointer_size, bool(section)) if entry.frame
        )


class FrameSearch:
    """Finds the .eh_frame entry for an address, through .eh_frame_hdr if that has the usual form."""

    def __init__(self, elf: ElfFile, segment: Segment | None = None) -> None:
        """`segment` is that of the search table, if the file has more than its own."""
        self._elf, self._frames = elf, dict[int, Frame | None]()
        self._common = functools.cache(self._read_common)
        segment = segment or elf.segment_of_type(PT_GNU_EH_FRAME)
        data = elf.read_up_to(segment.address, segment.file_size) if segment else b""
        self.origin = segment.address if segment else 0
        self.table = b""  # the rows of .eh_frame_hdr, which count from `origin`
        count = int.from_bytes(data[8:12], "little")
        if data[:4] == USUAL_TABLE and len(data) >= 12 + 8 * count:
            self.table = data[12 : 12 + 8 * count]
            table = memoryview(self.table).cast("i")
            self._starts: Sequence[int] = table[::2]
            self._entries: Sequence[int] = table[1::2]
        else:
            frames = sorted(dwarf_frames(elf), key=lambda frame: frame.start)
            self._starts, self._entries = [frame.start - self.origin for frame in frames], []
            self._frames = dict(enumerate(frames))

    def starts_without_table(self) -> list[int]:
        """Return the address at which each frame starts, unless `table` says that."""
        return [] if self.table else [self.origin + start for start in self._starts]

    def at(self, address: int) -> Frame | None:
        """Return the frame that covers an address, or None if no entry does or the entry is damaged."""
        position = bisect.bisect(self._starts, address - self.origin) - 1
        if position >= 0 and position not in self._frames:
            self._frames[position] = self._read(self.origin + self._entries[position])
        frame = self._frames.get(position)
        return frame if frame and frame.start <= address < frame.end else None

    def _read(self, entry: int) -> Frame | None:
        data = self._elf.read_up_to(entry, _LONGEST_HEAD)
        try:
            _, back, distance, size = _USUAL_HEAD.unpack_from(data.ljust(_USUAL_HEAD.size, b"\0"))
            common, _ = self._common(entry + 4 - back)
            if common.code_encoding == _USUAL_ENCODING and common.data_encoding == OMITTED and 0 < size < 1 << 31:
                start = entry + 8 + distance
                return Frame(start, start + size, entry, None) if distance and start > 0 else None
            cursor = Cursor(data, entry, self._elf.pointer_size)
            cursor.at = 8
            return _read_frame(cursor, entry, common)
        except DAMAGE:
            return None

    def _read_common(self, address: int) -> tuple["_CieInfo", bytes]:
        """Return what the CIE at an address says, and its instructions."""
        cursor = _cursor_in_entry(self._elf, address)
        return _read_cie(cursor), cursor.data[cursor.at :]

    def rules(self, frame: Frame) -> "RuleProgram":
        """Return the call frame instructions of a frame. Raises DamagedFramesError."""
        try:
            cursor = _cursor_in_entry(self._elf, frame.entry)
            common, initial_rules = self._common(frame.entry + 4 - int.from_bytes(cursor.data[4:8], "little"))
            return RuleProgram(
                initial_rules + cursor.data[_head_size(cursor, common) :], common.code_unit, common.data_unit
            )
        except DAMAGE as error:
            raise DamagedFramesError from error


class RuleProgram(NamedTuple):
    """The call frame instructions of a CIE followed by those of an FDE, and the units that they count in."""

    instructions: bytes
    code_unit: int
    data_unit: int


def _cursor_in_entry(elf: ElfFile, address: int) -> Cursor:
    """Return a cursor over the CIE or the FDE at an address, just after its length and its identifier."""
    size = 4 + int.from_bytes(elf.read_up_to(address, 4), "little")
    cursor = Cursor(elf.read_up_to(address, size), address, elf.pointer_size)
    cursor.at = 8
    return cursor


def _head_size(cursor: Cursor, common: "_CieInfo") -> int:
    """Return the size of the FDE that a cursor is over, up to its instructions."""
    if common.code_encoding == _USUAL_ENCODING:
        cursor.at = _USUAL_HEAD.size
    else:
        cursor.at = 8
        cursor.encoded(common.code_encoding), cursor.encoded(common.code_encoding)
    return cursor.leb() + cursor.at if common.has_lengths else cursor.at


def next_entry(elf: ElfFile, frame: Frame) -> tuple[int, int] | None:
    """Return the address of what follows a frame's FDE, and where its code starts if it is an FDE of the usual form."""
    entry = frame.entry + 4 + int.from_bytes(elf.read_up_to(frame.entry, 4), "little")
    head = elf.read_up_to(entry, _USUAL_HEAD.size) if elf.holds(entry) else b""
    return (entry, entry + 8 + _USUAL_HEAD.unpack(head)[2]) if len(head) == _USUAL_HEAD.size else None


def _read_frame(cursor: Cursor, entry: int, common: "_CieInfo") -> Frame | None:
    """Read an FDE from its code address on. Returns None if the linker has dropped its code."""
    start, size = cursor.pointer(common.code_encoding), cursor.encoded(common.code_encoding & 15)
    handlers = cursor.pointer(common.data_encoding) if common.data_encoding != OMITTED and cursor.leb() else 0
    return Frame(start, start + size, entry, handlers or None) if size and start else None


def read_entries(data: bytes, address: int, pointer_size: int, is_whole: bool = True) -> Iterator[UnwindEntry]:
    """Yield the entries of an .eh_frame that lies at an address. Raises DamagedFramesError.

    `is_whole` says that `data` is exactly the section. Otherwise the entries end at the first terminator.
    """
    reader, at = EntryReader(data, address, pointer_size), 0
    while at < len(data):
        if not data.startswith(b"\0\0\0\0", at):
            yield (entry := reader.entry_at(at))
            at += len(entry.data)
        elif is_whole:
            at += 4
        else:
            return


class EntryReader:
    """Reads entries of an .eh_frame that lies at an address. A CIE must be read before its FDEs."""

    def __init__(self, data: bytes, address: int, pointer_size: int) -> None:
        self._cursor = Cursor(data, address, pointer_size)
        self._commons: dict[int, _CieInfo] = {}

    def entry_at(self, at: int) -> UnwindEntry:
        """Return the entry at an offset. Raises DamagedFramesError."""
        cursor, commons = self._cursor, self._commons
        data, address = cursor.data, cursor.address
        if usual := _usual_entry(data, at, address, commons):
            return usual
        try:
            cursor.at = at
            end = at + 4 + cursor.fixed("<I")
            cursor.start_entry(at)
            common = frame = None
            if back := cursor.fixed("<I"):
                common = address + at + 4 - back
                frame = _read_frame(cursor, address + at, commons[common])
            else:
                commons[address + at] = _read_cie(cursor)
        except DAMAGE as error:
            raise DamagedFramesError from error
        if not cursor.at <= end <= len(data):
            raise DamagedFramesError
        return UnwindEntry(address + at, data[at:end], common, frame, cursor.relative, cursor.other_encodings)

    def is_usual_common(self, address: int) -> bool:
        """Return whether the entry at an address is a CIE whose FDEs hold no address but a 32-bit distance to code."""
        common = self._commons.get(address)
        return common is not None and (common.code_encoding, common.data_encoding) == (_USUAL_ENCODING, OMITTED)


def _usual_entry(data: bytes, at: int, address: int, commons: Mapping[int, "_CieInfo"]) -> UnwindEntry | None:
    """Return the entry at an offset if it is an FDE of the usual form. That is five times quicker than a Cursor."""
    if at + _USUAL_HEAD.size > len(data):
        return None
    length, back, distance, size = _USUAL_HEAD.unpack_from(data, at)
    entry, end = address + at, at + 4 + length
    common = commons.get(entry + 4 - back)
    if common is None or common.code_encoding != _USUAL_ENCODING or common.data_encoding != OMITTED:
        return None
    start = entry + 8 + distance
    if not (at + _USUAL_HEAD.size <= end <= len(data) and distance and 0 < start < 1 << 31 and 0 < size < 1 << 31):
        return None
    frame = Frame(start, start + size, entry, None)
    return UnwindEntry(entry, data[at:end], entry + 4 - back, frame, [_USUAL_CODE_FIELD], set())


class FrameDescription(NamedTuple):
    """An FDE together with its CIE, taken apart so that its rules can be changed."""

    common: UnwindEntry  # the CIE
    entry: UnwindEntry  # the FDE
    head_size: int  # of the FDE, up to its instructions
    initial_rules: bytes  # the CIE's instructions
    code_unit: int
    data_unit: int
    return_column: int


def describe_frame(elf: ElfFile, frame: Frame) -> FrameDescription:
    """Read the FDE and the CIE of a frame. Raises DamagedFramesError."""
    try:
        own = _cursor_in_entry(elf, frame.entry)
        shared = _cursor_in_entry(elf, frame.entry + 4 - int.from_bytes(own.data[4:8], "little"))
        common = _read_cie(shared)
        _read_frame(own, frame.entry, common)
        head_size = _head_size(own, common)
    except DAMAGE as error:
        raise DamagedFramesError from error
    return FrameDescription(
        UnwindEntry(shared.address, shared.data, None, None, shared.relative, shared.other_encodings),
        UnwindEntry(own.address, own.data, shared.address, frame, own.relative, own.other_encodings),
        head_size,
        shared.data[shared.at :],
        common.code_unit,
        common.data_unit,
        common.return_column,
    )


class _CieInfo(NamedTuple):
    """What a CIE says of how its FDEs are written."""

    code_encoding: int
    data_encoding: int  # of the address of their language-specific data
    has_lengths: bool  # whether each FDE gives the length of its augmentation data
    code_unit: int
    data_unit: int
    return_column: int


def _read_cie(cursor: Cursor) -> _CieInfo:
    """Read a CIE from its version up to its instructions."""
    version = cursor.fixed("B")
    augmentation = cursor.data[cursor.at : cursor.data.index(0, cursor.at, cursor.at + 16)]
    cursor.at += len(augmentation) + 1
    code_unit, data_unit = cursor.leb(), cursor.leb(signed=True)
    return_column = cursor.fixed("B") if version == 1 else cursor.leb()
    found = {"R": 0, "L": OMITTED}
    for letter in augmentation.decode():
        if letter == "z":
            cursor.leb()
        elif letter == "P":
            cursor.pointer(cursor.fixed("B"))
        elif letter in found:
            found[letter] = cursor.fixed("B")
    return _CieInfo(found["R"], found["L"], b"z" in augmentation, code_unit, data_unit, return_column)


class DebugFrame(NamedTuple):
    """An FDE of .debug_frame, together with its CIE."""

    start: int
    end: int
    rules: bytes
    return_column: int
    code_unit: int
    data_unit: int


def debug_frames(elf: ElfFile) -> Iterator[DebugFrame]:
    """Yield the entries of .debug_frame. Nothing is checked, so this is only for markpatch's own compiled C."""
    data = elf.contents_named(".debug_frame")
    cursor, commons = Cursor(data, 0, elf.pointer_size), {}
    while cursor.at < len(data):
        at = cursor.at
        end = at + 4 + cursor.fixed("<I")
        if (common := cursor.fixed("<I")) == _DEBUG_CIE:
            cursor.at += 4 if data[cursor.at] >= 4 else 2  # the version, no augmentation, and from version 4 two sizes
            code_unit, data_unit, column = cursor.leb(), cursor.leb(signed=True), cursor.leb()
            commons[at] = DebugFrame(0, 0, data[cursor.at : end], column, code_unit, data_unit)
        else:
            start, size, shared = cursor.encoded(0), cursor.encoded(0), commons[common]
            yield shared._replace(start=start, end=start + size, rules=shared.rules + data[cursor.at : end])
        cursor.at = end


def index_frames(elf: ElfFile) -> Iterator[Frame]:
    """Yield the frames in the architecture's own unwind index, if it has one. A frame may span several functions."""
    index = elf.architecture.unwind_index
    for segment in elf.segments:
        if index is None or segment.type != index.segment_type:
            continue
        rows = list(index.rows(elf.read_up_to, segment.address, segment.file_size))
        for position, row in enumerate(rows):
            holder = bisect.bisect(elf.code_ranges, row.start, key=lambda span: span[0]) - 1
            ends = [max(elf.code_ranges[holder][1], row.start) if holder >= 0 else row.start]
            ends += [following.start for following in rows[position + 1 : position + 2]]
            if row.can_unwind:
                yield Frame(row.start, min(ends), row.address, row.handlers)
