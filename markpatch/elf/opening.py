"""Opens a path as ELF files: a linked file, an object file, or the members of an archive."""

import os
from collections.abc import Iterator

from markpatch.elf.archives import is_archive, members
from markpatch.elf.compression import compression_of, unpacked
from markpatch.elf.crel import with_expanded_relocations
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import DEBUG_FILE, Contents, ElfFile, FileIdentity, map_file
from markpatch.elf.headers import ET_REL, read_header
from markpatch.elf.objects import ObjectFile
from markpatch.errors import BadFileError, RefusedError

_CODE_FILES = (b"\x7fELF", b"BC\xc0\xde")  # archives may hold other files as well


def open_all(path: str) -> Iterator[ElfFile]:
    """Yield the ELF file at a path, or each ELF member if it is an archive. The file may be compressed."""
    return (elf for _, elf in parse_all(path, unpacked(path, map_file(path)[0])))


def parse_all(path: str, data: Contents) -> Iterator[tuple[int, ElfFile]]:
    """Yield (offset, file) for each ELF file in some uncompressed bytes."""
    return ((offset, _parse(name, contents)) for offset, name, contents in elf_members(path, data))


def elf_members(path: str, data: Contents) -> Iterator[tuple[int, str, Contents]]:
    """Yield the offset, the name for messages and the bytes of each ELF file in some uncompressed bytes."""
    if not is_archive(data):
        yield 0, path, data
        return
    for member in members(path, data):
        if member.contents[:4] in _CODE_FILES:
            yield member.offset, f"{path}({member.name})", member.contents


def is_linked(path: str, data: Contents) -> bool:
    """Return whether some bytes are an uncompressed executable or shared library."""
    return not is_archive(data) and not compression_of(data) and read_header(path, data[:64]).type != ET_REL


def open_linked(path: str) -> tuple[ElfFile, os.stat_result]:
    """Open an executable or a shared library, and refuse any other file. Returns the file and its status."""
    data, status = map_file(path)
    if compression_of(data):
        raise RefusedError(f"{path}: is compressed; decompress it first")
    if not is_linked(path, data):
        raise RefusedError(f"{path}: is an object file or an archive, and this needs a linked file; link it first")
    elf = ElfFile(path, data, FileIdentity.of(status))
    if elf.is_debug_file:
        raise BadFileError(f"{path}: {DEBUG_FILE}")
    return elf, status


def _parse(path: str, data: Contents) -> ElfFile:
    """Parse one ELF file as the class that suits its type."""
    if read_header(path, data[:64]).type == ET_REL:
        return with_expanded_relocations(ObjectFile(path, data))
    elf = ElfFile(path, data)
    attach_debug_file(elf)
    return elf
