"""The fixes of one patch, in the linked file that they are for: their link, and the wrappers that lead into them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.model import Marker
from markpatch.patching.fixes.linker import FixLinker
from markpatch.patching.fixes.placed import PlacedFixes
from markpatch.patching.fixes.reading import REAL_PREFIX, WRAP_PREFIX, Fixes, read_fixes
from markpatch.patching.insertions import Insertion
from markpatch.patching.instructions import CodeMap
from markpatch.patching.steps import Step
from markpatch.patching.trampolines import AppliedPlan
from markpatch.patching.wrappers.entries import run_after_wrappers
from markpatch.patching.wrappers.wrapper_set import PlacedWrapper, Wrappers

if TYPE_CHECKING:
    from markpatch.patching.named_patch import PatchRequest, PatchTarget


def read_for_target(request: PatchRequest, target: PatchTarget, places_in: Sequence[ElfFile]) -> tuple[ElfFile, Fixes]:
    """Read a request's fixes, and choose the file to link them into. `places_in` have the request's places.

    Raises MarkpatchError.
    """
    first = (*places_in, *target.files())[0]
    fixes = read_fixes(request.fixes, first)
    if not fixes.wrapped:
        raise RefusedError(
            f"{', '.join(request.fixes)}: nothing would run it: it has no function named {WRAP_PREFIX}F, and no "
            "--call was given"
        )
    elf = target.file_for_fixes(fixes.wrapped, request.defines)
    if (elf.needs_landing_pads, elf.allows_shadow_stack) != (first.needs_landing_pads, first.allows_shadow_stack):
        fixes = read_fixes(request.fixes, elf)  # A source is compiled to suit its file.
    return elf, fixes


class LinkedFixes:
    """Plan `with_insertions`, then call `place`, apply the plan, and call `finish`."""

    _placed: PlacedFixes

    def __init__(
        self, fixes: Fixes, request: PatchRequest, target: PatchTarget, code_map: CodeMap, markers: Sequence[Marker]
    ) -> None:
        """Raises RefusedError, which names all that cannot be wrapped or linked."""
        self._fixes, self._image = fixes, target.image_of(code_map.elf)
        self.places = list(fixes.wrapped)
        self.wrappers: list[PlacedWrapper] = []  # `finish` gives these
        refusals = []
        try:
            self._wrappers = Wrappers(code_map, markers, fixes, request.defines)
        except RefusedError as error:
            refusals += error.lines()
        try:
            self._linker = FixLinker(fixes, code_map, request.defines, target)
        except RefusedError as error:
            refusals += error.lines()
        if refusals:
            raise RefusedError(*refusals)
        self._wrappers.prepare(self._linker)

    @property
    def notices(self) -> list[str]:
        """What the user is to be told."""
        return [*self._fixes.notices, *self._wrappers.notices]

    @property
    def off_switches(self) -> dict[int, bytes]:
        """After `finish`: the code that keeps a reverted fix's constructors from running, by its address."""
        return self._placed.off_switches

    def with_insertions(self, others: Sequence[Insertion]) -> list[Insertion]:
        """Return the fixes' insertions together with the rest of the patch's, in the order in which they run."""
        run_after_wrappers(others, self._wrappers.insertions)
        return [*self._wrappers.insertions, *others]

    def place(self) -> None:
        """Reserve the target's space, and add the code that trampolines lead to. Raises CannotEncodeError."""
        self._placed = self._linker.place(extra_code=self._wrappers.code_size)
        self._wrappers.add_entries(self._placed)

    def finish(self, applied: AppliedPlan) -> list[Step]:
        """Finish the link, and return the steps other than the plan's. Raises RefusedError or CannotEncodeError."""
        self.wrappers = self._wrappers.finish(self._placed, applied.resumes)
        self._placed.finish({REAL_PREFIX + each.name: each.original for each in self.wrappers})
        return self._wrappers.steps(self._placed, self._image)
