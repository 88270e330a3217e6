"""The target for an executable or a library, of which a changed copy is written."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.image import Image
from markpatch.elf.opening import open_linked
from markpatch.elf.patch_records import NOTE_PATCH, PatchRecord, as_note, patch_records, record_contents
from markpatch.errors import RefusedError
from markpatch.markers import why_no_markers
from markpatch.model import Edit, Import, Marker, Pointer
from markpatch.patching.steps import AddedCode, SetPointer, Step
from markpatch.patching.target import CodeSpace, Committed, Patch, ProbePatch, ScratchRegion, Target
from markpatch.targets.file.added_segment import AddedSegment
from markpatch.targets.file.edits import edited, file_edits
from markpatch.targets.file.layout import appended_size
from markpatch.targets.file.output import EarlyCopy, Original, copying_ahead, write_copy
from markpatch.targets.file.record_space import can_add_section, with_record_in_padding, with_record_section
from markpatch.targets.file.reverting import check_leaves_branch_targets
from markpatch.targets.file.undo_record import split_off_record, undo_record, without_guard

if TYPE_CHECKING:
    from markpatch.probes.usdt import Declaration


class FileTarget(Target):
    """A linked file that is to be changed. With no destination, a commit is a dry run."""

    is_running = False

    def __init__(self, path: str, destination: str | None, libraries: Sequence[str] = ()) -> None:
        """`libraries` are those that the result is to load when it starts."""
        self.name = path
        self.stored, self._status = open_linked(path)  # Unlike `elf`, this ends with any undo record.
        body, self._undo_record = split_off_record(self.stored.data)
        self.elf = ElfFile(path, body) if self._undo_record else self.stored
        attach_debug_file(self.elf)
        self.original = self.elf  # This stays as it was read, even once `elf` has got the print guard.
        self._guard_edits: list[Edit] = []
        self.checks: list[Callable[[str], None]] = []  # each may raise, given the result under a temporary name
        self._destination = destination
        self._libraries = [library for library in dict.fromkeys(libraries) if library not in self.elf.needed]
        self._segment: AddedSegment | None = None
        self._early_copy: EarlyCopy | None = None

    @contextlib.contextmanager
    def copying_ahead(self) -> Iterator[None]:
        """Have a thread start on the result, for a block that takes a while and then commits added code."""
        with copying_ahead(self.elf.data, self._destination) as self._early_copy:
            yield

    @property
    def is_extended(self) -> bool:
        """Whether the result gets added code or data."""
        return self._segment is not None or self.elf is not self.original

    def images(self) -> Sequence[ElfFile]:
        return [self.elf]

    def why_no_markers(self) -> str:
        return why_no_markers(self.elf)

    def code_space(self, image: Image, near: int) -> CodeSpace:
        """Return the added segment, which follows the file's last one. A jump that cannot reach it is refused."""
        return self._segment or self.reserve()

    def reserve(self, data_size: int = 0) -> ScratchRegion:
        """Add the segment for new code, with so many writable bytes. This may be called only once."""
        self._segment = AddedSegment(self.elf, data_size, self._libraries)
        return self._segment

    def use_segment(self, segment: AddedSegment) -> None:
        """Do as `reserve`, with a segment that has been made for `elf`."""
        assert self._segment is None
        self._segment = segment

    def switch_probes(
        self,
        image: Image,
        markers: Sequence[Marker],
        probes: Sequence["Declaration"],
        on: bool,
        function: Pointer | None,
    ) -> ProbePatch:
        """Turn USDT probes into markers that are on. One that has never been patched is off already."""
        if not on:
            return ProbePatch(Patch(image, [], [probe.name for probe in probes]), {}, [])
        if isinstance(function, Import):
            raise RefusedError(
                f"{self.name}: '{function.name}' is defined in another file; a USDT probe cannot call it"
            )
        from markpatch.patching.probes.marker_table import add_probes

        return add_probes(self.elf, markers, probes, function, self.reserve)

    def add_print_guard(self, image: Image, markers: Sequence[Marker]) -> bool:
        """Extend the file in memory, and keep the record with which `disable` can undo that."""
        from markpatch.probes.print_guard import unguarded_writes

        if self.elf is not self.original or not unguarded_writes(self.elf, markers):
            return False
        from markpatch.patching.probes.marker_table import add_print_guard

        segments: list[AddedSegment] = []

        def reserve(data_size: int) -> AddedSegment:
            segments.append(AddedSegment(self.elf, data_size, ()))
            return segments[0]

        self._guard_edits = file_edits(self.elf, add_print_guard(self.elf, markers, reserve).steps)
        edits = segments[0].edits([*self._guard_edits, *segments[0].dynamic_edits()])
        self.elf = ElfFile(self.name, edited(self.elf.data, edits))
        attach_debug_file(self.elf)
        self._undo_record = undo_record(self.stored, self.elf)
        return True

    def commit(self, patches: Sequence[Patch], record: PatchRecord | None = None) -> Committed:
        """Carry out all the steps, or else raise and change nothing. `record` is that of a named patch."""
        if record is None:
            self._respect_named_patches([step for patch in patches for step in patch.steps])
        edits: list[Edit] = []
        changing: list[Patch] = []
        for patch in patches:
            own = file_edits(self.elf, patch.steps)
            edits += own
            if own:
                changing.append(patch)
        if self._libraries and self._segment is None:
            self.reserve()
        if record and self._segment is None and not can_add_section(self.elf):
            with contextlib.suppress(RefusedError):  # The record then goes into padding.
                self.reserve()
        to_write, notices = edits, []
        if self._segment:
            if record:
                contents = record_contents(self.elf, record._replace(added=self._segment.new_addresses))
                self._segment.add_note(NOTE_PATCH, lambda _address: contents)
            edits += self._segment.dynamic_edits()
            to_write = self._segment.edits(edits)
            notices += self._segment.notices
        if self._destination is not None:
            notices += self._write(self._destination, to_write, record)
        del to_write  # It may hold most of the result.
        changed = {name for patch in changing for name in patch.names}
        steps = (step for patch in patches for step in itertools.chain(patch.steps, patch.shown))
        code = (step for step in steps if isinstance(step, AddedCode))
        added = [Edit(step.subject, step.address, -1, b"", step.code, "", step.text) for step in code]
        return Committed([*self._guard_edits, *edits, *added], changed, notices, self._libraries)

    def replace_by(self, data: bytes) -> list[str]:
        """Write some other bytes as the result, unless this is a dry run. Returns notices for the user."""
        if self._destination is None:
            return []
        return write_copy(Original(self.name, without_guard(data) or data, self._status), (), self._destination)

    def _result(self, edits: list[Edit]) -> tuple[Contents, list[Edit]]:
        """Return the bytes to write and their edits, for a change that is not a named patch."""
        if self._undo_record and self._segment is None:
            data = edited(self.elf.data, edits) + self._undo_record
            return (without_guard(data) if self.elf is self.original else None) or data, []
        return self.elf.data, edits

    def _write(self, destination: str, edits: list[Edit], record: PatchRecord | None) -> list[str]:
        """Write the result, which for a named patch ends in an undo record. Returns notices for the user."""
        notices: list[str] = []
        if record is None:
            (data, edits), can_be_undone = self._result(edits), False
        elif self._segment:  # which has the record already
            data, can_be_undone = self.elf.data, True
        else:
            (data, can_be_undone), edits = self._recorded_result(edits, record, notices), []

        def undo(changed: Contents) -> bytes:
            all_edits = edits if data is self.stored.data else None
            return undo_record(self.stored, ElfFile(self.name, changed), record.name if record else "", all_edits)

        source, trailer = Original(self.name, data, self._status), undo if can_be_undone else None
        return notices + write_copy(source, edits, destination, self._check, trailer, self._early_copy)

    def _recorded_result(self, edits: list[Edit], record: PatchRecord, notices: list[str]) -> tuple[Contents, bool]:
        """Return the file with a named patch that adds no code, and its record; and whether more may be appended."""
        changed = ElfFile(self.name, edited(self.elf.data, edits))
        note, must_keep_size = as_note(record_contents(self.elf, record)), appended_size(changed)
        if can_add_section(changed) and not must_keep_size:
            return with_record_section(changed, note), True
        if (data := with_record_in_padding(changed, note)) is None:
            notices.append(f"{self.name}: has no space for a record, so the patch cannot be listed or reverted")
            return changed.data, False
        return data, not must_keep_size

    def _respect_named_patches(self, steps: Sequence[Step]) -> None:
        """See to it that no later `revert` can break a change which is not a named patch. Raises RefusedError."""
        if self._segment:
            check_leaves_branch_targets(self.elf, steps)
        pointers = [step.value for step in steps if isinstance(step, SetPointer) and isinstance(step.value, int)]
        records = patch_records(self.elf) if pointers and self._undo_record else []
        if any(pointer in record.added for record in records for pointer in pointers):
            self._undo_record = b""  # Without it, the patch's added code stays for good.

    def _check(self, temporary: str) -> None:
        for check in self.checks:
            check(temporary)
