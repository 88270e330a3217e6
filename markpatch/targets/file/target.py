"""The target for an executable or a library, of which a changed copy is written."""

from collections.abc import Callable, Sequence

from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import ElfFile
from markpatch.elf.image import Image
from markpatch.elf.opening import open_linked
from markpatch.errors import RefusedError
from markpatch.markers import why_no_markers
from markpatch.model import Edit, Import, Marker, Pointer
from markpatch.patching.probes.marker_table import add_probes
from markpatch.patching.steps import AddedCode
from markpatch.patching.target import CodeSpace, Committed, Patch, ProbePatch, ScratchRegion, Target
from markpatch.probes.usdt import Declaration
from markpatch.targets.file.added_segment import AddedSegment
from markpatch.targets.file.edits import file_edits
from markpatch.targets.file.output import Original, write_copy


class FileTarget(Target):
    """A linked file that is to be changed. With no destination, a commit is a dry run."""

    is_running = False

    def __init__(self, path: str, destination: str | None, libraries: Sequence[str] = ()) -> None:
        """`libraries` are those that the result is to load when it starts."""
        self.name = path
        self.elf, self._status = open_linked(path)
        attach_debug_file(self.elf)
        self.checks: list[Callable[[str], None]] = []  # each may raise, given the result under a temporary name
        self._destination = destination
        self._libraries = [library for library in dict.fromkeys(libraries) if library not in self.elf.needed]
        self._segment: AddedSegment | None = None

    @property
    def is_extended(self) -> bool:
        """Whether the result gets added code or data."""
        return self._segment is not None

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
            source = Original(self.name, self.elf.data, self._status)
            notices += write_copy(source, to_write, self._destination, self._check)
        return Committed(edits + added, changed, notices, self._libraries)

    def _check(self, temporary: str) -> None:
        for check in self.checks:
            check(temporary)
