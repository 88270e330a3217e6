"""Reads the symbol versions that a linked file defines, and those that it needs from its libraries."""

import os
import struct
from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import DT_STRTAB, DT_VERDEF, DT_VERNEED, DT_VERSYM
from markpatch.elf.symbols import Symbol

_VERDEF, _VERDAUX = struct.Struct("<4H3I"), struct.Struct("<2I")
VERNEED, VERNAUX = struct.Struct("<2H3I"), struct.Struct("<I2H2I")
_VER_FLG_WEAK = 2
_HIDDEN = 0x8000  # in a symbol's version index: it is not the default version of its name
UNVERSIONED = 1  # the version index of a global symbol that has no version


class NeededVersion(NamedTuple):
    """A version without which the dynamic linker does not load a file."""

    library: str
    version: str


class VersionRequest(NamedTuple):
    """An entry of a file's table of needed versions (ElfN_Vernaux), whose names are offsets among its strings."""

    library: int
    hash: int
    flags: int
    number: int  # the version index that its symbols have
    name: int


class ExportedSymbol(NamedTuple):
    """A symbol that a library defines for other files."""

    symbol: Symbol
    version: str | None


def is_default_version(elf: ElfFile, symbol: Symbol) -> bool:
    """Return whether a linker would bind a name that has no version to one of a file's dynamic symbols."""
    return not _version_index(elf, symbol) & _HIDDEN


def exported_symbol(library: ElfFile, name: str, version: str | None = None) -> ExportedSymbol | None:
    """Return a library's symbol of a name and a version, or else of the default version, unless that is private."""
    for symbol in library.dynamic_symbols.named(name):
        if symbol.is_defined and not symbol.is_local:
            number = _version_index(library, symbol) & ~_HIDDEN
            own = version_definitions(library).get(number) if number > UNVERSIONED else None
            if own == version if version else is_default_version(library, symbol) and own != "GLIBC_PRIVATE":
                return ExportedSymbol(symbol, own)
    return None


def version_of(elf: ElfFile, symbol: Symbol) -> str | None:
    """Return the version that one of a file's dynamic symbols has, or asks for."""
    number = _version_index(elf, symbol) & ~_HIDDEN
    if number <= UNVERSIONED:
        return None
    requested = (_text(elf, request.name) for request in version_requests(elf) if request.number == number)
    return next(requested, None) or version_definitions(elf).get(number)


def _version_index(elf: ElfFile, symbol: Symbol) -> int:
    table = elf.dynamic.get(DT_VERSYM)
    return UNVERSIONED if table is None else int.from_bytes(elf.read(table + 2 * symbol.position, 2), "little")


def version_definitions(elf: ElfFile) -> dict[int, str]:
    """Return the name of each version that a library defines, by its index."""
    names = {}
    for address, (_, _, number, _, _, first_name, _) in _chain(elf, elf.dynamic.get(DT_VERDEF), _VERDEF):
        name, _ = _VERDAUX.unpack(elf.read(address + first_name, _VERDAUX.size))
        names[number] = _text(elf, name)
    return names


def defined_versions(elf: ElfFile) -> set[str]:
    """Return the names of the versions that a library defines."""
    return set(version_definitions(elf).values())


def version_requests(elf: ElfFile) -> Iterator[VersionRequest]:
    """Yield the entries of a file's table of needed versions."""
    for address, (_, _, library, first_version, _) in _chain(elf, elf.dynamic.get(DT_VERNEED), VERNEED):
        for _, (hash, flags, number, name, _) in _chain(elf, address + first_version, VERNAUX):
            yield VersionRequest(library, hash, flags, number, name)


def needed_versions(elf: ElfFile) -> Iterator[NeededVersion]:
    """Yield each version that a file needs, apart from the weak ones."""
    for request in version_requests(elf):
        if not request.flags & _VER_FLG_WEAK:
            yield NeededVersion(_text(elf, request.library), _text(elf, request.name))


def _chain(elf: ElfFile, address: int | None, layout: struct.Struct) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the address and the fields of each record in a list. The last field is the distance to the next."""
    while address is not None:
        fields = layout.unpack(elf.read(address, layout.size))
        yield address, fields
        address = address + fields[-1] if fields[-1] else None


def _text(elf: ElfFile, offset: int) -> str:
    return os.fsdecode(elf.string(elf.dynamic.get(DT_STRTAB, 0) + offset))
