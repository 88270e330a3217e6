"""Reads and writes a function's LSDA: the table that says where an exception from each instruction lands."""

import struct

from markpatch.arch.cfi import uleb
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.unwind import DAMAGE, OMITTED, Cursor, Frame
from markpatch.errors import BadFileError

_PC_RELATIVE_32, _ULEB = 0x1B, 0x01  # encodings of a pointer
BASE_FIELD = 1  # the offset, in the tables that we write, of the distance to the landing pads' base
_ALL_CODE = 0xFFFFFFF  # a length that covers any trampoline


class CallSite(NamedTuple):
    """A range of instructions from which an exception may come."""

    start: int
    end: int
    landing_pad: int  # as an offset from the table's base; 0 if the exception only passes through
    action: int  # one more than an offset among the actions; 0 for a cleanup


class CallSiteTable(NamedTuple):
    """The call sites of one function, and the addresses of what they refer to."""

    base: int  # the address that the landing pads count from
    type_encoding: int
    types: int  # the end of the table of types, unless its encoding is OMITTED
    actions: int
    sites: list[CallSite]

    def site_at(self, address: int) -> CallSite | None:
        """Return the call site that holds an address, or None. From any other, an exception ends a C++ program."""
        return next((site for site in self.sites if site.start <= address < site.end), None)

    def for_copy_of(self, original: int, address: int, pointer_size: int) -> bytes:
        """Build a table, to be stored at `address`, for added code that replaces the instruction at `original`.

        An exception from anywhere in the added code is handled as one from that instruction.
        """
        site = self.site_at(original)
        return self._pack([site._replace(start=0, end=_ALL_CODE)] if site else [], address, pointer_size)

    def for_code_from(self, start: int, address: int, pointer_size: int) -> bytes:
        """Build a table, to be stored at `address`, for an unwind entry that covers the function from `start` on.

        The call sites before `start` stay in it as empty ranges, so that it still lists every landing pad.
        """
        sites = [site._replace(start=max(site.start - start, 0), end=max(site.end - start, 0)) for site in self.sites]
        return self._pack(sites, address, pointer_size)

    def _pack(self, sites: list[CallSite], address: int, pointer_size: int) -> bytes:
        """Build a table for `address`, from call sites that count from the start of their unwind entry.

        It shares this table's landing pads, actions and types. Offsets to those are unsigned, so they wrap around.
        """

        def offset(value: int) -> bytes:
            bits = value % (1 << 8 * pointer_size)
            groups = [bits >> shift & 0x7F for shift in range(0, 8 * pointer_size, 7)]
            return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])

        offset_size = len(offset(0))
        table = struct.pack("<BiB", _PC_RELATIVE_32, self.base - address - BASE_FIELD, self.type_encoding)
        if self.type_encoding != OMITTED:
            table += offset(self.types - (address + len(table) + offset_size))
        records = [uleb(site.start) + uleb(site.end - site.start) + offset(site.landing_pad) for site in sites]
        size = sum(len(record) + offset_size for record in records)  # Each record still lacks its action.
        table += bytes([_ULEB]) + uleb(size)
        own_actions = address + len(table) + size
        for site, record in zip(sites, records, strict=True):
            table += record + offset(site.action + self.actions - own_actions if site.action else 0)
        return table


def read_call_sites(elf: ElfFile, frame: Frame) -> CallSiteTable:
    """Read the call-site table of a frame, which must have `handlers`."""
    assert frame.handlers is not None
    cursor = Cursor(elf.read_up_to(frame.handlers, 1 << 20), frame.handlers, elf.pointer_size)
    try:
        encoding = cursor.fixed("B")
        base = frame.start if encoding == OMITTED else cursor.encoded(encoding)
        type_encoding = cursor.fixed("B")
        types = 0 if type_encoding == OMITTED else cursor.leb() + cursor.at + frame.handlers
        encoding = cursor.fixed("B")
        end = cursor.leb() + cursor.at
        sites = []
        while cursor.at < end:
            start, size, pad = (cursor.encoded(encoding) for _ in range(3))
            sites.append(CallSite(frame.start + start, frame.start + start + size, pad, cursor.leb()))
    except DAMAGE:
        raise BadFileError(f"{elf.path}: the exception table at {frame.handlers:#x} cannot be read") from None
    return CallSiteTable(base, type_encoding, types, frame.handlers + end, sites)


def landing_pads(elf: ElfFile, frame: Frame) -> set[int]:
    """Return the addresses at which exceptions resume in a function."""
    if frame.handlers is None:
        return set()
    table = read_call_sites(elf, frame)
    return {elf.code_address(table.base + site.landing_pad) for site in table.sites if site.landing_pad}
