"""Knows how far a function can be trusted to take its arguments and give its result as its declaration says."""

from markpatch.arch.code import STUBS
from markpatch.dwarf.constants import NORMAL_CALL, At
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import is_by_gcc, parameters_of
from markpatch.model import IsaName
from markpatch.names import has_other_parameters, may_lack_result
from markpatch.probes.fields import Location
from markpatch.probes.values.objects import TypedObject
from markpatch.probes.values.storage import Computed, Constant, Lost
from markpatch.regexes import regex

CHANGED_AT_ONCE = Lost("the function changes it before its first instruction")
_OPTIMIZATION = regex(r" -O(\S*)")
_CLANG_BEFORE_15 = regex(r"clang version (\d|1[0-4])\.")  # It does not mark a function that it has changed.


def is_unoptimized(function: Entry) -> bool:
    """Return whether a function keeps each variable in one place of its frame, from the end of its prologue on."""
    if any(located and located.has_location_list() for _, located in parameters_of(function)):
        return False
    producer = function.unit.text(At.PRODUCER) or ""
    if producer.startswith("GNU") and " -" in producer:  # gcc records its options.
        return _OPTIMIZATION.findall(producer)[-1:] in ([], ["0"])
    return not function.flag(At.CALL_ALL_CALLS) and not function.flag(At.GNU_ALL_CALL_SITES)


def follows_convention(function: Entry, symbol: str, isa: IsaName) -> bool:
    """Return whether a function is called as any other file would call it.

    clang may change a static one. gcc renames one that it changes, except to pass in registers where no others do.
    """
    is_normal = function.number(At.CALLING_CONVENTION) in (None, NORMAL_CALL)
    is_kept = function.flag(At.EXTERNAL) or (is_by_gcc(function) and bool(STUBS[isa].convention.integers))
    return is_normal and (is_kept or is_unoptimized(function)) and not has_other_parameters(symbol)


def possibly_assigned(function: Entry, parameters: dict[str, TypedObject]) -> dict[str, TypedObject]:
    """Return as lost those parameters whose locations at the entry may show what the first statements assign to them.

    Only gcc keeps the earlier location of a parameter when such a statement needs no instruction.
    """
    places = [parameter.storage for parameter in parameters.values()]
    found = {}
    for (name, parameter), (_, located) in zip(parameters.items(), parameters_of(function), strict=True):
        place = parameter.storage
        if isinstance(place, Constant):  # A static function's callers may all pass the same.
            is_doubtful = function.flag(At.EXTERNAL) or (located is not None and located.has_location_list())
        else:
            is_sum = isinstance(place, Computed) and place.value != Location(0, place.value.base)
            is_doubtful = is_sum or (not isinstance(place, Lost) and places.count(place) > 1)
        if is_doubtful:
            found[name] = parameter._replace(storage=CHANGED_AT_ONCE)
    return found


def keeps_result(function: Entry, symbol: str) -> bool:
    """Return whether a function still gives its result, which a compiler may drop if no caller uses it."""
    if may_lack_result(symbol) or function.number(At.CALLING_CONVENTION) not in (None, NORMAL_CALL):
        return False
    is_unmarked = _CLANG_BEFORE_15.search(function.unit.text(At.PRODUCER) or "") and not function.flag(At.EXTERNAL)
    return not is_unmarked or is_unoptimized(function)
