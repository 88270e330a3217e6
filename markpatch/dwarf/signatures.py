"""The types of a function's result and parameters, from DWARF, as printf's conversions."""

from typing import Any, NamedTuple

from markpatch.dwarf.inlines import function_entry
from markpatch.dwarf.lines import LineTable

_MOST_LINKS = 16
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_FLOAT, _SIGNED = 4, (5, 6)  # DW_ATE_float; DW_ATE_signed and DW_ATE_signed_char
_SIGNS_OF_TYPES = {"DW_AT_type", "DW_AT_prototyped", "DW_AT_abstract_origin", "DW_AT_specification"}
_LENGTHS = {1: "hh", 2: "h", 4: "", 8: "ll"}


class Signature(NamedTuple):
    """None stands for void, and for a type that is no integer, pointer or double."""

    result: str | None
    parameters: list[str | None]


def signature_at(lines: LineTable, address: int) -> Signature | None:
    """That of the function that starts there. Damaged or unfamiliar debug information gives None."""
    try:
        if (function := function_entry(lines, address)) is None:
            return None
        if not function.attributes.keys() & _SIGNS_OF_TYPES:  # as with -g1, or in assembly
            return None
        parameters = (it for it in function.iter_children() if it.tag == "DW_TAG_formal_parameter")
        return Signature(_conversion(function), list(map(_conversion, parameters)))
    except Exception:
        return None


def _conversion(entry: Any) -> str | None:
    for _ in range(_MOST_LINKS):
        if entry.tag in _POINTERS:
            return "%p"
        if "DW_AT_encoding" in entry.attributes:
            encoding, size = (entry.attributes[name].value for name in ("DW_AT_encoding", "DW_AT_byte_size"))
            if encoding == _FLOAT or size not in _LENGTHS:
                return "%g" if size == 8 else None
            return f"%{_LENGTHS[size]}{'d' if encoding in _SIGNED else 'u'}"
        links = ("DW_AT_type", "DW_AT_abstract_origin", "DW_AT_specification")
        if (link := next((name for name in links if name in entry.attributes), None)) is None:
            return None
        entry = entry.get_DIE_from_attribute(link)
    return None
