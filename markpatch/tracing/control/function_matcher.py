"""Matches the arguments of -f against the functions of a process's files, and gives the keys of their probes."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Collection, Sequence

from markpatch.elf.file import ElfFile
from markpatch.errors import NoSuchMarkerError
from markpatch.markers.selection import near_names
from markpatch.names import bare_name
from markpatch.probes.function_names import FunctionNames, Namesakes
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.name_patterns import NamePattern, split_name
from markpatch.probes.probe import ENTRY, RETURN, ProbeKind
from markpatch.progress import working
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.tracing.events.stacks import plainness
from markpatch.tracing.function_selector import FunctionSelector

_MOST_SUGGESTED = 3


class FunctionChooser:
    """Chooses the functions of one trace, in any number of processes."""

    def __init__(self, selectors: Sequence[FunctionSelector], request: ValueRequest, module_cache: ModuleCache) -> None:
        self.selectors, self._request = selectors, request
        self.named_in_full: set[str] = set()  # These functions have been matched without a wildcard.
        self.notices: list[str] = []  # These say which calls of the chosen functions are missed.
        self._matched: set[FunctionSelector] = set()
        self._module_cache = module_cache
        self._functions: dict[ElfFile, FunctionNames] = {}  # These files have been searched.
        self._labels: dict[str, str] = {}  # what each module is called after an @, by its real path
        self._owners: dict[str, str] = {}  # for each name, the label of the module that has it without an @
        self._names = functools.cache(self._find_names)
        self._keys = functools.cache(self._find_keys)

    def keys(self, executable: ElfFile | None, libraries: Sequence[ElfFile]) -> dict[ElfFile, list[ProbeKey]]:
        """Return the probes to patch, for those of a process's files that have any."""
        return {file: self._keys(file, selectors) for file, selectors in self._selected(executable, libraries).items()}

    def unmatched(self) -> list[FunctionSelector]:
        """Return the selectors that have matched nothing so far."""
        return [selector for selector in dict.fromkeys(self.selectors) if selector not in self._matched]

    @working("looking for similar names")
    def complaint(self, where: str, selector: FunctionSelector) -> NoSuchMarkerError:
        """Return the error for a selector that has matched nothing, with names that are near its pattern."""
        files = [file for file in self._functions if selector.takes_file(file.path)]
        if not files:
            return NoSuchMarkerError(f"{where}: it has no file that matches '{selector.module}'")
        first, (source, plain, tag) = files[0], split_name(selector.pattern)
        functions, has_debug_information = self._functions[first], first.dwarf_file.has_debug_information
        if has_debug_information and not (selector.has_wildcard or tag):
            from markpatch.tracing.control.inlining_notices import why_only_inlined

            if (source or not functions.matching(bare_name(plain))) and (
                why := why_only_inlined(first, selector.pattern)
            ):
                return NoSuchMarkerError(f"{where}: no function matches: {why}")
        if others := functions.matching(plain) if source or tag else functions.matching(bare_name(plain)):
            near = " (did you mean " + " or ".join(f"'{name}'" for name in others[:_MOST_SUGGESTED]) + "?)"
        else:
            near = near_names(
                plain, {bare_name(name) for file in files for name in self._functions[file].plain_names()}
            )
        if not first.has_symbol_table and not functions.has_mini_debug_info:
            why = "; ".join(
                [f"{first.path} is stripped and has no debug file", *dict.fromkeys(first.rejected_debug_files)]
            )
        elif source and others and not has_debug_information:
            why = "without debug information, only a static function's source file is known"
        else:
            why = "it may have been inlined"
        return NoSuchMarkerError(f"{where}: no function matches '{selector.pattern}'{near}; {why}")

    def _selected(
        self, executable: ElfFile | None, libraries: Sequence[ElfFile]
    ) -> dict[ElfFile, tuple[FunctionSelector, ...]]:
        """Return the selectors that match in each of a process's files, with the executable first."""
        chosen: dict[ElfFile, list[FunctionSelector]] = {}
        for selector in self.selectors:
            has_match = functools.partial(self._names, selector=selector)
            for file in selector.chosen_files(executable, libraries, has_match):
                chosen.setdefault(file, []).append(selector)
                self._matched.add(selector)
        files = sorted(chosen, key=lambda file: file is not executable)
        self._label(files)
        return {file: tuple(chosen[file]) for file in files}

    def _label(self, files: Sequence[ElfFile]) -> None:
        """Label the files of one process by their names, or by their paths if two have one name.

        Files of one name in different processes, such as a library in two containers, count as one module.
        """
        paths = dict.fromkeys(os.path.realpath(file.path) for file in files)
        taken = {self._labels[path] for path in paths if path in self._labels}
        for path in paths:
            if path not in self._labels:
                name = os.path.basename(path).removesuffix(" (deleted)")
                self._labels[path] = path if name in taken else name
                taken.add(name)

    def _find_names(self, file: ElfFile, selector: FunctionSelector) -> list[str]:
        """Return the names of the functions that a selector matches in a file."""
        functions = self._functions[file] = self._module_cache.function_names(file)
        names = functions.matching(selector.pattern)
        # The name of a C++ function may have a star of its own.
        if not selector.has_wildcard or (names and NamePattern(selector.pattern).spells(split_name(names[0]).plain)):
            self.named_in_full.update(names)
        return names

    def _choose(self, file: ElfFile, formats: dict[str, str | None], symbols: Namesakes) -> dict[str, str]:
        """Return those of a file's matches that are to be traced, in order of address, by the names that a trace shows.

        Of several aliases, one is traced. A name that an earlier module has gets @MODULE.
        """
        starts_of = {name: [function.start for function in symbols[name]] for name in formats}
        counts = Counter(itertools.chain.from_iterable(starts_of.values()))
        shared = {start for start, count in counts.items() if count > 1}
        chosen = [(own, name) for name, own in starts_of.items() if own and shared.isdisjoint(own)]
        aliases = [name for name, own in starts_of.items() if not shared.isdisjoint(own)]
        starts = counts.keys() - {start for name in aliases for start in starts_of[name]}
        for name in sorted(aliases, key=lambda name: (formats[name] is None, plainness(name))):
            if not starts.issuperset(starts_of[name]):
                starts.update(starts_of[name])
                chosen.append((starts_of[name], name))
        label, owner_of = self._labels[os.path.realpath(file.path)], self._owners.setdefault
        # All later work is much quicker in order of address.
        names = (name for _, name in sorted(chosen) if "thunk to " not in name or not self._repeats(file, name, starts))
        return {name if owner_of(name, label) == label else f"{name}@{label}": name for name in names}

    def _formats(self, file: ElfFile, selectors: tuple[FunctionSelector, ...]) -> dict[str, str | None]:
        """Return each match's format. One that is given with a function's own name wins over one with a glob."""
        formats: dict[str, str | None] = {}
        for selector in sorted(selectors, key=lambda selector: selector.has_wildcard):
            for name in self._names(file, selector=selector):
                formats[name] = selector.format if formats.get(name) is None else formats[name]
        return formats

    def _repeats(self, file: ElfFile, thunk: str, traced: Collection[int]) -> bool:
        """Return whether each call of a C++ thunk is also a call of its method, and that is traced."""
        from markpatch.probes.thunks import leads_to

        functions = self._functions[file]
        method = functions.with_plain_name(thunk.partition("thunk to ")[2])
        starts = [function.start for function in method if function.start in traced]
        return bool(starts) and all(leads_to(file, function, starts) for function in functions.named(thunk))

    def _find_keys(self, file: ElfFile, selectors: tuple[FunctionSelector, ...]) -> list[ProbeKey]:
        """Return the keys of the functions that match in a file."""
        formats = self._formats(file, selectors)
        symbols = {name: self._functions[file].named(name) for name in formats}
        self._module_cache.expect_functions(file, [symbol for its in symbols.values() for symbol in its])
        chosen = self._choose(file, formats, symbols)
        keys, request = [], self._request
        for shown, name in chosen.items():
            keys.append(ProbeKey(ProbeKind.FUNCTION_ENTRY, shown + ENTRY, formats[name], name, request))
            keys.append(ProbeKey(ProbeKind.FUNCTION_RETURN, shown + RETURN, None, name, request))
        if file.dwarf_file.has_debug_information:
            from markpatch.tracing.control.inlining_notices import inlining_notices

            self.notices += inlining_notices(file, self._functions[file], chosen.values(), self.named_in_full)
        return keys
