"""Turns the steps of a plan into edits of a linked file.

A pointer's value is not always stored in the pointer: a RELA relocation keeps it in its addend, and a symbolic
relocation names it.
"""

from collections.abc import Iterable, Iterator

from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.relocations import Relocation, join_info
from markpatch.elf.symbols import Symbol
from markpatch.errors import RefusedError
from markpatch.markers.pointer_text import describe_pointer
from markpatch.markers.saved_slots import SavedKind, first_pointer, load_saved, pack_saved, slot_symbol
from markpatch.model import Edit, Import, Pointer
from markpatch.patching.steps import MoveNote, SetBytes, SetPointer, Step


def file_edits(elf: ElfFile, steps: Iterable[Step]) -> list[Edit]:
    """Return the edits that carry out some steps, without those that change nothing.

    Added code is not among them: the added segment writes that.
    """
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


def edited(data: Contents, edits: Iterable[Edit]) -> bytes:
    """Return a file's bytes with some edits made."""
    result = bytearray(data)
    for edit in edits:
        result[edit.offset : edit.offset + len(edit.new)] = edit.new
    return bytes(result)


def _moved_note(elf: ElfFile, step: MoveNote) -> Edit:
    """Return the edit that points a USDT note at its site's new address.

    A note's address may be offset from the site's, so it is moved by the same distance.
    """
    site = step.site
    assert site.usdt is not None
    old = elf.bytes_at(site.usdt.note_offset, elf.pointer_size)
    new = (int.from_bytes(old, "little") + step.address - site.address) % (1 << 8 * elf.pointer_size)
    texts = f"{site.address:#x}", f"{step.address:#x}"
    return Edit(step.subject, None, site.usdt.note_offset, old, new.to_bytes(elf.pointer_size, "little"), *texts)


def size_edit(elf: ElfFile, step: SetPointer, symbol: Symbol, size: int) -> Edit:
    """Return the edit that sets the size of a slot's symbol, to save the slot's original value or to drop it."""
    first = first_pointer(elf, step.address)
    kept = "" if first is None else f"keeps {describe_pointer(elf, first)}"
    sizes = symbol.size, size
    old, new = (value.to_bytes(elf.pointer_size, "little") for value in sizes)
    before, after = (kept if load_saved(elf, symbol._replace(size=value)) else "nothing kept" for value in sizes)
    offset = elf.symbols.size_field_offset(symbol)
    return Edit(f"{step.subject} (its symbol's size)", None, offset, old, new, before, after)


class _PointerEditor:
    """Works out the edits that give one pointer a new value, in its bytes or in its relocation."""

    def __init__(self, elf: ElfFile, step: SetPointer) -> None:
        self._elf = elf
        self._step = step
        self._kinds = elf.architecture.relocations
        self._relocation = elf.relocations.at(step.address)
        self._before = elf.pointer(step.address)

    def edits(self) -> Iterator[Edit]:
        """Yield the edits, or raise RefusedError if the pointer cannot be set."""
        step, relocation = self._step, self._relocation
        symbol = None
        if step.remember:
            edit, symbol = self._remember()
            if edit:
                yield edit
        if relocation is None:
            yield self._unrelocated_edit()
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

    def _unrelocated_edit(self) -> Edit:
        """Return the edit of a pointer that has no REL or RELA relocation."""
        elf, step = self._elf, self._step
        if isinstance(step.value, Import):
            raise self._no_imports(step.value)
        if not elf.holds(step.address, elf.pointer_size):
            raise self._refuse("it starts as zero, so the file has no bytes for it")
        # A plain number, as clang's -mretpoline puts in slots, needs no relocation.
        if elf.is_position_independent and self._is_address() != elf.is_relocated(step.address):
            raise self._refuse("it and its new value are not both relocated with the load address")
        return self._pointer_edit(step.subject, step.address, step.value)

    def _is_address(self) -> bool:
        like = self._step.like
        return like is None or self._elf.is_relocated(like)

    def _import(self, relocation: Relocation) -> int:
        """Return the index of the dynamic symbol for a new value that another file defines."""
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
        """Yield the edits that give the pointer's relocation another type, symbol and addend."""
        pointer_size, subject = self._elf.pointer_size, self._step.subject
        yield self._pointer_edit(
            f"{subject} (relocation)", relocation.entry + pointer_size, join_info(pointer_size, kind, symbol)
        )
        if relocation.addend is None:
            yield self._pointer_edit(subject, relocation.address, addend)
        else:
            yield self._pointer_edit(f"{subject} (relocation addend)", relocation.entry + 2 * pointer_size, addend)

    def _pointer_edit(self, subject: str, address: int, value: int) -> Edit:
        elf = self._elf
        old, new = elf.read(address, elf.pointer_size), value.to_bytes(elf.pointer_size, "little")
        before, after = (describe_pointer(elf, pointer) for pointer in (self._before, self._step.value))
        return Edit(subject, address, elf.offset_of(address), old, new, before, after)

    def _remember(self) -> tuple[Edit | None, int | None]:
        """Return the edit that saves or drops the original value, and any dynamic symbol that is to be restored."""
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
        """Return the symbol size that saves the pointer's present value."""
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
