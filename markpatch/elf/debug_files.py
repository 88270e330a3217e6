"""Finds the separate debug file of a stripped program or library as gdb does, by build ID or .gnu_debuglink."""

import os
import zlib
from collections.abc import Iterator

from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.headers import ET_REL
from markpatch.elf.symbols import SymbolTable
from markpatch.errors import BadFileError
from markpatch.names import printable

_FOLDERS_VARIABLE, _SYSTEM_FOLDER = "MARKPATCH_DEBUG_PATH", "/usr/lib/debug"
_NT_GNU_BUILD_ID = 3


def attach_debug_file(elf: ElfFile) -> None:
    """Find the separate debug file of a linked file that lacks symbols or DWARF, and make the file use it."""
    is_settled = elf.has_sought_debug_file or elf.symbol_file is not elf or elf.dwarf_file is not elf
    if is_settled or elf.is_debug_file or (elf.has_own_symbol_table and elf.has_debug_information):
        return
    elf.has_sought_debug_file = True
    debuglink = elf.contents_named(".gnu_debuglink")
    for path in _candidate_paths(elf, os.fsdecode(debuglink.partition(b"\0")[0])):
        if not os.path.isfile(path) or os.path.realpath(path) == os.path.realpath(elf.path):
            continue
        try:
            other = ElfFile(path, map_file(path)[0])
        except BadFileError as error:
            elf.rejected_debug_files.append(str(error))
            continue
        if _is_debug_file_of(elf, other, debuglink):
            elf.use_debug_file(other)
            return
        elf.rejected_debug_files.append(f"{path}: is from another build")


def function_symbols(elf: ElfFile) -> SymbolTable:
    """Return the fullest table from which a file's functions can be named.

    A stripped file without a debug file may have MiniDebugInfo: a compressed ELF file in .gnu_debugdata, with symbols
    for the functions that are not exported. That has no data or mapping symbols, so the analysis does not rely on it.
    """
    if elf.header.type == ET_REL:
        return elf.symbols
    attach_debug_file(elf)
    if elf.has_symbol_table or not (packed := elf.contents_named(".gnu_debugdata")):
        return elf.symbols
    from markpatch.elf.compression import unpacked

    where = f"{elf.path}(.gnu_debugdata)"
    try:
        embedded = ElfFile(where, unpacked(where, packed))
        if embedded.architecture is not elf.architecture or _build_id(embedded) not in (None, _build_id(elf)):
            raise BadFileError(f"{where}: is from another build")
        return embedded.own_symbols.followed_by(elf.symbols) if embedded.has_own_symbol_table else elf.symbols
    except BadFileError as error:
        elf.rejected_debug_files.append(str(error))
        return elf.symbols


def shared_debug_file(elf: ElfFile) -> ElfFile | None:
    """Return the file to which dwz has moved a part of a file's DWARF, if it has. Raises BadFileError."""
    name, _, build_id = elf.contents_named(".gnu_debugaltlink").partition(b"\0")
    if not name:
        return None
    linked = os.path.join(os.path.dirname(os.path.realpath(elf.path)), os.fsdecode(name))
    moved = (linked.replace(_SYSTEM_FOLDER, folder, 1) for folder in _folders())
    for path in (*_paths_by_build_id(build_id.hex()), linked, *moved):
        if os.path.isfile(path) and _build_id(other := ElfFile(path, map_file(path)[0])) == build_id.hex():
            return other
    raise BadFileError(f"a part of it is in {printable(os.fsdecode(name))}, which is missing or from another build")


def _folders() -> list[str]:
    return [*filter(None, os.environ.get(_FOLDERS_VARIABLE, "").split(os.pathsep)), _SYSTEM_FOLDER]


def _paths_by_build_id(build_id: str) -> list[str]:
    return [os.path.join(folder, ".build-id", build_id[:2], f"{build_id[2:]}.debug") for folder in _folders()]


def _build_id(elf: ElfFile) -> str | None:
    notes = (*elf.section_notes(".note.gnu.build-id"), *elf.loaded_notes())
    return next((note.contents.hex() for note in notes if (note.owner, note.type) == (b"GNU", _NT_GNU_BUILD_ID)), None)


def _candidate_paths(elf: ElfFile, linked_name: str) -> Iterator[str]:
    """Yield the paths at which the debug file may be, in the order in which to try them."""
    if build_id := _build_id(elf):
        yield from _paths_by_build_id(build_id)
    if name := os.path.basename(linked_name):
        home = os.path.dirname(os.path.realpath(elf.path))
        yield from (os.path.join(home, name), os.path.join(home, ".debug", name))
        for folder in _folders():
            yield from (os.path.join(folder, home.lstrip("/"), name), os.path.join(folder, name))


def _is_debug_file_of(elf: ElfFile, other: ElfFile, debuglink: bytes) -> bool:
    """Return whether `other` is the debug file of `elf`.

    Build IDs are compared if both have one. That is quicker than the checksum of the whole file, which ends the
    debuglink.
    """
    if other.architecture is not elf.architecture:
        return False
    if (own := _build_id(elf)) and (theirs := _build_id(other)):
        return own == theirs
    return len(debuglink) > 4 and zlib.crc32(other.data) == int.from_bytes(debuglink[-4:], "little")
