"""Unwind entries for added code, and the search table through which unwinders find them."""

import struct
from typing import NamedTuple

from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_GNU_EH_FRAME, Machine

_RETURN_COLUMN = {Machine.X86_64: 16, Machine.I386: 8, Machine.AARCH64: 30, Machine.ARM: 14}
_PC_RELATIVE = 0x1B  # and four bytes, signed
# The version, and the encodings of the .eh_frame pointer, the count and the rows: the form that linkers write.
_TABLE_START = bytes([1, _PC_RELATIVE, 0x03, 0x3B])


class AddedFrame(NamedTuple):
    start: int
    end: int
    instructions: bytes
    signal_frame: bool
    return_column: int | None = None  # if not the usual one


class SearchTable(NamedTuple):
    eh_frame: int
    rows: list[tuple[int, int]]  # the addresses of a function and of its FDE

    def pack(self, address: int) -> bytes:
        head = _TABLE_START + struct.pack("<iI", self.eh_frame - address - 4, len(self.rows))
        return head + b"".join(struct.pack("<ii", code - address, fde - address) for code, fde in sorted(self.rows))


def read_search_table(elf: ElfFile) -> SearchTable | None:
    for segment in elf.segments:
        at = segment.address
        if segment.type == PT_GNU_EH_FRAME and segment.size >= 12 and elf.read_up_to(at, 4) == _TABLE_START:
            eh_frame, count = struct.unpack("<iI", elf.read(at + 4, 8))
            rows = struct.iter_unpack("<ii", elf.read(at, 12 + 8 * count)[12:])
            return SearchTable(at + 4 + eh_frame, [(at + code, at + fde) for code, fde in rows])
    return None


def pack_frame(frame: AddedFrame, machine: Machine, address: int) -> tuple[bytes, int]:
    """A CIE, its one FDE and a terminator, to be stored at an address. Also the FDE's address."""

    def entry(body: bytes) -> bytes:
        body += bytes(-(4 + len(body)) % machine.word)
        return struct.pack("<I", len(body)) + body

    augmentation = b"zRS\0" if frame.signal_frame else b"zR\0"
    column = _RETURN_COLUMN[machine] if frame.return_column is None else frame.return_column
    factors = bytes([1, -machine.word & 0x7F, column])
    cie = entry(bytes(4) + b"\1" + augmentation + factors + bytes([1, _PC_RELATIVE]))
    fde = address + len(cie)
    bounds = struct.pack("<IiIB", len(cie) + 4, frame.start - fde - 8, frame.end - frame.start, 0)
    return cie + entry(bounds + frame.instructions) + bytes(4), fde
