"""Unwind tables: where functions are, and where exceptions land.

pyelftools interprets every entry's instructions as it reads .eh_frame; only the entries'
bounds are needed here, and reading just those is about a hundred times faster.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_ARM_EXIDX, PT_GNU_EH_FRAME
from markpatch.errors import BadFileError

_OMITTED, _PC_RELATIVE = 0xFF, 0x10
_FIXED = {2: "<H", 3: "<I", 4: "<Q", 10: "<h", 11: "<i", 12: "<q"}
_CANNOT_UNWIND = 1
_DAMAGE = (struct.error, IndexError, KeyError, ValueError)


class Frame(NamedTuple):
    start: int
    end: int
    entry: int  # the address of its FDE or index entry
    handlers: int | None  # its language-specific data, if that is in DWARF's format


class _Cursor:
    def __init__(self, data: bytes, address: int, word: int) -> None:
        self.data, self.address, self.word, self.at = data, address, word, 0

    def fixed(self, layout: str) -> int:
        value: int = struct.unpack_from(layout, self.data, self.at)[0]
        self.at += struct.calcsize(layout)
        return value

    def leb(self, signed: bool = False) -> int:
        value = 0
        for bits in range(0, 70, 7):
            byte = self.fixed("B")
            value |= (byte & 0x7F) << bits
            if byte < 0x80:
                return value - (1 << bits + 7) if signed and byte & 0x40 else value
        raise ValueError("a number does not end")

    def encoded(self, encoding: int) -> int:
        here, form = self.address + self.at, encoding & 15
        value = self.leb(form == 9) if form in (1, 9) else self.fixed(_FIXED[form or (4 if self.word == 8 else 3)])
        return (value + here) % (1 << 8 * self.word) if value and encoding & 0x70 == _PC_RELATIVE else value


def eh_frame_address(elf: ElfFile) -> int | None:
    if section := elf.section_named(".eh_frame"):
        return section.address
    for segment in elf.segments:
        if segment.type == PT_GNU_EH_FRAME and len(header := elf.read_up_to(segment.address, 12)) >= 8:
            cursor = _Cursor(header, segment.address, elf.word)
            cursor.at = 4
            try:
                return cursor.encoded(header[1])
            except _DAMAGE:
                return None
    return None


def dwarf_frames(elf: ElfFile) -> Iterator[Frame]:
    """The entries of .eh_frame, up to the first that is damaged."""
    address = eh_frame_address(elf)
    if address is None:
        return
    section = elf.section_named(".eh_frame")
    cursor = _Cursor(elf.read_up_to(address, section.size if section else 1 << 28), address, elf.word)
    common: dict[int, tuple[int, int]] = {}
    try:
        while cursor.at < len(cursor.data):
            entry, length = cursor.at, cursor.fixed("<I")
            if not length and not section:
                return
            if length and (back := cursor.fixed("<I")):
                code_encoding, data_encoding = common[entry + 4 - back]
                start, size = cursor.encoded(code_encoding), cursor.encoded(code_encoding & 15)
                handlers = cursor.encoded(data_encoding) if data_encoding != _OMITTED and cursor.leb() else 0
                if size and start:
                    yield Frame(start, start + size, address + entry, handlers or None)
            elif length:
                common[entry] = _encodings(cursor)
            cursor.at = entry + 4 + length
    except _DAMAGE:
        return


def _encodings(cursor: _Cursor) -> tuple[int, int]:
    """How a CIE's entries encode their code address, and their handlers' address."""
    version = cursor.fixed("B")
    augmentation = cursor.data[cursor.at : cursor.data.index(0, cursor.at, cursor.at + 16)]
    cursor.at += len(augmentation) + 1
    cursor.leb(), cursor.leb(), cursor.fixed("B") if version == 1 else cursor.leb()
    found = {"R": 0, "L": _OMITTED}
    for letter in augmentation.decode():
        if letter == "z":
            cursor.leb()
        elif letter == "P":
            cursor.encoded(cursor.fixed("B"))
        elif letter in found:
            found[letter] = cursor.fixed("B")
    return found["R"], found["L"]


def _prel31(address: int, word: int) -> int:
    return address + (word & 0x3FFFFFFF) - (word & 0x40000000)


def arm_frames(elf: ElfFile) -> Iterator[Frame]:
    """The entries of Arm's index. Linkers merge equal neighbours, so one may span several functions."""
    for segment in elf.segments:
        if segment.type == PT_ARM_EXIDX:
            data = elf.read_up_to(segment.address, segment.file_size)
            rows = list(struct.iter_unpack("<II", data[: len(data) & ~7]))
            starts = [_prel31(segment.address + 8 * index, row[0]) & ~1 for index, row in enumerate(rows)]
            for index, (start, (_, how)) in enumerate(zip(starts, rows, strict=True)):
                limit = next((end for begin, end in elf.code_ranges if begin <= start < end), start)
                if how != _CANNOT_UNWIND:
                    entry = segment.address + 8 * index
                    handlers = None if how >> 31 else _arm_handlers(elf, _prel31(entry + 4, how))
                    yield Frame(start, min([limit, *starts[index + 1 : index + 2]]), entry, handlers)


def _arm_handlers(elf: ElfFile, table: int) -> int | None:
    """A personality routine's data follows its address and the unwinding instructions."""
    head = elf.read_up_to(table, 8)
    return None if len(head) < 8 or head[3] & 0x80 else table + 8 + 4 * head[7]


def landing_pads(elf: ElfFile, frame: Frame) -> set[int]:
    """Where exceptions resume in a function."""
    if frame.handlers is None:
        return set()
    cursor = _Cursor(elf.read_up_to(frame.handlers, 1 << 20), frame.handlers, elf.word)
    try:
        encoding = cursor.fixed("B")
        base = frame.start if encoding == _OMITTED else cursor.encoded(encoding)
        if cursor.fixed("B") != _OMITTED:
            cursor.leb()
        encoding = cursor.fixed("B")
        end = cursor.leb() + cursor.at
        pads = set()
        while cursor.at < end:
            *_, pad = (cursor.encoded(encoding) for _ in range(3))
            cursor.leb()
            pads |= {elf.code_address(base + pad)} if pad else set()
    except _DAMAGE:
        raise BadFileError(f"{elf.path}: the exception table at {frame.handlers:#x} cannot be read") from None
    return pads
