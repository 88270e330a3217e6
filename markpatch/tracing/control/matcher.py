"""Finds the markers, USDT probes and functions that a trace's patterns match, in files and in processes."""

import functools
from collections.abc import Callable, Collection, Sequence

from markpatch.analysis.go_code import go_installs_filter, is_go
from markpatch.classes import NamedTuple, dataclass, field, replace
from markpatch.dwarf.line_names import source_line
from markpatch.elf.file import ElfFile
from markpatch.errors import BadFileError, NoSuchMarkerError, RefusedError
from markpatch.globs import matching
from markpatch.markers import EMULATOR, NO_MARKERS, find_markers, is_emulator
from markpatch.markers.flag_selection import ONLY_FLAGS, tracing_refusals
from markpatch.markers.runtimes import why_runtime_is_outdated
from markpatch.markers.selection import matching_to_switch, select, without_c_library_probes, without_flags
from markpatch.model import Marker
from markpatch.patching.format_check import check_formats
from markpatch.patching.selectors import choose
from markpatch.probes.keys import ProbeKey
from markpatch.probes.known_formats import known_format
from markpatch.probes.probe import ProbeKind, UnpatchableError
from markpatch.targets.process import lifecycle_hooks
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.open_files import FileVersion
from markpatch.tracing.control.function_matcher import FunctionChooser
from markpatch.tracing.control.line_matcher import LineChooser
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.control.screening import Screening
from markpatch.tracing.control.seccomp import UNSEEN_FILTER
from markpatch.tracing.query import Query

_GO_EXEC = (
    "Go does without the C library's exec; the programs that it starts are traced only once they are noticed, and "
    "brief ones are missed"
)


@dataclass(frozen=True)
class FileMatches:
    """What a trace is to switch on in one file."""

    markers: Sequence[Marker] = ()  # These have sites and formats of their own.
    probes: Sequence[ProbeKey] = ()  # These USDT probes and functions are to be patched in memory.
    lifecycle_hooks: Sequence[ProbeKey] = ()  # These are patched too, so that the process can be followed.
    refusals: dict[str, str] = field(default_factory=dict)  # By name, why a match cannot be recorded.
    notices: Sequence[str] = ()
    tail_probes: Sequence[ProbeKey] = ()  # These follow tail calls between modules; see library_tails.py.
    awaited_marks: Sequence[ProbeKey] = ()  # These import marks wait for a library that is not loaded yet.


class _FileSurvey(NamedTuple):
    """What a file has. It is found once, and holds for every process that loads the file."""

    has_own_markers: bool  # These are markers of markpatch.h, as opposed to USDT probes.
    runtime_refusal: str | None  # This says why no marker can be traced in a process that has this file.
    go_file: ElfFile | None  # This is the file itself, if it has Go code.
    matches: Callable[[bool], FileMatches]  # Its argument is the `needs_colon` of `_match_markers`.

    @property
    def is_relevant(self) -> bool:
        """Whether the trace has anything to do or to say in this file, apart from its functions."""
        matches = self.matches(False)
        return bool(matches.markers or matches.probes or matches.lifecycle_hooks or matches.refusals)


_NO_MATCHES = FileMatches()
_PLAIN = _FileSurvey(has_own_markers=False, runtime_refusal=None, go_file=None, matches=lambda _: _NO_MATCHES)


class ProbeMatcher:
    """Matches the patterns of one trace, -e and -f alike, against any number of files. It only reads."""

    def __init__(self, query: Query, module_cache: ModuleCache, screening: Screening, notices: Notices) -> None:
        self._query = query
        self._screening = screening
        self._module_cache = module_cache
        self._notices = notices
        functions = [selector for selector in query.functions if not source_line(selector.pattern)]
        self._lines = LineChooser([each for each in query.functions if each not in functions], query.request)
        self._functions = FunctionChooser(functions, query.request, module_cache)
        self._go_installs_filter = functools.cache(go_installs_filter)
        self._surveys: dict[FileVersion, _FileSurvey] = {}
        self._seen_markers: dict[str, Marker] = {}  # An error suggests near names from among these.

    def match_process(self, process: Process) -> dict[Module, FileMatches]:
        """Return the matches and the lifecycle hooks of each module of a process that has any."""
        versions: list[FileVersion] = []

        def is_worth_opening(version: FileVersion) -> bool:
            versions.append(version)
            return self._query.needs_agent or not self._is_surveyed(version) or self._surveys[version].is_relevant

        modules = [
            module for module in process.modules(is_worth_opening) if module.architecture is process.architecture
        ]
        functions = self._match_functions(modules)  # This comes first, as it may bring in a debug file's symbols.
        newly_surveyed = []
        for module in modules:
            if not self._is_surveyed(module.version):
                self._surveys[module.version] = self._survey(module)
                newly_surveyed.append(module)
        for module in newly_surveyed:  # Until now, the screening may have had the other processor.
            if module.file and not functions and self._surveys[module.version].matches(False).probes:
                self._module_cache.expect_planning(module.file)
        surveys = [self._surveys[version] for version in versions if version in self._surveys]
        needs_colon = any(survey.has_own_markers for survey in surveys)
        found = {}
        for module in modules:
            survey = self._surveys[module.version]
            if survey.is_relevant or module in functions:
                matches = survey.matches(needs_colon)
                found[module] = replace(matches, probes=[*matches.probes, *functions.get(module, ())])
        self._check_can_be_hit(surveys, found.values())
        if any(matches.lifecycle_hooks for matches in found.values()) and self._confining_go_file(surveys):
            # It has nothing to hit, and the system calls of a hook could run into its filter. So it is polled.
            return {module: replace(matches, lifecycle_hooks=()) for module, matches in found.items()}
        return found

    def match_files(self, program: ElfFile, libraries: Sequence[ElfFile]) -> dict[ElfFile, FileMatches]:
        """Return the matches in each file of a program that has not been started yet."""
        functions = self._keys_for_places(program, libraries)
        markers = {file: self._module_cache.markers(file) for file in (program, *libraries)}
        needs_colon = any(map(_has_own_markers, markers.values()))
        found = {}
        for file in markers:
            matches = self._match_markers(file.path, markers[file], file.pointer_size, needs_colon)
            found[file] = replace(matches, probes=[*matches.probes, *functions.get(file, ())])
        return found

    def check_refusals(self, refusals: dict[str, str], has_others: bool) -> None:
        """Raise RefusedError unless every name that was given in full works, and at least one match does."""
        if self.fatal_refusals(refusals, has_others):
            raise RefusedError(*dict.fromkeys(refusals.values()))

    def fatal_refusals(self, refused: Collection[str], has_others: bool) -> list[str]:
        """Return the refused names that are errors: those that were given in full, or all if nothing else works."""
        return sorted(name for name in refused if not has_others or self.is_named_in_full(name))

    def is_named_in_full(self, name: str) -> bool:
        """Return whether the user has asked for a marker, a probe or a function without a wildcard."""
        return name in self._query.patterns or name in self._functions.named_in_full or bool(source_line(name))

    @property
    def functions_named_in_full(self) -> Collection[str]:
        """The functions that have been matched without a wildcard so far."""
        return self._functions.named_in_full

    def has_unmatched(self, names: Collection[str]) -> bool:
        """Return whether some -e matches none of the names, or some -f has matched no function so far."""
        return bool(self._unmatched_patterns(names) or self._functions.unmatched() or self._lines.errors(""))

    def pattern_errors(
        self, where: str, names: Collection[str], why_none: str = NO_MARKERS
    ) -> dict[str, NoSuchMarkerError]:
        """Return an error for each -e that matches none of the names. `why_none` explains a file with no markers."""
        return {pattern: self._error_for(where, pattern, why_none) for pattern in self._unmatched_patterns(names)}

    def function_errors(self, where: str) -> dict[str, NoSuchMarkerError]:
        """Return an error for each -f that has matched no function so far."""
        errors = {selector.word: self._functions.complaint(where, selector) for selector in self._functions.unmatched()}
        return errors | self._lines.errors(where)

    def _unmatched_patterns(self, names: Collection[str]) -> list[str]:
        return [pattern for pattern in dict.fromkeys(self._query.patterns) if not matching(names, pattern)]

    def _error_for(self, where: str, pattern: str, why_none: str) -> NoSuchMarkerError:
        """Return the error for a pattern of -e that has matched nothing, with near names if there are any."""
        seen = list(self._seen_markers.values())
        if any(marker.is_flag for marker in seen):
            why_none = f"{ONLY_FLAGS}, which tracing leaves alone"
        try:
            select(where, without_c_library_probes(without_flags(seen), pattern), [pattern], why_none)
        except NoSuchMarkerError as error:
            return error
        return NoSuchMarkerError(
            f"{where}: no marker matches '{pattern}'; beside markers, a USDT probe needs a pattern with a colon"
        )

    def _check_can_be_hit(self, surveys: Sequence[_FileSurvey], found: Collection[FileMatches]) -> None:
        """Refuse a process in which some file would make the hits of these matches harmful."""
        has_markers = any(matches.markers for matches in found)
        has_hits = has_markers or any(matches.probes for matches in found)
        for survey in surveys:
            if has_markers and survey.runtime_refusal:
                raise RefusedError(survey.runtime_refusal)
        if has_hits and (file := self._confining_go_file(surveys)):
            raise RefusedError(f"{file.path}: its Go code {UNSEEN_FILTER}")

    def _confining_go_file(self, surveys: Sequence[_FileSurvey]) -> ElfFile | None:
        """Return a file whose Go code installs a filter that the user has not vouched for.

        Go's stacks are too small for a lifecycle hook, so the agent would not see that filter coming.
        """
        if self._module_cache.despite_seccomp:
            return None
        return next((it.go_file for it in surveys if it.go_file and self._go_installs_filter(it.go_file)), None)

    def _match_functions(self, modules: Sequence[Module]) -> dict[Module, list[ProbeKey]]:
        """Return the entry and return probes that -f asks for, in those modules that have any."""
        if not self._query.functions:
            return {}
        for module in modules:
            if module.file is None:
                self._notices.add(f"{module.path}: its file cannot be opened any more, so its functions are not seen")
        files = self._module_cache.files_as_patched(modules)
        executable = next((file for module, file in files.items() if module.is_executable), None)
        keys = self._keys_for_places(executable, [file for module, file in files.items() if not module.is_executable])
        return {module: keys[file] for module, file in files.items() if file in keys}

    def _keys_for_places(self, program: ElfFile | None, libraries: Sequence[ElfFile]) -> dict[ElfFile, list[ProbeKey]]:
        """Return the probes of the functions and the lines, for those files that have any."""
        keys = self._functions.keys(program, libraries)
        self._notices.add_all(self._functions.notices)
        for file, lines in self._lines.keys(program, libraries).items():
            keys[file] = [*keys.get(file, ()), *lines]
        return keys

    def _is_surveyed(self, version: FileVersion) -> bool:
        """Return whether a file has its entry in `_surveys`. One that the screening has ruled out gets that now."""
        if version not in self._surveys and self._screening.has_ruled_out(version):
            self._surveys[version] = _PLAIN
        return version in self._surveys

    def _survey(self, module: Module) -> _FileSurvey:
        """Read a module's markers and lifecycle hooks, and tell the user of what cannot be seen in it.

        A library that `plain_libraries` yields may not come here, so that must test for all that this looks for.
        """
        markers: list[Marker] = []
        hooks: list[ProbeKey] = []
        try:
            markers = self._module_cache.markers(module.file) if module.file else find_markers(module)
            if module.file:
                names = self._module_cache.points(module.file, self._screening.has_ruled_out_hooks(module.version))
                hooks = [ProbeKey(ProbeKind.HOOK, name) for name in names if lifecycle_hooks.kind_of(name)]
        except BadFileError as error:
            self._notices.add(f"{error}; it is not traced")
        path, pointer_size = module.path, module.pointer_size
        if module.file is None and any(":" in pattern for pattern in self._query.patterns):
            self._notices.add(f"{path}: its file cannot be opened any more, so any USDT probes in it are not seen")
        if module.is_executable and is_emulator(path):
            self._notices.add(f"{path}: {EMULATOR}")
        if module.file and lifecycle_hooks.has_own_exec(module.file):
            self._notices.add(f"{path}: {_GO_EXEC}")

        @functools.cache
        def matches(needs_colon: bool) -> FileMatches:
            found = self._match_markers(path, markers, pointer_size, needs_colon)
            return replace(found, lifecycle_hooks=hooks)

        go_file = module.file if module.file and is_go(module.file) else None
        return _FileSurvey(_has_own_markers(markers), why_runtime_is_outdated(module), go_file, matches)

    def _match_markers(self, path: str, markers: Sequence[Marker], pointer_size: int, needs_colon: bool) -> FileMatches:
        """Match -e against one file's markers and USDT probes.

        With `needs_colon`, which holds in a program with markers of its own, only a pattern with a colon matches a
        USDT probe.
        """
        self._seen_markers |= {marker.name: marker for marker in markers}
        refusals = tracing_refusals(path, markers, self._query.patterns)
        own = [marker for marker in markers if not marker.is_unpatched_probe]
        selectors = [selector for selector in self._query.selectors if matching_to_switch(markers, selector.pattern)]
        names: set[str] = set()
        for selector in selectors:
            candidates = markers if ":" in selector.pattern or not needs_colon else own
            names.update(matching_to_switch(candidates, selector.pattern))
        if not (names := names - refusals.keys()):
            return FileMatches(refusals=refusals)
        try:
            choice = choose(path, markers, selectors, None, "")
            check_formats(path, choice)
        except RefusedError as error:
            return FileMatches(refusals=refusals | dict.fromkeys(names, str(error)))
        matched, probes = [], []
        notices: list[str] = []
        for marker in choice.markers:
            if marker.name not in names:
                continue
            if marker.controls:
                matched.append(marker)
            elif marker.is_unpatched_probe:
                format = choice.formats.get(marker.name)
                if format is None:
                    format = _shipped_format(path, marker, pointer_size, notices)
                probes.append(ProbeKey(ProbeKind.USDT, marker.name, format))
            else:
                refusals[marker.name] = (
                    f"{path}: '{marker.name}' is known only by its 2006 symbols, which a trace cannot use; "
                    "use `markpatch enable` on its file, or build with markpatch.h"
                )
        return FileMatches(matched, probes, refusals=refusals, notices=notices)


def _has_own_markers(markers: Sequence[Marker]) -> bool:
    return any(marker.layout not in ("usdt", "flag") for marker in markers)


def _shipped_format(path: str, marker: Marker, pointer_size: int, notices: list[str]) -> str | None:
    """Return the format that markpatch ships for a well-known USDT probe, if it has one that fits."""
    try:
        return known_format(marker.name, [site.usdt.operands for site in marker.sites if site.usdt], pointer_size)
    except UnpatchableError as why:
        notices.append(
            f"{path}: '{marker.name}' is shown as numbers, as the format that markpatch has for it does not fit this "
            f"version: {why}; give one with PATTERN=FORMAT"
        )
        return None
