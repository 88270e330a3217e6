"""Finds from debug information which functions were inlined at an address."""

from markpatch.dwarf.constants import FUNCTION_TAGS, RECORD_TAGS, At, Tag
from markpatch.dwarf.debug_info import DebugInfo
from markpatch.dwarf.entries import Entry
from markpatch.names import bare_name, function_name

_MOST_REFERENCES = 16


def inlined_at(info: DebugInfo, address: int) -> tuple[str, ...] | None:
    """Return the names of the functions that were inlined at an address, innermost first. Raises DebugInfoError.

    The result is empty if the code is the enclosing function's own, and None if that is not known.
    """
    scopes = info.scopes_at(address)
    names = [bare_name_of(scope) for scope in reversed(scopes) if scope.tag == Tag.INLINED_SUBROUTINE]
    return tuple(dict.fromkeys(names)) if scopes and all(names) else None


def bare_name_of(function: Entry) -> str:
    """Return the name of a function, spelled as `bare_name` would spell its symbol. It is empty if there is none."""
    for _ in range(_MOST_REFERENCES):
        if linkage_name := function.linkage_name:
            return bare_name(function_name(linkage_name) or "")
        scopes = declaration_of(function).parents()
        outer = next((scope for scope in scopes if scope.tag in FUNCTION_TAGS), None)
        if outer is None:
            names = [scope.name for scope in reversed(scopes) if scope.tag in (*RECORD_TAGS, Tag.NAMESPACE)]
            return bare_name("::".join(filter(None, [*names, function.name]))) if function.name else ""
        function = outer  # A lambda or a local class counts as part of its function.
    return ""


def declaration_of(entry: Entry) -> Entry:
    """Return the entry that a copy or a definition is of, which lies in the scope that the source gives it."""
    for _ in range(_MOST_REFERENCES):
        origin = entry.reference(At.ABSTRACT_ORIGIN, is_own=True) or entry.reference(At.SPECIFICATION, is_own=True)
        if origin is None:
            break
        entry = origin
    return entry
