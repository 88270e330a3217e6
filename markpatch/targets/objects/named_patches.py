"""Puts named patches in an object file, a kernel module or an archive, and takes them out."""

from collections.abc import Sequence

from markpatch.elf.file import ElfFile
from markpatch.elf.patch_records import PatchRecord, patch_records
from markpatch.patching.earlier_patches import next_number
from markpatch.patching.named_patch import BuiltPatch, PatchTarget
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.target import CodeSpace, Committed, Patch
from markpatch.targets.file.reverting import no_such_patch
from markpatch.targets.objects.target import ObjectTarget


class ObjectPatches(PatchTarget):
    """An object file, a kernel module or an archive, as the holder of named patches.

    Each member that a patch changes gets its own record.
    """

    def __init__(self, target: ObjectTarget) -> None:
        self.name, self._target = target.name, target

    def files(self) -> Sequence[ElfFile]:
        """Return the members as they are. Their records have all that a plan needs to know of the earlier code."""
        return self._target.images()

    def earlier_patches(self, elf: ElfFile) -> Sequence[PatchRecord]:
        return patch_records(elf)

    def code_in_use(self, elf: ElfFile) -> RunningCode | None:
        return None

    def code_space(self, elf: ElfFile, near: int) -> CodeSpace:
        return self._target.code_space(elf, near)

    def commit(self, name: str, parts: Sequence[BuiltPatch]) -> Committed:
        for part in parts:
            number = next_number(patch_records(part.elf))
            member = self._target.member(part.elf)
            member.record, member.merge = PatchRecord(name, number, part.places, (), part.branch_targets), part.merge
        return self._target.commit([Patch(part.elf, part.steps) for part in parts])

    def revert(self, name: str) -> Committed:
        """Take a patch out, or else raise RefusedError and change nothing."""
        names = {elf: [record.name for record in patch_records(elf)] for elf in self.files()}
        holders = [elf for elf in names if name in names[elf]]
        if not holders:
            raise no_such_patch(self.name, name, [other for own in names.values() for other in own])
        return self._target.revert(name, holders)
