"""What is learnt of files while patching one process, and holds for the next."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from markpatch.arch.interface import Architecture
from markpatch.elf.file import ElfFile
from markpatch.markers import find_markers
from markpatch.native.agent import block_for
from markpatch.patching.probes.beside import BesidePlanner
from markpatch.patching.probes.formats import UnpatchableError
from markpatch.patching.probes.keys import ProbeKey
from markpatch.patching.probes.planning import PlannedPoint
from markpatch.patching.probes.points import Probe, ProbePoint, probe_of
from markpatch.targets.process.editions import Edition, Editions
from markpatch.targets.process.landmarks import landmarks
from markpatch.targets.process.lookups import HOOKS, lookup_functions
from markpatch.targets.process.modules import FileVersion, Module
from markpatch.targets.process.rebuilt_files import is_c_library, rebuilt_file
from markpatch.targets.process.rooms import Additions


class WrittenEdition(NamedTuple):
    """An edition, and the bytes that it adds to its room."""

    edition: Edition
    additions: Additions


class Preparations:
    """The open files, their analyses and our compiled code, for one job on any number of processes."""

    def __init__(self, despite_seccomp: bool = False) -> None:
        self.despite_seccomp = despite_seccomp
        self.files: dict[FileVersion, ElfFile] = {}
        self.editions: dict[Hashable, WrittenEdition] = {}  # by all that they depend on
        self.markers = functools.cache(lambda file: find_markers(file))
        self.lookups = functools.cache(lambda file: lookup_functions(file))
        self._rebuilt: dict[FileVersion, ElfFile] = {}
        self._blocks: dict[tuple[str, Architecture], ElfFile] = {}
        self._points: dict[ElfFile, dict[str, Sequence[ProbePoint]]] = {}
        self._described: dict[tuple[ElfFile, ProbeKey], list[PlannedPoint] | str] = {}  # or why it cannot be
        self._planners: dict[ElfFile, BesidePlanner] = {}

    def block(self, name: str, architecture: Architecture, where: str) -> ElfFile:
        """The agent or the resident. `where` is what needs it, for messages."""
        if (name, architecture) not in self._blocks:
            self._blocks[name, architecture] = block_for(name, architecture, where)
        return self._blocks[name, architecture]

    def file_of(self, module: Module, editions: Editions) -> ElfFile | None:
        """Return the module's file. That of a C library that cannot be opened any more is rebuilt from memory."""
        if module.file or not is_c_library(module):
            return module.file
        if module.version not in self._rebuilt:
            self._rebuilt[module.version] = rebuilt_file(module, editions.overwritten)
        return self._rebuilt[module.version]

    def points(self, file: ElfFile) -> Mapping[str, Sequence[ProbePoint]]:
        """Those of each probe that can be patched in memory: the file's USDT probes, and its landmarks."""
        if file not in self._points:
            probes = (probe_of(marker, None) for marker in self.markers(file) if marker.is_unpatched_probe)
            self._points[file] = {probe.name: probe.points for probe in (*probes, *landmarks(file))}
        return self._points[file]

    def describe(self, file: ElfFile, key: ProbeKey) -> list[PlannedPoint]:
        """Raises UnpatchableError."""
        if (file, key) not in self._described:
            try:
                self._described[file, key] = self.planner(file).describe(self._probe(file, key))
            except UnpatchableError as why:
                self._described[file, key] = str(why)
        if isinstance(described := self._described[file, key], str):
            raise UnpatchableError(described)
        return described

    def _probe(self, file: ElfFile, key: ProbeKey) -> Probe:
        if key.format and key in HOOKS:
            return self.planner(file).edges.entry_probe(key.name, self.lookups(file)[key], key.format)
        if key.format and key.function:
            return self.planner(file).edges.probe(key.name, key.format)
        return Probe(key.name, self.points(file)[key.name], key.format)

    def give_up_on(self, file: ElfFile, key: ProbeKey, why: str) -> None:
        """Have `describe` refuse it from now on, so that no room is sought for it again."""
        self._described[file, key] = why

    def planner(self, file: ElfFile) -> BesidePlanner:
        """The file's own."""
        if file not in self._planners:
            self._planners[file] = BesidePlanner(file, self.markers(file))
        return self._planners[file]
