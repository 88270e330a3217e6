"""Builds a named patch: all that one `patch` command puts in a target, which goes in and comes out as a whole.

Each part of the request becomes insertions. Those of one file are planned together, so that they cannot disturb each
other. The result is the same for a stored file and for a running process, and the target then commits it.
"""

import abc
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from markpatch.analysis.module_scan import start_scanning
from markpatch.arch.assembler import Assembler, start_assembler
from markpatch.arch.encoder import CannotEncodeError
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import ET_REL
from markpatch.elf.image import Image
from markpatch.elf.objects import ObjectFile
from markpatch.elf.patch_records import PatchRecord
from markpatch.errors import RefusedError
from markpatch.markers import find_markers
from markpatch.markers.usdt import read_usdt
from markpatch.model import Bytes, Call, Insert, NamedPatch, Outcome, Replace
from markpatch.patching.branch_names import name_branch_targets
from markpatch.patching.copies.named_functions import NamedFunctions
from markpatch.patching.earlier_patches import EarlierPatches, branch_targets_of
from markpatch.patching.insertions import Insertion
from markpatch.patching.instructions import CodeMap
from markpatch.patching.located_patches import LocatedPatch, PatchAtPlace, locate_patch
from markpatch.patching.patch_layouts import layout_of
from markpatch.patching.places import Spot, find_place, place_text
from markpatch.patching.planner import Plan, plan_all
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.steps import Step
from markpatch.patching.target import CodeSpace, Committed
from markpatch.patching.trampolines import AppliedPlan, apply_plan
from markpatch.progress import tracked

if TYPE_CHECKING:
    from markpatch.patching.calls.gathering import Calls
    from markpatch.patching.fixes.reading import Fixes
    from markpatch.patching.fixes.space import ImportFinder, LinkNeeds, LinkSpace
    from markpatch.patching.linked_fixes import LinkedFixes
    from markpatch.patching.object_fixes import FixMerge, ObjectFixes
    from markpatch.patching.payloads.rewrites import Rewrites
    from markpatch.patching.wrappers.wrapper_set import PlacedWrapper


class PatchRequest(NamedTuple):
    """What the user has asked `patch` for."""

    name: str
    at_places: Sequence[PatchAtPlace]
    fixes: Sequence[str]  # the paths of C or C++ source files, or of object files
    defines: Mapping[str, str | int]  # the PLACE that a name of the fixes stands for
    ignores_copies: bool
    despite_seccomp: bool  # the user vouches that any filter allows our own system calls


class BuiltPatch(NamedTuple):
    """The part of a named patch that is for one file. Its added code is in the target's code space already."""

    elf: ElfFile
    places: list[str]  # as the user wrote them
    steps: list[Step]
    plan: Plan
    applied: AppliedPlan
    notices: list[str]
    branch_targets: frozenset[int]  # where its code, or the code that it replaces, leads in the file's own
    off_switches: Mapping[int, bytes] | None = None  # what `revert` writes over its added code, by address
    wrappers: Sequence["PlacedWrapper"] = ()
    merge: "FixMerge | None" = None  # the fixes that are still to be merged into an object file
    mappings: Sequence[tuple[int, str]] = ()  # the address and the letter of each mapping symbol of its fixes

    def stored_layout(self, space: CodeSpace) -> dict[str, Any]:
        """Return the layout of its added code as JSON data, given the one space of a linked image that has it."""
        return layout_of(self.plan, self.applied, space, self.wrappers, self.mappings).stored()


class PatchTarget(abc.ABC):
    """A linked file, some object files or a process, as the holder of named patches."""

    name: str  # for messages

    @abc.abstractmethod
    def files(self) -> Sequence[ElfFile]:
        """Return the files in which places are looked for, with their code as it was before any named patch."""

    def find(self, place: str | int, may_be_data: bool = False) -> Spot:
        """Return the one address that a PLACE stands for. Raises RefusedError."""
        return find_place(self.name, self.files(), place, may_be_data)

    def file_for_fixes(self, wrapped: Sequence[str], defines: Mapping[str, str | int]) -> ElfFile:
        """Return the linked file for the fixes that wrap some functions. Only a process has a choice, or refuses."""
        return self.files()[0]

    def only_file(self) -> ElfFile | None:
        """Return the linked file that any fix will go into, if that is known before the fix has been read."""
        return None

    def image_of(self, elf: ElfFile) -> Image:
        """Return what will be changed for one of the files: the file itself, or the module that a process has of it."""
        return elf

    def earlier_patches(self, elf: ElfFile) -> Sequence[PatchRecord]:
        """Return the named patches that one of the files has already. A new patch keeps out of their way."""
        return ()

    @abc.abstractmethod
    def code_in_use(self, elf: ElfFile) -> RunningCode | None:
        """Return what a plan for one of the files must allow for, or None if the file is all that there is."""

    @abc.abstractmethod
    def code_space(self, elf: ElfFile, near: int) -> CodeSpace:
        """Return space for the trampoline of the patch site at an address of one of the files."""

    def installs_filter(self) -> bool:
        """Return whether the target's code, or that of a library which it loads, installs a seccomp filter."""
        return False

    def import_finder(self, elf: ElfFile) -> "ImportFinder":
        """Return what looks up the names that a fix needs, and that one of the files does not import yet."""
        raise RefusedError(f"{self.name}: a fix cannot be linked into it")

    def link_space(self, elf: ElfFile, needs: "LinkNeeds") -> "LinkSpace":
        """Reserve the space for a fix that is linked into one of the files. `code_space` then gives that too."""
        raise RefusedError(f"{self.name}: a fix cannot be linked into it")

    @abc.abstractmethod
    def commit(self, name: str, parts: Sequence[BuiltPatch]) -> Committed:
        """Put in all the parts of a patch and record it under a name, or else raise and change nothing."""


def build_patch(request: PatchRequest, target: PatchTarget) -> list[BuiltPatch]:
    """Plan a patch and write its added code. Raises RefusedError, which names every place that cannot be patched."""
    _check_name_is_free(request.name, target)
    refusals: list[str] = []
    located: list[LocatedPatch] = []
    for wanted in request.at_places:
        with _gathering(refusals):
            located.append(locate_patch(wanted, target.find, request.ignores_copies))
    with start_assembler() as assembler:
        builders = {elf: _PartBuilder(elf, target, assembler) for elf in dict.fromkeys(each.elf for each in located)}
        if request.fixes and (only := target.only_file()):
            builders[only] = builders.get(only) or _PartBuilder(only, target, assembler)
            builders[only].start_scanning()
        home, fixes = None, None  # the file that the fixes are linked into, and the fixes
        with _gathering(refusals):
            home, fixes = _read_fixes(request, target, located)
        if home and home not in builders:
            builders[home] = _PartBuilder(home, target, assembler)
        for each in tracked(located, "assembling"):
            with _gathering(refusals):
                if not isinstance(each.patch, Call):
                    builders[each.elf].add(each, each.patch)
                elif fixes and each.elf is home:
                    builders[each.elf].add_call(each, each.patch, fixes)
                elif home or not request.fixes:  # Otherwise the fixes have been refused.
                    raise _call_without_fix(each, home)
        if home and fixes:
            with _gathering(refusals):
                builders[home].add_fixes(fixes, request)
        for builder in builders.values():
            with _gathering(refusals):
                builder.check_copies(request.ignores_copies)
        if refusals:
            raise RefusedError(*dict.fromkeys(refusals))
        return [builder.build() for builder in builders.values()]


@contextlib.contextmanager
def _gathering(refusals: list[str]) -> Iterator[None]:
    """Go on after a refusal, and keep its lines, so that the user learns of all of them at once."""
    try:
        yield
    except RefusedError as error:
        refusals += error.lines()


def _read_fixes(
    request: PatchRequest, target: PatchTarget, located: Sequence[LocatedPatch]
) -> "tuple[ElfFile, Fixes] | tuple[None, None]":
    """Return the file to link a request's fixes into, and those fixes, if it has any. Raises MarkpatchError."""
    if request.fixes:
        if not target.files():
            raise RefusedError(f"{target.name}: has no object file that a fix could go into")
        if isinstance(target.files()[0], ObjectFile):
            from markpatch.patching.object_fixes import read_for_objects

            return read_for_objects(request, target)
        from markpatch.patching.linked_fixes import read_for_target

        calls_first = sorted(located, key=lambda each: not isinstance(each.patch, Call))
        return read_for_target(request, target, [each.elf for each in calls_first])
    if request.defines:
        raise RefusedError(f"{target.name}: --define is for the names of a FIX, and none was given")
    return None, None


def _call_without_fix(located: LocatedPatch, home: ElfFile | None) -> RefusedError:
    """Return the error for a call in another file than `home`, which has the fixes."""
    why = "--call runs a function of a FIX; give that with --with"
    if home:
        why = f"the fix goes into {home.path}, and a call must be in the same file; make this a patch of its own"
    return RefusedError(f"{located.elf.path}: cannot patch {place_text(located.patch.place)}: {why}")


def outcome_of(name: str, parts: Sequence[BuiltPatch], committed: Committed) -> Outcome:
    """Return what the caller is told of a committed patch, with the places and the notices of all its parts."""
    notices = [notice for part in parts for notice in part.notices]
    summary = NamedPatch(name, tuple(place for part in parts for place in part.places))
    return Outcome((), tuple(committed.edits), (*notices, *committed.notices), patch=summary)


def name_is_taken(where: str, name: str) -> str:
    """Return the message for a target that has a patch of some name already."""
    return f"{where}: has a patch named '{name}' already; revert that, or give another --name"


def _check_name_is_free(name: str, target: PatchTarget) -> None:
    if any(record.name == name for elf in target.files() for record in target.earlier_patches(elf)):
        raise RefusedError(name_is_taken(target.name, name))


class _PartBuilder:
    """Gathers the part of a patch that is for one file."""

    def __init__(self, elf: ElfFile, target: PatchTarget, assembler: Assembler) -> None:
        self._elf, self._target, self._assembler = elf, target, assembler
        self._markers = find_markers(elf, notes=read_usdt(elf, places_only=True))
        self._code_map = CodeMap(elf, self._markers)
        self._fixes: LinkedFixes | ObjectFixes | None = None
        self._rewrites: Rewrites | None = None  # Wrappers alone do without it.
        self._calls: Calls | None = None
        self._named = NamedFunctions(self._code_map.analysis)
        self._places: list[str] = []
        self._notices: list[str] = []
        self._earlier = EarlierPatches(target.earlier_patches(elf), self._code_map)

    def start_scanning(self) -> None:
        """Have another processor look for the branch targets of a large file, while the fixes are compiled and read."""
        start_scanning(self._code_map.analysis)

    def add(self, located: LocatedPatch, patch: Replace | Insert | Bytes) -> None:
        """Check and add a patch of assembly or of bytes. Raises RefusedError."""
        self._earlier.check_free(located.addresses[0], place_text(patch.place), isinstance(patch, Replace | Bytes))
        self._needed_rewrites().add(located.addresses[0], patch)
        self._note(located)

    def add_call(self, located: LocatedPatch, patch: Call, fixes: "Fixes") -> None:
        """Check and add a call of one of the fixes' functions. Raises RefusedError."""
        from markpatch.patching.calls.gathering import Calls

        for address in located.addresses:
            self._earlier.check_free(address, place_text(patch.place), False)
        self._calls = self._calls or Calls(self._code_map, fixes, self._needed_rewrites())
        self._calls.add(located.addresses, patch)
        self._note(located)

    def _needed_rewrites(self) -> "Rewrites":
        """Return what gathers the patches at places, and make that if this is the first."""
        from markpatch.patching.payloads.rewrites import Rewrites

        self._rewrites = self._rewrites or Rewrites(self._code_map, self._assembler, self._target.image_of(self._elf))
        return self._rewrites

    def _note(self, located: LocatedPatch) -> None:
        self._places.append(place_text(located.patch.place))
        self._named.add_place(located.patch.place, located.addresses, is_assembly=not isinstance(located.patch, Call))
        self._notices += [located.notice] if located.notice else []

    def check_copies(self, ignores_copies: bool) -> None:
        """Raise RefusedError if all that has been added would miss a copy of a function, unless those are ignored."""
        self._notices += self._named.check(ignores_copies)

    def add_fixes(self, fixes: "Fixes", request: PatchRequest) -> None:
        """Check and add the fixes of a request, with their wrappers. Raises RefusedError."""
        common = fixes, request, self._target, self._code_map, self._markers, self._named
        if isinstance(self._elf, ObjectFile):
            from markpatch.patching.object_fixes import ObjectFixes

            self._fixes = ObjectFixes(*common)
        else:
            from markpatch.patching.linked_fixes import LinkedFixes

            self._fixes = LinkedFixes(*common, self._calls)
        self._places[:0] = self._fixes.places

    def build(self) -> BuiltPatch:
        """Plan all that has been added, and write its trampolines. Raises RefusedError."""
        elf, fixes, rewrites = self._elf, self._fixes, self._rewrites
        insertions = rewrites.insertions() if rewrites else []
        targets_of_bytes = rewrites.branch_targets_of_bytes if rewrites else frozenset()
        own_targets = targets_of_bytes.union(*(each.payload.branch_targets for each in insertions))
        try:
            plan = self._plan(fixes.with_insertions(insertions) if fixes else insertions, targets_of_bytes)
            bodies = fixes.place() if fixes else None
            is_linked = elf.header.type != ET_REL
            applied = apply_plan(plan, functools.partial(self._target.code_space, elf), bodies, leaves_room=is_linked)
            steps = applied.steps + (fixes.finish(applied) if fixes else [])
        except CannotEncodeError as why:
            raise RefusedError(f"{elf.path}: the patches cannot be joined to the file's code: {why}") from None
        steps += rewrites.overwriting_steps(steps) if rewrites else []
        self._earlier.check_apart(steps)
        name_branch_targets(elf, steps)
        targets = branch_targets_of(plan, steps) | own_targets
        notices = [*self._notices, *(rewrites.notices if rewrites else ()), *(fixes.notices if fixes else ())]
        built = BuiltPatch(elf, list(dict.fromkeys(self._places)), steps, plan, applied, notices, targets)
        if fixes:
            return built._replace(
                wrappers=fixes.wrappers, off_switches=fixes.off_switches, mappings=fixes.mappings, merge=fixes.merge
            )
        return built

    def _plan(self, insertions: Sequence[Insertion], targets_of_bytes: frozenset[int]) -> Plan:
        """Return the plan for some insertions. Raises RefusedError unless all of them fit."""
        if insertions:  # The planner learns of new branches only from payloads.
            insertions[0].payload.branch_targets |= targets_of_bytes | self._earlier.branch_targets
        plan = plan_all(self._code_map, insertions, self._target.code_in_use(self._elf))
        refusals = [
            f"{self._elf.path}: cannot patch {insertion.subject}: the patch site is too small: {reason}"
            for insertion, reason in plan.refusals.values()
        ]
        if refusals:
            raise RefusedError(*refusals)
        return plan
