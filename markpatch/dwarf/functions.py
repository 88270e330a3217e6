"""Reads what debug information declares of a function. Anything here raises DebugInfoError if that is damaged."""

from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import At, Tag
from markpatch.dwarf.entries import Entry

C_LANGUAGES = 0x01, 0x02, 0x0C, 0x1D, 0x2C, 0x3E  # DW_LANG_C and each of its editions
_MOST_REFERENCES = 16
_ASSEMBLY = 0x8001  # DW_LANG_Mips_Assembler, which every assembler uses
_TYPE_TAGS = Tag.BASE_TYPE, Tag.POINTER_TYPE, Tag.IMPORTED_UNIT


class Parameter(NamedTuple):
    """A parameter as the source has it."""

    declared: Entry  # This has its name and its type.
    located: Entry | None  # This has its location in one copy of the function, unless the copy has dropped it.


def parameters_of(function: Entry) -> list[Parameter]:
    """Return the parameters of a function or of an inlined copy, in the order of the source.

    A compiler's copy of a function lists them in any order, and may leave some out.
    """
    own, original = _listed_parameters(function), original_of(function)
    if original == function:
        return [Parameter(parameter, parameter) for parameter in own]
    copies = {original_of(parameter): parameter for parameter in own}
    declared = _listed_parameters(original)
    if own and not copies.keys() & set(declared):  # gcc does not link the parameters of a pack to their originals.
        return [Parameter(parameter, parameter) for parameter in own]
    return [Parameter(parameter, copies.get(parameter)) for parameter in declared]


def _listed_parameters(function: Entry) -> list[Entry]:
    found = []
    for child in function.children():
        if child.tag == Tag.FORMAL_PARAMETER:
            found.append(child)
        elif child.tag == Tag.GNU_FORMAL_PARAMETER_PACK:
            found += (member for member in child.children() if member.tag == Tag.FORMAL_PARAMETER)
    return found


def original_of(entry: Entry) -> Entry:
    """Return the abstract entry of which a function, a block or a variable is a copy, or else the entry itself."""
    for _ in range(_MOST_REFERENCES):
        if (origin := entry.reference(At.ABSTRACT_ORIGIN, is_own=True)) is None:
            break
        entry = origin
    return entry


def is_by_gcc(function: Entry) -> bool:
    """Return whether gcc has compiled a function."""
    return (function.unit.text(At.PRODUCER) or "").startswith("GNU")


def is_in_c(entry: Entry) -> bool:
    """Return whether something is written in C. After link-time optimization, only its original's unit says so."""
    return (original_of(entry).unit.number(At.LANGUAGE) or entry.unit.number(At.LANGUAGE)) in C_LANGUAGES


def is_in_assembly(entry: Entry) -> bool:
    """Return whether an entry is from an assembler, which describes each label as a function."""
    return entry.unit.number(At.LANGUAGE) == _ASSEMBLY


def is_variadic(function: Entry) -> bool:
    """Return whether a function, or the type of one, takes `...`."""
    return any(child.tag == Tag.UNSPECIFIED_PARAMETERS for child in original_of(function).children())


def has_types(function: Entry) -> bool:
    """Return whether a function's entry says what it takes and returns. One from assembly or from -g1 does not."""
    if is_in_assembly(function):
        return False
    if function.has(At.TYPE) or function.flag(At.PROTOTYPED) or _listed_parameters(original_of(function)):
        return True
    return any(child.tag in _TYPE_TAGS for child in function.unit.children())
