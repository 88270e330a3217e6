"""Merges the fixes of a patch into an object file, much as `ld -r` would, and leaves the rest to the linker.

Their symbols become local, so they clash with nothing in the link. The exception is data that other files may define
too, such as a C++ inline variable: that stays weak, so that the program still has just one.

Their code and data get sections of their own, whose names end in the patch's number. A table, such as .eh_frame or one
of the kernel's, is appended to the file's own, since the kernel looks for only one section of each name.
"""

from collections.abc import Iterator, Mapping

from markpatch.analysis.object_text import StoredCode
from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.headers import Section
from markpatch.elf.objects import FIX_SECTION_MARK, ObjectFile
from markpatch.elf.patch_records import WRAP_PREFIX
from markpatch.elf.relocations import Relocation, RelocationTable
from markpatch.elf.symbols import ENTRY, GLOBAL, STT_FILE, STT_FUNC, STT_NOTYPE, STT_SECTION, WEAK, Symbol, pack_symbol
from markpatch.errors import RefusedError
from markpatch.model import Edit
from markpatch.names import printable
from markpatch.patching.fixes.sections import CONSTRUCTORS, DESTRUCTORS, FRAMES
from markpatch.patching.object_fixes import FixMerge
from markpatch.patching.object_names import OwnPlace
from markpatch.targets.objects.changes import NewSymbol, ObjectChanges
from markpatch.targets.objects.merging import SHF_LINK_ORDER, with_sections_appended
from markpatch.targets.objects.tables import NewSection, new_sections, packed_relocations

_ORDINARY = (".text", ".data", ".rodata", ".bss", ".tdata", ".tbss", ".gcc_except_table", ".init.", ".exit.")
_SHF_MERGE = 0x10


class _MergedSection(NamedTuple):
    """Where one of a fix's sections is in the merged file."""

    section: int
    offset: int


class _LocalRank(NamedTuple):
    """Stands for a new local symbol, whose index is known only once all have been added."""

    rank: int


def with_fixes(elf: ObjectFile, merge: FixMerge, number: int) -> bytes:
    """Return an object file with some fixes merged into it. `number` is that of their patch. Raises RefusedError."""
    return with_sections_appended(elf, _FixMerger(elf, merge, number).sections())


def merging_edits(elf: ObjectFile, merge: FixMerge) -> Iterator[Edit]:
    """Yield what a merge does, for the user to see: each use of a wrapped import, and each function of the fixes."""
    for index, section in enumerate(elf.sections[: elf.section_count]):
        for relocation in elf.relocations_of(index) if merge.wrapped_imports and _is_loaded(section) else ():
            symbol = elf.symbol_at(relocation.symbol)
            if not symbol.is_defined and symbol.name in merge.wrapped_imports:
                at, field = relocation.address - section.address, elf.read_stored(relocation.address, 4)
                subject = f"{symbol.name} (relocation in {section.name})"
                yield Edit(subject, at, section.offset + at, field, field, symbol.name, WRAP_PREFIX + symbol.name)
    for fix in merge.objects:
        for function in fix.symbols.functions():
            if fix.is_code(function.start) and function.end > function.start:
                code = StoredCode.at(fix, fix.isa_at(function.start), function.start, function.end - function.start)
                yield Edit(function.name or "", code.offset, -1, b"", code.code, "", code)


def _is_loaded(section: Section) -> bool:
    return bool(section.flags & headers.SHF_ALLOC) and section.type != headers.SHT_NOTE and section.name != ".sframe"


class _FixMerger:
    """Makes the list of the merged file's sections: the file's own, the fixes' loaded ones, and their relocations."""

    def __init__(self, elf: ObjectFile, merge: FixMerge, number: int) -> None:
        self._elf, self._merge, self._suffix = elf, merge, f"{FIX_SECTION_MARK}{number}"
        self._changes = ObjectChanges(elf)
        self._table = next(n for n, section in enumerate(elf.sections) if section.type == headers.SHT_SYMTAB)
        self._headers: list[Section] = []  # of the new sections
        self._sizes: dict[int, int] = {}  # of each section that has been added to, so far
        self._homes: dict[tuple[ObjectFile, int], _MergedSection] = {}  # by a fix and the index of its section
        self._symbols: dict[tuple[ObjectFile, int], _LocalRank | int] = {}  # by a fix and the index of its symbol
        self._by_name: dict[str, _LocalRank | int] = {}  # what each global name of the fixes stands for
        self._globals: dict[int, tuple[Symbol, _MergedSection | None]] = {}  # the file's symbols that change, by index
        self._sections: list[NewSection] = []

    def sections(self) -> list[NewSection]:
        """Do the merge."""
        elf, fixes = self._elf, self._merge.objects
        for fix in fixes:
            self._place_sections(fix)
        if elf.section_count + 2 * len(self._homes) >= headers.SHN_LORESERVE:
            raise RefusedError(f"{elf.path}: cannot be rewritten: it has too many sections; change the linked file")
        self._add_definitions()
        for name, meaning in self._by_name.items():  # The jumps to the wrappers have named them as imports.
            for symbol in elf.symbols.named(name) if name.startswith(WRAP_PREFIX) else ():
                if not symbol.is_defined and isinstance(meaning, _LocalRank):
                    self._changes.replaced[symbol.position] = meaning.rank
        relocations = {home: list(self._relocations(*home)) for home in self._homes}
        self._sections = new_sections(self._changes, elf)
        self._rewrite_globals()
        self._lead_imports_to_wrappers()
        for header in self._headers:
            self._add_section(header, b"")
        for (fix, index), home in self._homes.items():
            self._add_contents(fix, fix.sections[index], home)
        for (fix, index), rows in relocations.items():
            self._add_relocations(self._homes[fix, index], rows)
        return self._sections

    def _place_sections(self, fix: ObjectFile) -> None:
        """Choose the place of each loaded section of a fix. One that is linked to another follows that."""
        loaded = [index for index in range(fix.section_count) if _is_loaded(fix.sections[index])]
        for index in sorted(loaded, key=lambda index: bool(fix.sections[index].flags & SHF_LINK_ORDER)):
            section = fix.sections[index]._replace(address=0, info=0)
            section = section._replace(
                flags=section.flags & ~headers.SHF_GROUP, link=0, name=self._name_for(fix, section)
            )
            if section.flags & SHF_LINK_ORDER:
                if (fix, fix.sections[index].link) not in self._homes:
                    raise fix.corrupt(f"its section {printable(section.name)} is linked to none that is loaded")
                section = section._replace(link=self._homes[fix, fix.sections[index].link].section)
            if (home := self._table_to_join(section)) is None:
                home = self._elf.section_count + len(self._headers)
                self._headers.append(section._replace(size=0))
            size = self._sizes.get(home, self._elf.sections[home].size if home < self._elf.section_count else 0)
            offset = size if section.name == FRAMES else size + -size % max(section.align, 1)  # Zeros would end that.
            self._homes[fix, index], self._sizes[home] = _MergedSection(home, offset), offset + section.size

    def _name_for(self, fix: ObjectFile, section: Section) -> str:
        index = fix.architecture.unwind_index
        if index and section.type == index.segment_type and section.link < fix.section_count:
            code = fix.sections[section.link]  # The kernel finds the code from the name of its index.
            return section.name.removesuffix(code.name) + self._name_for(fix, code)
        is_ordinary = section.name.startswith(_ORDINARY) and ".." not in section.name
        return section.name + self._suffix if is_ordinary else section.name

    def _table_to_join(self, section: Section) -> int | None:
        """Return the index of the section to which one of a fix is appended, if there is any."""
        if self._suffix in section.name or section.name.startswith((CONSTRUCTORS, DESTRUCTORS)):
            return None
        present = [*self._elf.sections[: self._elf.section_count], *self._headers]
        for index, other in enumerate(present):
            is_alike = (other.type == headers.SHT_NOBITS) == (section.type == headers.SHT_NOBITS)
            if other.name == section.name and is_alike and not other.flags & (headers.SHF_GROUP | _SHF_MERGE):
                return index
        return None

    def _add_definitions(self) -> None:
        """Add the symbols that the fixes define. Of several with one name, the first that is not weak counts."""
        chosen: dict[str, tuple[ObjectFile, Symbol]] = {}
        for fix in self._merge.objects:
            for symbol in fix.own_symbols.starting_with(b""):
                if symbol.is_local:
                    if (fix, symbol.section) in self._homes and symbol.type != STT_FILE:
                        self._symbols[fix, symbol.position] = self._add_local(fix, symbol)
                elif symbol.is_defined or symbol.section == headers.SHN_COMMON:
                    earlier = chosen.get(symbol.name)
                    if earlier and not _may_be_repeated(*earlier) and not _may_be_repeated(fix, symbol):
                        raise RefusedError(f"{fix.path}: defines '{printable(symbol.name)}', as {earlier[0].path} does")
                    if not earlier or not _may_be_repeated(fix, symbol):
                        chosen[symbol.name] = fix, symbol
        for name, (fix, symbol) in chosen.items():
            is_shared = symbol.type != STT_FUNC and _may_be_repeated(fix, symbol)
            self._by_name[name] = self._add_shared(fix, symbol) if is_shared else self._add_local(fix, symbol)

    def _add_local(self, fix: ObjectFile, symbol: Symbol) -> _LocalRank:
        home = self._homes.get((fix, symbol.section))
        if home is None and symbol.section != headers.SHN_ABS:
            raise fix.corrupt(f"its symbol '{printable(symbol.name)}' is in no section that is loaded")
        index, offset = home or (symbol.section, 0)
        type = STT_NOTYPE if symbol.type == STT_SECTION and offset else symbol.type
        return self._new_symbol(NewSymbol(symbol.name, index, offset + symbol.value, symbol.size, type))

    def _new_symbol(self, symbol: NewSymbol) -> _LocalRank:
        self._changes.symbols.append(symbol)
        return _LocalRank(len(self._changes.symbols) - 1)

    def _add_shared(self, fix: ObjectFile, symbol: Symbol) -> int:
        """Return the file's own definition of some weak or common data, or else add the fix's."""
        index = self._global_named(symbol.name)
        if not self._elf.symbol_at(index).is_defined:
            self._globals[index] = symbol, self._homes.get((fix, symbol.section))
        return index

    def _global_named(self, name: str) -> int:
        own = [symbol.position for symbol in self._elf.symbols.named(name) if not symbol.is_local]
        return own[0] if own else self._changes.imported(name)

    def _bound(self, symbol: Symbol) -> _LocalRank | int:
        """Return what one of the fixes' global symbols stands for."""
        if symbol.name not in self._by_name:
            meaning = self._merge.names.get(symbol.name, symbol.name)
            if isinstance(meaning, OwnPlace):
                found: _LocalRank | int = self._new_symbol(NewSymbol(symbol.name, *meaning[:2], 0, meaning.type))
            elif meaning in self._by_name:
                found = self._by_name[meaning]
            elif (found := self._global_named(meaning)) >= len(self._elf.symbols):
                self._globals.setdefault(found, (symbol, None))  # It may be weak, or thread-local.
            self._by_name[symbol.name] = found
        return self._by_name[symbol.name]

    def _relocations(self, fix: ObjectFile, index: int) -> Iterator[tuple[Relocation, _LocalRank | int]]:
        """Yield the relocations of a fix's section. One of type 0 would only make a linker pull in an unwinder."""
        for source in fix.relocation_sections.get(index, ()):
            for row in fix.relocation_table(source):
                if row.symbol >= len(fix.own_symbols) or row.address >= fix.sections[index].size:
                    raise fix.corrupt(f"a relocation in {printable(fix.sections[source].name)} is out of range")
                if (row.addend is not None) != fix.architecture.linking.has_addends:
                    raise fix.corrupt(f"{printable(fix.sections[source].name)} is not of its architecture's type")
                symbol = fix.own_symbols[row.symbol]
                if row.type and row.symbol and symbol.is_local and (fix, row.symbol) not in self._symbols:
                    raise fix.corrupt(f"its {printable(fix.sections[index].name)} refers to what is not loaded")
                if row.type:
                    yield row, self._symbols.get((fix, row.symbol), 0) if symbol.is_local else self._bound(symbol)

    def _index_of(self, symbol: _LocalRank | int) -> int:
        """Return a symbol's index in the merged file."""
        first_new = self._elf.sections[self._table].info
        return first_new + symbol.rank if isinstance(symbol, _LocalRank) else self._changes.renumbered(symbol)

    def _rewrite_globals(self) -> None:
        """Give each new import the binding and the type that the fix has for it, and define the shared data."""
        size, (header, contents) = self._elf.pointer_size, self._sections[self._table]
        table = bytearray(contents)
        for index, (symbol, home) in self._globals.items():
            start = self._index_of(index) * ENTRY[size].size
            info = (WEAK if home or symbol.is_weak else GLOBAL) | symbol.type
            section, value = (home.section, home.offset + symbol.value) if home else (symbol.section, symbol.value)
            entry = pack_symbol(
                size, int.from_bytes(table[start : start + 4], "little"), info, section, value, symbol.size
            )
            table[start : start + len(entry)] = entry
        self._sections[self._table] = NewSection(header, bytes(table))

    def _lead_imports_to_wrappers(self) -> None:
        """Have the file's own relocations name the wrapper of each wrapped import."""
        moves = {
            self._index_of(self._global_named(name)): self._index_of(self._by_name[WRAP_PREFIX + name])
            for name in self._merge.wrapped_imports
        }
        for target, sources in self._elf.relocation_sections.items() if moves else ():
            for source in sources if _is_loaded(self._elf.sections[target]) else ():
                self._set_rows(source, _with_symbols_moved(self._rows_of(source), moves))

    def _rows_of(self, index: int) -> list[Relocation]:
        header, contents = self._sections[index]
        return list(RelocationTable(contents, 0, self._elf.pointer_size, header.type == headers.SHT_RELA))

    def _set_rows(self, index: int, rows: list[Relocation]) -> None:
        self._sections[index] = self._sections[index]._replace(contents=packed_relocations(self._elf, rows))

    def _add_section(self, header: Section, contents: bytes) -> int:
        names = self._sections[self._elf.header.shstrndx]
        name = header.name.encode(errors="surrogateescape") + b"\0"
        self._sections[self._elf.header.shstrndx] = names._replace(contents=names.contents + name)
        self._sections.append(NewSection(header._replace(name_offset=len(names.contents)), contents))
        return len(self._sections) - 1

    def _add_contents(self, fix: ObjectFile, section: Section, home: _MergedSection) -> None:
        header, contents = self._sections[home.section]
        if header.type == headers.SHT_NOBITS:
            header = header._replace(size=home.offset + section.size)
        else:
            contents = contents.ljust(home.offset, b"\0") + fix.contents(section)
        self._sections[home.section] = NewSection(header._replace(align=max(header.align, section.align)), contents)

    def _add_relocations(self, home: _MergedSection, rows: list[tuple[Relocation, _LocalRank | int]]) -> None:
        if not rows:
            return
        has_addends, size = self._elf.architecture.linking.has_addends, self._elf.pointer_size
        type, prefix = (headers.SHT_RELA, ".rela") if has_addends else (headers.SHT_REL, ".rel")
        tables = (
            n for n, (header, _) in enumerate(self._sections) if (header.type, header.info) == (type, home.section)
        )
        if (index := next(tables, None)) is None:
            fields = type, headers.SHF_INFO_LINK, 0, 0, 0, self._table, home.section, size, size * (2 + has_addends)
            index = self._add_section(Section(0, *fields, prefix + self._sections[home.section].header.name), b"")
        moved = [row._replace(address=home.offset + row.address, symbol=self._index_of(to)) for row, to in rows]
        self._set_rows(index, self._rows_of(index) + moved)


def _may_be_repeated(fix: ObjectFile, symbol: Symbol) -> bool:
    """Return whether other files may define a global symbol too: it is weak, common or in a COMDAT group."""
    is_in_group = symbol.section < fix.section_count and fix.sections[symbol.section].flags & headers.SHF_GROUP
    return symbol.is_weak or symbol.section == headers.SHN_COMMON or bool(is_in_group)


def _with_symbols_moved(rows: list[Relocation], moves: Mapping[int, int]) -> list[Relocation]:
    return [row._replace(symbol=moves.get(row.symbol, row.symbol)) for row in rows]
