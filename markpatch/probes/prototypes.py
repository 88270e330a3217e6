"""Chooses the types that a function's two probes report, from its prototype in DWARF or else as integers."""

import functools

from markpatch.classes import NamedTuple
from markpatch.dwarf.signatures import ScalarType, Signature
from markpatch.probes.fields import DOUBLE, FieldType, TypeKind
from markpatch.probes.formats import TypedFormat
from markpatch.probes.functions import UNKNOWN_RESULT
from markpatch.probes.keys import ProbeKey
from markpatch.probes.probe import ENTRY, RETURN, ProbeKind

_INTEGER_LENGTHS = {1: "hh", 2: "h", 4: "", 8: "ll"}


class _Value(NamedTuple):
    """The type of an argument or a result, and the conversion that displays it."""

    type: FieldType
    conversion: str


def entry_key(function: str, signature: Signature | None, argument_count: int, pointer_size: int) -> ProbeKey:
    """Return the key of a function's entry, which reports its first `argument_count` arguments.

    A structure or a `float` may shift the arguments after it, so a prototype that has one is not used. A `double` is
    understood.
    """
    parameters = tuple(signature.parameters) if signature else ()
    format, types = _arguments(() if None in parameters else parameters, argument_count, pointer_size)
    return ProbeKey(ProbeKind.FUNCTION_ENTRY, function + ENTRY, format, function, types)


@functools.cache
def _arguments(parameters: tuple[ScalarType | None, ...], count: int, pointer_size: int) -> TypedFormat:
    """Return how to report the first `count` arguments, of which some may be declared."""
    values = [_value_of(parameter, pointer_size) for parameter in parameters[:count]]
    values += [_value_of(None, pointer_size)] * (count - len(values))
    return TypedFormat(" ".join(value.conversion for value in values), tuple(value.type for value in values))


def entry_key_with_format(function: str, format: str) -> ProbeKey:
    """Return the key of a function's entry, which reports the arguments that the user's format takes."""
    return ProbeKey(ProbeKind.FUNCTION_ENTRY, function + ENTRY, format, function)


def return_key(function: str, signature: Signature | None, pointer_size: int) -> ProbeKey:
    """Return the key of a function's return. Its result is unknown unless that is in one general register."""
    result = signature.result if signature else None
    if signature and (result is None or result.kind == "double" or result.size > pointer_size):
        format, types = UNKNOWN_RESULT
    else:
        value = _value_of(result, pointer_size)
        format, types = value.conversion, (value.type,)
    return ProbeKey(ProbeKind.FUNCTION_RETURN, function + RETURN, format, function, types)


@functools.cache
def _value_of(declared: ScalarType | None, pointer_size: int) -> _Value:
    """Return how to report a value. One whose type is not declared is taken to be a `long`."""
    if declared is None:
        return _Value(FieldType(TypeKind.SIGNED, pointer_size), "%ld")
    if declared.kind == "pointer":
        return _Value(FieldType(TypeKind.POINTER, pointer_size), "%p")
    if declared.kind == "double":
        return _Value(DOUBLE, "%g")
    kind, letter = (TypeKind.SIGNED, "d") if declared.kind == "signed" else (TypeKind.UNSIGNED, "u")
    return _Value(FieldType(kind, declared.size), f"%{_INTEGER_LENGTHS[declared.size]}{letter}")
