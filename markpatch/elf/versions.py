"""Reads the symbol versions that a linked file defines, and those that it needs from its libraries."""

import os
import struct
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import DT_STRTAB, DT_VERDEF, DT_VERNEED

_VERDEF, _VERDAUX = struct.Struct("<4H3I"), struct.Struct("<2I")
_VERNEED, _VERNAUX = struct.Struct("<2H3I"), struct.Struct("<I2H2I")
_VER_FLG_WEAK = 2


class NeededVersion(NamedTuple):
    """A version without which the dynamic linker does not load a file."""

    library: str
    version: str


def defined_versions(elf: ElfFile) -> set[str]:
    """Return the names of the versions that a library defines."""
    names = set()
    for address, (*_, first_name, _) in _chain(elf, elf.dynamic.get(DT_VERDEF), _VERDEF):
        name, _ = _VERDAUX.unpack(elf.read(address + first_name, _VERDAUX.size))
        names.add(_text(elf, name))
    return names


def needed_versions(elf: ElfFile) -> Iterator[NeededVersion]:
    """Yield each version that a file needs, apart from the weak ones."""
    for address, (_, _, library, first_version, _) in _chain(elf, elf.dynamic.get(DT_VERNEED), _VERNEED):
        for _, (_, flags, _, name, _) in _chain(elf, address + first_version, _VERNAUX):
            if not flags & _VER_FLG_WEAK:
                yield NeededVersion(_text(elf, library), _text(elf, name))


def _chain(elf: ElfFile, address: int | None, layout: struct.Struct) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the address and the fields of each record in a list. The last field is the distance to the next."""
    while address is not None:
        fields = layout.unpack(elf.read(address, layout.size))
        yield address, fields
        address = address + fields[-1] if fields[-1] else None


def _text(elf: ElfFile, offset: int) -> str:
    return os.fsdecode(elf.string(elf.dynamic.get(DT_STRTAB, 0) + offset))
