"""Reads and checks the ELF header, the program headers and the section headers."""

import struct
from collections.abc import Callable

from markpatch.arch import ARCHITECTURES, architecture_of
from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.errors import BadFileError

ET_REL, ET_EXEC, ET_DYN = 1, 2, 3
PT_NULL, PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_PHDR, PT_TLS = 0, 1, 2, 3, 4, 6, 7
PT_GNU_EH_FRAME, PT_GNU_RELRO, PT_GNU_PROPERTY = 0x6474E550, 0x6474E552, 0x6474E553
PF_X, PF_W, PF_R = 1, 2, 4
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_NOTE = 1, 2, 3, 4, 7
SHT_NOBITS, SHT_REL, SHT_DYNSYM, SHT_GROUP, SHT_SYMTAB_SHNDX = 8, 9, 11, 17, 18
SHT_HASH, SHT_DYNAMIC, SHT_GNU_HASH = 5, 6, 0x6FFFFFF6
SHT_GNU_VERDEF, SHT_GNU_VERNEED, SHT_GNU_VERSYM = 0x6FFFFFFD, 0x6FFFFFFE, 0x6FFFFFFF
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR, SHF_TLS = 1, 2, 4, 0x400
SHF_STRINGS, SHF_INFO_LINK, SHF_GROUP, SHF_COMPRESSED, SHF_GNU_RETAIN = 0x20, 0x40, 0x200, 0x800, 0x200000
SHN_UNDEF, SHN_LORESERVE, SHN_ABS, SHN_COMMON, SHN_XINDEX = 0, 0xFF00, 0xFFF1, 0xFFF2, 0xFFFF

MOST_SEGMENTS = 256
LONGEST_STRING = 1 << 16
_LONGEST_SECTION_NAME = 128  # the names that matter are short

FileReader = Callable[[int, int, str], bytes]  # (offset, size, what it is) to exactly that many bytes


_OTHER_MACHINES = {8: "MIPS", 20: "PowerPC", 21: "PowerPC64", 22: "s390", 243: "RISC-V", 258: "LoongArch"}


class Header(NamedTuple):
    """The ELF header (ElfN_Ehdr)."""

    ident: bytes
    type: int
    machine: int
    version: int
    entry: int
    phoff: int
    shoff: int
    flags: int
    ehsize: int
    phentsize: int
    phnum: int
    shentsize: int
    shnum: int
    shstrndx: int

    @property
    def architecture(self) -> Architecture:
        """The file's architecture. `read_header` has checked that it is supported."""
        architecture = architecture_of(self.machine, 4 * self.ident[4])
        assert architecture is not None
        return architecture


class Segment(NamedTuple):
    """A program header (ElfN_Phdr)."""

    type: int
    flags: int
    offset: int
    address: int
    physical: int
    file_size: int
    size: int
    align: int

    @property
    def end(self) -> int:
        """The address after the segment's last byte in memory."""
        return self.address + self.size


class Section(NamedTuple):
    """A section header (ElfN_Shdr), with the section's name."""

    name_offset: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    align: int
    entry_size: int
    name: str = ""


# The layouts of the three kinds of header, by pointer size.
HEADER = {4: struct.Struct("<16sHHIIIIIHHHHHH"), 8: struct.Struct("<16sHHIQQQIHHHHHH")}
SEGMENT = {4: struct.Struct("<8I"), 8: struct.Struct("<IIQQQQQQ")}
SECTION = {4: struct.Struct("<10I"), 8: struct.Struct("<IIQQQQIIQQ")}


def read_header(path: str, start: bytes) -> Header:
    """Parse and check the ELF header, given the file's first 64 bytes or as many as it has."""
    if start[:4] != b"\x7fELF":
        bitcode = start[:4] == b"BC\xc0\xde"
        hint = "; it is LLVM bitcode, which has no code until it is linked" if bitcode else ""
        raise BadFileError(f"{path}: not an ELF file{hint}")
    pointer_size = {b"\1": 4, b"\2": 8}.get(start[4:5], 0)
    if len(start) < HEADER[pointer_size or 4].size:
        raise BadFileError(f"{path}: truncated: the file ends inside its ELF header")
    if start[5] == 2:
        raise BadFileError(f"{path}: a big-endian file; only little-endian ones are supported")
    if not pointer_size or start[5] != 1:
        raise BadFileError(f"{path}: corrupt: its ELF class or byte order is invalid")
    header = Header(*HEADER[pointer_size].unpack_from(start))
    if architecture_of(header.machine, pointer_size) is None:
        name = _OTHER_MACHINES.get(header.machine, f"number {header.machine}, {pointer_size * 8}-bit")
        *others, last = (architecture.title for architecture in ARCHITECTURES)
        raise BadFileError(
            f"{path}: built for an unsupported machine ({name}); {', '.join(others)} and {last} are supported"
        )
    if header.type not in (ET_REL, ET_EXEC, ET_DYN):
        raise BadFileError(f"{path}: not an executable, library or object file (ELF type {header.type})")
    return header


def read_segments(path: str, header: Header, read: FileReader) -> list[Segment]:
    """Read the program headers."""
    pointer_size = header.architecture.pointer_size
    layout = SEGMENT[pointer_size]
    if not header.phnum:
        return []
    if header.phentsize != layout.size:
        raise BadFileError(f"{path}: corrupt: program headers of {header.phentsize} bytes")
    if header.phnum > MOST_SEGMENTS:
        raise BadFileError(f"{path}: has {header.phnum} program headers; the limit is {MOST_SEGMENTS}")
    rows = layout.iter_unpack(read(header.phoff, header.phnum * layout.size, "the program headers"))
    if pointer_size == 8:
        return [Segment(*row) for row in rows]
    return [Segment._make((row[0], row[6], *row[1:6], row[7])) for row in rows]


def pack_segment(segment: Segment, pointer_size: int) -> bytes:
    """Return the bytes of a program header."""
    fields = segment if pointer_size == 8 else (segment.type, *segment[2:7], segment.flags, segment.align)
    return SEGMENT[pointer_size].pack(*fields)


def read_sections(path: str, header: Header, read: FileReader) -> list[Section]:
    """Read the section headers, with their names. The list is empty if the file has none."""
    layout = SECTION[header.architecture.pointer_size]
    if not header.shoff:
        return []
    if header.shentsize != layout.size:
        raise BadFileError(f"{path}: corrupt: section headers of {header.shentsize} bytes")
    # Counts too large for the ELF header are kept in the first section header.
    first = Section(*layout.unpack(read(header.shoff, layout.size, "the section headers")))
    count = header.shnum or first.size
    names_index = first.link if header.shstrndx == SHN_XINDEX else header.shstrndx
    rows = list(layout.iter_unpack(read(header.shoff, count * layout.size, "the section headers")))
    if not names_index:
        return [Section(*row) for row in rows]
    if names_index >= count:
        raise BadFileError(f"{path}: corrupt: the section name table does not exist")
    table = Section(*rows[names_index])
    names = read(table.offset, table.size, "the section names")
    return [Section._make((*row, text_at(names, row[0], _LONGEST_SECTION_NAME))) for row in rows]


def text_at(table: bytes, offset: int, longest: int = LONGEST_STRING) -> str:
    """Return the NUL-terminated string at an offset, cut at `longest` bytes."""
    end = table.find(b"\0", offset, offset + longest)
    return table[offset : end if end >= 0 else offset + longest].decode(errors="replace")


class TextBudget:
    """Limits the text that is decoded from a table. In a hostile file, every entry could name one long string."""

    def __init__(self, path: str, what: str, stored: int) -> None:
        self._left = 16 * stored + (1 << 20)
        self._error = f"{path}: corrupt: {what} are over the limit of 16 times the bytes that hold them"

    def spend(self, size: int) -> None:
        """Count `size` more bytes of text, and raise BadFileError once the budget is used up."""
        self._left -= size
        if self._left < 0:
            raise BadFileError(self._error)
