"""What the verbs add to their results from debug information.

pyelftools is imported only for a file that has some, as that takes a third as long as `list` on a large file.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from markpatch.classes import replace
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import SHF_ALLOC, SHF_COMPRESSED, SHT_PROGBITS
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.model import Marker, Site

if TYPE_CHECKING:
    from markpatch.dwarf.lines import LineTable


def line_table(image: Image) -> "LineTable | None":
    """Return a file's table of source lines, or None without debug information. It is decoded only on demand."""
    elf = image.stored
    if not isinstance(elf, ElfFile) or not elf.dwarf_file.has_debug_information:
        return None
    from markpatch.dwarf.lines import LineTable

    return LineTable(_with_debug_sections_linked(elf) if isinstance(elf, ObjectFile) else elf.dwarf_file.data)


def _with_debug_sections_linked(elf: ObjectFile) -> bytes:
    """Return an object file's bytes with the relocations of its debug sections applied, or none if they cannot be."""
    data = bytearray(elf.data)
    for index, section in enumerate(elf.sections):
        if section.name.startswith(".debug") and section.type == SHT_PROGBITS and not section.flags & SHF_ALLOC:
            if section.flags & SHF_COMPRESSED:  # Its relocations apply to the decompressed bytes.
                return b""
            data[section.offset : section.offset + section.size] = elf.linked_contents(index)
    return bytes(data)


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


def with_sources(image: Image, markers: Sequence[Marker], origins: bool = False) -> list[Marker]:
    """Fill in the source lines that no table gives, and with `origins` each site's `inlined_from`. This can be slow."""
    is_needed = any(origins or not site.file for marker in markers for site in marker.sites)
    lines = line_table(image) if is_needed else None
    if lines is None:
        return list(markers)
    from markpatch.dwarf.inlines import InlineTable

    inlines = InlineTable(lines)

    def completed(site: Site) -> Site:
        if not site.file and (found := lines.find(site.address)):
            site = replace(site, file=found.file, line=found.line)
        return replace(site, inlined_from=inlines.find(site.address)) if origins else site

    return [replace(marker, sites=tuple(map(completed, marker.sites))) for marker in markers]
