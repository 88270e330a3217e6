"""Finds the entries of a name anywhere in a file's debug information. Every method raises DebugInfoError on damage.

Decoding all the units of a large program takes seconds. But a unit that has a name holds its text or the offset of its
text, and one that refers to another unit's entry holds that entry's offset. So the bytes are searched first, and only
the units that have those are decoded.
"""

import bisect
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator

from markpatch.dwarf.constants import At, Tag
from markpatch.dwarf.debug_info import DebugInfo
from markpatch.dwarf.entries import Entry

_MOST_TEXTS = 32  # With more places for a name among the texts, it is quicker to decode every unit.


class NameSearch:
    """Searches one file."""

    def __init__(self, info: DebugInfo) -> None:
        self._info = info

    def definitions(self, names: Collection[str]) -> Iterator[tuple[Entry, Entry]]:
        """Yield each function that has one of some names or symbols, with or without code, after its unit."""
        for unit in self._units_naming(names):
            for function in unit.functions():
                if function.name in names or function.linkage_name in names:
                    yield unit, function

    def outside_functions(self, tag: int, name: str) -> Iterator[Entry]:
        """Yield the variables or the functions, by `tag`, that units define or declare for a symbol."""
        for unit in self._units_naming([name]):
            scopes = [unit]
            for child in itertools.chain.from_iterable(scope.children() for scope in scopes):  # The list grows.
                if child.tag == tag and (child.linkage_name or child.name) == name:
                    yield child
                elif child.tag == Tag.NAMESPACE:
                    scopes.append(child)
                elif child.tag == Tag.IMPORTED_UNIT and (shared := child.reference(At.IMPORT)) and shared not in scopes:
                    scopes.append(shared)

    def units_referring_to(self, entry: Entry) -> list[Entry] | None:
        """Return at least the other units that refer to an entry, or None if any may."""
        if not self._info.has_plain_units:
            return None
        return self._units_at(self._info.find_in(".debug_info", _as_offset(entry.position)))

    def _units_naming(self, names: Iterable[str]) -> list[Entry]:
        """Return at least the units in which an entry has one of some names."""
        info, texts = self._info, [name.encode(errors="replace") + b"\0" for name in names]
        if not info.has_plain_units:
            return list(map(info.contents_of, info.units)) if any(map(info.mentions, names)) else []
        found = (offset for text in texts for offset in info.find_in(".debug_str", text))
        offsets = list(map(_as_offset, itertools.islice(found, _MOST_TEXTS + 1)))
        if len(offsets) > _MOST_TEXTS:
            return info.units
        direct = self._units_at(at for needle in texts + offsets for at in info.find_in(".debug_info", needle))
        indexed = (at for needle in offsets for at in info.find_in(".debug_str_offsets", needle))
        return list(dict.fromkeys([*direct, *(unit for at in indexed for unit in self._units_with_index_at(at))]))

    def _units_at(self, positions: Iterable[int]) -> list[Entry]:
        """Return the units that hold some offsets in .debug_info."""
        indexes = {bisect.bisect(self._positions, position) - 1 for position in positions}
        return [self._info.units[index] for index in sorted(indexes - {-1})]

    @functools.cached_property
    def _positions(self) -> list[int]:
        return [unit.position for unit in self._info.units]

    def _units_with_index_at(self, position: int) -> list[Entry]:
        """Return the units whose part of .debug_str_offsets holds an offset."""
        bases, units = self._text_indexes
        index = bisect.bisect(bases, position) - 1
        return units[bases[index]] if index >= 0 else []

    @functools.cached_property
    def _text_indexes(self) -> tuple[list[int], dict[int, list[Entry]]]:
        """The starts of the parts of .debug_str_offsets in order, and the units that use each."""
        units: dict[int, list[Entry]] = {}
        for unit in self._info.units:
            if (base := unit.offset(At.STR_OFFSETS_BASE)) is not None:
                units.setdefault(base, []).append(unit)
        return sorted(units), units


def _as_offset(number: int) -> bytes:
    """Return the bytes of an offset into a section. In 64-bit DWARF they are its first half."""
    return (number % (1 << 32)).to_bytes(4, "little")
