"""Finds the static variables and functions that a fix cannot use as the source declares them.

A compiler that sees every use of a static may change it under its own name. This needs no debug information in the
target, though it uses any that there is.
"""

import contextlib
from collections.abc import Iterator

from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.reliance import Reliance
from markpatch.dwarf.constants import At, Operator, Tag
from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.name_search import NameSearch
from markpatch.dwarf.types import Type
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import STT_FUNC, Symbol
from markpatch.names import printable
from markpatch.patching.wrappers.conventions import what_is_dropped, why_result_is_moved
from markpatch.patching.wrappers.prototypes import declared_prototype, prototype_at

_DEEPEST = 64  # qualifiers, typedefs and arrays around a type
_AROUND_A_TYPE = Tag.TYPEDEF, Tag.CONST_TYPE, Tag.VOLATILE_TYPE, Tag.ATOMIC_TYPE, Tag.ARRAY_TYPE


def why_changed(analysis: ProgramAnalysis, fix: ElfFile, symbol: Symbol, is_by_clang: bool) -> Iterator[str]:
    """Yield a message if a static of the target, which a fix names, is not what its source says."""
    name = printable(symbol.name)
    with contextlib.suppress(DebugInfoError):  # The signature checker tells of that.
        if symbol.type == STT_FUNC:
            why = _about_function(analysis, fix, symbol)
        else:
            why = _about_variable(analysis, fix, symbol, is_by_clang)
        if why:
            yield f"{fix.path}: cannot link '{name}': {why}; --define {name}={name} binds it as it is"


def _about_variable(analysis: ProgramAnalysis, fix: ElfFile, symbol: Symbol, is_by_clang: bool) -> str | None:
    elf = analysis.elf
    given = next(_entries(fix, Tag.VARIABLE, symbol.name), None)
    own = next((each for each in _entries(elf, Tag.VARIABLE, symbol.name) if each.has(At.LOCATION)), None)
    if analysis.is_read_only(symbol.value):
        if any(each and Tag.CONST_TYPE in _qualifiers(each) for each in (given, own)):
            return None
        return (
            f"{elf.path} never writes this static, so it is read-only, and its value may be built into the code; "
            "declare it const"
        )
    if not is_by_clang or symbol.size != 1:
        return None
    shrunk = "this static, which only has two values, to a flag"
    if own:
        is_computed = any(step.code == Operator.STACK_VALUE for step in own.location_at(0) or ())
        size = Type(own.reference(At.TYPE), elf.pointer_size).size
        return f"clang has reduced {shrunk}" if is_computed or size != 1 else None
    if given is None:
        return f"clang may have reduced {shrunk}"
    return None if Type(given.reference(At.TYPE), elf.pointer_size).size in (1, None) else f"clang has reduced {shrunk}"


def _about_function(analysis: ProgramAnalysis, fix: ElfFile, symbol: Symbol) -> str | None:
    elf = analysis.elf
    entry = CodeEntry(elf.architecture.isa_of_pointer(symbol.value).name, elf.code_address(symbol.value))
    reliance = Reliance(analysis, Clobbers(analysis))
    if described := prototype_at(elf, *entry):  # Its debug information shows any other change.
        return why_result_is_moved(reliance, entry, described)
    given = next(_entries(fix, Tag.SUBPROGRAM, symbol.name), None)
    if given is None:
        return "clang may have dropped an argument of this static function, and neither file has debug information"
    return what_is_dropped(reliance, entry, declared_prototype(given, entry.isa), checked=None)


def _entries(elf: ElfFile, tag: int, name: str) -> Iterator[Entry]:
    if elf.dwarf_file.has_debug_information:
        yield from NameSearch(debug_info_of(elf)).outside_functions(tag, name)


def is_volatile(elf: ElfFile, name: str) -> bool:
    """Return whether a file's debug information has a variable of a name, and each such is volatile or atomic."""
    with contextlib.suppress(DebugInfoError):
        variables = list(_entries(elf, Tag.VARIABLE, name))
        return bool(variables) and all(_qualifiers(each) & {Tag.VOLATILE_TYPE, Tag.ATOMIC_TYPE} for each in variables)
    return False


def _qualifiers(variable: Entry) -> set[int]:
    """Return the tags of the qualifiers that a variable or its elements have, with those of typedefs and arrays."""
    declared, found = variable.reference(At.TYPE), set()
    for _ in range(_DEEPEST):
        if declared is None or declared.tag not in _AROUND_A_TYPE:
            break
        found.add(declared.tag)
        declared = declared.reference(At.TYPE)
    return found
