"""Reads object files and kernel modules, by linking them in memory so that they look like any other file.

Each section gets a made-up address, and so does each undefined symbol. Users never see those addresses:
`public_address` gives the offset in the section instead.
"""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator

from markpatch.arch import ISAS
from markpatch.arch.linking import Formula
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import Contents, ElfFile
from markpatch.elf.headers import PF_R, PF_W, PF_X, SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE, Section, Segment
from markpatch.elf.image import Note, parse_notes
from markpatch.elf.relocations import RelocationTable
from markpatch.elf.symbols import STT_FUNC, STT_NOTYPE, STT_OBJECT, STT_SECTION, Symbol, SymbolTable
from markpatch.model import Import, Pointer

FIX_SECTION_MARK = ".markpatch."  # The name of a merged fix's section ends in this and the number of its patch.
_FIRST_ADDRESS = 0x4D400000  # far from the numbers that programs use, and within a signed 32-bit operand
_PAGE = 4096
_PADDING = 16  # the nops that follow each section of code, as a linker's would
_STUB = 4  # the bytes between the places that branches to imported functions lead to
_READ_ONLY_ONCE_LINKED = (".data.rel.ro", ".data..ro_after_init", ".init_array", ".fini_array", ".ctors", ".dtors")
_ANCHORS = (STT_SECTION, STT_NOTYPE, STT_OBJECT)  # a function's symbol would add its mode bit
GOT_SYMBOL = "_GLOBAL_OFFSET_TABLE_"


class ObjectRelocation(NamedTuple):
    """A relocation of an object file, with its addend, whether that is stored in the relocation or in the code."""

    address: int
    type: int
    symbol: int  # the symbol's index
    addend: int
    entry: int | None = None  # the file offset of the relocation itself; None for a new one


class ObjectFile(ElfFile):
    """An object file, laid out at made-up addresses and with its relocations applied.

    The layout is: the code, a stub for each symbol that may be called, the data, a GOT, and a page for each undefined
    symbol.
    """

    def __init__(self, path: str, data: Contents) -> None:
        super().__init__(path, data)
        self.section_count = len(self.sections)  # how many the file stores; the made-up GOT section follows them
        self.segments = []
        self.new_imports: list[str] = []  # the undefined symbols that a change will add, whose indexes follow the last
        self._loaded_sections: list[int] = []  # the section of each loaded segment
        self._end = _FIRST_ADDRESS
        self._relocations: dict[int, list[ObjectRelocation]] = {}
        self._linked: dict[int, bytes] = {}
        self._symbol = functools.cache(lambda index: self.symbols[index])
        self._table = functools.cache(self.relocation_table)
        symbol_tables = [section for section in self.sections if section.type == headers.SHT_SYMTAB]
        count = sum(table.size // (table.entry_size or 1) for table in symbol_tables)
        loaded = [index for index, section in enumerate(self.sections) if section.flags & SHF_ALLOC]
        for index in loaded:
            if self.sections[index].flags & SHF_EXECINSTR:
                self._place(index)
        self._stubs = range(self._end, self._end + count * _STUB, _STUB)
        self._end = self._stubs.stop
        for index in loaded:
            if not self.sections[index].flags & SHF_EXECINSTR:
                self._place(index)
        flags = SHF_ALLOC | SHF_WRITE
        self.sections.append(
            Section(0, headers.SHT_PROGBITS, flags, 0, 0, count * self.pointer_size, 0, 0, _PAGE, 0, ".got")
        )
        self._place(self.section_count)
        self.got = self.sections[-1].address
        self._imports_start = self._end + _PAGE & -_PAGE
        self._starts = [segment.address for segment in self.segments]
        self.segments += self._index_segments()

    def _place(self, index: int) -> None:
        """Give a section the next free address, and a segment of its own."""
        section = self.sections[index]
        address = self._end + -self._end % min(max(section.align, 16), _PAGE)
        size = section.size + (_PADDING if section.flags & SHF_EXECINSTR and section.size else 0)
        flags = PF_R | (PF_X if section.flags & SHF_EXECINSTR else 0)
        flags |= PF_W if self._stays_writable(section) else 0
        file_size = 0 if section.type == headers.SHT_NOBITS else size
        self.sections[index] = section._replace(address=address)
        self.segments.append(Segment(headers.PT_LOAD, flags, section.offset, address, 0, file_size, size, 1))
        self._loaded_sections.append(index)
        self._end = address + size + 16 & -16

    def _stays_writable(self, section: Section) -> bool:
        """Return whether a section is writable while the program runs.

        To the kernel, the flag of `retain` means that a section is read-only once its module has started.
        """
        if section.flags & headers.SHF_GNU_RETAIN and self.is_kernel_module:
            return False
        return bool(section.flags & SHF_WRITE) and not section.name.startswith(_READ_ONLY_ONCE_LINKED)

    def _index_segments(self) -> list[Segment]:
        """Return a program header for each section of the architecture's own unwind index.

        Such a section has the same type number as its program header.
        """
        index = self.architecture.unwind_index
        pairs = zip(self._loaded_sections, self.segments, strict=True)
        return [
            segment._replace(type=index.segment_type)
            for number, segment in pairs
            if index and self.sections[number].type == index.segment_type
        ]

    @functools.cached_property
    def is_kernel_module(self) -> bool:
        """Whether the file is a kernel module, which the kernel loads without a linker."""
        return self.section_named(".gnu.linkonce.this_module") is not None

    @functools.cached_property
    def is_for_lto(self) -> bool:
        """Whether the file holds a compiler's intermediate code, from which a linker can generate the code again."""
        return any(section.name.startswith((".gnu.lto_", ".llvm.lto")) for section in self.sections)

    def section_at(self, address: int) -> int | None:
        """Return the index of the section that holds an address. The padding after a section counts as part of it."""
        position = bisect.bisect(self._starts, address) - 1
        return self._loaded_sections[position] if position >= 0 and address < self.segments[position].end else None

    def segment_at(self, address: int) -> Segment | None:
        position = bisect.bisect(self._starts, address) - 1
        return self.segments[position] if position >= 0 and address < self.segments[position].end else None

    def is_code(self, address: int, size: int = 1) -> bool:
        return self.holds(address, size, PF_X)

    @functools.cached_property
    def code_ranges(self) -> list[tuple[int, int]]:
        """The start and the end of each section of code, with its padding."""
        return [
            (load.address, load.address + load.file_size) for load in self.loads if load.flags & PF_X and load.file_size
        ]

    def keeps_distance(self, first: int, second: int) -> bool:
        return self.section_at(first) == self.section_at(second)

    def public_address(self, address: int) -> int:
        segment = self.segment_at(address)
        return address - segment.address if segment else address

    def read(self, address: int, size: int) -> bytes:
        self.offset_of(address, size)
        position = bisect.bisect(self._starts, address) - 1
        start = address - self._starts[position]
        return self.linked_contents(self._loaded_sections[position])[start : start + size]

    def read_instruction(self, address: int, size: int) -> bytes:
        """Return the same as `read_up_to`. If no relocation changes those bytes, this spares linking their section."""
        index = self.section_at(address)
        if index is not None and self.is_code(address, size):
            section = self.sections[index]
            start = address - section.address
            if start + size <= section.size and not self._is_relocated(index, start, start + size):
                return self.bytes_at(section.offset + start, size)
        return self.read_up_to(address, size)

    def _is_relocated(self, index: int, start: int, end: int) -> bool:
        """Return whether a relocation of a known type changes any byte between two offsets in a section."""
        kinds = self.architecture.linking.kinds
        for table in map(self._table, self.relocation_sections.get(index, ())):
            for relocation in filter(None, map(table.at, range(start - self.pointer_size + 1, end))):
                if relocation.type in kinds and relocation.address + kinds[relocation.type].field.size > start:
                    return True
        return False

    def read_stored(self, address: int, size: int) -> bytes:
        index = self.section_at(address)
        if index is None:
            return b""
        start = address - self.sections[index].address
        return self._padded(index)[start : start + size]

    def pointer(self, address: int) -> Pointer:
        value = self.word_at(address)
        name = self.import_at(value)
        return value if name is None else Import(name)

    def import_at(self, address: int) -> str | None:
        if address in self._stubs:
            return self.symbols[self._stubs.index(address)].name
        rank, rest = divmod(address - self._imports_start, _PAGE)
        return self.symbols[self._imported[rank]].name if not rest and 0 <= rank < len(self._imported) else None

    def loaded_notes(self) -> Iterator[Note]:
        for index in self._loaded_sections:
            section = self.sections[index]
            if section.type == headers.SHT_NOTE:
                yield from parse_notes(self.linked_contents(index), section.address)

    def section_notes(self, name: str) -> Iterator[Note]:
        for index, section in enumerate(self.sections):
            if section.name == name:
                yield from parse_notes(self.linked_contents(index), section.offset)

    @functools.cached_property
    def symbols(self) -> SymbolTable:
        return self._symbol_section(headers.SHT_SYMTAB, self._locate) or SymbolTable(self.architecture)

    @functools.cached_property
    def _imported(self) -> list[int]:
        """The sorted indexes of the undefined and common symbols, to which only a linker can give an address."""
        sections = headers.SHN_UNDEF, headers.SHN_COMMON
        return sorted(
            symbol.position for index in sections for symbol in self.own_symbols.in_section(index) if symbol.position
        )

    @functools.cached_property
    def _large_indexes(self) -> bytes:
        """The contents of SHT_SYMTAB_SHNDX: the section numbers that are too large for a symbol's own field."""
        return b"".join(self.contents(s) for s in self.sections if s.type == headers.SHT_SYMTAB_SHNDX)

    def _locate(self, index: int, section: int, value: int) -> int:
        """Return the made-up address of a symbol, from its index, its section number and its stored value."""
        if index and section in (headers.SHN_UNDEF, headers.SHN_COMMON):
            if self.own_symbols[index].name == GOT_SYMBOL:
                return self.got
            return self._imports_start + _PAGE * bisect.bisect_left(self._imported, index)
        if section == headers.SHN_XINDEX:
            section = int.from_bytes(self._large_indexes[index * 4 : index * 4 + 4], "little")
        elif section >= headers.SHN_LORESERVE:
            return value
        return value + self.sections[section].address if section < len(self.sections) else value

    def imported(self, name: str) -> Symbol:
        """Return the undefined symbol of a name. If the file has none, the changed file will get one."""
        for symbol in self.symbols.named(name):
            if not symbol.is_defined:
                return symbol
        if name not in self.new_imports:
            self.new_imports.append(name)
        return self.symbol_at(len(self.symbols) + self.new_imports.index(name))

    def symbol_at(self, index: int) -> Symbol:
        """Return the symbol that a relocation names by its index, which may be one of the new imports."""
        rank = index - len(self.symbols)
        if rank < 0:
            return self._symbol(index)
        address = self._imports_start + _PAGE * (len(self._imported) + rank)
        return Symbol(self.new_imports[rank], address, 0, STT_NOTYPE, False, headers.SHN_UNDEF, index)

    def is_from_fix(self, symbol: Symbol) -> bool:
        """Return whether a symbol is in one of the sections that a patch has merged into the file."""
        return symbol.section < self.section_count and FIX_SECTION_MARK in self.sections[symbol.section].name

    def anchor(self, address: int) -> Symbol | None:
        """Return a local symbol from which a relocation can reach an address: the section's, a label or a variable."""
        symbols = self.symbols.in_section(self.section_at(address) or -1)
        usable = [
            symbol
            for symbol in symbols
            if symbol.is_local and symbol.type in _ANCHORS and not symbol.name.startswith("$")
        ]
        return max(usable, key=lambda symbol: symbol.type == STT_SECTION, default=None)

    @functools.cached_property
    def relocation_sections(self) -> dict[int, list[int]]:
        """The indexes of the relocation sections, by the index of the section that they apply to."""
        found: dict[int, list[int]] = defaultdict(list)
        for index, section in enumerate(self.sections):
            if section.type in (headers.SHT_REL, headers.SHT_RELA):
                found[section.info].append(index)
        return dict(found)

    def relocation_table(self, index: int) -> RelocationTable:
        """Return the table in a relocation section. Its addresses are offsets in the section that it applies to."""
        source = self.sections[index]
        return RelocationTable(self.contents(source), source.offset, self.pointer_size, source.type == headers.SHT_RELA)

    def relocations_of(self, index: int) -> list[ObjectRelocation]:
        """Return the relocations that apply to a section, sorted by address."""
        if index not in self._relocations:
            self._relocations[index] = sorted(self._read_relocations(index), key=lambda relocation: relocation.address)
        return self._relocations[index]

    def _read_relocations(self, index: int) -> Iterator[ObjectRelocation]:
        section, kinds = self.sections[index], self.architecture.linking.kinds
        data, count = self.contents(section) if index in self.relocation_sections else b"", len(self.symbols)
        for source in self.relocation_sections.get(index, ()):
            for offset, type, symbol, addend, entry in self.relocation_table(source):
                field = kinds[type].field if type in kinds else None
                if field and (offset + field.size > len(data) or symbol >= count):
                    raise self.corrupt(f"a relocation in {self.sections[source].name} is out of range")
                if addend is None:
                    addend = field.read(data[offset : offset + field.size]) if field else 0
                if type and symbol < count:
                    yield ObjectRelocation(section.address + offset, type, symbol, addend, entry)

    def relocations_in(self, start: int, end: int) -> list[ObjectRelocation]:
        """Return the relocations that apply to a range of addresses, which must lie within one section."""
        index = self.section_at(end - 1)
        relocations = [] if index is None else self.relocations_of(index)
        first = bisect.bisect_left(relocations, start, key=lambda relocation: relocation.address)
        last = bisect.bisect_left(relocations, end, key=lambda relocation: relocation.address)
        return relocations[first:last]

    def target_of(self, relocation: ObjectRelocation) -> int:
        """Return the address of a relocation's symbol plus the addend."""
        return self.symbol_at(relocation.symbol).value + relocation.addend

    def filled(self, relocation: ObjectRelocation, code: bytes) -> bytes:
        """Apply a relocation to `code`, the stored bytes of its field, and return the result."""
        linking, symbol = self.architecture.linking, self._symbol(relocation.symbol)
        kind, target = linking.kinds[relocation.type], symbol.value
        mode_bit = target & self.architecture.mode_mask if symbol.type == STT_FUNC and symbol.is_defined else None
        if kind.through_got:
            target = self.got + self.pointer_size * self._got_entries.get(relocation.symbol, 0)
        elif kind.formula is Formula.BRANCH and not symbol.is_defined:
            target = self._stubs[relocation.symbol]
        return linking.fill(relocation.type, code, target + relocation.addend, relocation.address, mode_bit, self.got)

    @functools.cached_property
    def _got_entries(self) -> dict[int, int]:
        """The number of the GOT entry of each symbol that needs one, by the symbol's index."""
        types = {type for type, kind in self.architecture.linking.kinds.items() if kind.through_got}
        symbols = (
            relocation.symbol
            for index in self._loaded_sections
            for relocation in self.relocations_of(index)
            if relocation.type in types
        )
        return {symbol: number for number, symbol in enumerate(dict.fromkeys(symbols))}

    def linked_contents(self, index: int) -> bytes:
        """Return a section's bytes and its padding, with every relocation of a known type applied."""
        if index not in self._linked:
            self._linked[index] = (
                self._got_contents() if index == self.section_count else self._apply_relocations(index)
            )
        return self._linked[index]

    def _got_contents(self) -> bytes:
        values = (self.symbols[symbol].value % (1 << 8 * self.pointer_size) for symbol in self._got_entries)
        return b"".join(value.to_bytes(self.pointer_size, "little") for value in values).ljust(
            self.sections[-1].size, b"\0"
        )

    def _apply_relocations(self, index: int) -> bytes:
        data, kinds = bytearray(self._padded(index)), self.architecture.linking.kinds
        for relocation in self.relocations_of(index):
            if relocation.type in kinds:
                start = relocation.address - self.sections[index].address
                end = start + kinds[relocation.type].field.size
                data[start:end] = self.filled(relocation, bytes(data[start:end]))
        return bytes(data)

    def _padded(self, index: int) -> bytes:
        """Return a section's stored bytes, followed by nops if the section holds code."""
        section = self.sections[index]
        if not section.flags & SHF_EXECINSTR or not self.is_code(section.address):
            return self.contents(section)
        nop = ISAS[self.isa_at(section.address + section.size - 1)].nop
        return self.contents(section) + nop * (_PADDING // len(nop))
