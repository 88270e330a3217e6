"""One object file that is being changed, with the layers that markpatch keeps around its ELF contents.

From the outside in, those are a kernel module's signature, the print guard, and the undo record of the newest named
patch. They are taken off before the file is edited, and all but the signature are put back afterwards.
"""

from typing import TYPE_CHECKING

from markpatch.elf.compression import signature_size
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.elf.patch_records import PatchRecord, as_note, patch_records, record_contents
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.targets.file.record_space import with_record_section
from markpatch.targets.file.reverting import RevertedFile, without_patch
from markpatch.targets.file.undo_record import split_off_record, undo_record, without_guard
from markpatch.targets.objects.editor import ObjectEditor, Rewriter
from markpatch.targets.objects.print_guard import with_guard
from markpatch.targets.objects.symbol_versions import with_symbol_versions
from markpatch.targets.objects.undoing import open_object, undoing_edits, with_old_code

if TYPE_CHECKING:
    from markpatch.patching.object_fixes import FixMerge


class ObjectMember:
    """An object file or a kernel module, by itself or in an archive."""

    def __init__(self, path: str, offset: int, stored: Contents, rewrite: Rewriter) -> None:
        """`offset` is where it is in its archive."""
        self.offset, self._path, self._rewrite = offset, path, rewrite
        signature = signature_size(stored)
        self.is_signed = bool(signature)
        unsigned = stored[:-signature] if signature else stored
        unguarded = without_guard(unsigned)
        self.is_guarded = unguarded is not None
        self._unguarded = unsigned if unguarded is None else unguarded
        self._to_restore = stored if unguarded is None else unguarded  # what reverting a new patch gives back
        body, self._undo_record = split_off_record(self._unguarded)
        self.editor = ObjectEditor(open_object(path, body))
        self.guard_edit: Edit | None = None  # set if it is to get the print guard
        self.record: PatchRecord | None = None  # set if the changes are a named patch; the editor knows its writes
        self.merge: FixMerge | None = None  # set if that patch has fixes

    @property
    def is_changed(self) -> bool:
        """Whether the result differs from the stored file."""
        return self.editor.is_changed or self.guard_edit is not None or self.merge is not None

    def result(self) -> bytes:
        """Return the changed file, which has no signature."""
        data = self.editor.result(self._rewrite)
        if self.record is None:
            return self._guarded(data + self._undo_record)
        if not self.elf.header.shstrndx:
            raise RefusedError(f"{self._path}: its sections have no names; change the linked file")
        patch = self.record._replace(writes=self.editor.writes)
        if self.merge:
            from markpatch.targets.objects.fix_merging import with_fixes

            self.editor.check_not_for_lto()
            data = with_fixes(ObjectFile(self._path, data), self.merge, patch.number)
            patch = patch._replace(wrapped_imports=self.merge.wrapped_imports)
        data = with_symbol_versions(self.elf, data)
        note = as_note(record_contents(self.elf, patch))
        changed = ElfFile(self._path, with_record_section(ElfFile(self._path, data), note))
        record = undo_record(ElfFile(self._path, self._to_restore), changed, self.record.name)
        return self._guarded(bytes(changed.data) + record)

    def restore_with(self, appendix: bytes) -> None:
        """Have the undo record of a new patch give some more bytes after the file's own."""
        if not self.is_guarded:
            self._to_restore = bytes(self._to_restore) + appendix

    def merging_edits(self) -> list[Edit]:
        """Return what merging the patch's fixes does, for the user to see."""
        if self.merge is None:
            return []
        from markpatch.targets.objects.fix_merging import merging_edits

        return list(merging_edits(self.elf, self.merge))

    def without_patch(self, name: str) -> tuple[RevertedFile, list[Edit]]:
        """Return the file without one of its patches, and the edits of its code. Raises RefusedError."""
        elf, rewrite = self.editor.elf, self._rewrite
        reverted = without_patch(
            self._path, self._unguarded, name, open_object, lambda file, note: with_old_code(file, note, rewrite)
        )
        edits = [edit for record in patch_records(elf) if record.name == name for edit in undoing_edits(elf, record)]
        return reverted._replace(data=self._guarded(reverted.data)), edits

    def _guarded(self, data: bytes) -> bytes:
        return with_guard(self._path, data) if self.is_guarded or self.guard_edit else data

    @property
    def elf(self) -> ObjectFile:
        """The file that is edited."""
        return self.editor.elf
