"""Finds a place for the record of a named patch that adds no segment, without changing what the file loads."""

from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.patch_records import RECORD_SECTION, padding_of

_SHF_EXCLUDE = 0x80000000  # A linker leaves such a section out.


def can_add_section(elf: ElfFile) -> bool:
    """Return whether a file has section headers with names."""
    return bool(elf.sections and elf.header.shstrndx)


def with_record_section(elf: ElfFile, note: bytes) -> bytes:
    """Return a file with one more section, which is not loaded. Nothing that the file has moves.

    The note goes at the end, and then new copies of the section names and the section headers.
    """
    header, sections, size = elf.header, list(elf.sections), elf.pointer_size
    tail = bytearray()

    def append(data: bytes) -> int:
        tail.extend(bytes(-(len(elf.data) + len(tail)) % size) + data)
        return len(elf.data) + len(tail) - len(data)

    offset = append(note)
    names_index = sections[0].link if header.shstrndx == headers.SHN_XINDEX else header.shstrndx
    names, name = elf.contents(sections[names_index]), RECORD_SECTION.encode() + b"\0"
    if name not in names:
        names += name
        sections[names_index] = sections[names_index]._replace(offset=append(names), size=len(names))
    flags = _SHF_EXCLUDE if header.type == headers.ET_REL else 0
    sections.append(headers.Section(names.index(name), headers.SHT_NOTE, flags, 0, offset, len(note), 0, 0, 4, 0))
    is_many = len(sections) >= headers.SHN_LORESERVE
    sections[0] = sections[0]._replace(size=len(sections) if is_many else 0)
    table = append(b"".join(headers.SECTION[size].pack(*section[:-1]) for section in sections))
    start = headers.HEADER[size].pack(*header._replace(shoff=table, shnum=0 if is_many else len(sections)))
    return b"".join([start, memoryview(elf.data)[len(start) :], tail])


def with_record_in_padding(elf: ElfFile, note: bytes) -> bytes | None:
    """Return a file with a note in the zeros between two of its parts, or None if there are too few of those.

    This is for a file that can get neither a section nor a segment, such as one that must keep its size.
    """
    for gap in padding_of(elf):
        start = gap.start + len(elf.data[gap.start : gap.stop].rstrip(b"\0"))
        start += 4 + -start % 4  # An earlier note may end in zeros.
        if start + len(note) <= gap.stop:
            return b"".join([elf.data[:start], note, elf.data[start + len(note) :]])
    return None
