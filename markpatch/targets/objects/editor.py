"""Applies the steps of a plan to one object file."""

import functools
from collections.abc import Callable, Iterator

from markpatch.analysis.object_text import StoredCode
from markpatch.elf.headers import SHF_GROUP
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.elf.patch_records import PatchWrite, SavedRelocation, import_wrappers, patch_records
from markpatch.elf.symbols import STT_SECTION, Symbol
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.patching.steps import AddedCode, Disassembly, SetBytes, SetPointer, SetSite, Step
from markpatch.patching.target import CodeSpace
from markpatch.targets.objects.changes import ObjectChanges
from markpatch.targets.objects.code_space import ObjectCodeSpace, keep_padding
from markpatch.targets.objects.pointers import pointer_edits

Rewriter = Callable[[ObjectChanges, bytes], bytes]  # writes the result, given the file with its data edits applied


class ObjectEditor:
    """Edits one object file. Its edits give offsets in that file, and addresses as offsets in sections."""

    def __init__(self, elf: ObjectFile) -> None:
        self.elf = elf
        self.probes: dict[int, Symbol] = {}  # the functions that the user has named, by address
        self.notices: list[str] = []
        self.is_changed = False
        self.writes: list[PatchWrite] = []  # what the steps have done to the file's own code and data
        self.changes = ObjectChanges(elf)
        self._data_edits: list[Edit] = []
        self._code_spaces: dict[int, ObjectCodeSpace] = {}

    def code_space(self, near: int) -> CodeSpace:
        """Return the space for added code in the section that holds an address."""
        index = self._section_of(near)
        if index not in self._code_spaces:
            self._code_spaces[index] = ObjectCodeSpace(self.changes, index)
        return self._code_spaces[index]

    @property
    def has_added_code(self) -> bool:
        """Whether any space for added code has been asked for."""
        return bool(self._code_spaces)

    def apply(self, step: Step) -> list[Edit]:
        """Apply one step, and return the edits that it has made."""
        if isinstance(step, AddedCode):
            edits = [self._added(step)]
        elif isinstance(step, SetPointer):
            edits = [edit for edit in pointer_edits(self.changes, step, self.probes) if edit.old != edit.new]
            self._data_edits += edits
        else:
            assert isinstance(step, SetBytes)  # no probe is patched here, so no note moves
            edits = list(self._set_code(step) if self.elf.is_code(step.address) else self._set_data(step))
            self.writes += [self._write_of(step.address, edit) for edit in edits]
        if edits:
            self.check_not_for_lto()
        self.is_changed |= bool(edits)
        return edits

    def check_not_for_lto(self) -> None:
        """Raise RefusedError if the file's code may not be what a linker uses."""
        if self.elf.is_for_lto:
            raise RefusedError(
                f"{self.elf.path}: is an LTO object, whose code a linker may make again without the change; "
                "build it without -flto, or change the linked file"
            )

    def result(self, rewrite: Rewriter) -> bytes:
        """Return the bytes of the changed file. `rewrite` is called only if the file must be laid out again."""
        data = bytearray(self.elf.data)
        for edit in self._data_edits:
            data[edit.offset : edit.offset + len(edit.new)] = edit.new
        if self.changes.needs_rewriting:
            return rewrite(self.changes, bytes(data))
        for index, contents in self.changes.contents.items():
            start = self.elf.sections[index].offset
            data[start : start + len(contents)] = contents
        return bytes(data)

    def _write_of(self, address: int, edit: Edit) -> PatchWrite:
        """Return an edit of the bytes at an address as a record keeps it, with the relocations that they had."""
        saved = []
        for relocation in self.elf.relocations_in(address, address + len(edit.new)):
            symbol = self.elf.symbol_at(relocation.symbol)
            if wrapped := self._wrapped_imports.get(symbol.position):  # That patch may be out by the time this one is.
                symbol = self.elf.imported(wrapped)
            name, home = "" if symbol.type == STT_SECTION else symbol.name, symbol.value if symbol.is_local else None
            saved.append(SavedRelocation(relocation.address, relocation.type, name, home, relocation.addend))
        return PatchWrite(address, edit.old, edit.new, saved)

    @functools.cached_property
    def _wrapped_imports(self) -> dict[int, str]:
        """The name of each import that a patch has wrapped, by the index of its wrapper's symbol."""
        return {wrapper: name for name, wrapper in import_wrappers(self.elf, patch_records(self.elf)).items()}

    def _section_of(self, address: int) -> int:
        index = self.elf.section_at(address)
        assert index is not None  # the step was planned from its bytes
        return index

    def _set_data(self, step: SetBytes) -> Iterator[Edit]:
        address, offset = self.elf.public_address(step.address), self.elf.offset_of(step.address, len(step.old))
        self._data_edits.append(Edit(step.subject, address, offset, step.old, step.new, step.before, step.after))
        yield self._data_edits[-1]

    def _set_code(self, step: SetBytes) -> Iterator[Edit]:
        """Replace instructions, together with the relocations that apply to them."""
        elf, changes, index = self.elf, self.changes, self._section_of(step.address)
        start, size, isa = elf.public_address(step.address), len(step.new), elf.isa_at(step.address)
        old, old_relocations = (
            elf.read_stored(step.address, size),
            elf.relocations_in(step.address, step.address + size),
        )
        if start + size > elf.sections[index].size:
            keep_padding(changes, index)
        data = changes.section(index)
        if isinstance(step, SetSite) and old_relocations and self._keeps_fields(step, old_relocations):
            relocations = old_relocations
            data[start : start + size] = bytes(a ^ b ^ c for a, b, c in zip(old, step.old, step.new, strict=True))
        else:
            relocations = self._site_relocations(step) if isinstance(step, SetSite) else list(step.relocations)
            data[start : start + size] = step.new
            changes.dropped.update(relocation.entry for relocation in old_relocations)
            changes.relocate(index, relocations)
        self._note_group(index, step.address)
        new = bytes(data[start : start + size])
        texts = (
            StoredCode.at(elf, isa, step.address, size),
            StoredCode(elf, isa, new, step.address, start, relocations),
        )
        yield Edit(step.subject, start, elf.offset_of(step.address), old, new, *texts)

    def _keeps_fields(self, step: SetSite, relocations: list[ObjectRelocation]) -> bool:
        """Return whether the old and the new form of a site have the same bytes wherever a linker writes."""
        start = min(relocation.address for relocation in relocations) - step.address
        return step.old[start:] == step.new[start:]

    def _site_relocations(self, step: SetSite) -> list[ObjectRelocation]:
        """Return the relocation that a site's branch needs if its target is in another section."""
        elf, linking = self.elf, self.elf.architecture.linking
        if step.target is None or elf.keeps_distance(step.address, step.target):
            return []
        symbol = elf.anchor(step.target)
        if symbol is None:
            raise RefusedError(f"{elf.path}: {step.subject} cannot be set: no symbol leads to {step.target:#x}")
        type, offset = linking.branch_field(elf.isa_at(step.address), step.new)
        addend = step.target - symbol.value + linking.kinds[type].bias
        return [ObjectRelocation(step.address + offset, type, symbol.position, addend)]

    def _note_group(self, index: int, address: int) -> None:
        """Add a notice if changed code is in a COMDAT group, of which a linker may keep another file's copy."""
        function = self.elf.symbols.function_at(address)
        name = function.name if function else self.elf.sections[index].name
        notice = f"{self.elf.path}: other files may have {name} too, and the linker keeps one copy; change them all"
        if self.elf.sections[index].flags & SHF_GROUP and notice not in self.notices:
            self.notices.append(notice)

    def _added(self, step: AddedCode) -> Edit:
        elf, index = self.elf, self._section_of(step.origin)
        offset, relocations = step.address - elf.sections[index].address, self.changes.relocations[index]
        isa = step.text.isa if isinstance(step.text, Disassembly) else elf.isa_at(step.origin)
        text = StoredCode(elf, isa, step.code, step.address, offset, relocations)
        return Edit(step.subject, offset, -1, b"", step.code, "", text)
