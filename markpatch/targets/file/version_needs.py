"""Adds to the table of the symbol versions that a file needs, .gnu.version_r."""

import os
from collections.abc import Callable

from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import DT_STRTAB
from markpatch.elf.versions import UNVERSIONED, VERNAUX, VERNEED, VersionRequest, version_definitions, version_requests


class VersionNeeds:
    """A file's needed versions, with those that are added."""

    def __init__(self, elf: ElfFile, string: Callable[[bytes], int]) -> None:
        """`string` gives the offset of a terminated name among the dynamic strings, to which it may add it."""
        self._string = string
        self._by_library: dict[bytes, dict[bytes, VersionRequest]] = {}
        strings, requests = elf.dynamic[DT_STRTAB], list(version_requests(elf))
        for request in requests:
            versions = self._by_library.setdefault(elf.string(strings + request.library), {})
            versions[elf.string(strings + request.name)] = request
        numbers = [UNVERSIONED, *version_definitions(elf), *(request.number & 0x7FFF for request in requests)]
        self._last_number = max(numbers)
        self.has_grown = False

    @property
    def library_count(self) -> int:
        """How many libraries the table has."""
        return len(self._by_library)

    def number_of(self, library: str, version: str) -> int:
        """Return the version index for a symbol that needs a version of a library."""
        file, name = os.fsencode(library), os.fsencode(version)
        versions = self._by_library.setdefault(file, {})
        if name not in versions:
            self._last_number, self.has_grown = self._last_number + 1, True
            offsets = self._string(file + b"\0"), self._string(name + b"\0")
            versions[name] = VersionRequest(offsets[0], _elf_hash(name), 0, self._last_number, offsets[1])
        return versions[name].number

    def pack(self) -> bytes:
        """Return the whole table."""
        table = b""
        for position, versions in enumerate(self._by_library.values(), 1):
            requests = list(versions.values())
            size = VERNEED.size + VERNAUX.size * len(requests)
            to_next = 0 if position == self.library_count else size
            table += VERNEED.pack(1, len(requests), requests[0].library, VERNEED.size, to_next)
            for request in requests:
                table += VERNAUX.pack(*request[1:], 0 if request is requests[-1] else VERNAUX.size)
        return table


def _elf_hash(name: bytes) -> int:
    """Return the System V hash of a name."""
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ value >> 24 & 0xF0) & 0x0FFFFFFF
    return value
