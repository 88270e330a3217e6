"""Matches those arguments of -f that are source lines against a process's files, and gives the keys of their probes."""

import functools
from collections.abc import Sequence

from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import ElfFile
from markpatch.errors import NoSuchMarkerError
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.probe import ProbeKind
from markpatch.tracing.function_selector import FunctionSelector


class LineChooser:
    """Chooses the lines of one trace, in any number of processes. Libraries are searched as they are for functions."""

    def __init__(self, selectors: Sequence[FunctionSelector], request: ValueRequest) -> None:
        self.selectors, self._request = list(dict.fromkeys(selectors)), request
        self._matched: set[FunctionSelector] = set()
        self._why_not: dict[FunctionSelector, str] = {}  # for the first file that was searched
        self._has_source = functools.cache(self._search)

    def keys(self, executable: ElfFile | None, libraries: Sequence[ElfFile]) -> dict[ElfFile, list[ProbeKey]]:
        """Return the probes to patch, for those of a process's files that have any."""
        keys: dict[ElfFile, list[ProbeKey]] = {}
        for selector in self.selectors:
            has_match = functools.partial(self._has_source, selector=selector)
            for file in selector.chosen_files(executable, libraries, has_match):
                key = ProbeKey(ProbeKind.SOURCE_LINE, selector.pattern, None, selector.pattern, self._request)
                keys.setdefault(file, []).append(key)
                self._matched.add(selector)
        return keys

    def errors(self, where: str) -> dict[str, NoSuchMarkerError]:
        """Return an error for each selector that has matched nothing so far, by its word."""
        errors = {}
        for selector in self.selectors:
            if selector not in self._matched:
                why = self._why_not.get(selector, f"it has no file that matches '{selector.module}'")
                errors[selector.word] = NoSuchMarkerError(f"{where}: no code is found for '{selector.pattern}': {why}")
        return errors

    def _search(self, file: ElfFile, selector: FunctionSelector) -> bool:
        """Return whether a file was compiled from the source that a selector names."""
        from markpatch.dwarf.debug_info import debug_info_of
        from markpatch.dwarf.libdw import DebugInfoError
        from markpatch.dwarf.line_places import has_source
        from markpatch.dwarf.lines import LineTable

        attach_debug_file(file)
        source = selector.pattern.rpartition(":")[0]
        try:
            if not file.dwarf_file.has_debug_information:
                why = f"{file.path} has no debug information; build it with -g"
            elif has_source(LineTable(debug_info_of(file)), source):
                return True
            else:
                why = f"the debug information of {file.path} names no source file '{source}'"
        except DebugInfoError as error:
            why = f"the debug information of {file.path} cannot be read: {error}"
        self._why_not.setdefault(selector, why)
        return False
