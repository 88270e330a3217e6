"""Resolves the names and numbers that a user's assembly refers to, as the file's own code would reach them."""

import functools

from markpatch.analysis.plt import entry_for
from markpatch.analysis.pointer_slots import slot_of_resolver, slot_of_symbol
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.linking import Formula, RelocationKind
from markpatch.arch.sequences import GOT, LazyBinding
from markpatch.classes import NamedTuple
from markpatch.elf.headers import SHF_EXECINSTR
from markpatch.elf.objects import ObjectFile
from markpatch.elf.relocations import DT_FLAGS, DT_JMPREL, DT_PLTGOT, Relocation
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_OBJECT, STT_TLS, Symbol
from markpatch.model import IsaName
from markpatch.patching.places import Named, definitions, near_names

_DT_SYMBOLIC, _DF_SYMBOLIC = 16, 2
_PAGE_BITS = 12


class Destination(NamedTuple):
    """Where a name or a number leads."""

    address: int  # with any mode bit
    symbol: Symbol | None = None
    mode_bit: int | None = None  # for a function, the bit of its address that selects its instruction set
    is_fixed: bool = True  # whether it stays as far from the patch as it is now, even in an object file
    is_slot: bool = False  # in an object file, whether it is the word that a linker will give the symbol in the GOT


class Indirection(NamedTuple):
    """A destination whose address is known only once the file is loaded, and is then in a word of the GOT."""

    slot: Destination
    offset: int  # to add to that address
    lazy: LazyBinding | None = None  # given if the word may be filled in only at the first call
    entry: Destination | None = None  # the PLT entry that jumps through the word, if the patch can use one


class AssemblyScope:
    """The names and addresses of a file, as one patch sees them. Errors are CannotEncodeError."""

    def __init__(self, analysis: ProgramAnalysis, isa: IsaName, place: int) -> None:
        self._analysis, self._elf, self._isa, self._place = analysis, analysis.elf, isa, place

    @functools.cached_property
    def is_position_independent(self) -> bool:
        """Whether the file can be loaded anywhere. An object shows that by using the GOT, and no absolute address."""
        if not isinstance(self._elf, ObjectFile):
            return self._elf.is_position_independent
        uses_got = bool(self._elf.symbols.named(GOT)) or any(kind.through_got for kind in self._all_kinds_used)
        return uses_got and not self._has_absolute_addresses and not self._elf.is_kernel_module

    def resolve(self, named: Named, kind: RelocationKind) -> Destination | Indirection:
        """Resolve a name or a number for a field of some kind."""
        if named.name is None:
            return self._number(named.offset, kind)
        symbol = self._symbol(named.name)
        if isinstance(self._elf, ObjectFile):
            return self._in_object(self._elf, symbol, named.offset, kind)
        is_branch = kind.formula is Formula.BRANCH
        is_own_code = symbol.type == STT_FUNC and symbol.is_defined and named.offset != 0
        if not is_own_code and (slot := self._slot(symbol, is_branch)):
            return self._through(slot, symbol, named.offset, is_branch)
        if not symbol.is_defined:
            why = "the file has no word in the GOT for it" if is_branch else "it can only be called"
            raise CannotEncodeError(f"'{named.name}' is in another file, and {why}")
        if symbol.type == STT_GNU_IFUNC:
            raise CannotEncodeError(
                f"'{named.name}' is chosen at start-up (an IFUNC), and the file keeps the choice nowhere; "
                "name an implementation"
            )
        if self._may_be_copied(symbol):
            raise CannotEncodeError(
                f"'{named.name}' is exported, so a program may use a copy of it, to which this library has no "
                f"pointer; {symbol.value:#x} is the address of the library's own"
            )
        return Destination(symbol.value + named.offset, symbol, self._mode_bit(symbol))

    def slot_named(self, named: Named) -> Destination:
        """Resolve a reference to a symbol's word in the GOT."""
        if named.name is None or named.offset:
            raise CannotEncodeError("only a plain name has a word in the GOT")
        symbol = self._symbol(named.name)
        if isinstance(self._elf, ObjectFile):
            return Destination(symbol.value, symbol, is_fixed=False, is_slot=True)
        slot = self._slot(symbol, is_branch=False)
        if slot is None:
            raise CannotEncodeError(f"the file's GOT has no word for '{named.name}'; name it without the suffix")
        return Destination(slot.address)

    def _symbol(self, name: str) -> Symbol:
        """Return the one symbol of a name. An object file gets a new import for a name that it lacks."""
        elf = self._elf
        symbols = definitions(elf, name)
        if len(symbols) > 1:
            raise CannotEncodeError(f"{len(symbols)} symbols are named '{name}'")
        if not symbols and name.startswith(".L"):
            raise CannotEncodeError(f"the patch has no label '{name.removeprefix('.L').partition('.')[0]}' there")
        if not symbols and isinstance(elf, ObjectFile):
            symbols = [elf.imported(name)]
        symbols = symbols or [symbol for symbol in elf.dynamic_symbols.named(name) if not symbol.is_defined]
        if not symbols:
            raise CannotEncodeError(f"the file has no symbol '{name}'{near_names([elf], name)}")
        if symbols[0].type == STT_TLS:
            raise CannotEncodeError(f"'{name}' is thread-local, so it has no one address")
        return symbols[0]

    def _mode_bit(self, symbol: Symbol) -> int | None:
        is_function = symbol.type == STT_FUNC and symbol.is_defined
        return symbol.value & self._elf.architecture.mode_mask if is_function else None

    def _number(self, number: int, kind: RelocationKind) -> Destination | Indirection:
        """Resolve an address of the file. In an object file, a number is an offset in the patch's own section."""
        elf = self._elf
        address = self._place - elf.public_address(self._place) + number
        if isinstance(elf, ObjectFile):
            if kind.needs_fixed_address:
                raise CannotEncodeError("an object file has no addresses yet; name a symbol")
            if not elf.keeps_distance(self._place, address):
                raise CannotEncodeError(f"{number:#x} is outside this section; name a symbol")
        elif kind.needs_fixed_address and elf.is_position_independent and elf.segment_at(address) is None:
            raise CannotEncodeError(f"the file can be loaded anywhere, and {number:#x} is none of its addresses")
        if kind.formula is Formula.BRANCH:
            return Destination(address, mode_bit=self._mode_bit_at(address))
        is_whole = kind.formula is not Formula.PAGES and kind.cut_at != _PAGE_BITS
        if is_whole and not isinstance(elf, ObjectFile) and not elf.is_program:
            slot = slot_of_symbol(elf, lambda each: _is_variable(each) and 0 <= address - each.value < each.size)
            if slot:
                return Indirection(Destination(slot.address), address - elf.dynamic_symbol(slot.symbol).value)
        return Destination(address)

    def _mode_bit_at(self, address: int) -> int | None:
        """Return the mode bit of the code at an address, or None if neither the address nor the file tells it."""
        elf = self._elf
        if address & elf.architecture.mode_mask:
            return address & elf.architecture.mode_mask
        is_known = elf.symbols.mapping_at(address) not in (None, "d") or elf.symbols.function_at(address)
        if (
            not is_known
            or not elf.is_code(address)
            or elf.is_in_plt(address)
            or self._analysis.program.is_added(address)
        ):
            return None
        return ISAS[elf.isa_at(address)].mode_bit

    # In a linked file

    def _slot(self, symbol: Symbol, is_branch: bool) -> Relocation | None:
        """Return the relocation of the word through which the file's own code reaches a symbol, if it has one.

        Only a branch can use a word that is filled in at the first call.
        """
        elf, name = self._elf, symbol.name.partition("@")[0]
        slot = None
        if not symbol.is_defined:
            slot = slot_of_symbol(elf, lambda each: each.name == name)
        elif symbol.type == STT_OBJECT and not elf.is_program:  # A copy stands for all the aliases of a variable.
            slot = slot_of_symbol(elf, lambda each: _is_variable(each) and each.value == symbol.value)
        elif not elf.is_program:
            slot = slot_of_symbol(elf, lambda each: (each.name, each.value) == (name, symbol.value))
        if slot and (is_branch or slot.type != elf.architecture.relocations.plt):
            return slot
        return slot_of_resolver(elf, symbol.value) if symbol.type == STT_GNU_IFUNC and symbol.is_defined else None

    def _through(self, slot: Relocation, symbol: Symbol, offset: int, is_branch: bool) -> Indirection:
        elf = self._elf
        if not is_branch:
            return Indirection(Destination(slot.address), offset)
        if offset or symbol.type == STT_OBJECT:
            raise CannotEncodeError("its target is not the start of a function")
        lazy, entry, default = None, None, elf.architecture.instruction_sets[0]
        if slot.type == elf.architecture.relocations.plt:
            unbound, got = elf.word_at(slot.address), elf.dynamic.get(DT_PLTGOT, 0)
            lazy = LazyBinding(unbound - slot.address, got - slot.address, slot.entry - elf.dynamic.get(DT_JMPREL, 0))
        # Some PLT entries expect the GOT's address in a register, which need not hold at the patch.
        if slot.symbol and not (default.got_register and elf.is_position_independent):
            address = entry_for(self._analysis, elf.dynamic_symbol(slot.symbol).name)
            entry = None if address is None else Destination(address, mode_bit=default.mode_bit)
        return Indirection(Destination(slot.address), 0, lazy, entry)

    def _may_be_copied(self, symbol: Symbol) -> bool:
        """Return whether a symbol is a library's variable that can change, and that a program may take over."""
        elf = self._elf
        is_symbolic = _DT_SYMBOLIC in elf.dynamic or elf.dynamic.get(DT_FLAGS, 0) & _DF_SYMBOLIC
        if elf.is_program or is_symbolic or not _is_variable(symbol) or self._analysis.is_read_only(symbol.value):
            return False
        exports = elf.dynamic_symbols.named(symbol.name.partition("@")[0])
        return any(each.value == symbol.value and not (each.is_local or each.is_protected) for each in exports)

    # In an object file

    def _in_object(
        self, elf: ObjectFile, symbol: Symbol, offset: int, kind: RelocationKind
    ) -> Destination | Indirection:
        # A linker may take another file's global symbol of that name. The inside of a function is this file's.
        is_own = (symbol.is_local and symbol.type != STT_GNU_IFUNC) or (symbol.type == STT_FUNC and offset > 0)
        if not is_own and self._needs_slot(elf, symbol, offset, kind):
            return Indirection(Destination(symbol.value, symbol, is_fixed=False, is_slot=True), offset)
        is_fixed = is_own and elf.keeps_distance(self._place, symbol.value)
        return Destination(symbol.value + offset, symbol, self._mode_bit(symbol), is_fixed)

    def _needs_slot(self, elf: ObjectFile, symbol: Symbol, offset: int, kind: RelocationKind) -> bool:
        """Return whether a global symbol must be reached through the GOT, to judge by the object's own code."""
        if elf.is_kernel_module or symbol.is_hidden or symbol.is_protected:
            return False
        if kind.needs_fixed_address and not self.is_position_independent:
            return False
        used = self._kinds_used.get(symbol.position, set())
        own = [each for each in used if each.formula is not Formula.BRANCH]
        if kind.formula is Formula.BRANCH:  # A linker may make a PLT entry that expects the GOT's address.
            if offset or self._has_absolute_addresses or not ISAS[self._isa].got_register:
                return False
            is_import = not symbol.is_defined or symbol.type == STT_GNU_IFUNC
            return is_import or (self.is_position_independent and all(each.through_got for each in own))
        if not own and not symbol.is_defined:
            return self.is_position_independent
        return any(each.through_got for each in own or self._all_kinds_used)

    @property
    def _all_kinds_used(self) -> set[RelocationKind]:
        return set().union(*self._kinds_used.values())

    @property
    def _has_absolute_addresses(self) -> bool:
        return any(kind.needs_fixed_address for kind in self._all_kinds_used)

    @functools.cached_property
    def _kinds_used(self) -> dict[int, set[RelocationKind]]:
        """The kinds of relocation by which an object's code refers to each symbol, by the symbol's index."""
        elf, kinds = self._elf, self._elf.architecture.linking.kinds
        assert isinstance(elf, ObjectFile)
        used: dict[int, set[int]] = {}
        for index, section in enumerate(elf.sections):
            for relocation in elf.relocations_of(index) if section.flags & SHF_EXECINSTR else ():
                used.setdefault(relocation.symbol, set()).add(relocation.type)
        return {symbol: {kinds[type] for type in types if type in kinds} for symbol, types in used.items()}


def _is_variable(symbol: Symbol) -> bool:
    return symbol.type == STT_OBJECT and symbol.is_defined
