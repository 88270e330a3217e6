"""Puts named patches in a linked file."""

from collections.abc import Sequence

from markpatch.elf.file import ElfFile
from markpatch.patching.fixes.space import ImportFinder, LinkNeeds, LinkSpace
from markpatch.patching.named_patch import BuiltPatch, PatchTarget
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.target import CodeSpace, Committed, Patch
from markpatch.targets.file.link_space import LinkedSegment
from markpatch.targets.file.target import FileTarget


class FilePatches(PatchTarget):
    """A linked file, as the holder of named patches."""

    def __init__(self, target: FileTarget) -> None:
        self.name, self._target = target.name, target

    def files(self) -> Sequence[ElfFile]:
        return self._target.images()

    def code_in_use(self, elf: ElfFile) -> RunningCode | None:
        return None

    def code_space(self, elf: ElfFile, near: int) -> CodeSpace:
        return self._target.code_space(elf, near)

    def import_finder(self, elf: ElfFile) -> ImportFinder:
        from markpatch.targets.file.imports import LibraryImports

        return LibraryImports(elf)

    def link_space(self, elf: ElfFile, needs: LinkNeeds) -> LinkSpace:
        segment = LinkedSegment(self._target.elf, needs)
        self._target.use_segment(segment)
        return segment

    def commit(self, name: str, parts: Sequence[BuiltPatch]) -> Committed:
        return self._target.commit([Patch(part.elf, part.steps) for part in parts])
