"""Knows how far a function can be trusted to take its arguments and give its result as its declaration says."""

from markpatch.arch.code import STUBS
from markpatch.dwarf.constants import At
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import is_by_gcc, is_variadic, parameters_of
from markpatch.dwarf.types import Category, Type
from markpatch.model import IsaName
from markpatch.names import has_other_parameters, may_lack_result
from markpatch.probes.fields import Location
from markpatch.probes.values.expressions import Machine
from markpatch.probes.values.objects import TypedObject
from markpatch.probes.values.storage import Computed, Constant, Lost, Pieces, Storage
from markpatch.regexes import regex

CHANGED_AT_ONCE = Lost("the function changes it before its first instruction")
_NORMAL_CALL = 1  # DW_CC_normal
_OPTIMIZATION = regex(r" -O(\S*)")
_WORD_CATEGORIES = Category.SIGNED, Category.UNSIGNED, Category.POINTER, Category.REFERENCE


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
    is_normal = function.number(At.CALLING_CONVENTION) in (None, _NORMAL_CALL)
    is_kept = function.flag(At.EXTERNAL) or (is_by_gcc(function) and bool(STUBS[isa].convention.integers))
    return is_normal and is_kept and not has_other_parameters(symbol)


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


def result_storage(function: Entry, symbol: str, result: Type, isa: IsaName, machine: Machine) -> Storage:
    """Return where a function's result is as it returns."""
    stubs = STUBS[isa]
    if may_lack_result(symbol) or function.number(At.CALLING_CONVENTION) not in (None, _NORMAL_CALL):
        return Lost("the compiler has changed how the function is called, and may have dropped its result")
    numbers = {name: number for number, name in stubs.dwarf_registers.items()}
    low, convention = machine.register(numbers[stubs.convention.result]), stubs.convention
    if result.category in _WORD_CATEGORIES and (result.size or 0) <= convention.pointer_size:
        return low
    if result.category in _WORD_CATEGORIES and result.size == 8 and convention.high_result:
        return Pieces(((32, low), (32, machine.register(numbers[convention.high_result]))))
    if result.category is Category.FLOAT and convention.floats and not is_variadic(function):
        return machine.register(numbers[convention.floats[0]])
    return Lost("a result of its type is not in a register that a hit can read")
