"""Lists the functions that a file defines. `diff` uses them to tell an inlined marker from a moved one."""

from collections.abc import Sequence

from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.symbols import STT_FUNC
from markpatch.model import Functions, Marker
from markpatch.names import base_symbol

MOST_SYMBOLS = 20_000  # beyond this, the functions would swamp a manifest


def defined_functions(image: Image, markers: Sequence[Marker]) -> Functions | None:
    """Return the functions that an image defines, or None if it is stripped or has too many symbols."""
    if not isinstance(image, ElfFile) or not image.has_symbol_table or len(image.symbols) > MOST_SYMBOLS:
        return None
    symbols = (image.symbols[index] for index in range(len(image.symbols)))
    functions = [symbol for symbol in symbols if symbol.type == STT_FUNC and symbol.is_defined]
    # gcc's f.part.0 is what remains once the start of f is inlined: it does not show that f is still there.
    holders = {site.symbol for marker in markers for site in marker.sites}
    functions = [symbol for symbol in functions if ".part." not in symbol.name or symbol.name in holders]
    local = {base_symbol(symbol.name) for symbol in functions if symbol.is_local}
    public = {base_symbol(symbol.name) for symbol in functions if not symbol.is_local}
    return Functions(tuple(sorted(local - public)), tuple(sorted(public)))
