"""Prepares the bytes of an ELF file in which libdw can read the debug sections as they are.

libdw does not relocate an object file's sections, and before version 0.189 it knows no zstd. Nor can it decompress
sections of a file that is mapped read-only.
"""

import struct
import zlib

from markpatch.classes import NamedTuple
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.elf import headers
from markpatch.elf.compression import MOST_UNPACKED, unpacked
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.headers import Section
from markpatch.elf.objects import ObjectFile
from markpatch.errors import BadFileError

_NEEDED = (
    *("abbrev", "addr", "aranges", "frame", "info", "line", "line_str", "loc", "loclists", "ranges", "rnglists"),
    *("str", "str_offsets", "types"),
)
_COMPRESSION_HEADER = {4: struct.Struct("<III"), 8: struct.Struct("<I4xQQ")}  # Elf_Chdr: the method and the sizes
_GNU_COMPRESSION_HEADER = struct.Struct(">4xQ")  # of a section named .zdebug_*
_ZLIB = 1


class DebugImage(NamedTuple):
    """The bytes of a file for libdw."""

    data: Contents
    sections: dict[str, range]  # where each debug section is in them


def readable_image(elf: ElfFile) -> DebugImage:
    """Return a file's own bytes if libdw can read those, and else a new file. Raises DebugInfoError."""
    needed = {index: section for index, section in enumerate(elf.sections) if _is_needed(section)}
    if not isinstance(elf, ObjectFile) and not any(map(_is_compressed, elf.sections)):
        spans = {section.name: range(section.offset, section.offset + section.size) for section in needed.values()}
        return DebugImage(elf.data, spans)
    contents = {}
    for index, section in needed.items():
        name = section.name.replace(".zdebug_", ".debug_")
        if not isinstance(elf, ObjectFile):
            contents[name] = _decompressed(elf, section) if _is_compressed(section) else elf.contents(section)
        elif _is_compressed(section):
            raise DebugInfoError("in an object file it must not be compressed")
        else:
            contents[name] = elf.linked_contents(index)
    return _file_with(elf, contents)


def _is_needed(section: Section) -> bool:
    prefix, _, name = section.name.partition("_")
    is_plain = section.type != headers.SHT_NOBITS and not section.flags & (headers.SHF_GROUP | headers.SHF_ALLOC)
    return prefix in (".debug", ".zdebug") and name in _NEEDED and is_plain


def _is_compressed(section: Section) -> bool:
    return bool(section.flags & headers.SHF_COMPRESSED) or section.name.startswith(".zdebug_")


def _decompressed(elf: ElfFile, section: Section) -> bytes:
    """Return the contents of a compressed section."""
    stored = elf.contents(section)
    try:
        if section.flags & headers.SHF_COMPRESSED:
            head = _COMPRESSION_HEADER[elf.pointer_size]
            method, size, _ = head.unpack_from(stored)
        else:
            head, method = _GNU_COMPRESSION_HEADER, _ZLIB
            (size,) = head.unpack_from(stored)
        if size > MOST_UNPACKED:
            raise DebugInfoError(f"{section.name} is over the limit of {MOST_UNPACKED >> 20} MiB once decompressed")
        if method == _ZLIB:
            data = zlib.decompressobj().decompress(memoryview(stored)[head.size :], size + 1)
        else:
            data = bytes(unpacked(section.name, stored[head.size :]))
    except (struct.error, zlib.error, BadFileError) as error:
        raise DebugInfoError(f"it is damaged: {section.name} cannot be decompressed: {error}") from None
    if len(data) != size:
        raise DebugInfoError(f"it is damaged: {section.name} does not decompress to its stated size")
    return data


def _file_with(elf: ElfFile, contents: dict[str, bytes]) -> DebugImage:
    """Return an ELF file for the same machine as `elf` that has nothing but some sections, given by name."""
    header, layout = headers.HEADER[elf.pointer_size], headers.SECTION[elf.pointer_size]
    names = b"".join(b"\0" + name.encode() for name in (*contents, ".shstrtab")) + b"\0"
    contents = contents | {".shstrtab": names}
    count = 1 + len(contents)
    table, offset = [bytes(layout.size)], header.size + count * layout.size
    spans = {}
    for name, data in contents.items():
        kind = headers.SHT_STRTAB if data is names else headers.SHT_PROGBITS
        table.append(layout.pack(names.index(name.encode() + b"\0"), kind, 0, 0, offset, len(data), 0, 0, 1, 0))
        spans[name] = range(offset, offset + len(data))
        offset += len(data)
    head = elf.header._replace(type=headers.ET_EXEC, phoff=0, phnum=0, shoff=header.size, shentsize=layout.size)
    packed_head = header.pack(*head._replace(shnum=count, shstrndx=count - 1))
    return DebugImage(b"".join([packed_head, *table, *contents.values()]), spans)
