"""Refuses a trace that cannot work, before any process is started or changed. All of this only reads."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.markers import why_no_markers
from markpatch.markers.runtimes import refuse_outdated_runtime
from markpatch.markers.selection import without_c_library_probes
from markpatch.model import Marker
from markpatch.patching.site_finder import FRESHLY_LOADED
from markpatch.probes.keys import ProbeKey
from markpatch.probes.markers import marker_refusal
from markpatch.probes.probe import UnpatchableError
from markpatch.progress import working
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process, left_out
from markpatch.targets.process.procfs.maps import DeniedError, check_seccomp
from markpatch.targets.process.ptrace.own_filter import require_ptrace
from markpatch.targets.process.ptrace.tracee import OutOfDateError
from markpatch.tracing.control.matcher import FileMatches, ProbeMatcher
from markpatch.tracing.control.notices import Notices
from markpatch.tracing.control.value_checks import DescribedProbe, check_values

if TYPE_CHECKING:
    from markpatch.elf.link_map import LinkMap

_MOST_PLANNED_EARLY = 40


class CheckedCommand(NamedTuple):
    """A command that has passed the checks, and is ready for a backend to start."""

    executable: str
    arguments: Sequence[str]
    environment: Mapping[str, str]
    link_map: "LinkMap"  # This has the file that the kernel will run, and its libraries.


class _CheckedProcess(NamedTuple):
    """What has been found in one running process."""

    names: set[str]  # These are the names that match.
    later_source: str | None  # If some pattern matches nothing, this says what may yet bring a match.


class Preflight:
    """Checks that the patterns of one trace match, and that what they match can be recorded."""

    def __init__(self, matcher: ProbeMatcher, module_cache: ModuleCache, notices: Notices) -> None:
        self._matcher = matcher
        self._module_cache = module_cache
        self._notices = notices

    @working("finding probes")
    def check_command(self, command: Sequence[str], environment: Mapping[str, str]) -> CheckedCommand:
        """Check a command from its files. A pattern that matches nothing is refused, unless it may match later."""
        from markpatch.elf.link_map import LinkMap
        from markpatch.targets.process.launch.command import find_program, later_source

        executable, program, is_script = find_program(command, environment)
        link_map = LinkMap(program, environment)
        files = [program, *link_map.libraries]
        for file in files:
            self._module_cache.files.expect(file)
        found = self._matcher.match_files(program, link_map.libraries)
        for library in link_map.libraries:
            self._rule_out_small_sites(library, found[library].probes)
        names = self._check_matches(found.items())
        if not is_script and not link_map.missing and self._matcher.has_unmatched(names):
            markers = self._markers_of(files)
            errors: list[MarkpatchError] = []
            if not later_source(program, files, markers):
                why_none = "" if without_c_library_probes(markers) else why_no_markers(program)
                errors += self._matcher.pattern_errors(program.path, names, why_none).values()
            if not later_source(program, files, ()):
                errors += self._matcher.function_errors(program.path).values()
            if errors:
                raise errors[0]
        if any(matches.markers for matches in found.values()):
            refuse_outdated_runtime(files)
        return CheckedCommand(executable, command, environment, link_map)

    def check_processes(self, roots: Sequence[int], descendants: Sequence[int]) -> dict[int, DeniedError]:
        """Check running processes. Return the roots for which ptrace is out of the question, each with the reason."""
        denials: dict[int, DeniedError] = {}
        names: set[str] = set()
        source: str | None = None
        for pid in [*roots, *descendants]:
            if pid not in roots and not self._matcher.has_unmatched(names):
                break
            try:
                checked = self._check_process(pid)
                names |= checked.names
                source = source or checked.later_source
                if pid in roots and not self._module_cache.despite_seccomp:
                    check_seccomp(pid)
                require_ptrace(f"process {pid}")
            except DeniedError as denial:
                if pid in roots:
                    denials[pid] = denial
            except OutOfDateError:
                source = source or "it is starting another program, which may have one"
            except MarkpatchError:
                if pid in roots:
                    raise
        if denials:  # Their runtimes will say what matches.
            return denials
        where = f"process {roots[0]}"
        errors = [*self._matcher.pattern_errors(where, names).values(), *self._matcher.function_errors(where).values()]
        if errors and source is None:
            raise errors[0]
        self._notices.add_all(f"warning: {error}; {source}" for error in errors)
        return {}

    def _rule_out_small_sites(self, library: ElfFile, keys: Sequence[ProbeKey]) -> None:
        """Plan a library's probes now, since it is patched only once the command runs, which is too late to refuse.

        Of many probes, only those that are named in full are planned.
        """
        if len(keys) > _MOST_PLANNED_EARLY:
            keys = [key for key in keys if self._matcher.is_named_in_full(key.function or key.name)]
        probes = {}
        for key in keys:
            with contextlib.suppress(UnpatchableError):
                probes[key] = self._module_cache.describe(library, key)
        if probes:
            for key, why in self._module_cache.plan(library, probes, FRESHLY_LOADED).refusals.items():
                self._module_cache.give_up_on(library, key, why)

    def _check_process(self, pid: int) -> _CheckedProcess:
        with Process(pid, files=self._module_cache.files) as process:
            found = self._matcher.match_process(process)
            patched = self._module_cache.files_as_patched(list(found))
            names = self._check_matches((patched.get(module), matches) for module, matches in found.items())
            if not self._matcher.has_unmatched(names):
                return _CheckedProcess(names, None)
            from markpatch.targets.process.launch.command import later_source

            modules = process.modules()
            self._notices.add_all(left_out(process, modules))
            files = [module.file for module in modules if module.file]
            program = modules[0].file if modules else None
            return _CheckedProcess(names, later_source(program, files, self._markers_of(files)))

    def _check_matches(self, found: Iterable[tuple[ElfFile | None, FileMatches]]) -> set[str]:
        """Refuse formats that do not fit, and probes that must work and cannot. Return the names that match."""
        names: set[str] = set()
        refusals: dict[str, str] = {}
        markers: list[Marker] = []
        functions: list[ProbeKey] = []
        with_gaps: list[DescribedProbe] = []
        for file, matches in found:
            refusals |= matches.refusals
            markers += matches.markers
            if not matches.probes:
                continue
            assert file is not None  # Probes are only found in a module whose file could be opened.
            described = self._module_cache.describe_all(file, matches.probes)
            for key in matches.probes:
                if isinstance(probe := described[key], str):
                    refusals.update([key.refusal(file.path, probe)])
                    continue
                names.add(key.name)
                if key.request:
                    functions.append(key)
                    if probe.gaps:
                        with_gaps.append(DescribedProbe(file, key, probe))
        if problems := [problem for marker in markers if (problem := marker_refusal(marker.name, marker.format or ""))]:
            raise RefusedError(*dict.fromkeys(problems))
        names.update(marker.name for marker in markers)
        # A function is refused under its own name, and its probes are named FUNCTION:entry and FUNCTION:return.
        has_working = any(name not in refusals and name.rpartition(":")[0] not in refusals for name in names)
        self._matcher.check_refusals(refusals, has_others=has_working)
        self._notices.add_all(check_values(with_gaps, functions, self._matcher.is_named_in_full))
        return names | refusals.keys()

    def _markers_of(self, files: Sequence[ElfFile]) -> list[Marker]:
        return [marker for file in files for marker in self._module_cache.markers(file)]
