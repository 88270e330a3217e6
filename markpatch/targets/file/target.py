"""The target for an executable or a library, of which a changed copy is written."""

from collections.abc import Callable, Sequence

from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.image import Image
from markpatch.elf.opening import open_linked
from markpatch.errors import RefusedError
from markpatch.markers import why_no_markers
from markpatch.model import Edit, Import, Marker, Pointer
from markpatch.patching.probes.marker_table import add_print_guard, add_probes
from markpatch.patching.steps import AddedCode
from markpatch.patching.target import CodeSpace, Committed, Patch, ProbePatch, ScratchRegion, Target
from markpatch.probes.print_guard import unguarded_writes
from markpatch.probes.usdt import Declaration
from markpatch.targets.file.added_segment import AddedSegment
from markpatch.targets.file.edits import file_edits
from markpatch.targets.file.output import Original, write_copy
from markpatch.targets.file.undo_record import record_at_end, restored, undo_record


class FileTarget(Target):
    """A linked file that is to be changed. With no destination, a commit is a dry run."""

    is_running = False

    def __init__(self, path: str, destination: str | None, libraries: Sequence[str] = ()) -> None:
        """`libraries` are those that the result is to load when it starts."""
        self.name = path
        self.elf, self._status = open_linked(path)
        self._undo_record = record_at_end(self.elf.data)
        if self._undo_record:
            self.elf = ElfFile(path, self.elf.data[: -len(self._undo_record)])
        attach_debug_file(self.elf)
        self.original = self.elf  # This stays as it was read, even once `elf` has got the print guard.
        self._guard_edits: list[Edit] = []
        self.checks: list[Callable[[str], None]] = []  # each may raise, given the result under a temporary name
        self._destination = destination
        self._libraries = [library for library in dict.fromkeys(libraries) if library not in self.elf.needed]
        self._segment: AddedSegment | None = None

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
        self, image: Image, markers: Sequence[Marker], probes: Sequence[Declaration], on: bool, function: Pointer | None
    ) -> ProbePatch:
        """Turn USDT probes into markers that are on. One that has never been patched is off already."""
        if not on:
            return ProbePatch(Patch(image, [], [probe.name for probe in probes]), {}, [])
        if isinstance(function, Import):
            raise RefusedError(
                f"{self.name}: '{function.name}' is defined in another file; a USDT probe cannot call it"
            )
        return add_probes(self.elf, markers, probes, function, self.reserve)

    def add_print_guard(self, image: Image, markers: Sequence[Marker]) -> bool:
        """Extend the file in memory, and keep the record with which `disable` can undo that."""
        if self.elf is not self.original or not unguarded_writes(self.elf, markers):
            return False
        segments: list[AddedSegment] = []

        def reserve(data_size: int) -> AddedSegment:
            segments.append(AddedSegment(self.elf, data_size, ()))
            return segments[0]

        self._guard_edits = file_edits(self.elf, add_print_guard(self.elf, markers, reserve).steps)
        edits = segments[0].edits([*self._guard_edits, *segments[0].dynamic_edits()])
        self.elf = ElfFile(self.name, _edited(self.elf.data, edits))
        attach_debug_file(self.elf)
        self._undo_record = undo_record(self.original, self.elf)
        return True

    def commit(self, patches: Sequence[Patch]) -> Committed:
        edits: list[Edit] = []
        added: list[Edit] = []
        changed: set[str] = set()
        for patch in patches:
            own = file_edits(self.elf, patch.steps)
            edits += own
            if own:
                changed.update(patch.names)
            code = (step for step in patch.steps if isinstance(step, AddedCode))
            added += [Edit(step.subject, step.address, -1, b"", step.code, "", step.text) for step in code]
        if self._libraries and self._segment is None:
            self.reserve()
        to_write, notices = edits, []
        if self._segment:
            edits += self._segment.dynamic_edits()
            to_write = self._segment.edits(edits)
            notices += self._segment.notices
        if self._destination is not None:
            notices += write_copy(*self._result(to_write), self._destination, self._check)
        return Committed([*self._guard_edits, *edits, *added], changed, notices, self._libraries)

    def _result(self, edits: list[Edit]) -> tuple[Original, list[Edit]]:
        """Return the bytes to write and their edits. The print guard is taken out once the markers are as they were."""
        if self._undo_record and self._segment is None:
            data = _edited(self.elf.data, edits)
            original = restored(data, self._undo_record) if self.elf is self.original else None
            return Original(self.name, original or data + self._undo_record, self._status), []
        return Original(self.name, self.elf.data, self._status), edits

    def _check(self, temporary: str) -> None:
        for check in self.checks:
            check(temporary)


def _edited(data: Contents, edits: Sequence[Edit]) -> bytes:
    result = bytearray(data)
    for edit in edits:
        result[edit.offset : edit.offset + len(edit.new)] = edit.new
    return bytes(result)
