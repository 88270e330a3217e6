"""Deals with a PLACE that stands for several copies of one source line, or for several clones of one function."""

from collections.abc import Sequence

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.names import function_name, printable
from markpatch.patching.copies.checker import CopyChecker
from markpatch.patching.copies.symbols import is_clone

_MOST_LISTED = 20


def copies_in_place_of(elf: ElfFile, name: str) -> str | None:
    """Return the clones and the inlined copies that are left of a function which has no code of its own, if any."""
    return CopyChecker(ProgramAnalysis(Program(elf))).copies_in_place_of(name)


def choose_copy_of_line(elf: ElfFile, line: str, addresses: Sequence[int], ignores_copies: bool) -> tuple[int, str]:
    """Return the one copy of a line that assembly or bytes are for, and a notice of the others. Raises RefusedError.

    Such a patch is written for the registers of one copy. That is the one in the line's own function.
    """
    own = [address for address in addresses if _is_in_own_function(elf, address)]
    if len(own) == 1 and ignores_copies:
        others = _listed(elf, [address for address in addresses if address != own[0]])
        return own[0], f"{elf.path}: {line}: the patch misses the line's other copies: {others}"
    way = "; --ignore-copies patches only the one in its own function" if len(own) == 1 else ""
    raise RefusedError(
        f"{elf.path}: {line} could be any of {len(addresses)} places, since the compiler has copied the line: "
        f"{_listed(elf, addresses)}",
        f"{elf.path}: patch each copy by its address, or use --call, which goes to all of them{way}",
    )


def _is_in_own_function(elf: ElfFile, address: int) -> bool:
    from markpatch.dwarf.debug_info import debug_info_of
    from markpatch.dwarf.inlines import inlined_at
    from markpatch.dwarf.libdw import DebugInfoError

    symbol = elf.symbols.function_at(address)
    try:
        return inlined_at(debug_info_of(elf), address) == () and not (symbol and is_clone(symbol.name or ""))
    except DebugInfoError:
        return False


def _listed(elf: ElfFile, addresses: Sequence[int]) -> str:
    texts = []
    for address in addresses[:_MOST_LISTED]:
        symbol = elf.symbols.function_at(address)
        name = symbol and (symbol.name if is_clone(symbol.name or "") else function_name(symbol.name))
        texts.append(f"{address:#x} in {printable(name)}" if name else hex(address))
    return ", ".join(texts) + (" and more" if len(addresses) > _MOST_LISTED else "")
