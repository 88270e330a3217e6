"""Finds a function's arguments and its result from their declared types and the calling convention.

For arguments, that is for where debug information gives no location, as clang's often does not at an entry.
"""

from collections.abc import Iterator, Sequence

from markpatch.arch.calling_convention import ArgumentKind, CallingConvention
from markpatch.arch.stubs import ProbeStubs
from markpatch.dwarf.constants import At, Operator
from markpatch.dwarf.entries import Entry, Expression
from markpatch.dwarf.functions import C_LANGUAGES, is_variadic, parameters_of
from markpatch.dwarf.types import Category, Type
from markpatch.elf.image import overlap
from markpatch.layouts.dispatcher import OPERAND_MEMORY
from markpatch.probes.fields import Location
from markpatch.probes.values.expressions import Machine
from markpatch.probes.values.objects import TypedObject
from markpatch.probes.values.storage import OPTIMIZED_OUT, Computed, InMemory, Lost, Pieces, Storage, loaded

_WORD_CATEGORIES = Category.SIGNED, Category.UNSIGNED, Category.POINTER, Category.REFERENCE
_PASS_BY_VALUE = 5  # DW_CC_pass_by_value, by which clang marks a C++ class that is passed as C's are
_LARGEST_RECORD, _DEEPEST = 256, 8


class _UnusualTypeError(Exception):
    """It is not known how a type is passed."""


def hidden_kinds(function: Entry, convention: CallingConvention) -> list[ArgumentKind] | None:
    """Return what comes before a function's parameters, which is at most the address for its result, if known."""
    result = Type(function.reference(At.TYPE), convention.pointer_size)
    if result.category in (Category.VOID, Category.FLOAT, *_WORD_CATEGORIES):
        return []
    if (kind := _kind_of(result, function, convention)) is None:
        return None
    return [ArgumentKind(convention.pointer_size)] if convention.has_hidden_pointer(kind) else []


def parameter_kinds(function: Entry, convention: CallingConvention) -> list[ArgumentKind]:
    """Return how a function's parameters are passed, up to the first for which that is not known."""
    kinds = []
    for declared, _ in parameters_of(function):
        if (kind := _kind_of(Type(declared.reference(At.TYPE), convention.pointer_size), function, convention)) is None:
            break
        kinds.append(kind)
    return kinds


def result_kind(function: Entry, convention: CallingConvention) -> ArgumentKind | None:
    """Return how the result of a function would be passed as an argument, if it has one and that is known."""
    return _kind_of(Type(function.reference(At.TYPE), convention.pointer_size), function, convention)


def result_storage(function: Entry, result: Type, stubs: ProbeStubs, machine: Machine) -> Storage:
    """Return where a function's result is as it returns."""
    convention, numbers = stubs.convention, {name: number for number, name in stubs.dwarf_registers.items()}
    word, kind = convention.pointer_size, _kind_of(result, function, convention)
    integers = [convention.result, convention.high_result]
    if kind and not kind.is_by_reference and not convention.has_hidden_pointer(kind):
        parts = kind.parts or ([kind] if kind.is_float else [ArgumentKind(word)] * -(-kind.size // word))
        floats = list(convention.half_floats if convention.half_floats and parts[0].size == 4 else convention.floats)
        if floats or not kind.is_float:
            names = [floats.pop(0) if part.is_float else integers.pop(0) for part in parts]
            registers = [machine.register(numbers[name]) for name in names]
            return Pieces(tuple((8 * part.size, register) for part, register in zip(parts, registers, strict=True)))
    # Even a class whose rules are not known is in memory if it is large, unless it just holds a vector.
    is_large = result.category is Category.RECORD and (result.size or 0) > 2 * word and len(result.members) > 1
    is_in_memory = convention.has_hidden_pointer(kind) if kind else is_large
    if is_in_memory and convention.returns_hidden_pointer:
        return InMemory(machine.register(numbers[convention.result]).value)
    return Lost("a result of its type is not in a register that a hit can read")


def storage_of(kind: ArgumentKind, locations: Sequence[Location | None]) -> Storage:
    """Return the storage that the convention's locations of an argument's parts stand for."""
    parts = [storage_at(location) if location else Lost("it cannot be read") for location in locations]
    if kind.is_by_reference and isinstance(pointer := parts[0], InMemory | Computed):
        return InMemory(loaded(pointer.address) if isinstance(pointer, InMemory) else pointer.value)
    if not kind.parts or isinstance(parts[0], InMemory):
        return parts[0]
    sizes = [part.size for part in kind.parts[: len(parts) - 1]]
    sizes.append(kind.size - sum(sizes))
    return Pieces(tuple((8 * size, part) for size, part in zip(sizes, parts, strict=True)))


def storage_at(location: Location) -> Storage:
    """Return the storage that the convention's location of an argument or a result stands for."""
    sum = location._replace(size=0, flags=0)
    return InMemory(sum) if location.flags & OPERAND_MEMORY else Computed(sum, 8 * location.size)


def completed(described: TypedObject, located: Entry | None, passed: Storage) -> Storage:
    """Return where a parameter is at the entry, given what debug information says there and what the convention does.

    clang's callers need not pass what a function does not use. So one that is optimized out stays unknown, unless
    it is a record or a wide number whose every word gets a location further on.
    """
    size, word = described.type.size or 0, described.type.pointer_size
    if isinstance(described.storage, Lost) and described.storage != OPTIMIZED_OUT:
        return passed
    has_parts = described.type.category is Category.RECORD or size > word
    if not has_parts or located is None or not located.has_location_list() or not has_gaps(described.storage):
        return described.storage
    spans = [span for each in located.locations(lambda *_: True) for span in _located_bits(each.expression, size)]
    words = (range(8 * at, 8 * (at + word)) for at in range(0, size, word))
    is_all_used = all(any(overlap(span, own) for span in spans) for own in words)
    return passed if is_all_used else described.storage


def has_gaps(storage: Storage) -> bool:
    """Return whether any part of an object is lost."""
    return (
        any(isinstance(part, Lost) for _, part in storage.parts)
        if isinstance(storage, Pieces)
        else isinstance(storage, Lost)
    )


def _located_bits(expression: Expression, size: int) -> Iterator[range]:
    """Yield the bits that an expression gives a place, of an object of `size` bytes."""
    start, has_place = 0, False
    for operation in expression:
        if operation.code not in (Operator.PIECE, Operator.BIT_PIECE):
            has_place = True
            continue
        end = start + operation.first * (8 if operation.code == Operator.PIECE else 1)
        if has_place:
            yield range(start, end)
        start, has_place = end, False
    if has_place:
        yield range(start, 8 * size)


def contradicts(described: Storage, passed: Storage) -> bool:
    """Return whether debug information has a number elsewhere than the convention does, as under `regparm`."""
    return isinstance(described, Computed) and isinstance(passed, InMemory | Computed) and described[0] != passed[0]


def plain_record_kind(record: Type, convention: CallingConvention) -> ArgumentKind | None:
    """Return how a record is passed if that is as a structure of C's, or None if it is not known."""
    if not 0 < (record.size or 0) <= _LARGEST_RECORD:
        return None
    try:
        scalars = list(_scalars_in(record, 0))
    except _UnusualTypeError:
        return None
    by_offset = dict(scalars)  # The members of a union must agree.
    if not scalars or any(by_offset[at] != kind for at, kind in scalars):
        return None
    return convention.record_kind(record.size or 0, by_offset)


def _kind_of(declared: Type, function: Entry, convention: CallingConvention) -> ArgumentKind | None:
    if declared.category is Category.RECORD and declared.entry:
        is_c = function.unit.number(At.LANGUAGE) in C_LANGUAGES
        is_plain = is_c or declared.entry.number(At.CALLING_CONVENTION) == _PASS_BY_VALUE
        kind = plain_record_kind(declared, convention) if is_plain else None
    else:
        try:
            kind = _scalar_kind(declared)
        except _UnusualTypeError:
            return None
    # Such a convention gives a variadic function no floating-point registers.
    return None if kind and kind.is_float and convention.half_floats and is_variadic(function) else kind


def _scalar_kind(declared: Type) -> ArgumentKind:
    is_float = declared.category is Category.FLOAT
    if declared.size in (4, 8) if is_float else declared.category in _WORD_CATEGORIES and declared.size in (1, 2, 4, 8):
        return ArgumentKind(declared.size or 0, is_float)
    raise _UnusualTypeError


def _scalars_in(whole: Type, offset: int, depth: int = 0) -> Iterator[tuple[int, ArgumentKind]]:
    """Yield the numbers and pointers of an object with their offsets. Vectors and odd alignments are unusual."""
    if depth > _DEEPEST or whole.entry is None or whole.entry.has(At.ALIGNMENT) or whole.entry.has(At.GNU_VECTOR):
        raise _UnusualTypeError
    if whole.category is Category.RECORD:
        for member in whole.members:
            if member.bit_offset is None:
                raise _UnusualTypeError
            if member.bit_size:
                yield offset + member.bit_offset // 8, ArgumentKind(1)
            else:
                yield from _scalars_in(member.type, offset + member.bit_offset // 8, depth + 1)
    elif whole.category is Category.ARRAY:
        for index in range(min(whole.count or 0, _LARGEST_RECORD)):
            yield from _scalars_in(whole.target, offset + index * (whole.target.size or 0), depth + 1)
    elif offset % min((kind := _scalar_kind(whole)).size, whole.pointer_size):
        raise _UnusualTypeError
    else:
        yield offset, kind
