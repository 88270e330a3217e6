"""Finds a file's global variables, and the definitions of its types, by name."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from markpatch.arch.code import STUBS
from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import RECORD_TAGS, At, Tag
from markpatch.dwarf.debug_info import DebugInfo
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.inlines import declaration_of
from markpatch.dwarf.types import Type
from markpatch.elf.file import ElfFile
from markpatch.elf.headers import PT_TLS
from markpatch.elf.symbols import STT_OBJECT, STT_TLS, Symbol
from markpatch.layouts.dispatcher import OPERAND_RELATIVE
from markpatch.model import IsaName
from markpatch.probes.fields import FieldType, TypeKind
from markpatch.probes.values.expressions import Machine
from markpatch.probes.values.frames import constant_of
from markpatch.probes.values.objects import NoSuchValueError, Object, PlainObject, TypedObject
from markpatch.probes.values.storage import (
    OPTIMIZED_OUT,
    InMemory,
    Lost,
    Storage,
    UnknownValueError,
    constant,
    loaded,
)


class _UnitNames(NamedTuple):
    """What a unit has outside its functions, by the names without their scopes."""

    variables: dict[str | None, list[Entry]]
    records: dict[str | None, list[Entry]]  # only definitions


class Globals:
    """The variables and the types of one file that are outside its functions. Methods raise DebugInfoError."""

    def __init__(self, elf: ElfFile, info: DebugInfo | None) -> None:
        self._elf, self._info = elf, info
        self._names_in = functools.cache(_names_in)
        self._definition_of = functools.cache(self._find_definition)

    def thread_offset(self, isa: IsaName, offset: int) -> int:
        """Return how far from the thread pointer one of the file's thread-locals is. Raises UnknownValueError."""
        block = self._elf.segment_of_type(PT_TLS)
        if block is None or not self._elf.is_program:
            raise UnknownValueError("it is a thread-local of a library, which has no fixed place")
        return STUBS[isa].thread_offset(offset, block.size, block.align or 1)

    def variable(self, name: str, function: Entry | None, machine: Machine) -> Object | None:
        """Return the global that a name means in a function, if there is one. Raises NoSuchValueError."""
        scopes, own_name = name.removeprefix("::").split("::")[:-1], name.rpartition("::")[2]
        around = [] if function is None or name.startswith("::") else _scope_names(function)
        found = self._best(function.unit, own_name, scopes, around) if function else None
        if found is None and any(self._elf.symbols.containing(own_name.encode(errors="replace"))):
            found = self._in_any_unit(name, own_name, scopes, around)
        if found is not None:
            return TypedObject(Type(found.reference(At.TYPE), self._elf.pointer_size), self._storage(found, machine))
        if (symbol := self._symbol(name)) is None or symbol.size not in (1, 2, 4, 8):
            return None
        return PlainObject(FieldType(TypeKind.UNTYPED, symbol.size), self._storage_of_symbol(name, machine))

    def _best(self, unit: Entry, name: str, scopes: list[str], around: list[str]) -> Entry | None:
        """Return the variable of a unit that is in `scopes`, counted from the innermost of the namespaces `around`."""
        candidates = self._names_in(unit).variables.get(name, [])
        candidates = sorted(candidates, key=lambda variable: variable.flag(At.DECLARATION, is_own=True))
        for depth in range(len(around), -1, -1) if candidates else ():
            for variable in candidates:
                if _scope_names(variable) == around[:depth] + scopes:
                    return variable
        return None

    def _in_any_unit(self, name: str, own_name: str, scopes: list[str], around: list[str]) -> Entry | None:
        """Return the exported variable of some name, or else the only static one. Raises NoSuchValueError."""
        statics = []
        for unit in self._all_units():
            found = self._best(unit, own_name, scopes, around)
            if found and found.flag(At.EXTERNAL):
                return found
            statics += [found] if found and found.has(At.LOCATION) else []
        if len(statics) > 1:
            raise NoSuchValueError(f"{len(statics)} other source files each have a static variable '{name}'")
        return statics[0] if statics else None

    def _all_units(self) -> Iterator[Entry]:
        return map(self._info.contents_of, self._info.units) if self._info else iter(())

    def _storage(self, variable: Entry, machine: Machine) -> Storage:
        """Return where a global is. Another module may have taken the place of an exported one."""
        symbol = variable.linkage_name or variable.name or ""
        if variable.flag(At.EXTERNAL) and (symbol in self._got_slots or not variable.has(At.LOCATION, is_own=True)):
            return constant_of(variable) or self._storage_of_symbol(symbol, machine)
        if expression := variable.location_at(0):
            return machine.storage(expression)
        known = self._symbol(symbol)  # On some machines gcc gives a thread-local no location.
        is_thread_local = known is not None and known.type == STT_TLS
        return constant_of(variable) or (self._storage_of_symbol(symbol, machine) if is_thread_local else OPTIMIZED_OUT)

    def _storage_of_symbol(self, name: str, machine: Machine) -> Storage:
        if slot := self._got_slots.get(name):
            return InMemory(loaded(constant(slot)._replace(flags=OPERAND_RELATIVE)))
        if (symbol := self._symbol(name)) is None:
            return Lost("the file has no symbol for it")
        if symbol.type != STT_TLS:
            return InMemory(constant(symbol.value)._replace(flags=OPERAND_RELATIVE))
        try:
            return InMemory(machine.thread_local(symbol.value))
        except UnknownValueError as why:
            return Lost(str(why))

    def _symbol(self, name: str) -> Symbol | None:
        """Return the symbol of a variable that the file defines, unless there are several."""
        symbols = self._elf.symbols
        namesakes = symbols.named(name) + symbols.starting_with(name.encode(errors="replace") + b"@")
        variables = [each for each in namesakes if each.is_defined and each.type in (STT_OBJECT, STT_TLS)]
        by_value = {each.value: each for each in [each for each in variables if not each.is_local] or variables}
        return next(iter(by_value.values())) if len(by_value) == 1 else None

    @functools.cached_property
    def _got_slots(self) -> dict[str, int]:
        """Where the dynamic linker stores the address of each symbol that the file's code looks up, by name."""
        elf, kinds = self._elf, self._elf.architecture.relocations
        found = elf.relocations.except_beyond(kinds.relative, 0)
        return {elf.dynamic_symbol(each.symbol).name: each.address for each in found if each.type == kinds.got}

    def complete(self, record: Type) -> Type:
        """Return the definition of a record that its unit only declares, if all the other units agree on one."""
        if record.is_complete or record.entry is None or record.entry.name is None:
            return record
        return self._definition_of(record.entry.name, tuple(_scope_names(record.entry))) or record

    def _find_definition(self, name: str, scopes: tuple[str, ...]) -> Type | None:
        entries = {entry for unit in self._all_units() for entry in self._names_in(unit).records.get(name, ())}
        found = [Type(entry, self._elf.pointer_size) for entry in entries if tuple(_scope_names(entry)) == scopes]
        layouts = {(each.size, *((member.name, member.bit_offset) for member in each.members)) for each in found}
        return found[0] if len(layouts) == 1 else None


def _names_in(unit: Entry) -> _UnitNames:
    names, scopes = _UnitNames(defaultdict(list), defaultdict(list)), [unit]
    for scope in scopes:  # The list grows as it is walked.
        for child in scope.children():
            if child.tag == Tag.VARIABLE:
                names.variables[child.name].append(child)
            elif child.tag in RECORD_TAGS and not child.flag(At.DECLARATION, is_own=True):
                names.records[child.name].append(child)
            elif child.tag == Tag.NAMESPACE:
                scopes.append(child)
            elif child.tag == Tag.IMPORTED_UNIT and (shared := child.reference(At.IMPORT)) and shared not in scopes:
                scopes.append(shared)
    return names


def _scope_names(entry: Entry) -> list[str]:
    """Return the namespaces and the classes that something is declared in, outermost first."""
    scopes = reversed(declaration_of(entry).parents())
    return [name for scope in scopes if scope.tag in (*RECORD_TAGS, Tag.NAMESPACE) and (name := scope.name)]
