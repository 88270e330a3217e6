"""Finds from DWARF which functions were inlined at an address. Only the units asked about are decoded."""

import functools
from collections.abc import Iterator
from typing import Any

from markpatch.classes import NamedTuple
from markpatch.dwarf.lines import LineTable, address_ranges
from markpatch.names import bare_name, function_name

_FUNCTIONS = ("DW_TAG_subprogram", "DW_TAG_inlined_subroutine")
_TYPES = ("DW_TAG_class_type", "DW_TAG_structure_type", "DW_TAG_union_type")
_SCOPES = (*_FUNCTIONS, *_TYPES, "DW_TAG_namespace", "DW_TAG_lexical_block")
_MOST_REFERENCES = 16


class _Span(NamedTuple):
    """One address range of a function, or of an inlined copy of one."""

    start: int
    end: int
    entry: Any  # the function's DIE


class InlineTable:
    """Looks up inlined functions by address. Damaged or unfamiliar DWARF gives no answer and no error."""

    def __init__(self, lines: LineTable) -> None:
        self._lines = lines
        self._spans: dict[int, list[_Span]] = {}

    def find(self, address: int) -> tuple[str, ...] | None:
        """Return the names of the functions that were inlined at an address, innermost first.

        The result is empty if the code is the enclosing function's own, and None if that is not known.
        """
        if (unit := self._lines.unit_at(address)) is None:
            return None
        try:
            if unit.cu_offset not in self._spans:
                self._spans[unit.cu_offset] = []  # so that a failure is not repeated
                self._spans[unit.cu_offset] = list(_spans(unit.get_top_DIE()))
            entries = [entry for start, end, entry in self._spans[unit.cu_offset] if start <= address < end]
            names = [_name(entry) for entry in reversed(entries) if entry.tag == "DW_TAG_inlined_subroutine"]
        except Exception:
            return None
        return tuple(dict.fromkeys(names)) if entries and all(names) else None


def function_entry(lines: LineTable, address: int) -> Any:
    """Return the DIE of the outermost function that holds an address, or None.

    On damaged DWARF this raises whatever pyelftools does.
    """
    if (unit := lines.unit_at(address)) is None:
        return None
    for is_deep in (False, True):  # Most DIEs are inside functions, and few functions are.
        for start, end, entry in _function_spans(unit, is_deep):
            if start <= address < end:
                return entry
    return None


@functools.lru_cache(maxsize=32)
def _function_spans(unit: Any, is_deep: bool) -> list[_Span]:
    return [span for span in _spans(unit.get_top_DIE(), is_deep) if span.entry.tag == "DW_TAG_subprogram"]


def _spans(scope: Any, is_deep: bool = True) -> Iterator[_Span]:
    """Yield the ranges of the functions in a scope. A function comes before those inlined into it.

    Without `is_deep`, what is inside a function is passed over.
    """
    for entry in scope.iter_children():
        if entry.tag in _FUNCTIONS:
            ranges = list(address_ranges(entry))
            if ranges and not ranges[0][0]:  # the linker discarded it
                continue
            yield from (_Span(start, end, entry) for start, end in ranges)
        if entry.tag in _SCOPES and entry.has_children and (is_deep or entry.tag not in _FUNCTIONS):
            yield from _spans(entry, is_deep)


def _name(entry: Any) -> str:
    """Return the name of a function's DIE, spelled as `bare_name` would spell the function's symbol."""
    for _ in range(_MOST_REFERENCES):
        if linkage := entry.attributes.get("DW_AT_linkage_name"):
            return bare_name(function_name(linkage.value.decode(errors="replace")) or "")
        reference = next(
            (key for key in ("DW_AT_abstract_origin", "DW_AT_specification") if key in entry.attributes), None
        )
        if reference is None:
            break
        entry = entry.get_DIE_from_attribute(reference)
    parts = [_own_name(entry)]
    while (entry := entry.get_parent()) is not None:
        if entry.tag in _FUNCTIONS:  # a lambda or a local class counts as part of its function
            return _name(entry)
        if entry.tag in _SCOPES:
            parts.append(_own_name(entry))
    return bare_name("::".join(part for part in reversed(parts) if part)) if parts[0] else ""


def _own_name(entry: Any) -> str:
    name = entry.attributes.get("DW_AT_name")
    return name.value.decode(errors="replace") if name else ""
