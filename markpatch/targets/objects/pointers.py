"""Works out the edits that set a pointer in an object file, where a pointer is a relocation."""

from collections.abc import Iterator, Mapping

from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.elf.relocations import join_info
from markpatch.elf.symbols import STT_FUNC, Symbol
from markpatch.errors import RefusedError
from markpatch.markers.pointer_text import describe_pointer
from markpatch.markers.saved_slots import EMPTY_FUNCTION, first_pointer, load_saved, pack_unlinked, slot_symbol
from markpatch.model import Edit, Import
from markpatch.patching.steps import SetPointer
from markpatch.targets.file.edits import size_edit
from markpatch.targets.objects.changes import ObjectChanges


def pointer_edits(changes: ObjectChanges, step: SetPointer, probes: Mapping[int, Symbol]) -> Iterator[Edit]:
    """Yield the edits that give a pointer a new value.

    `probes` are the symbols that the user has named, by address. An alias may not mean the same function once the file
    is linked.
    """
    elf = changes.elf
    if elf.pointer(step.address) == step.value:
        return
    if not elf.holds(step.address, elf.pointer_size):
        raise _refusal(elf, step, "it starts as zero, so the file has no bytes for it")
    if step.remember:
        yield _remember(elf, step)
    old = next(iter(elf.relocations_in(step.address, step.address + elf.pointer_size)), None)
    new = _relocation_for(changes, step, old, probes)
    if old is None and new is None:  # a plain number, as clang's -mretpoline puts in slots
        assert isinstance(step.value, int)
        yield _pointer_edit(elf, step, "", elf.offset_of(step.address), step.value)
    elif old is None or new is None or old.entry is None or old.type != new.type:
        raise _refusal(elf, step, "it and its new value are not both addresses")
    else:
        yield _pointer_edit(
            elf, step, " (relocation)", old.entry + elf.pointer_size, join_info(elf.pointer_size, new.type, new.symbol)
        )
        if elf.architecture.linking.has_addends:
            yield _pointer_edit(elf, step, " (relocation addend)", old.entry + 2 * elf.pointer_size, new.addend)
        else:
            yield _pointer_edit(elf, step, "", elf.offset_of(step.address), new.addend)


def _refusal(elf: ObjectFile, step: SetPointer, why: str) -> RefusedError:
    return RefusedError(f"{elf.path}: {step.subject} at {step.address:#x} cannot be set: {why}")


def _pointer_edit(elf: ObjectFile, step: SetPointer, part: str, offset: int, value: int) -> Edit:
    old, new = (
        elf.bytes_at(offset, elf.pointer_size),
        (value % (1 << 8 * elf.pointer_size)).to_bytes(elf.pointer_size, "little"),
    )
    before, after = (describe_pointer(elf, pointer) for pointer in (elf.pointer(step.address), step.value))
    return Edit(step.subject + part, elf.public_address(step.address), offset, old, new, before, after)


def _remember(elf: ObjectFile, step: SetPointer) -> Edit:
    """Return the edit that saves the slot's original value in its symbol's size, or drops it once it is restored."""
    symbol, first = slot_symbol(elf, step.address), first_pointer(elf, step.address)
    size = None
    if symbol and (saved := load_saved(elf, symbol)) and step.value == first:
        size = saved.size
    elif symbol and first is not None:
        size = pack_unlinked(elf, symbol, first, step.value)
    if symbol is None or size is None:
        raise _refusal(elf, step, "its first value cannot be kept through a link, so `disable` could not restore it")
    return size_edit(elf, step, symbol, size)


def _relocation_for(
    changes: ObjectChanges, step: SetPointer, old: ObjectRelocation | None, probes: Mapping[int, Symbol]
) -> ObjectRelocation | None:
    """Return the relocation that gives the new value, or None if that value is a plain number."""
    elf, value = changes.elf, step.value
    absolute = elf.architecture.relocations.absolute
    if isinstance(value, Import):
        return ObjectRelocation(step.address, absolute, changes.imported(value.name), 0)
    if elf.segment_at(value) is None:
        return None
    symbol = probes.get(value) or _empty_function_at(elf, value)
    if symbol is None and old and _is_anchor(elf, elf.symbols[old.symbol], value):
        symbol = elf.symbols[old.symbol]
    symbol = symbol or _symbol_of_source(elf, step) or elf.anchor(value)
    if symbol is None:
        raise _refusal(elf, step, f"no symbol leads to {value:#x}")
    return ObjectRelocation(step.address, absolute, symbol.position, value - symbol.value)


def _empty_function_at(elf: ObjectFile, address: int) -> Symbol | None:
    """Return the global symbol of the empty probe function, if that is at an address.

    The symbol is usually weak, so only its name is sure to lead to the copy that the linker keeps.
    """
    symbols = elf.symbols.named(EMPTY_FUNCTION)
    return next((symbol for symbol in symbols if symbol.value == address and not symbol.is_local), None)


def _is_anchor(elf: ObjectFile, symbol: Symbol, address: int) -> bool:
    """Return whether a relocation can reach an address as an offset from a symbol."""
    return symbol.is_local and symbol.type != STT_FUNC and elf.keeps_distance(symbol.value, address)


def _symbol_of_source(elf: ObjectFile, step: SetPointer) -> Symbol | None:
    """Return the symbol that is used by the slot from which the new value is copied."""
    relocations = [] if step.like is None else elf.relocations_in(step.like, step.like + elf.pointer_size)
    return next(
        (elf.symbols[relocation.symbol] for relocation in relocations if elf.target_of(relocation) == step.value), None
    )
