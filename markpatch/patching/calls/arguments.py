"""Decides how each argument of a call is read, to which type it is converted, and where the callee finds it."""

import math
import struct
from collections.abc import Sequence

from markpatch.arch.calling_convention import ArgumentKind, CallingConvention
from markpatch.arch.stubs import ProbeStubs
from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import At
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import is_variadic, parameters_of
from markpatch.dwarf.types import Category, Type
from markpatch.layouts import call_plan
from markpatch.layouts.dispatcher import CALL_FLOATS, CALL_INTEGERS, FIRST_VECTOR, OPERAND_RELATIVE
from markpatch.model import Memory, Register
from markpatch.names import printable
from markpatch.patching.calls.points import REGISTER_PREFIX, CallPoint
from markpatch.patching.calls.syntax import NumberLiteral, ReadValue, TextLiteral, WrittenArgument, WrittenCall
from markpatch.patching.instructions import CannotPatchError
from markpatch.probes.fields import Field, FieldType, Location, TypeKind
from markpatch.probes.values.leaves import scalar_leaf
from markpatch.probes.values.objects import Navigator, NoSuchValueError, Object, PlainObject, TypedObject
from markpatch.probes.values.storage import Computed, Lost, UnknownValueError, address_of, constant
from markpatch.probes.values.syntax import Variable, root_of

_MOST_ARGUMENTS = 64
_BOOLEAN = 2  # DW_ATE_boolean
_VECTOR_SIZE = 16  # A register of this size is read as a `float` or as a `double`, by the parameter.


class ParameterType(NamedTuple):
    """The type to which an argument is converted."""

    kind: int  # a parameter_kind of c_src/call_dispatcher/call_plan.h
    size: int
    is_pointer: bool = False
    is_reference: bool = False

    @property
    def is_float(self) -> bool:
        """Whether it is `float` or `double`."""
        return self.kind == call_plan.PARAMETER_FLOAT


class FixPrototype(NamedTuple):
    """What a fix's debug information says that its function takes."""

    parameters: list[ParameterType]
    is_variadic: bool


class PassedArgument(NamedTuple):
    """One argument at one point."""

    source: Field | TextLiteral  # A text becomes a field once it has its address.
    type: ParameterType
    place: int  # its offset in a struct call


def prototype_of(function: Entry, name: str, pointer_size: int) -> FixPrototype:
    """Return what a function takes. Raises CannotPatchError if no call can be made for it, and DebugInfoError."""
    if Type(function.reference(At.TYPE), pointer_size).category in (Category.RECORD, Category.OTHER):
        raise CannotPatchError(f"'{name}' returns a structure, for which a call has no space; make it return void")
    types = []
    for number, (declared, _) in enumerate(parameters_of(function), 1):
        if (found := _parameter_type(Type(declared.reference(At.TYPE), pointer_size))) is None:
            raise CannotPatchError(
                f"parameter {number} of '{name}' is no integer, pointer, `float` or `double`; "
                "for a structure, take a pointer and pass &VALUE"
            )
        types.append(found)
    return FixPrototype(types, is_variadic(function))


def _parameter_type(declared: Type) -> ParameterType | None:
    category, size = declared.category, declared.size
    if category in (Category.POINTER, Category.REFERENCE):
        return ParameterType(call_plan.PARAMETER_UNSIGNED, declared.pointer_size, True, category is Category.REFERENCE)
    if category is Category.FLOAT and size in (4, 8):
        return ParameterType(call_plan.PARAMETER_FLOAT, size)
    if not declared.is_integer or size not in (1, 2, 4, 8):
        return None
    if declared.entry and declared.entry.number(At.ENCODING) == _BOOLEAN:
        return ParameterType(call_plan.PARAMETER_BOOL, size)
    return ParameterType(
        call_plan.PARAMETER_SIGNED if category is Category.SIGNED else call_plan.PARAMETER_UNSIGNED, size
    )


def check_count(call: WrittenCall, prototype: FixPrototype | None) -> None:
    """Raise CannotPatchError unless a call has as many arguments as its function takes."""
    given = len(call.arguments)
    if given > _MOST_ARGUMENTS:
        raise CannotPatchError(f"the call has {given} arguments, and the limit is {_MOST_ARGUMENTS}")
    if prototype and given != (wanted := len(prototype.parameters)) and (given < wanted or not prototype.is_variadic):
        count = f"{'at least ' * prototype.is_variadic}{wanted} argument{'s' * (wanted != 1)}"
        raise CannotPatchError(f"'{call.function}' takes {count}, and the call has {given}")


def assumed_types(call: WrittenCall, prototype: FixPrototype | None, pointer_size: int) -> dict[str, FieldType]:
    """Return the type of each variable that is passed as it is to a parameter which is no word.

    Where the target has no debug information, only that tells how an `argN` came to its function.
    """
    types = {}
    for (_, meaning), parameter in zip(call.arguments, prototype.parameters if prototype else (), strict=False):
        is_plain = isinstance(meaning, ReadValue) and isinstance(meaning.value, Variable) and not meaning.is_address
        if isinstance(meaning, ReadValue) and is_plain and (parameter.is_float or parameter.size > pointer_size):
            kind = TypeKind.DOUBLE if parameter.is_float else TypeKind.UNTYPED
            types[root_of(meaning.value)] = FieldType(kind, parameter.size)
    return types


def arguments_at(
    point: CallPoint, stubs: ProbeStubs, call: WrittenCall, prototype: FixPrototype | None
) -> list[PassedArgument]:
    """Return the arguments of a call at one point. Raises CannotPatchError and DebugInfoError."""
    reader, sources, types = _Reader(point, stubs), [], []
    declared = prototype.parameters if prototype else []
    for index, argument in enumerate(call.arguments):
        parameter = declared[index] if index < len(declared) else None
        try:
            source = reader.source_of(argument, parameter)
        except (NoSuchValueError, UnknownValueError) as why:
            raise CannotPatchError(f"cannot pass {printable(argument.text)}: {why}") from None
        sources.append(source)
        types.append(parameter or _own_type(source, stubs.isa.pointer_size, is_promoted=prototype is not None))
    places = _places(stubs, types, prototype is not None and prototype.is_variadic)
    return list(map(PassedArgument, sources, types, places))


def _own_type(source: Field | TextLiteral, pointer_size: int, is_promoted: bool) -> ParameterType:
    """Return the type for an argument that has no declared parameter. For `...`, a `float` is promoted."""
    if isinstance(source, TextLiteral):
        return ParameterType(call_plan.PARAMETER_UNSIGNED, pointer_size)
    kind, size = source.type.kind, source.type.size
    if kind is TypeKind.DOUBLE:
        return ParameterType(call_plan.PARAMETER_FLOAT, 8 if is_promoted else size)
    is_signed = kind in (TypeKind.SIGNED, TypeKind.ERRNO)
    return ParameterType(call_plan.PARAMETER_SIGNED if is_signed else call_plan.PARAMETER_UNSIGNED, size)


class _Reader:
    """Says how arguments are read at one point. Methods raise NoSuchValueError and UnknownValueError."""

    def __init__(self, point: CallPoint, stubs: ProbeStubs) -> None:
        self._point, self._stubs, self._word = point, stubs, stubs.isa.pointer_size

    def source_of(self, argument: WrittenArgument, parameter: ParameterType | None) -> Field | TextLiteral:
        """Return the field for an argument, whose type is SIGNED, UNSIGNED, DOUBLE or ERRNO, or else its text."""
        text, meaning = argument
        if isinstance(meaning, ReadValue):
            return self._read(text, meaning, parameter)
        if parameter and parameter.is_reference:
            raise NoSuchValueError("its parameter is a reference, which needs something in the program's memory")
        if isinstance(meaning, TextLiteral):
            if parameter and not parameter.is_pointer:
                raise NoSuchValueError("it is a string, and its parameter is no pointer")
            return meaning
        return self._constant(text, meaning, parameter)

    def _constant(self, text: str, number: NumberLiteral, parameter: ParameterType | None) -> Field:
        value, size = number.value, number.size or self._word
        if isinstance(value, float):
            _check_not_pointer(parameter)
            if not math.isfinite(value):
                raise NoSuchValueError("it is too large for a `double`")
            try:
                bits = int.from_bytes(struct.pack("<f" if size == 4 else "<d", value), "little")
            except OverflowError:
                raise NoSuchValueError("it is too large for a `float`") from None
            return Field(text, FieldType(TypeKind.DOUBLE, size), constant(bits)._replace(size=size))
        is_integer = parameter and parameter.kind in (call_plan.PARAMETER_SIGNED, call_plan.PARAMETER_UNSIGNED)
        if parameter and is_integer and not -(1 << 8 * parameter.size - 1) <= value < 1 << 8 * parameter.size:
            raise NoSuchValueError(f"it does not fit in the {8 * parameter.size} bits of its parameter")
        kind = TypeKind.SIGNED if value < 0 else TypeKind.UNSIGNED
        return Field(text, FieldType(kind, size), constant(value)._replace(size=8))

    def _read(self, text: str, read: ReadValue, parameter: ParameterType | None) -> Field:
        if root_of(read.value).startswith(REGISTER_PREFIX):
            navigator = Navigator(lambda name: self._register(name, parameter), lambda record: record, self._word)
            found = navigator.object_of(read.value)
        else:
            found = self._point.object_of(read.value)
        if isinstance(found.storage, Lost) and not _is_errno(found):
            raise UnknownValueError(found.storage.why)
        category = found.type.category if isinstance(found, TypedObject) else None
        is_typed_reference = parameter is not None and parameter.is_reference and category is not None
        if read.is_address or category is Category.ARRAY or is_typed_reference:
            found = self._address_of(found)
        elif category is Category.RECORD:
            raise NoSuchValueError(f"it is a structure; pass its members, or its address as &{printable(text)}")
        field, why_unknown = scalar_leaf(found, text)
        if why_unknown:
            raise UnknownValueError(why_unknown)
        kind = field.type.kind
        if kind is TypeKind.DOUBLE:
            _check_not_pointer(parameter)
        elif kind in (TypeKind.POINTER, TypeKind.STRING):
            if parameter and parameter.is_float:
                raise NoSuchValueError("it is a pointer, and its parameter is a floating-point number")
            kind = TypeKind.UNSIGNED
        elif kind is TypeKind.UNTYPED:
            is_unsigned = parameter is not None and parameter.kind == call_plan.PARAMETER_UNSIGNED
            kind = TypeKind.UNSIGNED if is_unsigned else TypeKind.SIGNED
        return Field(text, FieldType(kind, field.type.size), field.location)

    def _address_of(self, found: Object) -> Object:
        if _is_errno(found):
            raise NoSuchValueError("errno is put back after the call, so its address is of no use")
        if found.bit_offset % 8 or (isinstance(found, TypedObject) and found.bit_size):
            raise NoSuchValueError("a bit field has no address")
        address = Computed(address_of(found.storage, found.bit_offset), 8 * self._word)
        return PlainObject(FieldType(TypeKind.POINTER, self._word), address)

    def _register(self, written: str, parameter: ParameterType | None) -> Object:
        name, sizes = written.removeprefix(REGISTER_PREFIX).lower(), self._stubs.register_sizes()
        if name in ("pc", self._stubs.pc_register):
            address = constant(self._point.address)._replace(flags=OPERAND_RELATIVE)
            return PlainObject(FieldType(TypeKind.POINTER, self._word), Computed(address, 8 * self._word))
        name = self._stubs.convention.stack if name == "sp" else name
        if name not in sizes or (saved := self._stubs.saved(name)) is None:
            example = self._stubs.convention.result
            raise NoSuchValueError(
                f"{self._stubs.isa.name} has no such register to read; one that it has is ${example}"
            )
        size = sizes[name]
        if size == _VECTOR_SIZE:
            size = parameter.size if parameter and parameter.is_float else 8
        kind = TypeKind.DOUBLE if saved.offset >= FIRST_VECTOR else TypeKind.UNTYPED
        return PlainObject(FieldType(kind, size), Computed(Location(0, saved.offset), 8 * size))


def _is_errno(found: Object) -> bool:
    return isinstance(found, PlainObject) and found.type.kind is TypeKind.ERRNO


def _check_not_pointer(parameter: ParameterType | None) -> None:
    if parameter and parameter.is_pointer:
        raise NoSuchValueError("it is a floating-point number, and its parameter is a pointer")


def _places(stubs: ProbeStubs, types: Sequence[ParameterType], is_variadic: bool) -> list[int]:
    """Return where in a struct call each argument goes. Raises CannotPatchError if too many need the stack."""
    convention, word = stubs.convention, stubs.isa.pointer_size
    has_float_registers = not (is_variadic and convention.half_floats)
    kinds = [ArgumentKind(each.size, each.is_float and has_float_registers) for each in types]
    stack_at = word * len(convention.integers) if stubs.pops_argument_registers else 0
    offsets = []
    for number, (kind, (place,)) in enumerate(zip(kinds, convention.places(kinds, 0), strict=True), 1):
        if isinstance(place, Memory):
            depth = place.displacement - convention.first_on_stack
            if depth + kind.size > call_plan.MOST_STACK_BYTES:
                raise CannotPatchError(
                    f"from argument {number} on, the call needs more than {call_plan.MOST_STACK_BYTES} bytes of stack"
                )
            offsets.append(stack_at + depth)
        else:
            assert isinstance(place, Register)
            offsets.append(_register_offset(convention, place.name, 0 if stack_at else CALL_INTEGERS))
    return offsets


def _register_offset(convention: CallingConvention, name: str, integers_at: int) -> int:
    if name in convention.integers:
        return integers_at + convention.pointer_size * convention.integers.index(name)
    if name in convention.half_floats:
        return CALL_FLOATS + 4 * convention.half_floats.index(name)
    return CALL_FLOATS + 8 * convention.floats.index(name)
