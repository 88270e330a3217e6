"""Finds out whether calls of a function were inlined. Anything here raises DebugInfoError on damage."""

import ctypes
import functools
import os
from collections.abc import Iterable
from ctypes import byref
from typing import Literal

from markpatch.dwarf.constants import LTO_UNIT, At
from markpatch.dwarf.debug_info import DebugInfo
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import original_of
from markpatch.dwarf.libdw import DwarfDie, FunctionVisitor, libdw
from markpatch.dwarf.lines import declared_at

Inlining = Literal["no", "yes", "maybe"]

_MOST_SEARCHED = 2 << 20  # bytes; all the units of a larger file would take too long to search
_MOST_CALLS = 16  # This many inlined calls of one function are looked at.
_GO_ON, _STOP = 0, 1  # what a visitor returns


class InlinedCalls:
    """Searches one file's debug information for inlined calls."""

    def __init__(self, info: DebugInfo) -> None:
        self._info = info

    def of_function(self, address: int, symbol: str | None) -> Inlining:
        """Return whether the function at an address is also inlined somewhere.

        Other units than its own can have inlined it only if it is defined in a header, or by LTO.
        """
        if (function := self._info.function_at(address, symbol)) is None:
            return "no"
        unit, original = function.unit, original_of(function)
        origins = {original, function.reference(At.ABSTRACT_ORIGIN, is_own=True) or function} - {function}
        is_from_lto = unit.name == LTO_UNIT
        if (not is_from_lto or self._is_small) and any(_is_inlined_in(unit, origin) for origin in origins):
            return "yes"
        if not is_from_lto and not _is_shared_by_header(original, unit):
            return "no"
        if not self._is_small:
            return "maybe" if is_from_lto or _may_be_optimized(unit) else "no"
        name = original.linkage_name or original.name
        same = (each for each in self.named(original.name or "") if (each.linkage_name or each.name) == name)
        return "yes" if any(map(self.is_inlined, same)) else "no"

    def named(self, name: str) -> Iterable[Entry]:
        """Return the abstract entries of the functions that have a name, which is without scopes or arguments."""
        return self._abstract_functions.get(name.partition("<")[0], ())

    def may_be_optimized(self, address: int) -> bool:
        """Return whether the code at an address has debug information, which does not rule out any inlining."""
        unit = self._info.unit_at(address)
        return unit is not None and _may_be_optimized(unit)

    def is_inlined(self, abstract: Entry) -> bool:
        """Return whether any call was made from a function's abstract entry."""
        return any(_is_inlined_in(unit, abstract) for unit in {abstract.unit, *self._lto_units})

    @property
    def _is_small(self) -> bool:
        return self._info.size <= _MOST_SEARCHED

    @functools.cached_property
    def _lto_units(self) -> list[Entry]:
        return [unit for unit in self._info.units if unit.name == LTO_UNIT]

    @functools.cached_property
    def _abstract_functions(self) -> dict[str, list[Entry]]:
        """The definitions that have no code of their own, by name."""
        found: dict[str, list[Entry]] = {}
        for unit in self._info.units:
            for function in self._info.contents_of(unit).functions():
                if function.has(At.INLINE, is_own=True) or (self._lto_units and not function.ranges()):
                    found.setdefault((function.name or "").partition("<")[0], []).append(function)
        return found


def _is_shared_by_header(function: Entry, unit: Entry) -> bool:
    declared = declared_at(function)
    return declared is not None and os.path.basename(declared.file) != os.path.basename(unit.name or declared.file)


def _may_be_optimized(unit: Entry) -> bool:
    """Return False if the compiler's options are recorded, as gcc's are, and show that it did not optimize."""
    options = [word for word in (unit.text(At.PRODUCER) or "").split() if word.startswith("-")]
    return not options or ["-O0", *(option for option in options if option.startswith("-O"))][-1] != "-O0"


def _is_inlined_in(unit: Entry, abstract: Entry) -> bool:
    """Return whether a unit has an inlined call of an abstract entry.

    gcc may split a function, and inline one piece into the other. That looks like a call from the function's own name.
    """
    declared, calls = (abstract.number(At.DECL_LINE), abstract.number(At.DECL_COLUMN)), []

    def visit(die: "ctypes._Pointer[DwarfDie]", _: object) -> int:
        calls.append(Entry(DwarfDie.from_buffer_copy(die[0]), abstract))
        return _GO_ON if len(calls) < _MOST_CALLS else _STOP

    # libdw searches the unit that it is given for references to the place that it is given.
    subject = DwarfDie(abstract.die.place, unit.die.unit)
    libdw().dwarf_func_inline_instances(byref(subject), FunctionVisitor(visit), None)
    return any((call.number(At.CALL_LINE), call.number(At.CALL_COLUMN)) != declared for call in calls)
