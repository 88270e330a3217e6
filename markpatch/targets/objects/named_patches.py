"""Puts named patches in an object file, a kernel module or an archive."""

from collections.abc import Sequence

from markpatch.elf.file import ElfFile
from markpatch.patching.named_patch import BuiltPatch, PatchTarget
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.target import CodeSpace, Committed, Patch
from markpatch.targets.file.reverting import no_such_patch
from markpatch.targets.objects.target import ObjectTarget


class ObjectPatches(PatchTarget):
    """An object file, a kernel module or an archive, as the holder of named patches."""

    def __init__(self, target: ObjectTarget) -> None:
        self.name, self._target = target.name, target

    def files(self) -> Sequence[ElfFile]:
        return self._target.images()

    def code_in_use(self, elf: ElfFile) -> RunningCode | None:
        return None

    def code_space(self, elf: ElfFile, near: int) -> CodeSpace:
        return self._target.code_space(elf, near)

    def commit(self, name: str, parts: Sequence[BuiltPatch]) -> Committed:
        return self._target.commit([Patch(part.elf, part.steps) for part in parts])

    def revert(self, name: str) -> Committed:
        """Take a patch out, or else raise RefusedError and change nothing."""
        raise no_such_patch(self.name, name, [])
