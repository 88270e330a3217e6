"""Functions as a source of probes: NAME:entry at the start, and NAME:return at each return and tail jump.

No return address is touched, so exceptions, longjmp and shadow stacks work as before. Instead, the last field of both
probes is the frame, which is the stack pointer that the call began with. An entry and a return are paired by that.
"""

import functools

from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import STUBS
from markpatch.classes import NamedTuple
from markpatch.elf.symbols import STT_GNU_IFUNC, FunctionSymbol
from markpatch.model import IsaName, Operand, Place, Register
from markpatch.probes.boundaries import Boundaries, BoundaryFinder, BoundaryPoint
from markpatch.probes.fields import FRAME, MOST_FIELDS, RESULT, UNKNOWN, Field, FieldType, TypeKind, argument_name
from markpatch.probes.formats import TypedFormat, fit_format, read_format
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.keys import ProbeKey
from markpatch.probes.locations import Locator
from markpatch.probes.probe import Probe, ProbeKind, ProbePoint, UnpatchableError
from markpatch.regexes import regex

MOST_ARGUMENTS = MOST_FIELDS - 1  # the frame takes one field
UNKNOWN_RESULT = TypedFormat("?%.0s", (UNKNOWN,))

_ENTRY_KINDS = ProbeKind.FUNCTION_ENTRY, ProbeKind.TAIL_TARGET_ENTRY
_SIGNAL_RETURNS = regex(r"__restore(_rt)?|__default_\w+_restorer")


class _Report(NamedTuple):
    """What a point reports. It is the same at most entries, and at most exits."""

    fields: tuple[Field, ...]
    format: str


class FunctionProbes:
    """Describes the entry and return probes of one file's functions."""

    def __init__(
        self, analysis: ProgramAnalysis, names: FunctionNames, locator: Locator, finder: BoundaryFinder
    ) -> None:
        self._elf, self._program = analysis.elf, analysis.program
        self._names, self._locator, self._finder = names, locator, finder
        self._go_code = GoCode(self._program) if is_go(self._elf) else None
        self._boundaries: dict[int, Boundaries] = {}  # by pointer
        self._reports: dict[tuple[IsaName, TypedFormat, int, bool], _Report] = {}  # by all that each depends on
        sections = (section for section in self._elf.sections if section.name.startswith(".plt"))
        self._plt = [range(section.address, section.address + section.size) for section in sections]

    def probe(self, key: ProbeKey) -> Probe:
        """Return the entry or the return probe of a function or of a tail target. Raises UnpatchableError."""
        points: list[ProbePoint] = []
        notices: list[str] = []
        seen: list[int] = []
        values, is_entry = self._values_of(key), key.kind in _ENTRY_KINDS
        for symbol in self._symbols_at(key.place):
            found = self._boundaries_of(symbol)
            if symbol.start not in seen:
                seen.append(symbol.start)
                for point in found.entries if is_entry else found.exits:
                    points.append(self._located(key, found.isa, point, values, notices))
        return Probe(key.kind, key.name, tuple(points), tuple(dict.fromkeys(notices)) if notices else ())

    def forget(self) -> None:
        """Drop the boundaries that have been cached, to free memory."""
        self._boundaries.clear()

    def hook_at_entry(self, key: ProbeKey, pointer: int) -> Probe:
        """Return a hook at the entry of a function that is known to have no loop there. Raises UnpatchableError."""
        isa = self._elf.architecture.isa_of_pointer(pointer).name
        entry = self._finder.entry_without_loop(isa, self._elf.code_address(pointer))
        notices: list[str] = []
        point = self._located(key, isa, entry, self._values_of(key), notices)
        return Probe(key.kind, key.name, (point,), tuple(dict.fromkeys(notices)))

    def _values_of(self, key: ProbeKey) -> TypedFormat:
        """Return the format and the types of the arguments or the result that a key asks for."""
        if key.types is not None:
            return TypedFormat(key.format or "", key.types)
        if (values := _read_format(key.format or "", self._elf.pointer_size, MOST_ARGUMENTS)) is None:
            raise UnpatchableError(f"a function's format can take at most {MOST_ARGUMENTS} arguments")
        return values

    def _located(
        self, key: ProbeKey, isa: IsaName, point: BoundaryPoint, values: TypedFormat, notices: list[str]
    ) -> ProbePoint:
        """Return a point with a field for each value and one for the frame. Unreadable values add to `notices`."""
        boundary = point.boundary
        if boundary.jumps_from is not None:  # At a tail jump, the result is not known yet.
            values = UNKNOWN_RESULT
        inputs = isa, values, point.pushed, boundary.is_entry
        if (report := self._reports.get(inputs)) is None:
            report, own_notices = self._report(key, isa, point, values)
            notices += own_notices
            if not own_notices:  # A notice names its probe.
                self._reports[inputs] = report
        return ProbePoint(point.address, isa, report.fields, report.format, None, boundary)

    def _report(
        self, key: ProbeKey, isa: IsaName, point: BoundaryPoint, values: TypedFormat
    ) -> tuple[_Report, list[str]]:
        """Locate a point's values where the calling convention puts them. Also returns why any cannot be read."""
        address, boundary, pushed = point.address, point.boundary, point.pushed
        convention, pointer_size = STUBS[isa].convention, self._elf.pointer_size
        if boundary.is_entry:
            operands = _argument_operands(isa, values.types, pushed)
        else:
            operands = (_operand(Register(convention.result), values.types[0].size or convention.pointer_size),)
        frame = _operand(Register(convention.stack, pushed), pointer_size)
        locations, unknown = self._locator.locate_all(key.name, address, isa, (*operands, frame))
        notices = [notice for index, notice in unknown.items() if values.types[index] != UNKNOWN]
        if unknown:
            values = fit_format(values.text, operands, pointer_size, unknown)
        fields = []
        for index, value_type in enumerate(values.types):
            name = argument_name(index) if boundary.is_entry else RESULT
            fields.append(Field(name, value_type, None if value_type == UNKNOWN else locations[index]))
        fields.append(Field(FRAME, FieldType(TypeKind.POINTER, pointer_size), locations[len(operands)]))
        return _Report(tuple(fields), values.text), notices

    def _symbols_at(self, place: str | int | None) -> list[FunctionSymbol]:
        """Return the functions of a name, or the one at an address. The target of a tail jump needs no symbol."""
        if isinstance(place, int):
            if any(place in span for span in self._plt):
                raise UnpatchableError("it may lead to another file")
            mode_bit = ISAS[self._elf.isa_at(place)].mode_bit
            symbol = self._elf.symbols.function_at(place) or FunctionSymbol(None, place, place, mode_bit)
            return [FunctionSymbol(symbol.name, place, symbol.end, symbol.mode_bit)]
        if place is None or not (symbols := self._names.named(place)):
            raise UnpatchableError("the symbol by which another trace knows it is not found")
        return symbols

    def _boundaries_of(self, symbol: FunctionSymbol) -> Boundaries:
        """Return the entries and the exits of the function that a symbol names. Raises UnpatchableError."""
        if symbol.name and "_restore" in symbol.name and _SIGNAL_RETURNS.fullmatch(symbol.name):
            raise UnpatchableError("it returns from signal handlers, and unwinders recognise it by its bytes")
        pointer = symbol.start | symbol.mode_bit
        if (found := self._boundaries.get(pointer)) is None:
            found = self._boundaries[pointer] = self._finder.of(self._traceable_function(symbol))
        return found

    def _traceable_function(self, symbol: FunctionSymbol) -> Function:
        """Return the code that a symbol names, or raise UnpatchableError if that must not be traced."""
        elf = self._elf
        isa = elf.architecture.isa_of_pointer(symbol.mode_bit).name
        function = self._program.function_containing(symbol.start) if elf.is_code(symbol.start) else None
        if self._go_code and self._go_code.holds(symbol.start):
            raise UnpatchableError("Go's stacks are too small for the tracing code")
        if not self._program.can_sweep(isa):
            raise UnpatchableError("without the file's own symbols, its code cannot be told from its data")
        if function is None or function.entry != symbol.start or function.isa != isa:
            raise UnpatchableError("its symbol is not at the start of a function")
        if symbol.start in self._ifunc_resolvers:
            raise UnpatchableError("it only chooses one of several versions as the program starts; trace those")
        return function

    @functools.cached_property
    def _ifunc_resolvers(self) -> set[int]:
        return {self._elf.code_address(symbol.value) for symbol in self._elf.symbols.of_type(STT_GNU_IFUNC)}


_read_format = functools.lru_cache(maxsize=1024)(read_format)


def _operand(place: Place, size: int, is_float: bool = False) -> Operand:
    return Operand("", size, False, is_float, place)


@functools.cache
def _argument_operands(isa: IsaName, types: tuple[FieldType, ...], pushed: int) -> tuple[Operand, ...]:
    """Return where a function finds arguments of these types. One of unknown type is taken to be like a pointer."""
    convention = STUBS[isa].convention
    kinds = [
        ArgumentKind(field_type.size or convention.pointer_size, field_type.kind == TypeKind.DOUBLE)
        for field_type in types
    ]
    return tuple(_operand(place, *kind) for place, kind in zip(convention.places(kinds, pushed), kinds, strict=True))
