"""Reads from debug information where the standard convention has a function's arguments and its result."""

from markpatch.arch.calling_convention import ArgumentKind, CallingConvention
from markpatch.arch.code import SCRATCH, STUBS
from markpatch.arch.scratch import NO_REGISTERS, Registers
from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import At, Operator
from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import has_types, is_by_gcc, is_variadic, parameters_of
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.types import Category, Type
from markpatch.elf.file import ElfFile
from markpatch.model import IsaName, Memory, Register
from markpatch.probes.values.passing import hidden_kinds, parameter_kinds, result_kind
from markpatch.probes.values.signatures import is_unoptimized

_WIDEST_ALIGNMENT = 64


class Prototype(NamedTuple):
    """What a function's declaration says of its calls. None stands for what it does not tell."""

    arguments: list[ArgumentKind] | None  # The address for a result comes first, if that is passed as one.
    argument_registers: Registers  # of as many arguments as are known
    stack_size: int | None  # at least that of the arguments on the stack; None if it takes `...`
    result_registers: Registers | None
    has_hidden_pointer: bool
    result_address: Registers  # where the address for its result is, if it has one that is not among the arguments
    has_floats: bool  # as arguments or as the result
    located_in: Registers  # the registers in which the debug information has parameters at the function's entry
    unlocated: frozenset[int]  # the positions, from 1, of the parameters that it has nowhere
    is_by_gcc: bool
    is_from_lto: bool  # whether gcc has generated its code at link time
    is_unoptimized: bool
    never_returns: bool  # as its declaration says
    unit_ranges: list[range]  # the code of its source file


def prototype_at(elf: ElfFile, isa: IsaName, address: int) -> Prototype | None:
    """Return the prototype of the function at an address, if the file's debug information has that."""
    if not elf.dwarf_file.has_debug_information:
        return None
    try:
        function = debug_info_of(elf).function_at(address)
        return _prototype_of(function, isa, address) if function and has_types(function) else None
    except DebugInfoError:
        return None


def declared_prototype(declaration: Entry, isa: IsaName) -> Prototype:
    """Return the prototype of a function that has no code in its file. Raises DebugInfoError."""
    return _prototype_of(declaration, isa, 0)


def _prototype_of(function: Entry, isa: IsaName, address: int) -> Prototype:
    convention, scratch = STUBS[isa].convention, SCRATCH[isa]
    word = convention.pointer_size
    types = [Type(declared.reference(At.TYPE), word) for declared, _ in parameters_of(function)]
    result = Type(function.reference(At.TYPE), word)
    hidden, kinds = hidden_kinds(function, convention), parameter_kinds(function, convention)
    returned = result_kind(function, convention) if result.category is Category.RECORD else None
    known = [] if hidden is None else hidden + kinds
    places = list(convention.places(known, 0))
    registers = " ".join(place.name for own in places for place in own if isinstance(place, Register))
    is_whole = hidden is not None and len(kinds) == len(types)
    if is_whole:
        lasts = ((own[-1], kind.size) for own, kind in zip(places, known, strict=True))
        ends = (place.displacement + size for place, size in lasts if isinstance(place, Memory))
        stack_size: int | None = max(ends, default=convention.first_on_stack) - convention.first_on_stack
    else:
        stack_size = _size_if_all_on_stack(types, word)
    return Prototype(
        known if is_whole and not any(map(_may_be_lone_float, types)) else None,
        scratch.named_in(registers),
        None if is_variadic(function) else stack_size,
        _result_registers(function, result, convention, isa),
        bool(hidden),
        scratch.named_in(convention.result_address) if returned and returned.is_by_reference else NO_REGISTERS,
        any(each.category is Category.FLOAT for each in (result, *types)),
        _entry_registers(function, isa, address),
        frozenset(
            position
            for position, (_, located) in enumerate(parameters_of(function), 1)
            if not (located and located.has(At.LOCATION))
        ),
        is_by_gcc(function),
        (function.unit.text(At.PRODUCER) or "").startswith("GNU GIMPLE"),
        is_unoptimized(function),
        function.flag(At.NORETURN),
        function.unit.ranges(),
    )


def _may_be_lone_float(declared: Type) -> bool:
    """Return whether a type may be a record of one floating-point number, which gcc can pass as that number."""
    members = declared.members if declared.category is Category.RECORD else []
    return len(members) == 1 and members[0].type.category in (Category.FLOAT, Category.RECORD, Category.ARRAY)


def _size_if_all_on_stack(types: list[Type], word: int) -> int | None:
    """Return the most stack that some arguments and the address for a result can take, whatever their alignments."""
    total = word
    for each in types:
        if (size := each.size) is None:
            return None
        total += -total % min(max(size & -size, word), _WIDEST_ALIGNMENT) + max(size + -size % word, word)
    return total


def _result_registers(function: Entry, result: Type, convention: CallingConvention, isa: IsaName) -> Registers | None:
    """Return the scratch registers that hold a function's result, if its type tells."""
    if result.category is Category.VOID:
        return NO_REGISTERS
    if (kind := result_kind(function, convention)) is None:
        return None
    word, integers = convention.pointer_size, [convention.result, convention.high_result]
    if kind.is_by_reference or convention.has_hidden_pointer(kind):
        return SCRATCH[isa].named_in(convention.result if convention.returns_hidden_pointer else "")
    parts = kind.parts or ([kind] if kind.is_float else [ArgumentKind(word)] * -(-kind.size // word))
    floats = convention.half_floats if convention.half_floats and parts[0].size == 4 else convention.floats
    float_count = sum(part.is_float for part in parts)
    return SCRATCH[isa].named_in(" ".join([*floats[:float_count], *integers[: len(parts) - float_count]]))


def _entry_registers(function: Entry, isa: IsaName, address: int) -> Registers:
    """Return the scratch registers that the locations of a function's parameters name at its entry."""
    names = STUBS[isa].dwarf_registers
    locations = (located.location_at(address) or () for _, located in parameters_of(function) if located)
    numbers = (step.code - Operator.REG0 for location in locations for step in location)
    return SCRATCH[isa].named_in(" ".join(names.get(number, "") for number in numbers if 0 <= number < 32))
