"""Matches the arguments of -f against the functions of a process's files, and gives the keys of their probes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.errors import NoSuchMarkerError
from markpatch.globs import matcher
from markpatch.markers.selection import near_names
from markpatch.names import bare_name
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.functions import MOST_ARGUMENTS
from markpatch.probes.keys import ProbeKey
from markpatch.progress import working
from markpatch.tracing.events.stacks import plainness
from markpatch.tracing.function_selector import FunctionSelector

if TYPE_CHECKING:
    from markpatch.dwarf.lines import LineTable
    from markpatch.dwarf.signatures import Signature

_MOST_TYPED = 100  # If more functions match in one file, their DWARF types are not read, as that is slow.


class FunctionChooser:
    """Chooses the functions of one trace, in any number of processes."""

    def __init__(
        self, selectors: Sequence[FunctionSelector], argument_count: int, names_in: Callable[[ElfFile], FunctionNames]
    ) -> None:
        """A function that has no format of its own reports `argument_count` arguments."""
        self.selectors, self._argument_count = selectors, min(argument_count, MOST_ARGUMENTS)
        self.named_in_full: set[str] = set()  # These functions have been matched without a wildcard.
        self._matched: set[FunctionSelector] = set()
        self._names_in = names_in
        self._functions: dict[ElfFile, FunctionNames] = {}  # These files have been searched.
        self._names = functools.cache(self._find_names)
        self._keys = functools.cache(self._find_keys)

    def keys(self, executable: ElfFile | None, libraries: Sequence[ElfFile]) -> dict[ElfFile, list[ProbeKey]]:
        """Return the probes to patch, for those of a process's files that have any."""
        chosen: dict[ElfFile, list[FunctionSelector]] = {}
        for selector in self.selectors:
            files = [executable] if executable and self._names(executable, selector) else []
            if selector.module or not files:
                files += [file for file in libraries if self._names(file, selector)]
            for file in files:
                chosen.setdefault(file, []).append(selector)
                self._matched.add(selector)
        return {file: self._keys(file, tuple(selectors)) for file, selectors in chosen.items()}

    def unmatched(self) -> list[FunctionSelector]:
        """Return the selectors that have matched nothing so far."""
        return [selector for selector in dict.fromkeys(self.selectors) if selector not in self._matched]

    @working("looking for similar names")
    def complaint(self, where: str, selector: FunctionSelector) -> NoSuchMarkerError:
        """Return the error for a selector that has matched nothing, with names that are near its pattern."""
        files = [file for file in self._functions if selector.takes_file(file.path)]
        if not files:
            return NoSuchMarkerError(f"{where}: it has no file that matches '{selector.module}'")
        names = {bare_name(name) for file in files for name in self._functions[file].all()}
        why = (
            "it may have been inlined"
            if files[0].has_symbol_table
            else f"{files[0].path} is stripped and has no debug file"
        )
        return NoSuchMarkerError(
            f"{where}: no function matches '{selector.pattern}'{near_names(selector.pattern, names)}; {why}"
        )

    def _find_names(self, file: ElfFile, selector: FunctionSelector) -> list[str]:
        """Return the names of the functions that a selector matches in a file."""
        if not selector.takes_file(file.path) and not selector.takes_file(os.path.realpath(file.path)):
            return []
        functions = self._functions[file] = self._names_in(file)
        matches = matcher(selector.pattern)

        def has_symbol(namesakes: list[FunctionSymbol]) -> bool:
            """Match symbols too. A wildcard would find too much in mangled names, unless it starts like one."""
            symbols = [function.name or "" for function in namesakes]
            return any(map(matches, symbols)) if selector.pattern.startswith("_Z") else selector.pattern in symbols

        candidates = functions.candidates(selector.pattern)
        names = [name for name, its in candidates.items() if selector.takes_name(name) or has_symbol(its)]
        if selector.pattern not in candidates and functions.untyped_labels(selector.pattern):
            names.append(selector.pattern)
        # The name of a C++ function may have a star of its own.
        self.named_in_full.update(name for name in names if name == selector.pattern or not selector.has_wildcard)
        return names

    def _find_keys(self, file: ElfFile, selectors: tuple[FunctionSelector, ...]) -> list[ProbeKey]:
        """Return the keys of the functions that match in a file. Of several aliases, one is traced.

        A format that is given with a function's own name wins over one that is given with a glob.
        """
        from markpatch.dwarf.lines import LineTable
        from markpatch.probes.prototypes import entry_key, entry_key_with_format, return_key

        formats: dict[str, str | None] = {}
        for selector in sorted(selectors, key=lambda selector: selector.has_wildcard):
            for name in self._names(file, selector):
                formats[name] = selector.format if formats.get(name) is None else formats[name]
        is_typed = file.dwarf_file.has_debug_information and len(formats) <= _MOST_TYPED
        lines = LineTable(file.dwarf_file.data) if is_typed else None
        chosen, starts, named = [], set[int](), self._functions[file].named
        for name in sorted(formats, key=lambda name: (formats[name] is None, plainness(name))):
            if not starts.issuperset(own := [function.start for function in named(name)]):
                starts.update(own)
                chosen.append((own, name))
        keys, pointer_size = [], file.pointer_size
        for own, name in sorted(chosen):  # All later work is much quicker in order of address.
            signature = _shared_signature(lines, set(own)) if lines else None
            if (format := formats[name]) is None:
                keys.append(entry_key(name, signature, self._argument_count, pointer_size))
            else:
                keys.append(entry_key_with_format(name, format))
            keys.append(return_key(name, signature, pointer_size))
        return keys


def _shared_signature(lines: LineTable, starts: set[int]) -> Signature | None:
    """Return the prototype of the functions that start at some addresses, if they all have the same."""
    from markpatch.dwarf.signatures import signature_at

    signatures = [signature_at(lines, start) for start in starts]
    return signatures[0] if all(other == signatures[0] for other in signatures) else None
