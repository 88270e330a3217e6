"""Tells which C++ classes are passed by their address. Anything here raises DebugInfoError on damage."""

from markpatch.dwarf.constants import At, Tag
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import parameters_of
from markpatch.dwarf.types import Category, Type

_BY_REFERENCE = 4  # DW_CC_pass_by_reference
_DEFAULTED_IN_CLASS = 1  # DW_DEFAULTED_in_class
_DEEPEST = 16


def is_passed_by_reference(record: Type, depth: int = _DEEPEST) -> bool:
    """Return whether copying or destroying a type takes code, so that callers pass the address of their own copy.

    clang says so. For gcc it follows from the class's own functions, its bases and its members.
    """
    if record.entry is None or not depth:
        return False
    if record.category is Category.ARRAY:
        return is_passed_by_reference(record.target, depth - 1)
    if record.category is not Category.RECORD:
        return False
    if (stated := record.entry.number(At.CALLING_CONVENTION)) is not None:
        return stated == _BY_REFERENCE
    for child in record.entry.children():
        if child.number(At.VIRTUALITY) or (child.tag == Tag.SUBPROGRAM and _copies_or_destroys(child, record)):
            return True
        is_part = child.tag in (Tag.MEMBER, Tag.INHERITANCE) and not child.flag(At.DECLARATION)
        if is_part and is_passed_by_reference(Type(child.reference(At.TYPE), record.pointer_size), depth - 1):
            return True
    return False


def _copies_or_destroys(method: Entry, record: Type) -> bool:
    """Return whether a method is a destructor, or a copy or move constructor, that the programmer has written."""
    assert record.entry is not None
    if method.flag(At.ARTIFICIAL) or method.flag(At.DELETED) or method.number(At.DEFAULTED) == _DEFAULTED_IN_CLASS:
        return False
    name = method.name or ""
    if name != (record.entry.name or "").partition("<")[0]:
        return name.startswith("~")
    written = [each for each, _ in parameters_of(method) if not each.flag(At.ARTIFICIAL)]
    source = Type(written[0].reference(At.TYPE), record.pointer_size) if len(written) == 1 else None
    return source is not None and source.category is Category.REFERENCE and source.target.entry == record.entry
