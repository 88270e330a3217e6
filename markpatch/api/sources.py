"""What the verbs add to their results from debug information.

pyelftools is imported only for a file that has some, as that takes a third as long as `list` on a large file.
"""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.model import Marker, Site

if TYPE_CHECKING:
    from markpatch.dwarf.lines import LineTable


def line_table(image: Image) -> "LineTable | None":
    """That of a linked file with debug information. Nothing is decoded until it is asked."""
    elf = image.stored
    if not isinstance(elf, ElfFile) or isinstance(elf, ObjectFile):
        return None
    if not any(section.name in (".debug_info", ".zdebug_info") for section in elf.sections):
        return None
    from markpatch.dwarf.lines import LineTable

    return LineTable(elf.data)


def with_sources(image: Image, markers: Sequence[Marker], origins: bool = False) -> list[Marker]:
    """Fill in the source lines that no table gives, and with `origins` each site's `inlined_from`. This can be slow."""
    is_needed = any(origins or not site.file for marker in markers for site in marker.sites)
    lines = line_table(image) if is_needed else None
    if lines is None:
        return list(markers)
    from markpatch.dwarf.inlining import InlineTable

    inlines = InlineTable(lines)

    def completed(site: Site) -> Site:
        if not site.file and (found := lines.find(site.address)):
            site = dataclasses.replace(site, file=found.file, line=found.line)
        return dataclasses.replace(site, inlined_from=inlines.find(site.address)) if origins else site

    return [dataclasses.replace(marker, sites=tuple(map(completed, marker.sites))) for marker in markers]
