"""Puts named patches in a linked file, and takes them out."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import ElfFile
from markpatch.elf.patch_records import PatchRecord, PatchWrite, RecordNote, patch_records
from markpatch.model import Edit
from markpatch.patching.branch_names import function_name_at
from markpatch.patching.earlier_patches import next_number
from markpatch.patching.fixes.space import ImportFinder, LinkNeeds, LinkSpace
from markpatch.patching.named_patch import BuiltPatch, PatchTarget
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.steps import AddedCode, Disassembly
from markpatch.patching.target import CodeSpace, Committed, Patch
from markpatch.targets.file.edits import edited, file_edits
from markpatch.targets.file.link_space import LinkedSegment
from markpatch.targets.file.reverting import leftover_notice, no_such_patch, without_patch
from markpatch.targets.file.target import FileTarget


class FilePatches(PatchTarget):
    """A linked file, as the holder of named patches."""

    def __init__(self, target: FileTarget) -> None:
        self.name, self._target = target.name, target
        self._records = patch_records(target.elf)

    def files(self) -> Sequence[ElfFile]:
        return [self._unpatched]

    def only_file(self) -> ElfFile:
        return self._unpatched

    @functools.cached_property
    def _unpatched(self) -> ElfFile:
        """The file with the old bytes of all its patches. What those have added stays, so no address differs."""
        elf = self._target.elf
        if not self._records:
            return elf
        unpatched = ElfFile(elf.path, edited(elf.data, _undoing_edits(elf, self._records)))
        attach_debug_file(unpatched)
        return unpatched

    def earlier_patches(self, elf: ElfFile) -> Sequence[PatchRecord]:
        return self._records

    def code_in_use(self, elf: ElfFile) -> RunningCode | None:
        return None

    def code_space(self, elf: ElfFile, near: int) -> CodeSpace:
        return self._target.code_space(elf, near)

    def installs_filter(self) -> bool:
        from markpatch.analysis.seccomp_use import installs_filter_with_libraries

        return any(map(installs_filter_with_libraries, self.files()))

    def import_finder(self, elf: ElfFile) -> ImportFinder:
        from markpatch.targets.file.imports import LibraryImports

        return LibraryImports(elf)

    def link_space(self, elf: ElfFile, needs: LinkNeeds) -> LinkSpace:
        segment = LinkedSegment(self._target.elf, needs)
        self._target.use_segment(segment)
        return segment

    def commit(self, name: str, parts: Sequence[BuiltPatch]) -> Committed:
        (part,) = parts
        edits = file_edits(self._target.elf, part.steps)
        writes = [PatchWrite(edit.address, edit.old, edit.new) for edit in edits if edit.address is not None]
        for address, off in (part.off_switches or {}).items():
            writes.append(PatchWrite(address, off, self.code_space(part.elf, address).code_at(address, len(off))))
        record = PatchRecord(name, next_number(self._records), part.places, writes, part.branch_targets)
        if part.plan.claims.sites or part.wrappers:
            record = record._replace(layout=part.stored_layout(self.code_space(part.elf, 0)))
        has_effect = writes or any(isinstance(step, AddedCode) for step in part.steps)
        return self._target.commit([Patch(part.elf, part.steps)], record if has_effect else None)

    def revert(self, name: str) -> Committed:
        """Take a patch out, or else raise RefusedError and change nothing."""
        target = self._target
        records = [record for record in self._records if record.name == name]
        if not records:
            raise no_such_patch(self.name, name, [record.name for record in self._records])
        result = without_patch(self.name, target.stored.data, name, ElfFile, _with_old_bytes)
        notices = [] if result.is_exact else [leftover_notice(self.name, name)]
        return Committed(_undoing_edits(target.elf, records), {name}, notices + target.replace_by(result.data))


def _undoing_edits(elf: ElfFile, records: Iterable[PatchRecord]) -> list[Edit]:
    """Return the edits that put back the bytes which some patches have changed."""
    edits, name_at = [], functools.partial(function_name_at, elf)
    for record in records:
        for address, old, new, _ in _with_copies(elf, record.writes):
            isa = elf.isa_at(address) if elf.is_code(address) else None
            before, after = (Disassembly(isa, data, address, name_at=name_at) if isa else "" for data in (new, old))
            edits.append(Edit(record.name, address, elf.offset_of(address, len(new)), new, old, before, after))
    return edits


def _with_copies(elf: ElfFile, writes: Iterable[PatchWrite]) -> Iterator[PatchWrite]:
    """Yield some writes. One that is a relocation comes again for its copy, if its table has grown and moved since."""
    size = elf.pointer_size
    for write in writes:
        yield write
        if len(write.new) in (2 * size, 3 * size) and write.old[:size] == write.new[:size]:
            current = elf.relocations.at(int.from_bytes(write.new[:size], "little"))
            if (
                current
                and current.entry != write.address
                and elf.read_up_to(current.entry, len(write.new)) == write.new
            ):
                yield write._replace(address=current.entry)


def _with_old_bytes(elf: ElfFile, stored: RecordNote) -> bytes:
    """Return a file in which a patch has no effect, and is no longer listed."""
    erasure = Edit(stored.record.name, None, stored.offset, b"", stored.erased(elf), "", "")
    return edited(elf.data, [*_undoing_edits(elf, [stored.record]), erasure])
