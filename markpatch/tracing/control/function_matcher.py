"""Matches the arguments of -f against the functions of a process's files, and gives the keys of their probes."""

import functools
import os
from collections.abc import Callable, Sequence

from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.errors import NoSuchMarkerError
from markpatch.globs import matcher
from markpatch.markers.selection import near_names
from markpatch.names import bare_name
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.probe import ENTRY, RETURN, ProbeKind
from markpatch.progress import working
from markpatch.tracing.events.stacks import plainness
from markpatch.tracing.function_selector import FunctionSelector


class FunctionChooser:
    """Chooses the functions of one trace, in any number of processes."""

    def __init__(
        self, selectors: Sequence[FunctionSelector], request: ValueRequest, names_in: Callable[[ElfFile], FunctionNames]
    ) -> None:
        self.selectors, self._request = selectors, request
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
        formats: dict[str, str | None] = {}
        for selector in sorted(selectors, key=lambda selector: selector.has_wildcard):
            for name in self._names(file, selector):
                formats[name] = selector.format if formats.get(name) is None else formats[name]
        chosen, starts, named = [], set[int](), self._functions[file].named
        for name in sorted(formats, key=lambda name: (formats[name] is None, plainness(name))):
            if not starts.issuperset(own := [function.start for function in named(name)]):
                starts.update(own)
                chosen.append((own, name))
        keys, request = [], self._request
        for _, name in sorted(chosen):  # All later work is much quicker in order of address.
            keys.append(ProbeKey(ProbeKind.FUNCTION_ENTRY, name + ENTRY, formats[name], name, request))
            keys.append(ProbeKey(ProbeKind.FUNCTION_RETURN, name + RETURN, None, name, request))
        return keys
