"""What is learnt of files while one process is patched, and is kept for the next process."""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

from markpatch.analysis.module_scan import start_scanning
from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.markers import find_markers
from markpatch.native.blocks import block_for
from markpatch.patching.instructions import CodeMap
from markpatch.patching.payloads.probes import ProbePlan, plan_probes
from markpatch.patching.site_finder import RunningCode
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.keys import ProbeKey
from markpatch.probes.print_guard import PRINT_GUARD
from markpatch.probes.probe import Probe, ProbeKind, UnpatchableError
from markpatch.probes.sources import ProbeSources
from markpatch.probes.usdt import Declaration, declaration_of
from markpatch.progress import tracked
from markpatch.targets.process.lifecycle_hooks import lifecycle_hooks
from markpatch.targets.process.modules import Module
from markpatch.targets.process.open_files import FileVersion, OpenFiles
from markpatch.targets.process.patch_sets import PatchSet, PatchSets
from markpatch.targets.process.scratch_regions import Additions, has_patch_regions, read_regions
from markpatch.targets.process.unwinding.lookups import HOOKS, lookup_functions

if TYPE_CHECKING:
    from markpatch.elf.patched_view import PatchedView

_MANY_POINTS = 5000  # Beside planning this many, scanning a file again takes little time.


class WrittenPatchSet(NamedTuple):
    """A patch set, and the bytes that it adds to its scratch region."""

    patch_set: PatchSet
    additions: Additions


class ModuleCache:
    """The open files, their analyses and our compiled code, for one job on any number of processes."""

    def __init__(self, despite_seccomp: bool = False) -> None:
        self.despite_seccomp = despite_seccomp
        self.files = OpenFiles()
        self.patch_sets: dict[Hashable, WrittenPatchSet] = {}  # by all the inputs that their bytes depend on
        self.markers = functools.cache(lambda file: find_markers(file))
        self.function_names = functools.cache(self._new_names)
        self.lookups = functools.cache(lambda file: lookup_functions(file))
        self._rebuilt: dict[FileVersion, ElfFile] = {}
        self._stored_view = functools.cache(_stored_view)
        self._live_views: dict[Hashable, ElfFile] = {}  # by file and patches
        self._blocks: dict[tuple[str, Architecture], ElfFile] = {}
        self._points: dict[ElfFile, dict[str, Declaration]] = {}
        self._described: dict[ElfFile, dict[ProbeKey, Probe | str]] = defaultdict(dict)  # a probe, or why there is none
        self._code_maps = functools.cache(self._new_code_map)
        self._sources = functools.cache(self._new_sources)
        self._plans: dict[Hashable, ProbePlan] = {}  # by file, probes and what differs between processes

    def _new_names(self, file: ElfFile) -> FunctionNames:
        if view := self._stored_view(file):
            from markpatch.probes.patched_functions import PatchedFunctionNames

            return PatchedFunctionNames(view)
        return FunctionNames(file)

    def _new_code_map(self, file: ElfFile) -> CodeMap:
        if view := self._stored_view(file):
            from markpatch.patching.patched_code_map import PatchedCodeMap

            return PatchedCodeMap(view, self.markers(view.stored))
        return CodeMap(file, self.markers(file))

    def _new_sources(self, file: ElfFile) -> ProbeSources:
        code_map, names = self._code_maps(file), self.function_names(file)
        if view := self._stored_view(file):
            from markpatch.probes.patched_functions import PatchedProbeSources

            return PatchedProbeSources(code_map.analysis, self.markers(view.stored), names, code_map.outlines)
        return ProbeSources(code_map.analysis, self.markers(file), names, code_map.outlines)

    def files_as_patched(self, modules: Sequence[Module]) -> dict[Module, ElfFile]:
        """Return `as_patched` of each module of one process whose file can be opened."""
        files = {module: module.file for module in modules if module.file}
        if not files or not has_patch_regions(process := modules[0].process):
            return files
        regions = read_regions(process)
        return {module: self.as_patched(module, file, PatchSets(module, regions)) for module, file in files.items()}

    def as_patched(self, module: Module, file: ElfFile, patch_sets: PatchSets) -> ElfFile:
        """Return the file for which a module's probes are to be planned: a view, if the module has live patches."""
        if not patch_sets.live_parts:
            return file
        from markpatch.targets.process.live_patches.views import view_of_module

        key = file, patch_sets.live_patches
        if key not in self._live_views:
            self._live_views[key] = view_of_module(module, file, patch_sets.live_parts, patch_sets.overwritten)
        return self._live_views[key]

    def block(self, name: str, architecture: Architecture, where: str) -> ElfFile:
        """Return the compiled probe dispatcher or tracing agent. `where` names what needs it, for messages."""
        if (name, architecture) not in self._blocks:
            self._blocks[name, architecture] = block_for(name, architecture, where)
        return self._blocks[name, architecture]

    def file_of(self, module: Module, patch_sets: PatchSets) -> ElfFile | None:
        """Return the module's file. One that cannot be opened any more is rebuilt from memory, if it needs hooks."""
        if module.file:
            return module.file
        from markpatch.targets.process.rebuilt_files import needs_hooks, rebuilt_file

        if not needs_hooks(module):
            return None
        if module.version not in self._rebuilt:
            self._rebuilt[module.version] = rebuilt_file(module, patch_sets.overwritten)
        return self._rebuilt[module.version]

    def points(self, file: ElfFile, is_hookless: bool = False) -> Mapping[str, Declaration]:
        """Return the file's USDT probes and lifecycle hooks, by name. A caller may know that there are no hooks."""
        if file not in self._points:
            probes = (declaration_of(marker, None) for marker in self.markers(file) if marker.is_unpatched_probe)
            hooks = () if is_hookless else lifecycle_hooks(file)
            self._points[file] = {probe.name: probe for probe in (*probes, *hooks)}
        return self._points[file]

    def describe(self, file: ElfFile, key: ProbeKey) -> Probe:
        """Return the probe that a key stands for in a file. Raises UnpatchableError."""
        if (described := self._described[file].get(key)) is None:
            try:
                described = self._probe(file, key)
            except UnpatchableError as why:
                described = str(why)
            self._described[file][key] = described
        if isinstance(described, str):
            raise UnpatchableError(described)
        return described

    def describe_all(self, file: ElfFile, keys: Collection[ProbeKey]) -> Mapping[ProbeKey, Probe | str]:
        """Return a table that has, among others, the probe for each of some keys, or else why there is none."""
        described = self._described[file]
        if new := [key for key in keys if key not in described]:
            for key in self._sources(file).in_order_of_readiness(tracked(new, "reading functions")):
                try:
                    described[key] = self._probe(file, key)
                except UnpatchableError as why:
                    described[key] = str(why)
        return described

    def _probe(self, file: ElfFile, key: ProbeKey) -> Probe:
        """Ask the right source for a probe. Raises UnpatchableError."""
        sources = self._sources(file)
        if key.kind is ProbeKind.SOURCE_LINE:
            return sources.line(key)
        if key.place is not None:
            return sources.function(key)
        if key in HOOKS:
            return sources.hook_at_entry(key, self.lookups(file)[key])
        if key == PRINT_GUARD:
            return sources.print_guard()
        return sources.declared(self.points(file)[key.name]._replace(format=key.format))

    def expect_planning(self, file: ElfFile) -> None:
        """Start the slowest part of planning for a file in the background."""
        start_scanning(self._code_maps(file).analysis)

    def expect_functions(self, file: ElfFile, symbols: Sequence[FunctionSymbol]) -> None:
        """Start the slowest part of describing some functions in the background."""
        self._code_maps(file).outlines.expect(symbols)

    def import_at(self, file: ElfFile, address: int) -> str | None:
        """Return the name of the function that a PLT entry or a GOT slot leads to, or None for another address."""
        return self._sources(file).import_at(address)

    def give_up_on(self, file: ElfFile, key: ProbeKey, why: str) -> None:
        """Have `describe` refuse a probe from now on, so that no patch site is sought for it again."""
        self._described[file][key] = why

    def plan(self, file: ElfFile, probes: Mapping[ProbeKey, Probe], running: RunningCode) -> ProbePlan:
        """Plan some probes for a process, or return the plan that was made for another and holds in this one too."""
        inputs = file, frozenset(probes), running.resume_points, running.has_shadow_stack
        if (known := self._plans.get(inputs)) and known.plan.holds_in(running):
            return known
        planned = plan_probes(self._code_maps(file), probes, running)
        # The patches can use the memory of the decoded code, and the code index is quick to ask again.
        self._code_maps(file).forget()
        self._sources(file).forget()
        if len(planned.jumps) > _MANY_POINTS:
            self._code_maps(file).program.release_index()
        if not planned.plan.has_met_changes:
            self._plans[inputs] = planned
        return planned


def _stored_view(file: ElfFile) -> "PatchedView | None":
    """Return the view that a file is, or that it needs since named patches have added code to it."""
    if file.stored is file and not file.added_header:
        return None
    from markpatch.elf.patched_view import view_of

    return view_of(file)
