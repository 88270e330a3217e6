"""Resolves the names and numbers that a user's assembly refers to."""

from markpatch.analysis.plt import entry_for
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.encoder import CannotEncodeError
from markpatch.classes import NamedTuple
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_TLS, Symbol
from markpatch.patching.places import Named, definitions, near_names


class Destination(NamedTuple):
    """Where a name or a number leads."""

    address: int  # with any mode bit
    symbol: Symbol | None = None
    mode_bit: int | None = None  # for a function, the bit of its address that selects its instruction set
    is_fixed: bool = True  # whether it stays as far from the patch as it is now, even in an object file


def destination_of(analysis: ProgramAnalysis, place: int, named: Named, is_branch: bool) -> Destination:
    """Resolve a name or a number for the patch at `place`. Raises CannotEncodeError.

    In an object file, a number is an offset in the patch's own section.
    """
    elf = analysis.elf
    if named.name is None:
        address = place - elf.public_address(place) + named.offset
        if isinstance(elf, ObjectFile) and not elf.keeps_distance(place, address):
            raise CannotEncodeError(f"{named.offset:#x} is outside this section; name a symbol")
        return Destination(address)
    symbols = definitions(elf, named.name)
    if len(symbols) > 1:
        raise CannotEncodeError(f"{len(symbols)} symbols are named '{named.name}'")
    if not symbols:
        return _imported(analysis, named.name, named.offset, is_branch)
    (symbol,) = symbols
    if symbol.type == STT_TLS:
        raise CannotEncodeError(f"'{named.name}' is thread-local, so it has no one address")
    if symbol.type == STT_GNU_IFUNC and not isinstance(elf, ObjectFile):
        raise CannotEncodeError(
            f"'{named.name}' is chosen at start-up (an IFUNC), so its address is not the function's"
        )
    mode_bit = symbol.value & elf.architecture.mode_mask if symbol.type == STT_FUNC else None
    # A linker may take another file's global symbol of that name. What is inside a function is this file's for sure.
    is_own = (symbol.is_local and symbol.type != STT_GNU_IFUNC) or (symbol.type == STT_FUNC and named.offset > 0)
    is_fixed = not isinstance(elf, ObjectFile) or (is_own and elf.keeps_distance(place, symbol.value))
    return Destination(symbol.value + named.offset, symbol, mode_bit, is_fixed)


def _imported(analysis: ProgramAnalysis, name: str, offset: int, is_branch: bool) -> Destination:
    """Resolve a name that the file does not define: to an undefined symbol of an object, or to a PLT entry."""
    elf = analysis.elf
    if isinstance(elf, ObjectFile):
        for symbol in elf.symbols.named(name):
            if symbol.type == STT_TLS:
                raise CannotEncodeError(f"'{name}' is thread-local, so it has no one address")
            return Destination(symbol.value + offset, symbol, is_fixed=False)
    elif elf.imports(name):
        entry = entry_for(analysis, name) if is_branch and not offset else None
        if entry is None:
            raise CannotEncodeError(f"'{name}' is in another file, so it can only be called, and only through the PLT")
        return Destination(entry, mode_bit=elf.architecture.instruction_sets[0].mode_bit)
    raise CannotEncodeError(f"the file has no symbol '{name}'{near_names([elf], name)}")
