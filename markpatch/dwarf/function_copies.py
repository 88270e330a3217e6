"""Finds every inlined copy of a function, in any unit. Anything here raises DebugInfoError on damage.

inlined_calls.py answers a simpler question for traces, and may answer "maybe" to save time.
"""

import ctypes
import functools
import os
from collections.abc import Collection, Iterable
from ctypes import byref

from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import LTO_UNIT, At
from markpatch.dwarf.debug_info import DebugInfo
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import is_by_gcc, is_in_assembly, original_of
from markpatch.dwarf.inlines import bare_name_of
from markpatch.dwarf.libdw import DwarfDie, FunctionVisitor, libdw
from markpatch.dwarf.lines import SourceLine, called_at, declared_at
from markpatch.dwarf.name_search import NameSearch
from markpatch.names import bare_name

_WAS_INLINED = 1, 3  # DW_INL_inlined and DW_INL_declared_inlined


class InlinedCopy(NamedTuple):
    """One inlined call."""

    address: int | None  # of some of its code; None if it has none, or the linker has discarded that
    call: SourceLine | None
    is_own_part: bool  # gcc has split the function, and inlined one piece into the other


class FunctionCopies:
    """Searches one file's debug information."""

    def __init__(self, info: DebugInfo) -> None:
        self._info, self._search = info, NameSearch(info)

    def definition_at(self, address: int, symbol: str) -> Entry | None:
        """Return the function with a symbol that starts at an address, even if a linker has folded it into another."""
        found = self._info.function_at(address, symbol)
        if found is None or all(span.start != address for span in found.ranges()):
            return None
        return found

    def has_definition(self, symbol: str) -> bool:
        """Return whether the source defines a function with a symbol, as it does not for a mere alias."""
        found = (each for _, each in self._search.definitions([symbol]) if not is_in_assembly(each))
        return any((each.linkage_name or each.name) == symbol for each in found)

    def of_function(self, function: Entry | None, symbols: Collection[str]) -> list[InlinedCopy]:
        """Return the inlined copies of a function, given its entry if it has one, and its global symbols."""
        if function is None:
            return self._copies_of(self._externals(symbols))
        original = original_of(function)
        origins = [(function.unit, each) for each in _origins_of(function)]
        if function.flag(At.EXTERNAL):
            if self._info.has_plain_units or _may_be_in_other_units(function):
                origins += self._externals({*symbols, original.linkage_name or original.name or ""})
        elif _may_be_in_other_units(function):
            namesakes = self._search.definitions([original.linkage_name or original.name or ""])
            origins += ((unit, each) for unit, each in namesakes if is_same_function(each, function))
        return self._copies_of(origins)

    def of_name(self, name: str) -> list[InlinedCopy]:
        """Return the inlined copies of any function with a symbol, or with a name such as `Cart::total`."""
        bare = bare_name(name)
        found = self._search.definitions({name, bare.rpartition("::")[2]})
        return self._copies_of(
            (unit, each) for unit, each in found if name == each.linkage_name or bare_name_of(each) == bare
        )

    def _externals(self, symbols: Collection[str]) -> list[tuple[Entry, Entry]]:
        found = self._search.definitions(symbols) if symbols else ()
        return [
            (unit, each)
            for unit, each in found
            if each.flag(At.EXTERNAL) and (each.linkage_name or each.name) in symbols
        ]

    def _copies_of(self, origins: Iterable[tuple[Entry, Entry]]) -> list[InlinedCopy]:
        """Return the calls that were made from some entries, each of which was found through a unit."""
        searches: dict[tuple[Entry, Entry], None] = {}
        for unit, origin in dict.fromkeys(origins):
            if not origin.ranges():
                searches |= dict.fromkeys((each, origin) for each in [unit, *self._other_units_with(origin)])
        calls = dict.fromkeys(call for unit, origin in searches for call in _inlined_calls(unit, origin))
        return [InlinedCopy(_address_of(call), called_at(call), _is_own_part(call)) for call in calls]

    def _other_units_with(self, origin: Entry) -> list[Entry]:
        """Return the units into which link-time optimization may have inlined a function of another."""
        if not self._optimized_together:
            return []
        referring = self._search.units_referring_to(origin)
        return self._optimized_together if referring is None else list(map(self._info.contents_of, referring))

    @functools.cached_property
    def _optimized_together(self) -> list[Entry]:
        """The units that may come from link-time optimization. Only gcc marks those."""
        units = map(self._info.contents_of, self._info.units)
        return [unit for unit in units if unit.name == LTO_UNIT or not is_by_gcc(unit)]


def is_same_function(first: Entry, second: Entry) -> bool:
    """Return whether two entries come from one function of the source, which may be a static one in a header."""
    first, second = original_of(first), original_of(second)
    if first == second:
        return True
    if (first.name, first.linkage_name) != (second.name, second.linkage_name) or first.unit == second.unit:
        return False
    return (first.flag(At.EXTERNAL) and second.flag(At.EXTERNAL)) or _source_of(first) == _source_of(second) is not None


def says_inlined(function: Entry) -> bool | None:
    """Return whether gcc has inlined a function in its own unit, even if no code is left of that. None if unknown."""
    if not is_by_gcc(function) or function.unit.name == LTO_UNIT:
        return None
    return original_of(function).number(At.INLINE) in _WAS_INLINED


def merged_names(function: Entry) -> set[str]:
    """Return the symbols of the functions in one's unit that gcc has merged into others with the same code.

    Such a function is defined, and has neither code of its own nor copies.
    """
    if not is_by_gcc(function) or function.unit.name == LTO_UNIT:
        return set()
    functions = function.unit.functions()
    codeless = {each for each in functions if not each.has(At.INLINE) and not each.ranges()}
    codeless -= {original_of(each) for each in functions if each not in codeless} if codeless else set()
    return {each.linkage_name or each.name or "" for each in codeless}


def _source_of(function: Entry) -> SourceLine | None:
    """Return a function's line, with the full path of its file."""
    if (declared := declared_at(function)) is None:
        return None
    return declared._replace(file=os.path.normpath(os.path.join(function.unit.text(At.COMP_DIR) or "", declared.file)))


def _origins_of(function: Entry) -> list[Entry]:
    """Return the abstract entries that a function is a copy of. After LTO there may be two."""
    return [each for each in (function.reference(At.ABSTRACT_ORIGIN, is_own=True), original_of(function)) if each]


def _may_be_in_other_units(function: Entry) -> bool:
    """Return whether other units may have their own entry for a function: from a header, or from clang's ThinLTO."""
    original = original_of(function)
    declared, own_file = declared_at(original), original.unit.name
    is_own = declared and own_file and os.path.basename(declared.file) == os.path.basename(own_file)
    return not is_own or not is_by_gcc(function)


def _inlined_calls(unit: Entry, origin: Entry) -> list[Entry]:
    """Return a unit's inlined calls of an abstract entry, which may be in another unit."""
    dies: list[DwarfDie] = []

    def visit(die: "ctypes._Pointer[DwarfDie]", _: object) -> int:
        dies.append(DwarfDie.from_buffer_copy(die[0]))
        return 0

    # libdw searches the unit that it is given for references to the place that it is given.
    subject = DwarfDie(origin.die.place, unit.die.unit)
    libdw().dwarf_func_inline_instances(byref(subject), FunctionVisitor(visit), None)
    return [Entry(die, origin) for die in dies]


def _address_of(call: Entry) -> int | None:
    return next((span.start for span in call.ranges()), None) or call.entry_address() or None


def _is_own_part(call: Entry) -> bool:
    """Return whether an inlined call is said to be made at its function's own name."""
    origin = original_of(call)
    declared = origin.number(At.DECL_LINE), origin.number(At.DECL_COLUMN)
    return is_by_gcc(call) and (call.number(At.CALL_LINE), call.number(At.CALL_COLUMN)) == declared
