"""Finds the function that each `__wrap_F` stands for."""

from collections.abc import Mapping, Sequence

from markpatch.analysis.clobbers import callee_of
from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.program import Function
from markpatch.arch.neutral import Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, Symbol
from markpatch.errors import RefusedError
from markpatch.model import IsaName
from markpatch.names import whole_name
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.places import Spot, check_direct, definitions, find_place, left_of, near_names, stated_isa

_MOST_SHOWN = 4
# For large files, 64-bit times, _FORTIFY_SOURCE and newer standards:
_SPELLINGS = (
    *("{}64", "__{}64", "__{}_time64", "__{}64_time64"),
    *("__{}_chk", "__{}64_chk", "__{}_2", "__{}64_2"),
    *("__isoc99_{}", "__isoc23_{}"),
)


class WrappedFunction(NamedTuple):
    """A function of the target that has a wrapper."""

    name: str  # the F of `__wrap_F`
    elf: ElfFile
    function: Function


class WrappedImport(NamedTuple):
    """A function that the target takes from another file, and whose uses in the target lead to a wrapper."""

    name: str
    elf: ElfFile
    symbol: Symbol  # in the dynamic symbol table


def refusal(elf: ElfFile, name: str, why: str) -> RefusedError:
    """Return the error for a function that cannot be wrapped."""
    return RefusedError(f"{elf.path}: cannot wrap '{name}': {why}")


def find_wrapped(code_map: CodeMap, name: str, defines: Mapping[str, str | int]) -> WrappedFunction | WrappedImport:
    """Return what the F of a wrapper is in a linked file. Raises RefusedError."""
    elf = code_map.elf
    if name in defines:
        place = defines[name]
        if isinstance(place, str) and not definitions(elf, place) and imports_of(elf, place):
            raise refusal(elf, name, f"'{place}' is an import; name the wrapper {WRAP_PREFIX}{place}")
        spot = find_place(elf.path, [elf], place)
        check_direct(spot, place)
        isa = stated_isa(elf, place) or _isa_by_calls(code_map, spot.address)
        return WrappedFunction(name, elf, _function_at(code_map, name, spot.address, isa))
    defined, imported = definitions(elf, name), imports_of(elf, name)
    if len(defined) + len(imported) > 1:
        raise refusal(elf, name, _choices(elf, name, defined, imported))
    if imported:
        return WrappedImport(name, elf, imported[0])
    if not defined:
        raise RefusedError(f"{elf.path}: {WRAP_PREFIX}{name} wraps nothing: {_why_missing(elf, name)}")
    (symbol,) = defined
    address = elf.code_address(symbol.value)
    if symbol.type not in (STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE) or not elf.is_code(address):
        raise refusal(elf, name, "it is not a function")
    if symbol.type == STT_GNU_IFUNC:
        check_direct(Spot(elf, address), name)
    isa = elf.architecture.isa_of_pointer(symbol.value).name if symbol.type == STT_FUNC else None
    return WrappedFunction(name, elf, _function_at(code_map, name, address, isa))


def imports_of(elf: ElfFile, name: str) -> list[Symbol]:
    """Return the dynamic symbols by which a file imports a name: one for each version."""
    return [symbol for symbol in elf.dynamic_symbols.named(name) if not symbol.is_defined]


def other_spellings(elf: ElfFile, name: str) -> list[str]:
    """Return the imports into which the C library's headers may have turned the calls of a function."""
    return [other for spelling in _SPELLINGS if imports_of(elf, other := spelling.format(name))]


def _choices(elf: ElfFile, name: str, defined: Sequence[Symbol], imported: Sequence[Symbol]) -> str:
    """Say that a name has several meanings, and how to choose one."""
    if not defined:
        return f"the file imports {len(imported)} versions of it, and {REAL_PREFIX}{name} could be only one"
    places = []
    for symbol in defined[:_MOST_SHOWN]:
        function = elf.symbols.function_at(elf.code_address(symbol.value))
        source = elf.symbols.source_file_of(function) if function and symbol.is_local else None
        places.append(f"{source.name}:{name}" if source and source.name else hex(symbol.value))
    places = places if len(set(places)) == len(places) else [hex(symbol.value) for symbol in defined[:_MOST_SHOWN]]
    count = len(defined) + len(imported)
    return f"{count} functions or versions have that name; choose one with --define {name}=PLACE: {', '.join(places)}"


def _why_missing(elf: ElfFile, name: str) -> str:
    """Say that a file has no function of some name, and what it has that is like it."""
    why = f"the file neither defines nor imports '{name}'"
    if copies := left_of(elf, name):
        return why + copies
    if others := other_spellings(elf, name):
        return f"{why}; the C library's headers have turned its calls into {', '.join(others)}"
    mangled = f"{len(name)}{name}".encode(errors="replace")
    whole = (symbol for symbol in elf.symbols.containing(mangled) if "." not in symbol.name)  # no clone or cold part
    symbols = (symbol for symbol in whole if symbol.type == STT_FUNC)
    if found := next((symbol for symbol in symbols if symbol.name.startswith("_Z") and symbol.is_defined), None):
        return f"{why}; for a C++ function, give its symbol, as in --define {name}={found.name}"
    hint = near_names([elf], name)
    return f"{why}{hint}" + (f", so give --define {name}=PLACE" if hint.endswith("stripped") else "")


def _isa_by_calls(code_map: CodeMap, address: int) -> IsaName | None:
    """Return the mode in which direct calls enter an address, where no symbol tells what is code."""
    program, modes = code_map.program, code_map.elf.architecture.instruction_sets
    if program.can_sweep(modes[0].name):
        return None
    guesses = (
        program.instruction(mode.name, guess)
        for mode in modes
        for block in program.blocks
        for guess in program.index.branch_guesses(mode.name, block, address)
    )
    entered = {callee_of(call).isa for call in guesses if call and call.transfer is Transfer.CALL}
    return entered.pop() if len(entered) == 1 else None


def _function_at(code_map: CodeMap, name: str, address: int, isa: IsaName | None) -> Function:
    """Return the function that starts at an address. Raises RefusedError."""
    elf, program = code_map.elf, code_map.program
    if elf.is_in_plt(address):
        raise refusal(elf, name, f"{address:#x} is in the PLT; name the wrapper after the import")
    try:
        located = code_map.locate(address, isa)
    except CannotPatchError as why:
        raise refusal(elf, name, f"at {address:#x}, {why}") from None
    is_listed = program.can_sweep(located.function.isa)
    symbol = elf.symbols.function_at(address)
    function = located.function
    if not is_listed:  # Only a symbol can tell where such a function starts and ends.
        ranges = ((symbol.start, symbol.end),) if symbol else ()
        function = Function(symbol and symbol.name, symbol.start if symbol else address, function.isa, ranges)
    if function.entry != address or whole_name(function.name or "") != (function.name or ""):
        holder = f"{function.name}, which starts" if function.name else "a function that starts"
        raise refusal(elf, name, f"{address:#x} is not a function's start; it is in {holder} at {function.entry:#x}")
    if symbol is None and program.stack_depth(address) not in (None, _entry_depth(elf)):
        raise refusal(elf, name, f"{address:#x} is not a function's start; it is a part that was split from one")
    if is_go(elf) and GoCode(program).holds(address):
        raise refusal(elf, name, "it is Go code, which has its own calling convention and stacks")
    return function


def _entry_depth(elf: ElfFile) -> int:
    """Return how far the stack pointer is below the caller's as a function begins."""
    return elf.pointer_size * elf.architecture.instruction_sets[0].pushes_return_address
