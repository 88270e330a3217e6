"""Collects the changes to an object file's sections, relocations and symbols."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from markpatch.classes import NamedTuple, dataclass, field
from markpatch.elf.headers import SHT_SYMTAB
from markpatch.elf.objects import ObjectFile, ObjectRelocation
from markpatch.errors import RefusedError


class NewSymbol(NamedTuple):
    """A local symbol in added code."""

    name: str
    section: int
    offset: int  # with any mode bit
    size: int
    type: int


@dataclass
class ObjectChanges:
    """The pending changes to an object file, other than edits of single pointers and data.

    Sections are given by their indexes, and symbols by the indexes that they have before the change.
    """

    elf: ObjectFile
    # the new, unrelocated contents of each section that changes
    contents: dict[int, bytearray] = field(default_factory=dict)
    dropped: set[int | None] = field(default_factory=set)  # the relocations to remove, by their file offsets
    # The new relocations, by the section that they apply to.
    relocations: dict[int, list[ObjectRelocation]] = field(default_factory=lambda: defaultdict(list))
    symbols: list[NewSymbol] = field(default_factory=list)
    # The undefined symbols to remove, each with the position among `symbols` of the one that takes its place.
    replaced: dict[int, int] = field(default_factory=dict)

    @property
    def imports(self) -> list[str]:
        """The new undefined symbols, whose indexes follow the last."""
        return self.elf.new_imports

    @property
    def needs_rewriting(self) -> bool:
        """Whether the file must be laid out again, because a section changes its size or a table its entries."""
        grows = any(len(data) != self.elf.sections[index].size for index, data in self.contents.items())
        return grows or any([self.dropped, any(self.relocations.values()), self.symbols, self.imports])

    def renumbered(self, symbol: int) -> int:
        """Return the new index of a symbol, once the new local ones are in and the replaced ones are out."""
        if symbol < self._first_global:
            return symbol
        if symbol in self.replaced:
            return self._first_global + self.replaced[symbol]
        return symbol + len(self.symbols) - sum(other < symbol for other in self.replaced)

    @functools.cached_property
    def _first_global(self) -> int:
        return next((section.info for section in self.elf.sections if section.type == SHT_SYMTAB), 0)

    def section(self, index: int) -> bytearray:
        """Return a section's new contents so far, which the caller may change in place."""
        if index not in self.contents:
            self.contents[index] = bytearray(self.elf.contents(self.elf.sections[index]))
        return self.contents[index]

    def append(self, index: int, data: bytes, relocations: Iterable[ObjectRelocation] = ()) -> None:
        """Append bytes to a section. The addresses of their relocations count from the start of `data`."""
        start = self.elf.sections[index].address + len(self.section(index))
        self.section(index).extend(data)
        self.relocate(index, [relocation._replace(address=start + relocation.address) for relocation in relocations])

    def relocate(self, index: int, relocations: Iterable[ObjectRelocation]) -> None:
        """Add relocations for bytes that are already in their section, and set each field as a linker expects."""
        data, linking = self.section(index), self.elf.architecture.linking
        for relocation in relocations:
            self.relocations[index].append(relocation)
            if relocation.type in linking.kinds:
                bits, start = (
                    linking.kinds[relocation.type].field,
                    relocation.address - self.elf.sections[index].address,
                )
                addend = 0 if linking.has_addends else relocation.addend
                data[start : start + bits.size] = code = bits.write(bytes(data[start : start + bits.size]), addend)
                if bits.read(code) != addend:
                    name = self.elf.symbol_at(relocation.symbol).name
                    raise RefusedError(f"{self.elf.path}: {addend:#x} is too far from '{name}' for its relocation")

    def take_relocations(self, index: int, span: range) -> list[ObjectRelocation]:
        """Remove the relocations, old or new, that apply to some addresses of a section, and return them."""
        old = [relocation for relocation in self.elf.relocations_of(index) if relocation.entry not in self.dropped]
        taken = [relocation for relocation in old if relocation.address in span]
        self.dropped.update(relocation.entry for relocation in taken)
        new = self.relocations[index]
        taken += [relocation for relocation in new if relocation.address in span]
        new[:] = [relocation for relocation in new if relocation.address not in span]
        return [relocation._replace(entry=None) for relocation in taken]

    def imported(self, name: str) -> int:
        """Return the index of an undefined symbol, and add the symbol if the file lacks it."""
        return self.elf.imported(name).position
