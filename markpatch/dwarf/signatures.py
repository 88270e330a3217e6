"""Reads the types of a function's result and parameters from DWARF."""

from typing import Any, Literal

from markpatch.classes import NamedTuple
from markpatch.dwarf.inlines import function_entry
from markpatch.dwarf.lines import LineTable

_MOST_REFERENCES = 16
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_FLOAT, _SIGNED = 4, (5, 6)  # DW_ATE_float; DW_ATE_signed and DW_ATE_signed_char
_TYPE_INFO_ATTRIBUTES = {"DW_AT_type", "DW_AT_prototyped", "DW_AT_abstract_origin", "DW_AT_specification"}


class ScalarType(NamedTuple):
    """An integer, a pointer or a double."""

    kind: Literal["signed", "unsigned", "pointer", "double"]
    size: int


class Signature(NamedTuple):
    """A function's result and parameter types. None stands for void, and for any type that is not a scalar."""

    result: ScalarType | None
    parameters: list[ScalarType | None]


def signature_at(lines: LineTable, address: int) -> Signature | None:
    """Return the signature of the function at an address, or None if DWARF is missing, damaged or unfamiliar."""
    try:
        if (function := function_entry(lines, address)) is None:
            return None
        if not function.attributes.keys() & _TYPE_INFO_ATTRIBUTES:  # as with -g1, or in assembly
            return None
        parameters = (child for child in function.iter_children() if child.tag == "DW_TAG_formal_parameter")
        return Signature(_scalar_type(function), list(map(_scalar_type, parameters)))
    except Exception:
        return None


def _scalar_type(entry: Any) -> ScalarType | None:
    """Return a DIE's type if that is an integer, a pointer or a double, and otherwise None."""
    for _ in range(_MOST_REFERENCES):
        if entry.tag in _POINTERS:
            return ScalarType("pointer", entry.cu["address_size"])
        if "DW_AT_encoding" in entry.attributes:
            encoding, size = (entry.attributes[name].value for name in ("DW_AT_encoding", "DW_AT_byte_size"))
            if encoding == _FLOAT:
                return ScalarType("double", size) if size == 8 else None
            return ScalarType("signed" if encoding in _SIGNED else "unsigned", size) if size in (1, 2, 4, 8) else None
        references = ("DW_AT_type", "DW_AT_abstract_origin", "DW_AT_specification")
        if (reference := next((name for name in references if name in entry.attributes), None)) is None:
            return None
        entry = entry.get_DIE_from_attribute(reference)
    return None
