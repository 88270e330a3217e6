"""Finds the word of the GOT through which a linked file reaches a symbol."""

from collections.abc import Callable, Iterator

from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import Relocation, RelocationTable
from markpatch.elf.symbols import Symbol

_GOT_SECTIONS = (".got", ".igot")


def slot_of_symbol(elf: ElfFile, is_wanted: Callable[[Symbol], bool]) -> Relocation | None:
    """Return the relocation of the GOT's word for a dynamic symbol. One that is filled in at start-up is preferred."""
    kinds = elf.architecture.relocations
    found = (each for each in elf.relocations.except_beyond(kinds.relative, 0) if each.type in (kinds.got, kinds.plt))
    slots = [each for each in found if is_wanted(elf.dynamic_symbol(each.symbol))]
    return min(slots, key=lambda slot: slot.type == kinds.plt, default=None)


def slot_of_resolver(elf: ElfFile, resolver: int) -> Relocation | None:
    """Return the relocation of the GOT's word that holds what the resolver of an indirect function has chosen."""
    tables = [section for section in elf.sections if section.name.startswith(_GOT_SECTIONS)]
    for relocation in _startup_relocations(elf):
        if relocation.type == elf.architecture.indirect_relocation:
            addend = elf.word_at(relocation.address) if relocation.addend is None else relocation.addend
            if addend == resolver and any(0 <= relocation.address - got.address < got.size for got in tables):
                return relocation
    return None


def _startup_relocations(elf: ElfFile) -> Iterator[Relocation]:
    """Yield the dynamic relocations. A static program has no list of those, and finds its table by symbols."""
    yield from elf.relocations.except_beyond(elf.architecture.relocations.relative, 0)
    for section in () if elf.dynamic else elf.sections:
        if section.type in (headers.SHT_REL, headers.SHT_RELA) and section.flags & headers.SHF_ALLOC:
            has_addends = section.type == headers.SHT_RELA
            yield from RelocationTable(elf.contents(section), section.address, elf.pointer_size, has_addends)
