"""Turns a PLACE as users write it into an address.

A PLACE is a number, `NAME` or `NAME+OFFSET`, `FILE:LINE`, or `bytes:HEX`. NAME is a symbol, or a name as -f takes it.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.dwarf.line_names import source_line
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import SHF_ALLOC, SHF_EXECINSTR
from markpatch.elf.objects import ObjectFile
from markpatch.elf.symbols import STT_FILE, STT_FUNC, STT_GNU_IFUNC, STT_TLS, Symbol
from markpatch.errors import RefusedError
from markpatch.model import IsaName
from markpatch.patching.byte_patterns import addresses_matching, data_matching, parse_byte_pattern
from markpatch.probes.function_names import FunctionNames
from markpatch.regexes import regex

_NAME_AND_OFFSET = regex(r"(.+?)(?:\s*([+-])\s*(\d\w*))?", re.DOTALL)
_BYTES = "bytes:"
_MOST_SHOWN, _MOST_COUNTED = 4, 1000


class Spot(NamedTuple):
    """An address in one file, which may be a member of an archive."""

    elf: ElfFile
    address: int


class SeveralPlacesError(RefusedError):
    """A PLACE stands for more than one address."""

    def __init__(self, message: str, spots: Sequence[Spot] = ()) -> None:
        super().__init__(message)
        self.spots = spots


class UndefinedNameError(RefusedError):
    """None of some files defines the NAME of a PLACE."""

    def __init__(self, message: str, files: Sequence[ElfFile] = (), name: str = "") -> None:
        super().__init__(message)
        self.files, self.name = files, name


class Named(NamedTuple):
    """A parsed expression: a name and an offset from it. A plain number is an offset with no name."""

    name: str | None
    offset: int


def parse_named(text: str) -> Named:
    """Parse a number, NAME, NAME+OFFSET or NAME-OFFSET. Raises ValueError with the cause."""
    match = _NAME_AND_OFFSET.fullmatch(text.strip())
    if match is None:
        raise ValueError("it is empty")
    offset = _number(match[3]) * (-1 if match[2] == "-" else 1) if match[3] else 0
    is_number = match[1][0].isdigit() and ":" not in match[1]  # A source file's name may start with a digit.
    return Named(None, _number(match[1]) + offset) if is_number else Named(match[1], offset)


def name_in(place: str | int) -> str | None:
    """Return the NAME or the FILE:LINE of a PLACE that has been found, or None if it is a number or some bytes."""
    return None if isinstance(place, int) or _is_pattern(place.strip()) else parse_named(place).name


def place_text(place: str | int) -> str:
    """Return a PLACE as it is shown to the user."""
    return hex(place) if isinstance(place, int) else place


def _is_pattern(text: str) -> bool:
    return text.startswith(_BYTES) and not text.startswith(f"{_BYTES}:")


def _number(text: str) -> int:
    try:
        return int(text, 0)
    except ValueError:
        raise ValueError(f"'{text}' is not a number; a hexadecimal one starts with 0x") from None


def definitions(elf: ElfFile, name: str) -> list[Symbol]:
    """Return the symbols of a name that a file defines, one for each address. A fix's namesakes do not count."""
    symbols = elf.symbols.named(name) + elf.symbols.starting_with(name.encode(errors="replace") + b"@")
    symbols = [symbol for symbol in symbols if symbol.is_defined and symbol.type != STT_FILE]
    own = [symbol for symbol in symbols if not any(start <= symbol.value < end for start, end in elf.added_ranges)]
    if isinstance(elf, ObjectFile):
        own = [symbol for symbol in own if not elf.is_from_fix(symbol)]
    return list({symbol.value: symbol for symbol in own or symbols}.values())


def near_names(files: Sequence[ElfFile], name: str) -> str:
    """Return a hint to add to the message for a name that no file has. It may be empty."""
    import difflib

    start = name[:1].encode(errors="replace")
    symbols = (symbol for elf in files for symbol in elf.symbols.starting_with(start))
    names = {symbol.name for symbol in symbols if symbol.type != STT_FILE} - {name}
    if near := difflib.get_close_matches(name, sorted(names), 1):
        return f" (did you mean '{near[0]}'?)"
    return "" if all(elf.has_symbol_table for elf in files) else "; the file is stripped"


def find_place(where: str, files: Sequence[ElfFile], place: str | int, may_be_data: bool = False) -> Spot:
    """Return the one address that a PLACE stands for in some files. Raises RefusedError.

    In an archive, `MEMBER:` may come first. In an object file, a section's name counts as a symbol.
    """
    text = hex(place) if isinstance(place, int) else place
    member, _, rest = text.partition(":")
    if chosen := [elf for elf in files if elf.path == f"{where}({member})"]:
        files, text = chosen, rest
    try:
        if _is_pattern(text):
            return _only_match(where, files, text, may_be_data)
        named = parse_named(text)
    except ValueError as why:
        raise RefusedError(f"{where}: '{text}' is not a place: {why}") from None
    spots = [spot for elf in files for spot in _spots(elf, named, may_be_data)]
    if len({spot.elf for spot in spots}) > len({spot.elf.path for spot in spots}):
        raise RefusedError(f"{where}: {text} is in several members of one name; take one out with `ar xN`")
    if len(spots) > 1:
        shown = ", ".join(_choice_text(where, spot, named) for spot in spots[:_MOST_SHOWN])
        raise SeveralPlacesError(
            f"{where}: {text} could be any of {len(spots)} places; name one, such as {shown}", spots
        )
    if spots:
        return spots[0]
    if named.name is None:
        raise RefusedError(f"{where}: it has no code at {named.offset:#x}")
    message = f"{where}: it defines no symbol '{named.name}'{near_names(files, named.name)}"
    raise UndefinedNameError(message, files, named.name) if files else RefusedError(message)


def left_of(elf: ElfFile, name: str) -> str:
    """Return a hint that names the clones and the inlined copies of a function with no symbol. It may be empty."""
    from markpatch.patching.copies.several_places import copies_in_place_of

    copies = copies_in_place_of(elf, name)
    return f"; the compiler has left only {copies}" if copies else ""


def _only_match(where: str, files: Sequence[ElfFile], text: str, may_be_data: bool) -> Spot:
    """Return where a `bytes:` pattern is. Raises ValueError if it is malformed, and RefusedError unless it is once."""
    pattern = parse_byte_pattern(text.removeprefix(_BYTES))
    found = (Spot(elf, address) for elf in files for address in addresses_matching(elf, pattern))
    spots = list(itertools.islice(found, _MOST_COUNTED))
    if may_be_data:
        found = (Spot(elf, address) for elf in files for address in data_matching(elf, pattern))
        spots += itertools.islice(found, _MOST_COUNTED - len(spots))
    # An earlier patch's trampoline has a copy of the instructions that it has displaced.
    spots = [spot for spot in spots if not any(a <= spot.address < b for a, b in spot.elf.added_ranges)] or spots
    if not spots:
        raise RefusedError(f"{where}: {text} is nowhere in its code{' or data' * may_be_data}")
    if len(spots) > 1:
        count = f"{len(spots)} or more" if len(spots) == _MOST_COUNTED else len(spots)
        shown = ", ".join(_place_text(where, spot) for spot in spots[:_MOST_SHOWN])
        raise RefusedError(f"{where}: {text} matches at {count} places, such as {shown}; give more bytes")
    return spots[0]


def stated_isa(elf: ElfFile, place: str | int) -> IsaName | None:
    """Return the instruction set that a PLACE names by its mode bit, if it is a number that has that bit set.

    A number without the bit says nothing, since disassemblers print addresses so in either mode.
    """
    name, number = (None, place) if isinstance(place, int) else parse_named(place)
    if name is not None or not number & elf.architecture.mode_mask:
        return None
    return elf.architecture.isa_of_pointer(number).name


def _spots(elf: ElfFile, named: Named, may_be_data: bool) -> Iterator[Spot]:
    """Yield each address of a file that an expression can stand for. In an object, a number counts in every section."""
    is_object = isinstance(elf, ObjectFile)
    sections = [section for section in elf.sections if is_object and section.flags & SHF_EXECINSTR]
    if named.name is None:
        if not is_object:
            is_data = may_be_data and (not elf.is_code(named.offset) or elf.symbols.mapping_at(named.offset) == "d")
            yield Spot(elf, named.offset if is_data else elf.code_address(named.offset))
        for section in sections:
            if 0 <= named.offset < section.size:
                yield Spot(elf, elf.code_address(section.address + named.offset))
        return
    if not is_object and source_line(named.name):
        yield from (Spot(elf, address + named.offset) for address in line_beginnings(elf, named.name))
        return
    symbols = definitions(elf, named.name)
    if any(symbol.type == STT_TLS for symbol in symbols):
        raise RefusedError(f"{elf.path}: '{named.name}' is thread-local, so it has no one address")
    if may_be_data:
        sections = [section for section in elf.sections if section.flags & SHF_ALLOC]
    extents = [(_start_of(elf, symbol), symbol.size) for symbol in symbols]
    extents = extents or [(section.address, section.size) for section in sections if section.name == named.name]
    extents = extents or list(_functions(elf, named.name))
    for start, size in extents:
        if not may_be_data and not elf.is_code(start):
            raise RefusedError(f"{elf.path}: '{named.name}' is not code")
        if (size and not 0 <= named.offset < size) or not elf.keeps_distance(start, start + named.offset):
            raise RefusedError(f"{elf.path}: '{named.name}' has {size:#x} bytes, so {named.offset:+#x} is outside it")
        yield Spot(elf, start + named.offset)


def _start_of(elf: ElfFile, symbol: Symbol) -> int:
    """Return a symbol's address. Only a function's value has a mode bit."""
    return elf.code_address(symbol.value) if symbol.type in (STT_FUNC, STT_GNU_IFUNC) else symbol.value


def _indirect_functions(spot: Spot) -> list[Symbol]:
    """Return the indirect functions whose resolver a spot is in."""
    elf, address = spot
    function = elf.symbols.function_at(address)
    start = function.start if function else address
    return [symbol for symbol in elf.symbols.of_type(STT_GNU_IFUNC) if _start_of(elf, symbol) == start]


def check_direct(spot: Spot, place: str | int) -> None:
    """Raise RefusedError if a PLACE names an indirect function, whose symbol leads to code that no caller runs."""
    elf, indirect = spot.elf, _indirect_functions(spot)
    if isinstance(place, int) or not indirect or _BYTES in place:
        return
    name, start = parse_named(place).name, _start_of(elf, indirect[0])
    if name is None or source_line(name):
        return
    bare = name.rpartition(":")[2]
    if any(symbol.type != STT_GNU_IFUNC and _start_of(elf, symbol) == start for symbol in definitions(elf, bare)):
        return  # It is the resolver's own name.
    if isinstance(elf, ObjectFile) and elf.section_named(bare):
        return
    symbol_name = indirect[0].name.partition("@")[0]
    related = (
        each for prefix in ("{}.", "__{}_") for each in elf.symbols.starting_with(prefix.format(symbol_name).encode())
    )
    choices = sorted({each.name for each in related if each.type == STT_FUNC and _start_of(elf, each) != start})
    examples = f", such as {', '.join(choices[:_MOST_SHOWN])}" if choices else ""
    raise RefusedError(
        f"{elf.path}: '{name}' is an indirect function (IFUNC), whose code only chooses an implementation at start-up; "
        f"patch the implementations{examples}, or give {_place_text(elf.path, spot)} to change the choice"
    )


def line_beginnings(elf: ElfFile, line: str) -> list[int]:
    """Return where each copy of a source line begins, which is where -f traces it. Raises RefusedError."""
    from markpatch.probes.probe import UnpatchableError
    from markpatch.probes.source_lines import line_addresses

    try:
        return line_addresses(elf, line)
    except UnpatchableError as why:
        raise RefusedError(f"{elf.path}: {line}: {why}") from None


def _functions(elf: ElfFile, pattern: str) -> dict[tuple[int, int], str]:
    """Return the name of each function that a pattern of -f matches, by the start and size of each copy."""
    functions = FunctionNames(elf)
    matches = ((name, function) for name in functions.matching(pattern) for function in functions.named(name))
    return {(function.start, function.end - function.start): name for name, function in matches}


def _choice_text(where: str, spot: Spot, named: Named) -> str:
    """Describe one of the spots that an expression stands for, by a PLACE for it alone."""
    text = _name_of(spot, named) or _place_text(where, spot)
    return f"{text} (only the resolver of an indirect function)" if _indirect_functions(spot) else text


def _name_of(spot: Spot, named: Named) -> str | None:
    """Return a PLACE that names just one of the spots that an expression stands for, if a function's name does."""
    if named.name is None or isinstance(spot.elf, ObjectFile):
        return None
    functions = _functions(spot.elf, named.name)
    name = next((name for (start, _), name in functions.items() if start + named.offset == spot.address), None)
    if name is not None and len(_functions(spot.elf, name)) > 1:  # It may be one of several clones.
        symbol = spot.elf.symbols.function_at(spot.address)
        name = symbol.name if symbol and symbol.name and len(definitions(spot.elf, symbol.name)) == 1 else None
    if name is None:
        return None
    return f"'{name}{named.offset:+#x}'" if named.offset else f"'{name}'"


def _place_text(where: str, spot: Spot) -> str:
    """Return a PLACE that stands for just one spot."""
    elf, address = spot
    if not isinstance(elf, ObjectFile):
        return hex(address)
    member = "" if elf.path == where else f"{elf.path[len(where) + 1 : -1]}:"
    return f"{member}{elf.sections[elf.section_at(address) or 0].name}+{elf.public_address(address):#x}"
