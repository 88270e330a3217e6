"""The fixes of one patch, in the linked file that they are for: their link, and what leads into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.file import ElfFile
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.elf.symbols import STT_FUNC, STT_OBJECT
from markpatch.errors import RefusedError
from markpatch.model import Call, Marker
from markpatch.patching.copies.named_functions import NamedFunctions
from markpatch.patching.fixes.linker import FixLinker
from markpatch.patching.fixes.placed import PlacedFixes
from markpatch.patching.fixes.reading import Fixes, read_fixes
from markpatch.patching.insertions import Insertion, Payload
from markpatch.patching.instructions import CodeMap
from markpatch.patching.steps import Step
from markpatch.patching.trampolines import AppliedPlan
from markpatch.patching.wrappers.entries import run_after_wrappers
from markpatch.patching.wrappers.pairs import compilers_of
from markpatch.patching.wrappers.targets import WrappedFunction, WrappedImport
from markpatch.patching.wrappers.wrapper_set import PlacedWrapper, Wrappers

if TYPE_CHECKING:
    from markpatch.patching.calls.gathering import Calls
    from markpatch.patching.named_patch import PatchRequest, PatchTarget
    from markpatch.patching.signatures.checker import SignatureChecker


def read_for_target(request: PatchRequest, target: PatchTarget, places_in: Sequence[ElfFile]) -> tuple[ElfFile, Fixes]:
    """Read a request's fixes, and choose the file to link them into.

    `places_in` have the request's places, those of its calls first.
    Raises MarkpatchError.
    """
    first = (*places_in, *target.files())[0]
    fixes = read_fixes(request.fixes, first)
    if not fixes.wrapped and not any(isinstance(patch, Call) for patch in request.at_places):
        raise RefusedError(
            f"{', '.join(request.fixes)}: nothing would run it: it has no function named {WRAP_PREFIX}F, and no "
            "--call was given"
        )
    elf = target.file_for_fixes(fixes.wrapped, request.defines) if fixes.wrapped else first
    if (elf.needs_landing_pads, elf.allows_shadow_stack) != (first.needs_landing_pads, first.allows_shadow_stack):
        fixes = read_fixes(request.fixes, elf)  # A source is compiled to suit its file.
    return elf, fixes


class LinkedFixes:
    """Plan `with_insertions`, then call `place`, apply the plan, and call `finish`."""

    _placed: PlacedFixes
    merge = None  # Nothing is left for the target to do.

    def __init__(
        self,
        fixes: Fixes,
        request: PatchRequest,
        target: PatchTarget,
        code_map: CodeMap,
        markers: Sequence[Marker],
        named: NamedFunctions,
        calls: Calls | None,
    ) -> None:
        """Add the wrapped functions to `named`. Raises RefusedError, with all that cannot be wrapped or linked."""
        self._fixes, self._image = fixes, target.image_of(code_map.elf)
        self.places = list(fixes.wrapped)
        self.wrappers: list[PlacedWrapper] = []  # `finish` gives these
        self._defines, self._named, self._calls = request.defines, named, calls
        self._signatures = signature_checker(code_map.elf, fixes, request.defines)
        refusals = []
        try:
            self._wrappers = Wrappers(code_map, markers, fixes, request.defines, self._check)
            named.add_assumptions(self._wrappers.broken_assumptions)
        except RefusedError as error:
            refusals += error.lines()
        try:
            self._linker = FixLinker(fixes, code_map, request.defines, target)
        except RefusedError as error:
            refusals += error.lines()
        try:
            if self._signatures:
                self._signatures.check_other_names()
            check_statics(code_map.analysis, fixes, request.defines)
        except RefusedError as error:
            refusals += error.lines()
        if refusals:
            raise RefusedError(*refusals)
        self._wrappers.prepare(self._linker)
        self._calls_size = calls.prepare(self._linker) if calls else 0
        if calls and not request.despite_seccomp:
            calls.check_seccomp(target.installs_filter)

    def _check(self, wrapped: WrappedFunction | WrappedImport) -> None:
        """Compare a wrapper's signature with its function's, and note that function. Raises RefusedError."""
        function = wrapped.function if isinstance(wrapped, WrappedFunction) else None
        if function:
            self._named.add_wrapped(wrapped.name, function, self._defines.get(wrapped.name))
        if self._signatures:
            self._signatures.check_wrapper(wrapped.name, function.entry if function else None)

    @property
    def notices(self) -> list[str]:
        """What the user is to be told."""
        sources = self._fixes, self._wrappers, self._signatures, self._calls
        return list(dict.fromkeys(notice for source in sources if source for notice in source.notices))

    @property
    def off_switches(self) -> dict[int, bytes]:
        """After `finish`: the code that keeps a reverted fix's constructors from running, by its address."""
        return self._placed.off_switches

    @property
    def mappings(self) -> list[tuple[int, str]]:
        """The address and the letter of each mapping symbol in their code, once that has been placed."""
        return self._placed.mappings()

    def with_insertions(self, others: Sequence[Insertion]) -> list[Insertion]:
        """Return the fixes' insertions together with the rest of the patch's, in the order in which they run."""
        run_after_wrappers(others, self._wrappers.insertions)
        return [*self._wrappers.insertions, *others]

    def place(self) -> Mapping[Payload, int]:
        """Reserve the target's space, and add the code that trampolines lead to. Raises CannotEncodeError.

        Returns the address of each payload's body.
        """
        calls = self._calls
        self._placed = self._linker.place(self._wrappers.code_size + self._calls_size, calls.data_size if calls else 0)
        self._wrappers.add_entries(self._placed)
        return calls.reserve(self._placed) if calls else {}

    def finish(self, applied: AppliedPlan) -> list[Step]:
        """Finish the link, and return the steps other than the plan's. Raises RefusedError or CannotEncodeError."""
        self.wrappers = self._wrappers.finish(self._placed, applied.resumes)
        shown = self._calls.write(self._placed, self._placed.extra_data, applied.resumes) if self._calls else []
        self._placed.finish({REAL_PREFIX + each.name: each.original for each in self.wrappers})
        return [*self._wrappers.steps(self._placed, self._image), *shown, *self._placed.shown]


def check_statics(analysis: ProgramAnalysis, fixes: Fixes, defines: Mapping[str, str | int]) -> None:
    """Raise RefusedError if some fixes use a static that its compiler has changed, unless --define binds it."""
    elf, refusals = analysis.elf, list[str]()
    is_by_clang = b"clang" in compilers_of(elf)
    symbols = [(fix, each) for fix in fixes.objects for each in fix.own_symbols.starting_with(b"") if not each.is_local]
    settled = {*defines, *(symbol.name for _, symbol in symbols if symbol.is_defined)}
    for fix, used in symbols:
        found = [] if used.name in settled else elf.symbols.named(used.name)
        if len(found) != 1 or not found[0].is_local or found[0].is_hidden or elf.imports(used.name):
            continue
        (static,) = found
        is_variable = static.type == STT_OBJECT and static.size > 0  # Those of the linker have no size.
        may_be_changed = is_by_clang and (static.size == 1 if is_variable else static.type == STT_FUNC)
        if may_be_changed or (is_variable and analysis.is_read_only(static.value)):
            from markpatch.patching.signatures.statics import why_changed

            refusals += why_changed(analysis, fix, static, is_by_clang)
    if refusals:
        raise RefusedError(*refusals)


def signature_checker(elf: ElfFile, fixes: Fixes, defines: Mapping[str, str | int]) -> SignatureChecker | None:
    """Return what compares some fixes with a file's debug information, if the file has any."""
    attach_debug_file(elf)
    if not elf.dwarf_file.has_debug_information:
        return None
    from markpatch.patching.signatures.checker import SignatureChecker

    return SignatureChecker(elf, fixes, defines)
