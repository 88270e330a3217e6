"""The edits of a file that carry out a plan's steps.

A pointer's value is not always in the pointer: RELA keeps it in the relocation's addend, and
a symbolic relocation names it.
"""

from collections.abc import Iterable, Iterator

from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import Relocation, join_info
from markpatch.elf.symbols import Symbol
from markpatch.errors import RefusedError
from markpatch.markers.describe import describe_pointer
from markpatch.markers.saved_slots import SavedKind, first_pointer, load_saved, pack_saved, slot_symbol
from markpatch.model import Edit, Import, Pointer
from markpatch.patching.steps import MoveNote, SetBytes, SetPointer, Step


def file_edits(elf: ElfFile, steps: Iterable[Step]) -> list[Edit]:
    """Those that change anything. Added code is its room's to write."""
    edits = []
    for step in steps:
        if isinstance(step, SetBytes):
            offset = elf.offset_of(step.address, len(step.old))
            edits.append(Edit(step.subject, step.address, offset, step.old, step.new, step.before, step.after))
        elif isinstance(step, MoveNote):
            edits.append(_moved_note(elf, step))
        elif isinstance(step, SetPointer) and elf.pointer(step.address) != step.value:
            edits += _PointerEditor(elf, step).edits()
    return [edit for edit in edits if edit.old != edit.new]


def _moved_note(elf: ElfFile, step: MoveNote) -> Edit:
    """A note's address may be shifted against the site's, so it moves by the same distance."""
    site = step.site
    assert site.usdt is not None
    old = elf.bytes_at(site.usdt.note_offset, elf.pointer_size)
    new = (int.from_bytes(old, "little") + step.address - site.address) % (1 << 8 * elf.pointer_size)
    texts = f"{site.address:#x}", f"{step.address:#x}"
    return Edit(step.subject, None, site.usdt.note_offset, old, new.to_bytes(elf.pointer_size, "little"), *texts)


def size_edit(elf: ElfFile, step: SetPointer, symbol: Symbol, size: int) -> Edit:
    """The edit that makes a slot's symbol keep its first value, or with its true size, forget that."""
    first = first_pointer(elf, step.address)
    kept = "" if first is None else f"keeps {describe_pointer(elf, first)}"
    sizes = symbol.size, size
    old, new = (value.to_bytes(elf.pointer_size, "little") for value in sizes)
    before, after = (kept if load_saved(elf, symbol._replace(size=value)) else "nothing kept" for value in sizes)
    offset = elf.symbols.size_field_offset(symbol)
    return Edit(f"{step.subject} (its symbol's size)", None, offset, old, new, before, after)


class _PointerEditor:
    def __init__(self, elf: ElfFile, step: SetPointer) -> None:
        self._elf = elf
        self._step = step
        self._kinds = elf.architecture.relocations
        self._relocation = elf.relocations.at(step.address)
        self._before = elf.pointer(step.address)

    def edits(self) -> Iterator[Edit]:
        step, relocation = self._step, self._relocation
        symbol = None
        if step.remember:
            edit, symbol = self._remember()
            if edit:
                yield edit
        if relocation is None:
            yield self._plain()
        elif relocation.type not in (self._kinds.relative, self._kinds.absolute):
            raise self._refuse(f"its relocation has the unsupported type {relocation.type}")
        elif symbol is not None or isinstance(step.value, Import):
            yield from self._relocated(relocation, self._kinds.absolute, symbol or self._import(relocation), 0)
        else:
            keeps = relocation.type == self._kinds.relative
            yield from self._relocated(relocation, self._kinds.relative, relocation.symbol * keeps, step.value)

    def _refuse(self, why: str) -> RefusedError:
        return RefusedError(f"{self._elf.path}: {self._step.subject} at {self._step.address:#x} cannot be set: {why}")

    def _no_imports(self, value: Import) -> RefusedError:
        return self._refuse(
            f"'{value.name}' is defined in another file, and the slot's relocation cannot name a symbol; "
            "choose a probe that this file defines"
        )

    def _plain(self) -> Edit:
        elf, step = self._elf, self._step
        if isinstance(step.value, Import):
            raise self._no_imports(step.value)
        if not elf.holds(step.address, elf.pointer_size):
            raise self._refuse("it starts as zero, so the file has no bytes for it")
        # A plain number, as clang's -mretpoline puts in slots, needs no relocation.
        if elf.is_position_independent and self._is_address() != elf.is_relocated(step.address):
            raise self._refuse("it and its new value are not both relocated with the load address")
        return self._word(step.subject, step.address, step.value)

    def _is_address(self) -> bool:
        like = self._step.like
        return like is None or self._elf.is_relocated(like)

    def _import(self, relocation: Relocation) -> int:
        value = self._step.value
        assert isinstance(value, Import)
        # The dynamic linker applies the leading RELATIVE entries without looking at their type.
        symbols = self._elf.dynamic_symbols.named(value.name) if self._was_symbolic(relocation) else []
        if not symbols:
            raise self._no_imports(value)
        return symbols[0].position

    def _was_symbolic(self, relocation: Relocation) -> bool:
        symbol = slot_symbol(self._elf, self._step.address)
        saved = load_saved(self._elf, symbol) if symbol else None
        return relocation.type == self._kinds.absolute or (saved is not None and saved.kind == SavedKind.SYMBOL)

    def _relocated(self, relocation: Relocation, kind: int, symbol: int, addend: int) -> Iterator[Edit]:
        pointer_size, subject = self._elf.pointer_size, self._step.subject
        yield self._word(
            f"{subject} (relocation)", relocation.entry + pointer_size, join_info(pointer_size, kind, symbol)
        )
        if relocation.addend is None:
            yield self._word(subject, relocation.address, addend)
        else:
            yield self._word(f"{subject} (relocation addend)", relocation.entry + 2 * pointer_size, addend)

    def _word(self, subject: str, address: int, value: int) -> Edit:
        elf = self._elf
        old, new = elf.read(address, elf.pointer_size), value.to_bytes(elf.pointer_size, "little")
        before, after = (describe_pointer(elf, pointer) for pointer in (self._before, self._step.value))
        return Edit(subject, address, elf.offset_of(address), old, new, before, after)

    def _remember(self) -> tuple[Edit | None, int | None]:
        """The edit that saves or forgets the first value, and the dynamic symbol to go back to."""
        elf, step, relocation = self._elf, self._step, self._relocation
        symbol = slot_symbol(elf, step.address)
        if symbol is None or not elf.has_own_symbol_table:
            raise self._refuse("the file is stripped, which leaves nowhere to keep its first value")
        saved, first = load_saved(elf, symbol), first_pointer(elf, step.address)
        if saved and step.value == first:
            return size_edit(elf, step, symbol, saved.size), saved.value if saved.kind == SavedKind.SYMBOL else None
        if saved is None:
            return size_edit(elf, step, symbol, self._packed(relocation)), None
        if saved.kind == SavedKind.UNLINKED and isinstance(first, int):  # it may count from the value that is going
            return size_edit(elf, step, symbol, pack_saved(elf, symbol, first, False) or symbol.size), None
        return None, None

    def _packed(self, relocation: Relocation | None) -> int:
        elf = self._elf
        symbol = slot_symbol(elf, self._step.address)
        first: Pointer = self._before
        is_symbolic = relocation is not None and relocation.type == self._kinds.absolute
        if relocation is not None and is_symbolic:
            has_addend = elf.word_at(relocation.address) if relocation.addend is None else relocation.addend
            first = Import("") if has_addend else relocation.symbol
        packed = pack_saved(elf, symbol, first, is_symbolic) if symbol and isinstance(first, int) else None
        if packed is None:
            raise self._refuse("its first value cannot be kept, so `disable` could not restore it")
        return packed
