"""The fixes of one patch, in an object file or a kernel module. They are not linked: that is left to the linker.

This plans the way into each wrapper, and binds the names of the fixes (object_names.py). The target then merges the
fixes' sections into the file (targets/objects/fix_merging.py).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.objects import GOT_SYMBOL, ObjectFile, ObjectRelocation
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.elf.symbols import STT_FUNC, STT_TLS, Symbol
from markpatch.errors import RefusedError
from markpatch.model import Call, Marker
from markpatch.names import printable
from markpatch.patching.code_buffer import CodeBuffer
from markpatch.patching.copies.named_functions import NamedFunctions
from markpatch.patching.fixes.reading import Fixes, read_fixes
from markpatch.patching.fixes.sections import FRAMES, lacks_landing_pads, why_refused
from markpatch.patching.insertions import Insertion, Payload
from markpatch.patching.instructions import CodeMap
from markpatch.patching.linked_fixes import check_statics, signature_checker
from markpatch.patching.object_names import ObjectNames, OwnPlace, is_in_group
from markpatch.patching.places import definitions
from markpatch.patching.relocations import Code
from markpatch.patching.steps import AddedCode, Step
from markpatch.patching.target import CodeSpace
from markpatch.patching.trampolines import AppliedPlan
from markpatch.patching.wrappers.entries import run_after_wrappers
from markpatch.patching.wrappers.targets import WrappedFunction, WrappedImport, find_wrapped, refusal
from markpatch.patching.wrappers.wrapper_set import PlacedWrapper, Wrappers

if TYPE_CHECKING:
    from markpatch.patching.named_patch import PatchRequest, PatchTarget

_BY_KBUILD = "a fix for a kernel module must be an object file that the kernel's own build has made"


class FixMerge(NamedTuple):
    """What the target has to merge into an object file, once that has its other changes."""

    objects: Sequence[ObjectFile]
    names: Mapping[str, OwnPlace | str]  # for each name that the fixes use and do not define: a place or a global name
    wrapped_imports: Sequence[str]  # the undefined symbols whose uses in the file must lead to their wrappers


def read_for_objects(request: PatchRequest, target: PatchTarget) -> tuple[ElfFile, Fixes]:
    """Read a request's fixes, and choose the member to merge them into. Raises MarkpatchError."""
    first = target.files()[0]
    if call := next((patch for patch in request.at_places if isinstance(patch, Call)), None):
        raise RefusedError(
            f"{target.name}: cannot --call {call.call}: its values have no addresses before the link; "
            "patch the linked file, or use a wrapper"
        )
    if isinstance(first, ObjectFile) and first.is_kernel_module:
        for path in request.fixes:
            if map_file(path)[0][:4] != b"\x7fELF":
                raise RefusedError(f"{path}: {_BY_KBUILD}, with its headers and its flags")
    fixes = read_fixes(request.fixes, first)
    if not fixes.wrapped:
        raise RefusedError(f"{', '.join(request.fixes)}: nothing would run it: it has no function named {WRAP_PREFIX}F")
    elf = _member_for(target, fixes.wrapped, request.defines)
    return elf, fixes if elf is first else read_fixes(request.fixes, elf)  # A source is compiled to suit its file.


def _member_for(target: PatchTarget, wrapped: Sequence[str], defines: Mapping[str, str | int]) -> ElfFile:
    """Return the one member that defines the wrapped functions, or that calls those which no member defines."""
    files, homes = target.files(), dict[ElfFile, str]()
    for name in wrapped if len(files) > 1 else ():
        defining = [target.find(defines[name]).elf] if name in defines else [e for e in files if definitions(e, name)]
        for elf in defining or [elf for elf in files if _undefined(elf, name)]:
            homes.setdefault(elf, name)
    if len(homes) > 1:
        shown = ", ".join(f"'{name}' in {elf.path}" for elf, name in list(homes.items())[:4])
        raise RefusedError(
            f"{target.name}: a fix goes into one member, and this one wraps {shown}; patch the linked file, or "
            "join those members with `ld -r`"
        )
    return next(iter(homes), files[0])


def _undefined(elf: ElfFile, name: str) -> Symbol | None:
    """Return the undefined symbol of a name, if the file has one."""
    return next((symbol for symbol in elf.symbols.named(name) if not symbol.is_defined), None)


class _Veneers:
    """Leads from the added code of one section to the wrappers, whose distance only the linker will know."""

    def __init__(self, elf: ObjectFile, space: CodeSpace, functions: Sequence[WrappedFunction]) -> None:
        """Add a jump with a relocation for each function's wrapper."""
        self.space = space
        self.shown: list[Step] = []
        self._pointers: dict[str, int] = {}
        linking = elf.architecture.linking
        for name, _, function in functions:
            buffer = CodeBuffer(space, function.isa, space.load_bias(elf))
            buffer.begin(function.isa, function.entry)
            start, code = buffer.start, ENCODERS[function.isa].jump(buffer.start, buffer.start)
            type, offset = linking.branch_field(function.isa, code)
            symbol = elf.imported(WRAP_PREFIX + name).position
            relocation = ObjectRelocation(start + offset, type, symbol, linking.kinds[type].bias)
            buffer.append(space.take(Code(code, (relocation,))), function.entry, 0)
            buffer.finish()
            buffer.flush()
            self._pointers[WRAP_PREFIX + name] = pointer = start | ISAS[function.isa].mode_bit
            space.add_symbol(f"markpatch_to_wrapper_{name}", pointer, len(code))
            self.shown.append(AddedCode(f"{name} (to its wrapper)", start, code, "", function.entry))

    def pointer_to(self, name: str) -> int:
        """Return the address, with its mode bit, of the jump to a wrapper."""
        return self._pointers[name]

    def import_stub(self, name: str) -> int:
        """An object file's undefined functions are wrapped by their relocations, so this is never asked."""
        raise KeyError(name)


class ObjectFixes:
    """Plan `with_insertions`, then call `place`, apply the plan, and call `finish`, which completes `merge`."""

    off_switches = None  # An object file's constructors are taken out of its tables instead.
    mappings = ()  # The fixes' own mapping symbols are merged with the rest.

    def __init__(
        self,
        fixes: Fixes,
        request: PatchRequest,
        target: PatchTarget,
        code_map: CodeMap,
        markers: Sequence[Marker],
        named: NamedFunctions,
    ) -> None:
        """Add the wrapped functions to `named`. Raises RefusedError, with all that cannot be wrapped or bound."""
        assert isinstance(code_map.elf, ObjectFile)
        self._elf, self._code_map, self._target, self._fixes = code_map.elf, code_map, target, fixes
        self._defines, self._named = request.defines, named
        self._signatures = signature_checker(self._elf, fixes, request.defines)
        self.places = list(fixes.wrapped)
        self.wrappers: list[PlacedWrapper] = []  # `finish` gives these
        self._imports = [name for name in fixes.wrapped if name not in self._defines and _undefined(self._elf, name)]
        self._names: dict[str, OwnPlace | str] = {}
        self._veneers: dict[Wrappers, _Veneers] = {}
        self._sets: list[Wrappers] = []  # one for each section that has wrapped functions
        refusals = [why for fix in fixes.objects for why in self._why_unfit(fix)]
        for step in (self._check_imports, self._bind_names, lambda: self._add_wrappers(markers)):
            try:
                step()
            except RefusedError as error:
                refusals += error.lines()
        if refusals:
            raise RefusedError(*refusals)
        self._new_names = sorted(
            name for name in self._names.values() if isinstance(name, str) and self._is_new_import(name)
        )

    @property
    def notices(self) -> list[str]:
        """What the user is to be told."""
        notices = [
            notice for source in (self._fixes, *self._sets, self._signatures) if source for notice in source.notices
        ]
        if self._new_names:
            who = "the kernel must export" if self._elf.is_kernel_module else "the link must provide"
            notices.append(f"{self._elf.path}: for the fix, {who} {', '.join(self._new_names)}")
        return list(dict.fromkeys(notices))

    @property
    def merge(self) -> FixMerge:
        """What the target has to merge."""
        return FixMerge(self._fixes.objects, self._names, self._imports)

    def with_insertions(self, others: Sequence[Insertion]) -> list[Insertion]:
        """Return the fixes' insertions together with the rest of the patch's, in the order in which they run."""
        own = [insertion for wrappers in self._sets for insertion in wrappers.insertions]
        run_after_wrappers(others, own)
        return [*own, *others]

    def place(self) -> Mapping[Payload, int]:
        """Add the code that trampolines lead to. Raises CannotEncodeError. No payload has a body."""
        for wrappers in self._sets:
            space = self._target.code_space(self._elf, wrappers.functions[0].function.entry)
            self._veneers[wrappers] = _Veneers(self._elf, space, wrappers.functions)
            wrappers.add_entries(self._veneers[wrappers])
        return {}

    def finish(self, applied: AppliedPlan) -> list[Step]:
        """Find each `__real_F`, and return the steps other than the plan's. Raises CannotEncodeError."""
        steps: list[Step] = []
        for wrappers, veneers in self._veneers.items():
            section = self._elf.section_at(wrappers.functions[0].function.entry) or 0
            for each in wrappers.finish(veneers, applied.resumes):
                offset = each.original - self._elf.sections[section].address
                self._names[REAL_PREFIX + each.name] = OwnPlace(section, offset, STT_FUNC)
                self.wrappers.append(each)
            steps += veneers.shown + wrappers.steps(veneers, self._elf)
        return steps

    def _why_unfit(self, fix: ObjectFile) -> Iterator[str]:
        """Yield each reason why one of the fixes cannot go into the file."""
        elf, pads = self._elf, self._elf.architecture.landing_pads
        for section in fix.sections[: fix.section_count]:
            if why := why_refused(section):
                yield f"{fix.path}: its section {printable(section.name)} cannot be merged: {why}"
        if pads and elf.needs_landing_pads and not fix.needs_landing_pads:
            yield lacks_landing_pads(fix, elf, pads)
        if elf.is_kernel_module and (sign := _sign_of_user_space(fix, elf)):
            yield f"{fix.path}: has {sign}; {_BY_KBUILD}"

    def _check_imports(self) -> None:
        for record in self._target.earlier_patches(self._elf):
            for name in set(record.wrapped_imports).intersection(self._imports):
                raise refusal(self._elf, name, f"the patch '{record.name}' has wrapped it; revert that first")
        for name in self._imports:
            if self._signatures:
                self._signatures.check_wrapper(name, None)

    def _add_wrappers(self, markers: Sequence[Marker]) -> None:
        by_section: dict[int | None, list[str]] = defaultdict(list)
        for name in self._fixes.wrapped:
            if name not in self._imports:
                wrapped = find_wrapped(self._code_map, name, self._defines)
                assert isinstance(wrapped, WrappedFunction)
                by_section[self._elf.section_at(wrapped.function.entry)].append(name)
        for names in by_section.values():
            fixes = self._fixes._replace(wrapped=names)
            self._sets.append(Wrappers(self._code_map, markers, fixes, self._defines, self._check_wrapped))
            self._named.add_assumptions(self._sets[-1].broken_assumptions)

    def _check_wrapped(self, wrapped: WrappedFunction | WrappedImport) -> None:
        """Compare a wrapper's signature with its function's, and note that function. Raises RefusedError."""
        assert isinstance(wrapped, WrappedFunction)
        name, elf, function = wrapped
        if is_in_group(self._elf, self._elf.section_at(function.entry) or 0):
            raise refusal(
                elf, name, "other files may have it too, and the linker keeps one copy; patch the linked file"
            )
        self._named.add_wrapped(name, function, self._defines.get(name))
        if self._signatures:
            self._signatures.check_wrapper(name, function.entry)

    def _bind_names(self) -> None:
        """Decide what each name stands for that no fix defines. Raises RefusedError."""
        symbols = [(fix, symbol) for fix in self._fixes.objects for symbol in fix.own_symbols.starting_with(b"")]
        symbols = [(fix, symbol) for fix, symbol in symbols if symbol.name and not symbol.is_local]
        defined = {symbol.name for _, symbol in symbols if symbol.is_defined}
        used = {symbol.name: fix for fix, symbol in symbols if symbol.name not in defined}
        known = {*used, *self._fixes.wrapped, *(name.removeprefix(REAL_PREFIX) for name in used)}
        refusals = [f"--define {name}: no fix has that name" for name in self._defines if name not in known]
        own_names = ObjectNames(self._code_map, self._defines)
        for name, fix in used.items():
            plain = name.removeprefix(REAL_PREFIX)
            if plain in self._imports:
                self._names[name] = plain if plain != name else WRAP_PREFIX + name
            elif plain == name or plain not in self._fixes.wrapped:  # Otherwise `finish` knows it.
                try:
                    self._names[name] = own_names.meaning_of(name if name in self._defines else plain)
                except RefusedError as error:
                    refusals.append(f"{fix.path}: cannot bind '{printable(name)}': {error}")
        if refusals:
            raise RefusedError(*refusals)
        if self._signatures:
            self._signatures.check_other_names()
        check_statics(self._code_map.analysis, self._fixes, self._defines)

    def _is_new_import(self, name: str) -> bool:
        is_known = name == GOT_SYMBOL or name.startswith(WRAP_PREFIX) or self._elf.symbols.named(name)
        return not is_known and any(name in _referenced(fix) for fix in self._fixes.objects)


def _referenced(fix: ObjectFile) -> set[str]:
    """Return the names to which a fix's code and data refer."""
    loaded = (index for index in range(fix.section_count) if fix.sections[index].flags & headers.SHF_ALLOC)
    names = {fix.symbol_at(relocation.symbol).name for index in loaded for relocation in fix.relocations_of(index)}
    return names | {name.removeprefix(REAL_PREFIX) for name in names}


def _sign_of_user_space(fix: ObjectFile, module: ObjectFile) -> str | None:
    """Return what shows that a fix was compiled for a program. The kernel's loader and stacks would not suit it."""
    if fix.section_named(FRAMES) and not module.section_named(FRAMES):
        return f"an {FRAMES}, as the module has not"
    if any(symbol.type == STT_TLS for symbol in fix.own_symbols.starting_with(b"")):
        return "a thread-local variable"
    kinds = fix.architecture.linking.kinds
    types = {relocation.type for index in range(fix.section_count) for relocation in fix.relocations_of(index)}
    return "position-independent code" if any(type in kinds and kinds[type].through_got for type in types) else None
