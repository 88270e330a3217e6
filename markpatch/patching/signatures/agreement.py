"""Decides whether code that is compiled for one declaration works with another. Anything raises DebugInfoError.

Names and qualifiers never matter, nor does what a pointer leads to. What matters is how a value is passed.
"""

from markpatch.arch.calling_convention import CallingConvention, RecordPassing
from markpatch.classes import NamedTuple
from markpatch.dwarf.classes import is_passed_by_reference
from markpatch.dwarf.constants import NORMAL_CALL, At, Tag
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import is_in_c, is_variadic, parameters_of
from markpatch.dwarf.types import Category, Type
from markpatch.probes.values.passing import plain_record_kind

_POINTERS = Category.POINTER, Category.REFERENCE
_INT_SIZE = 4
_MOST_TYPEDEFS = 16


class Signature(NamedTuple):
    """What a function takes and returns."""

    result: Type
    parameters: list[Type] | None  # with `this`; None for a declaration in C that does not list them
    is_variadic: bool
    is_prototyped: bool  # Without a prototype, callers promote a `float` and the small integers.
    convention: int  # a DW_CC_ number


def signature_of(function: Entry, pointer_size: int) -> Signature:
    """Return the signature of a definition or of a declaration."""
    is_prototyped = function.flag(At.PROTOTYPED) or not is_in_c(function)
    # gcc's entry for all the variants of a constructor has hidden parameters that only some of them take.
    listed = (each for each, located in parameters_of(function) if located or not _is_for_variants(each))
    parameters = [Type(each.reference(At.TYPE), pointer_size) for each in listed]
    return Signature(
        Type(function.reference(At.TYPE), pointer_size),
        parameters if is_prototyped or not function.flag(At.DECLARATION, is_own=True) else None,
        is_prototyped and is_variadic(function),
        is_prototyped,
        function.number(At.CALLING_CONVENTION) or NORMAL_CALL,
    )


def _is_for_variants(parameter: Entry) -> bool:
    return parameter.name in ("__in_chrg", "__vtt_parm")


def difference(own: Signature, given: Signature, convention: CallingConvention) -> str | None:
    """Return how a signature that a fix gives differs from a function's own in a way that matters, if it does."""
    if given.convention != own.convention:
        return "they have different calling conventions"
    if given.parameters and _spells_out_result_address(own, given, convention):
        given = given._replace(result=own.result, parameters=given.parameters[1:])
    if not _are_passed_alike(own.result, given.result, convention) and not _are_in_memory(own, given, convention):
        return "the results differ"
    if own.parameters is None or given.parameters is None:
        return None
    if own.is_variadic != given.is_variadic:
        return "only one of them takes `...`"
    if len(own.parameters) != len(given.parameters):
        return f"they take {len(own.parameters)} and {len(given.parameters)} arguments"
    for number, (first, second) in enumerate(zip(own.parameters, given.parameters, strict=True), 1):
        is_promoted = not own.is_prototyped and _is_promotion(first, second)
        if not is_promoted and not _are_passed_alike(first, second, convention) and not _is_address_of(first, second):
            return f"argument {number} differs"
    return None


def _are_passed_alike(own: Type, given: Type, convention: CallingConvention) -> bool:
    if _is_pointer(own) or _is_pointer(given):
        return all(_is_pointer(each) or _is_pointer_sized(each) for each in (own, given))
    if own.is_integer and given.is_integer:  # A small one is widened by its sign, and the other side relies on that.
        return own.size == given.size and (own.category is given.category or (own.size or 0) >= _INT_SIZE)
    if own.category is not given.category:
        return False
    if own.category is not Category.RECORD:
        return own.size == given.size
    if not own.is_complete or not given.is_complete:
        return True
    if is_passed_by_reference(own) != is_passed_by_reference(given) or own.size != given.size:
        return False
    kinds = plain_record_kind(own, convention), plain_record_kind(given, convention)
    return None in kinds or kinds[0] == kinds[1] or is_passed_by_reference(own)


def _is_pointer(type: Type) -> bool:
    """Return whether a type is a pointer, a reference, or a transparent union such as glibc's for socket addresses."""
    if type.entry is not None and type.entry.tag == Tag.UNION_TYPE and type.size == type.pointer_size:
        return all(member.type.category is Category.POINTER for member in type.members)
    return type.category in _POINTERS


def _is_pointer_sized(type: Type) -> bool:
    """Return whether a type is named `intptr_t` or `uintptr_t`, which is a pointer on purpose."""
    entry = type.declared
    for _ in range(_MOST_TYPEDEFS):
        if entry is None or entry.name in ("intptr_t", "uintptr_t"):
            break
        entry = entry.reference(At.TYPE)
    return entry is not None and type.is_integer and type.size == type.pointer_size


def _is_promotion(own: Type, given: Type) -> bool:
    if own.category is Category.FLOAT:
        return given.category is Category.FLOAT and given.size == max(own.size or 0, 8)
    return own.is_integer and given.is_integer and given.size == max(own.size or 0, _INT_SIZE)


def _is_address_of(own: Type, given: Type) -> bool:
    """Return whether a pointer stands for an object of a C++ class that is passed by its address."""
    is_class = own.category is Category.RECORD and (not own.is_complete or is_passed_by_reference(own))
    return is_class and given.category in _POINTERS


def _is_returned_in_memory(result: Type, convention: CallingConvention) -> bool:
    if result.category is not Category.RECORD:
        return False
    if not result.is_complete or is_passed_by_reference(result):
        return True
    kind = plain_record_kind(result, convention)
    return kind is not None and (kind.is_by_reference or convention.has_hidden_pointer(kind))


def _are_in_memory(own: Signature, given: Signature, convention: CallingConvention) -> bool:
    """Return whether two results have one size, and both go where the caller says."""
    are_in_memory = all(_is_returned_in_memory(each.result, convention) for each in (own, given))
    return are_in_memory and own.result.size == given.result.size


def _spells_out_result_address(own: Signature, given: Signature, convention: CallingConvention) -> bool:
    """Return whether a fix takes the address for a result as its first parameter, where that is how it is passed."""
    if own.parameters is None or given.parameters is None or len(given.parameters) != len(own.parameters) + 1:
        return False
    if convention.records not in (RecordPassing.BY_WORDS, RecordPassing.SPLIT):
        return False
    is_void = given.result.category is Category.VOID and not convention.returns_hidden_pointer
    has_address = given.parameters[0].category in _POINTERS and (is_void or given.result.category in _POINTERS)
    return has_address and _is_returned_in_memory(own.result, convention)


def are_stored_alike(own: Type, given: Type) -> bool:
    """Return whether code for one declaration of a variable reads and writes another's bytes as they are meant.

    A structure may be declared in part, and an array of characters stands for any variable's bytes.
    """
    if given.category is Category.ARRAY:
        if own.category is Category.ARRAY and own.target.category is not Category.ARRAY:
            return given.target.size == 1 or are_stored_alike(own.target, given.target)
        is_bytes = given.target.size == 1 and own.category not in _POINTERS
        return is_bytes or own.category in (Category.ARRAY, Category.RECORD)
    if given.category in (Category.RECORD, Category.VOID) or own.category in (Category.OTHER, Category.VOID):
        return own.size is None or given.size is None or given.size <= own.size
    if _is_pointer(own) or _is_pointer(given):
        return all(_is_pointer(each) or _is_pointer_sized(each) for each in (own, given))
    return own.size == given.size and (own.category is given.category or (own.is_integer and given.is_integer))
