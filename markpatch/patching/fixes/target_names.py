"""Finds what a name of a fix, or a PLACE that --define gives it, stands for in the file that is patched."""

import functools

from markpatch.arch import ISAS
from markpatch.elf import headers
from markpatch.elf.relocations import RelocationTable
from markpatch.elf.symbols import STT_FILE, STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, STT_SECTION, STT_TLS, Symbol
from markpatch.elf.versions import is_default_version
from markpatch.errors import RefusedError
from markpatch.names import has_other_parameters, printable
from markpatch.patching.fixes.definitions import (
    CannotLinkError,
    Definition,
    FixedNumber,
    Imported,
    IndirectFunction,
    InTarget,
    ThreadVariable,
)
from markpatch.patching.fixes.space import ImportedSymbol
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.places import find_place, stated_isa

_MOST_SHOWN = 4


class TargetNames:
    """The names of one linked file, without those of the code that earlier patches have added."""

    def __init__(self, code_map: CodeMap) -> None:
        self._code_map, self._elf = code_map, code_map.elf

    def global_named(self, name: str) -> Definition | None:
        """Return what the file defines under a name, as its own source files would see it."""
        elf = self._elf
        for symbol in elf.dynamic_symbols.named(name):
            if symbol.is_defined and not symbol.is_local and is_default_version(elf, symbol):
                return self._definition(symbol) if elf.is_main_program else self._dynamic(symbol)
        return next((self._definition(symbol) for symbol in self._named(name) if not symbol.is_local), None)

    def import_named(self, name: str) -> Symbol | None:
        """Return the dynamic symbol by which the file imports a name."""
        return next((symbol for symbol in self._elf.dynamic_symbols.named(name) if not symbol.is_defined), None)

    def static_named(self, name: str) -> Definition | None:
        """Return the file's static or hidden definition of a name. Raises CannotLinkError if it has several."""
        symbols = self._statics(name)
        if len(symbols) > 1:
            shown = ", ".join(self._place_of(symbol, symbols) for symbol in symbols[:_MOST_SHOWN])
            raise CannotLinkError(
                f"{self._elf.path} has {len(symbols)} statics of that name ({shown}); "
                f"choose one with --define {name}=PLACE"
            )
        if symbols and symbols[0].type == STT_FUNC:
            self._check_convention(symbols[0])
        return self._definition(symbols[0]) if symbols else None

    def copies_of(self, name: str) -> list[str]:
        """Return the names of what a compiler has made of a function, such as f.isra.0, or of a function's static."""
        symbols = self._elf.symbols.starting_with(name.encode(errors="replace") + b".")
        return sorted({printable(symbol.name) for symbol in symbols if self._is_own(symbol)})

    def has_only_copies(self, name: str) -> bool:
        """Return whether the file has no function of a name, but has what the compiler made of one."""
        return any(map(has_other_parameters, self.copies_of(name)))

    def at_place(self, place: str | int) -> Definition:
        """Return what a PLACE stands for. It may also be data, an import, or FILE:NAME of a static variable.

        Raises CannotLinkError.
        """
        elf = self._elf
        if isinstance(place, str) and (named := self._by_name(place)):
            return named
        try:
            address = find_place(elf.path, [elf], place, may_be_data=True).address
        except RefusedError as error:
            raise CannotLinkError(str(error)) from None
        if elf.segment_at(address) is None or self._is_added(address):
            raise CannotLinkError(f"{elf.path} has nothing of its own at {address:#x}")
        is_code = elf.is_code(address) and elf.symbols.mapping_at(address) != "d"
        pointer = address | self._mode_bit(address, place) if is_code else address
        return self._exported_at(pointer) or InTarget(pointer, is_code)

    def handle_of_library(self) -> InTarget | None:
        """Return a stripped library's __dso_handle: the first word of its data, which points at itself."""
        data = self._elf.section_named(".data")
        is_handle = data and data.size >= self._elf.pointer_size and self._elf.pointer(data.address) == data.address
        return InTarget(data.address) if data and is_handle else None

    def _check_convention(self, function: Symbol) -> None:
        """Raise CannotLinkError if a static function does not take its arguments where the ABI puts them."""
        if not self._elf.architecture.static_linking.private_convention:
            return
        from markpatch.patching.fixes.conventions import why_private

        if why := why_private(self._code_map.analysis, function):
            raise CannotLinkError(why)

    def _by_name(self, place: str) -> Definition | None:
        """Return what a PLACE stands for if it is just one symbol's name, with or without its source file's."""
        source, _, name = place.rpartition(":")
        statics = [symbol for symbol in self._statics(name) if not source or self._source_of(symbol) == source]
        if not source and (found := self.global_named(name)):
            return found
        if len(statics) == 1:
            return self._definition(statics[0])
        imported = None if source or statics else self.import_named(name)
        return self._dynamic(imported) if imported else None

    def _mode_bit(self, address: int, place: str | int) -> int:
        """Return the mode bit of the code at an address."""
        elf = self._elf
        if not elf.architecture.mode_mask:
            return 0
        if elf.symbols.function_at(address):
            return ISAS[elf.isa_at(address)].mode_bit
        try:
            return ISAS[stated_isa(elf, place) or self._code_map.locate(address).function.isa].mode_bit
        except CannotPatchError as why:
            raise CannotLinkError(f"the instruction set at {address:#x} is not known: {why}") from None

    def _exported_at(self, pointer: int) -> Imported | None:
        """Return a library's exported function or variable at an address, since a program may have its own copy."""
        if self._elf.is_main_program:
            return None
        for symbol in self._elf.dynamic_symbols.starting_with(b""):
            size = 1 if symbol.type == STT_FUNC else max(symbol.size, 1)
            is_plain = symbol.type not in (STT_TLS, STT_GNU_IFUNC, STT_NOTYPE) and not symbol.is_local
            if symbol.is_defined and is_plain and 0 <= pointer - symbol.value < size:
                return Imported(self._dynamic(symbol).symbol, pointer - symbol.value)
        return None

    def _named(self, name: str) -> list[Symbol]:
        return [symbol for symbol in self._elf.symbols.named(name) if self._is_own(symbol)]

    def _statics(self, name: str) -> list[Symbol]:
        """Return a name's local symbols, one for each address. LTO gives a static a suffix if it has a namesake."""
        renamed = self._elf.symbols.starting_with(name.encode(errors="replace") + b".lto_priv.")
        whole = (symbol for symbol in renamed if symbol.name.rpartition(".lto_priv.")[2].isdigit())
        symbols = [*(symbol for symbol in self._named(name) if symbol.is_local), *filter(self._is_own, whole)]
        return list({symbol.value: symbol for symbol in symbols}.values())

    def _is_own(self, symbol: Symbol) -> bool:
        if not symbol.is_defined or symbol.type in (STT_FILE, STT_SECTION):
            return False
        return symbol.type == STT_TLS or not self._is_added(symbol.value)

    def _is_added(self, address: int) -> bool:
        added = self._elf.added_header
        return added is not None and added.segment.address <= address < added.segment.end

    def _source_of(self, symbol: Symbol) -> str | None:
        """Return the name of the source file under which a local symbol is listed."""
        files = [file for file in self._elf.symbols.of_type(STT_FILE) if file.position < symbol.position]
        return files[-1].name if files else None

    def _place_of(self, symbol: Symbol, namesakes: list[Symbol]) -> str:
        """Return a PLACE that stands for just one of some statics."""
        source = self._source_of(symbol)
        is_telling = source and [self._source_of(other) for other in namesakes].count(source) == 1
        return printable(f"{source}:{symbol.name.partition('.')[0]}") if is_telling else hex(symbol.value)

    def _dynamic(self, symbol: Symbol) -> Imported:
        return Imported(ImportedSymbol(symbol.name, symbol.type, symbol.position))

    def _definition(self, symbol: Symbol) -> Definition:
        if symbol.type == STT_TLS:
            return ThreadVariable(symbol.value)
        if symbol.section == headers.SHN_ABS:
            return FixedNumber(symbol.value)
        if symbol.type != STT_GNU_IFUNC:
            return InTarget(symbol.value, symbol.type == STT_FUNC)
        slot = self._indirect_slots.get(symbol.value)
        if slot is None and not self._elf.dynamic:
            raise CannotLinkError(f"it is chosen at start-up (an IFUNC), and the static {self._elf.path} never does so")
        return IndirectFunction(symbol.value, slot)

    @functools.cached_property
    def _indirect_slots(self) -> dict[int, int]:
        """The address of a word that gets the result of each resolver, by the resolver's pointer."""
        elf, indirect = self._elf, self._elf.architecture.indirect_relocation
        tables = elf.relocations.tables or [
            RelocationTable(elf.contents(section), section.address, elf.pointer_size, section.type == headers.SHT_RELA)
            for section in elf.sections
            if section.type in (headers.SHT_REL, headers.SHT_RELA) and section.flags & headers.SHF_ALLOC
        ]
        return {
            elf.word_at(relocation.address) if relocation.addend is None else relocation.addend: relocation.address
            for table in tables
            for relocation in table
            if relocation.type == indirect
        }
