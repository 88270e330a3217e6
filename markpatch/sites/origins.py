"""What a file says about inlining, which `diff` needs to tell a copied marker from a moved one."""

import dataclasses
from collections.abc import Sequence

from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import STT_FUNC
from markpatch.model import Functions, Marker
from markpatch.names import base_symbol

MOST_SYMBOLS = 20_000  # beyond this, the functions would swamp a manifest


def with_origins(image: Image, markers: Sequence[Marker]) -> tuple[Marker, ...]:
    """Fill in each site's `inlined_from`. This can be slow."""
    if not markers or not isinstance(image, ElfFile) or isinstance(image, ObjectFile):
        return tuple(markers)
    if not (image.section_named(".debug_info") or image.section_named(".zdebug_info")):
        return tuple(markers)
    from markpatch.elf.inlining import InlineTable
    from markpatch.elf.lines import LineTable

    table = InlineTable(LineTable(image.data))
    return tuple(
        dataclasses.replace(m, sites=tuple(dataclasses.replace(s, inlined_from=table.find(s.address)) for s in m.sites))
        for m in markers
    )


def defined_functions(image: Image, markers: Sequence[Marker]) -> Functions | None:
    """None if the file is stripped or has too many symbols."""
    if not isinstance(image, ElfFile) or not image.has_symbol_table or len(image.symbols) > MOST_SYMBOLS:
        return None
    symbols = (image.symbols[index] for index in range(len(image.symbols)))
    functions = [symbol for symbol in symbols if symbol.type == STT_FUNC and symbol.is_defined]
    # gcc's f.part.0 is what remains once the start of f is inlined: it does not show that f is still there.
    holders = {site.symbol for marker in markers for site in marker.sites}
    functions = [symbol for symbol in functions if ".part." not in symbol.name or symbol.name in holders]
    local, public = ({base_symbol(s.name) for s in functions if s.is_local == wanted} for wanted in (True, False))
    return Functions(tuple(sorted(local - public)), tuple(sorted(public)))
