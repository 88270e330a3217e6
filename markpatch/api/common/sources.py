"""What the verbs add to their results from debug information, which is opened only if something is missing."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from markpatch.classes import replace
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.model import Marker, Site

if TYPE_CHECKING:
    from markpatch.dwarf.lines import LineTable, SourceLine
    from markpatch.dwarf.signatures import Signatures

T = TypeVar("T")


class Sources:
    """Tells where in the source an image's code comes from. What cannot be read is unknown, and gives a notice."""

    def __init__(self, image: Image, loss: str = "source lines and inlined functions") -> None:
        """`loss` says in the notice what is unknown if the debug information cannot be read."""
        self._loss, stored = loss, image.stored
        self._elf = stored if isinstance(stored, ElfFile) and stored.dwarf_file.has_debug_information else None
        self._lines: LineTable | None = None
        self._signatures: Signatures | None = None
        self.notices: list[str] = []  # It has one at most.

    def line_at(self, address: int) -> "SourceLine | None":
        """Return the source line of the code at an address."""
        return self._ask(lambda lines: lines.find(address))

    def inlined_at(self, address: int) -> tuple[str, ...] | None:
        """Return the names of the functions that were inlined at an address, or None if that is not known."""
        if self._elf is None:
            return None
        from markpatch.dwarf.inlines import inlined_at

        return self._ask(lambda lines: inlined_at(lines.info, address))

    def full_path(self, address: int, file: str) -> str:
        """Return where the source file of the code at an address was, given its path from `line_at`."""
        from markpatch.dwarf.constants import At

        unit = self._ask(lambda lines: lines.info.unit_at(address))
        directory = self._ask(lambda _: unit.text(At.COMP_DIR)) if unit else None
        return os.path.join(directory or "", file)

    def declaration_at(self, start: int, symbol: str | None) -> "tuple[str | None, SourceLine | None]":
        """Return the signature of the function that starts at an address, and the line that declares it."""
        if self._elf is None:
            return None, None
        from markpatch.dwarf.lines import declared_at
        from markpatch.dwarf.signatures import Signatures

        signatures = self._signatures = self._signatures or Signatures()
        function = self._ask(lambda lines: lines.info.function_at(start, symbol))
        if function is None:
            return None, self.line_at(start)
        if not self._ask(lambda _: any(span.start == start for span in function.ranges())):
            return None, self.line_at(start)  # It is a label inside that function.
        source = self._ask(lambda _: declared_at(function))
        return self._ask(lambda _: signatures.of(function)), source or self.line_at(start)

    def _ask(self, question: Callable[["LineTable"], T]) -> T | None:
        if self._elf is None:
            return None
        from markpatch.dwarf.debug_info import debug_info_of, unread_notice
        from markpatch.dwarf.libdw import DebugInfoError
        from markpatch.dwarf.lines import LineTable

        try:
            self._lines = self._lines or LineTable(debug_info_of(self._elf))
            return question(self._lines)
        except DebugInfoError as why:
            self.notices = self.notices or [unread_notice(self._elf, why, self._loss)]
            return None

    def completed(self, markers: Sequence[Marker], origins: bool = False) -> list[Marker]:
        """Fill in the source lines that no marker table gives, and with `origins` each site's `inlined_from`."""

        def complete(site: Site) -> Site:
            if not site.file and (found := self.line_at(site.address)):
                site = replace(site, file=found.file, line=found.line)
            return replace(site, inlined_from=self.inlined_at(site.address)) if origins else site

        if self._elf is None:
            return list(markers)
        return [replace(marker, sites=tuple(map(complete, marker.sites))) for marker in markers]


def published(image: Image, marker: Marker) -> Marker:
    """Return a marker with the addresses that users see, which in an object file are offsets in sections."""
    if not isinstance(image, ObjectFile):
        return marker
    sites = []
    for site in marker.sites:
        usdt = site.usdt
        if usdt and usdt.semaphore is not None:
            usdt = replace(usdt, semaphore=image.public_address(usdt.semaphore))
        sites.append(replace(site, address=image.public_address(site.address), usdt=usdt))
    return replace(marker, sites=tuple(sites))
