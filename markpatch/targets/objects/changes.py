"""What is to change in an object file, other than single words."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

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
    """Sections are given by their indexes, and symbols by those that they have before the change."""

    elf: ObjectFile
    contents: dict[int, bytearray] = field(default_factory=dict)  # of the sections that change, as they are stored
    dropped: set[int | None] = field(default_factory=set)  # relocations, by their offsets in the file
    links: dict[int, list[ObjectRelocation]] = field(default_factory=lambda: defaultdict(list))  # the new relocations
    symbols: list[NewSymbol] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)  # new undefined symbols, whose indexes follow the last

    @property
    def needs_rewriting(self) -> bool:
        """Whether a section changes its size, or a table its entries."""
        grows = any(len(data) != self.elf.sections[index].size for index, data in self.contents.items())
        return grows or any([self.dropped, any(self.links.values()), self.symbols, self.imports])

    def section(self, index: int) -> bytearray:
        """Its new contents so far, which the caller may change."""
        if index not in self.contents:
            self.contents[index] = bytearray(self.elf.contents(self.elf.sections[index]))
        return self.contents[index]

    def append(self, index: int, data: bytes, links: Iterable[ObjectRelocation] = ()) -> None:
        """Add to the end of a section. The addresses of `links` count from the start of `data`."""
        start = self.elf.sections[index].address + len(self.section(index))
        self.section(index).extend(data)
        self.relocate(index, [link._replace(address=start + link.address) for link in links])

    def relocate(self, index: int, links: Iterable[ObjectRelocation]) -> None:
        """Add relocations for bytes that are in their section already, and put in each field what a linker expects."""
        data, linking = self.section(index), self.elf.architecture.linking
        for link in links:
            self.links[index].append(link)
            if link.type in linking.kinds:
                place, start = linking.kinds[link.type].field, link.address - self.elf.sections[index].address
                addend = 0 if linking.has_addends else link.addend
                data[start : start + place.size] = code = place.write(bytes(data[start : start + place.size]), addend)
                if place.read(code) != addend:
                    name = self.elf.symbols[link.symbol].name
                    raise RefusedError(f"{self.elf.path}: {addend:#x} is too far from '{name}' for its relocation")

    def imported(self, name: str) -> int:
        """The index of an undefined symbol, which is added if the file has none."""
        for symbol in self.elf.symbols.named(name):
            if not symbol.is_defined:
                return symbol.position
        if name not in self.imports:
            self.imports.append(name)
        return len(self.elf.symbols) + self.imports.index(name)
