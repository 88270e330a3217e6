"""A running process as the holder of named patches."""

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.loops import may_repeat
from markpatch.analysis.seccomp_use import installs_filter
from markpatch.elf import headers
from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.patch_records import PatchRecord, patch_records
from markpatch.errors import BadFileError, RefusedError
from markpatch.model import Edit
from markpatch.patching.fixes.space import ImportedSymbol, LinkNeeds, LinkSpace
from markpatch.patching.named_patch import BuiltPatch, PatchRequest, PatchTarget, build_patch, name_is_taken
from markpatch.patching.places import Spot
from markpatch.patching.site_finder import RunningCode
from markpatch.patching.steps import AddedCode, SetBytes, Step
from markpatch.patching.target import CodeSpace, Committed
from markpatch.targets.process.live_patches import collisions
from markpatch.targets.process.live_patches.binding import ModuleBinder
from markpatch.targets.process.live_patches.loaded_symbols import LoadedSymbols
from markpatch.targets.process.live_patches.module_choice import ModuleChooser, matching_modules
from markpatch.targets.process.live_patches.patch_regions import NotIdenticalError, PartSpace
from markpatch.targets.process.live_patches.records import (
    LivePart,
    PartRecord,
    PartWrite,
    WriteKind,
    module_identity,
    overwritten_bytes,
    read_parts,
)
from markpatch.targets.process.live_patches.switching import PatchSwitch
from markpatch.targets.process.modules import NO_EXECUTABLE, Module, left_out
from markpatch.targets.process.patch_set_writer import relay_unwind_rules
from markpatch.targets.process.patch_sets import PatchSets
from markpatch.targets.process.procfs.maps import DeniedError
from markpatch.targets.process.ptrace.tracee import OutOfDateError
from markpatch.targets.process.rebuilt_files import rebuilt_file
from markpatch.targets.process.target import ProcessTarget
from markpatch.targets.process.transaction import memory_edits

_CODE_FOR_A_PART = 64 << 10  # Pages that stay unused are given up before the region is mapped.
_CODE_FOR_A_PLACE = 4 << 10
_CODE_FOR_A_LETTER = 8  # of assembly, or of a name in the record
_CODE_FOR_A_LINKED_BYTE = 8  # with its share of unwind tables, symbols and trampolines
_NO_FIX = LinkNeeds(0, 0)


class AbsentError(RefusedError):
    """A process has nothing that a request names, as when it runs another program."""


class AlreadyPatchedError(RefusedError):
    """A process has a patch of the same name, made by the same request."""


class ProcessPatches(PatchTarget):
    """Builds one request for one process. `patch_process` makes one."""

    def __init__(self, target: ProcessTarget, request: PatchRequest, pattern: str | None, waits: bool) -> None:
        """Only the modules that match `pattern` are searched. `waits` is as for `PatchSwitch`."""
        self.name, self._target, self._request, self._waits = target.name, target, request, waits
        self._parts = read_parts(target.process, target.modules, target.regions)
        self._digest = _digest_of(request, pattern)
        self._check_name()
        self._patch_sets = functools.cache(lambda module: PatchSets(module, target.regions))
        self._file_of = functools.cache(self._open_file)
        modules = self._own_modules = [it for it in target.modules if it.architecture is target.process.architecture]
        try:
            self._files = {module: self._file_of(module) for module in matching_modules(self.name, modules, pattern)}
        except RefusedError as error:
            raise AbsentError(*error.lines()) from None
        if pattern is None and left_out(target.process, modules):
            raise OutOfDateError(f"{self.name}: {NO_EXECUTABLE}; to patch a library, name it with --module")
        self._modules = {elf: module for module, elf in self._files.items()}
        self._chooser = ModuleChooser(self.name, self._files)
        self._spaces: dict[Module, PartSpace] = {}
        self._changed: dict[Module, list[range]] = {}  # the code that the planner has found not to be the file's
        self.unfit_regions: set[int] = set()  # the starts of earlier regions that have turned out to hold other code
        self.only_checks = False  # `commit` is to refuse all that it would, but to change nothing

    def _check_name(self) -> None:
        name = self._request.name
        for part in self._parts:
            if part.is_in_place and part.record.name == name:
                is_same = part.record.request == self._digest and not part.is_partial
                raise (AlreadyPatchedError if is_same else RefusedError)(name_is_taken(self.name, name))

    def _open_file(self, module: Module) -> ElfFile:
        """Return a module's file. One that is deleted or replaced, and cannot be opened, is rebuilt from memory."""
        if module.file:
            return module.file
        return rebuilt_file(module, overwritten_bytes(module, self._parts) | self._patch_sets(module).overwritten)

    def apply(self) -> tuple[list[BuiltPatch], Committed]:
        """Build the patch and commit it. Raises RefusedError, or NotIdenticalError to be tried again."""
        try:
            built = build_patch(self._request, self)
        except (OutOfDateError, DeniedError):
            raise
        except RefusedError as error:
            causes = [
                message
                for module, spans in self._changed.items()
                for message in collisions.explain_changed(module, spans, self._patch_sets(module), self._parts)
            ]
            kind = RefusedError if self._chooser.has_found_any else AbsentError
            raise kind(*error.lines(), *causes, *self._chooser.hints) from None
        built = [part._replace(steps=[step for step in part.steps if self._is_due(part, step)]) for part in built]
        return built, self.commit(self._request.name, built)

    def _is_due(self, built: BuiltPatch, step: Step) -> bool:
        """Return False for a step that would set a pointer to a wrapped import which the program has changed since."""
        relocation = built.elf.relocations.at(step.address) if built.wrappers and isinstance(step, SetBytes) else None
        if relocation is None or relocation.type != built.elf.architecture.relocations.absolute:
            return True
        module, symbol = self._modules[built.elf], built.elf.dynamic_symbol(relocation.symbol)
        now = int.from_bytes(module.read(step.address, module.pointer_size), "little")
        return now == self._binder(module).address_of(ImportedSymbol(symbol.name, symbol.type, symbol.position))

    def _binder(self, module: Module) -> ModuleBinder:
        return ModuleBinder(self._target, module, self.import_finder(self._files[module]))

    def files(self) -> Sequence[ElfFile]:
        return list(self._modules)

    def find(self, place: str | int, may_be_data: bool = False) -> Spot:
        return self._chooser.find(place, may_be_data)

    def file_for_fixes(self, wrapped: Sequence[str], defines: Mapping[str, str | int]) -> ElfFile:
        places = [defines[name] for name in wrapped if name in defines]
        return self.find(places[0]).elf if places else self._chooser.for_wrappers(wrapped)

    def image_of(self, elf: ElfFile) -> Module:
        return self._modules[elf]

    def code_in_use(self, elf: ElfFile) -> RunningCode:
        module = self._modules[elf]

        def is_intact(start: int, end: int) -> bool:
            if module.read(start, end - start) == elf.read(start, end - start):
                return True
            self._changed.setdefault(module, []).append(range(start, end))
            return False

        return RunningCode(self._patch_sets(module).resume_points, is_intact, module.has_shadow_stack)

    def earlier_patches(self, elf: ElfFile) -> Sequence[PatchRecord]:
        return patch_records(elf)

    def code_space(self, elf: ElfFile, near: int) -> CodeSpace:
        return self._space_for(self._modules[elf]).region

    def installs_filter(self) -> bool:
        return any(installs_filter(self._file_of(module)) for module in self._own_modules)

    def import_finder(self, elf: ElfFile) -> LoadedSymbols:
        return LoadedSymbols(self._modules[elf], self._own_modules, self._file_of)

    def link_space(self, elf: ElfFile, needs: LinkNeeds) -> LinkSpace:
        if needs.run_by_loader:
            raise RefusedError(
                f"{self.name}: cannot run {', '.join(needs.run_by_loader)}: a live patch can have no constructor or "
                "destructor, as no thread is known to be free to run one; make the fix's variables plain, or static "
                "within a function, and do not include <iostream>"
            )
        return self._space_for(self._modules[elf], needs).region

    def _space_for(self, module: Module, needs: LinkNeeds = _NO_FIX) -> PartSpace:
        """Return the space of a module's part. The first call reserves it, for a fix and for all the places."""
        if module not in self._spaces:
            places = self._request.at_places
            code_size = _CODE_FOR_A_PART + _CODE_FOR_A_PLACE * len(places) + _CODE_FOR_A_LETTER * len(repr(places))
            needs = needs._replace(code_size=code_size + _CODE_FOR_A_LINKED_BYTE * needs.code_size)
            earlier = [
                part
                for part in self._parts
                if part.module is module
                and part.record.request == self._digest
                and part.region.start not in self.unfit_regions
            ]
            self._spaces[module] = PartSpace(self._target, module, self._binder(module), needs, earlier)
        return self._spaces[module]

    def commit(self, name: str, parts: Sequence[BuiltPatch]) -> Committed:
        target = self._target
        edits = [edit for built in parts for edit in self._edits_of(built)]
        is_one_place = sum(len(built.places) for built in parts) == 1
        live = [self._finish(name, built, is_one_place) for built in parts]
        if not any(part.record.writes for part in live):
            return Committed([], set(), [])
        hooks = target.hook_unwinders() if any(part.record.has_code for part in live) else []
        for part in live:
            assert part.module is not None
            collisions.check_apart_from_hooks(part.module, part.record, hooks)
        if any(not region.is_mapped for region in target.regions):
            target.check_remote_calls()
        switch = PatchSwitch(target, live, is_going_in=True, waits=self._waits)
        if self.only_checks:
            switch.check_threads()
        elif not target.is_dry_run:
            switch.commit(hooks, self._prepare)
        return Committed(edits, {name}, [])

    def _prepare(self) -> None:
        """Map and fill the regions. Nothing leads into them yet."""
        self._target.fill_regions()
        self._target.process.read_mappings()
        for space in self._spaces.values():
            space.reset_data()

    def _edits_of(self, built: BuiltPatch) -> Iterator[Edit]:
        """Yield what the user is shown of a part. The `offset` of each edit is a run-time address."""
        module = self._modules[built.elf]
        for step in built.steps:
            if isinstance(step, AddedCode):
                yield Edit(step.subject, None, module.bias + step.address, b"", step.code, "", step.text)
            else:
                yield from (edit for edit in memory_edits(module, [step]) if edit.old != edit.new)

    def _finish(self, name: str, built: BuiltPatch, is_one_place: bool) -> LivePart:
        """Check a part against the process, and finish its region. Raises RefusedError or NotIdenticalError."""
        module, plan = self._modules[built.elf], built.plan
        space, program = self._space_for(module), plan.code_map.program
        writes = self._writes_of(built, space)
        points = [insertion.point for insertion in (*plan.anchors, *plan.in_place)]
        # A write to a PLT entry is at none of the places. It changes what calls go to, and no function's own course.
        overwrites = (write for write in writes if write.kind is WriteKind.CODE and write.subject in built.places)
        changed = {*(point.address for point in points), *(write.address for write in overwrites)}
        _check_not_go(built, changed)
        functions = {span for at in changed for span in _function_around(built, at)}
        entries = {point.address for point in points if point.skipped_by}  # A loop there does not pass the payload.
        layout = built.stored_layout(space.region)
        space.region.add_unwind_tables(built.elf)
        record = PartRecord(
            name=name,
            module=module_identity(module),
            places=built.places,
            writes=writes,
            functions=sorted(functions, key=lambda span: span.start),
            resume_points=built.branch_targets,
            is_passed_once=is_one_place and not any(may_repeat(program, at) for at in changed if at not in entries),
            has_code=bool(space.code),
            data_size=len(space.data),
            data_checksum=zlib.crc32(space.data),
            may_run_at_exit=space.region.may_run_at_exit,
            layout=layout,
            request=self._digest,
        )
        collisions.check_free(module, record, self._patch_sets(module), self._parts)
        return space.finish(record)._replace(module=module)

    def _writes_of(self, built: BuiltPatch, space: PartSpace) -> list[PartWrite]:
        """Return a part's changes to its module, in the order in which they are to be made."""
        elf, module = built.elf, self._modules[built.elf]
        writes = [
            PartWrite(write.subject, write.address, write.old, write.new, WriteKind.CONSTANT, {}, {})
            for write in relay_unwind_rules(elf, space.region)
        ]
        diversions = {diversion.address: diversion for diversion in built.applied.diversions}
        for edit in memory_edits(module, built.steps):
            address = edit.offset - module.bias
            if diversion := diversions.get(address):
                kind, moves = WriteKind.JUMP, (diversion.moves_in, diversion.moves_out)
            else:
                kind, moves = _kind_of_write(built, address), ({}, {})
            if edit.old != edit.new:
                writes.append(PartWrite(edit.subject, address, edit.old, edit.new, kind, *moves))
        return writes


def _kind_of_write(built: BuiltPatch, address: int) -> WriteKind:
    """Return the kind of a write that does not lead to a trampoline."""
    code_map = built.plan.code_map
    if built.elf.is_code(address) and not code_map.program.is_data(address):
        return WriteKind.CODE
    segment = built.elf.segment_at(address)
    return WriteKind.VARIABLE if segment and segment.flags & headers.PF_W else WriteKind.CONSTANT


def _check_not_go(built: BuiltPatch, addresses: Iterable[int]) -> None:
    """Raise RefusedError if any of some addresses is in Go code."""
    if is_go(built.elf) and any(map(GoCode(built.plan.code_map.program).holds, addresses)):
        raise RefusedError(
            f"{built.elf.path}: its Go code cannot be patched while it runs, since a goroutine may be suspended at any "
            "instruction, on a stack that no thread has; patch the file"
        )


def _function_around(built: BuiltPatch, address: int) -> list[range]:
    """Return the code of the function that holds an address. Where that is not known, all of its section counts."""
    function = built.plan.code_map.program.function_containing(address)
    if function and function.ranges:
        return [range(*part) for part in function.ranges]
    return [range(start, end) for start, end in built.elf.code_ranges if start <= address < end]


def _digest_of(request: PatchRequest, pattern: str | None) -> str:
    """Return a digest of what the user has asked for, with the contents of the fixes."""
    digest = hashlib.sha256(repr((request._replace(fixes=()), pattern)).encode(errors="replace"))
    for path in request.fixes:
        with contextlib.suppress(BadFileError):  # The reader of fixes says what is wrong with this one.
            digest.update(map_file(path)[0])
    return digest.hexdigest()[:32]


def patch_process(
    target: ProcessTarget, request: PatchRequest, pattern: str | None, waits: bool, only_checks: bool = False
) -> tuple[list[BuiltPatch], Committed]:
    """Put a patch in a process, in the regions that it has had before if they can serve again."""
    unfit_regions: set[int] = set()
    while True:
        patches = ProcessPatches(target, request, pattern, waits)
        patches.only_checks, patches.unfit_regions = only_checks, unfit_regions
        try:
            return patches.apply()
        except NotIdenticalError as error:
            unfit_regions.add(error.region_start)
            target = ProcessTarget(target.process, target.module_cache, dry_run=target.is_dry_run)
