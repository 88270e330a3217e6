"""Functions as a source of probes: NAME:entry at the start, and NAME:return at each return and tail jump.

No return address is touched, so exceptions, longjmp and shadow stacks work as before. Instead, the last field of both
probes is the frame, which is the stack pointer that the call began with. An entry and a return are paired by that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from markpatch.analysis.go_code import GoCode, is_go
from markpatch.analysis.outlines import Outline
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import STUBS
from markpatch.elf.symbols import STT_GNU_IFUNC, FunctionSymbol
from markpatch.model import IsaName
from markpatch.names import has_other_parameters, may_lack_result
from markpatch.probes.boundaries import Boundaries, BoundaryFinder, BoundaryPoint
from markpatch.probes.convention import Convention, untyped
from markpatch.probes.fields import MOST_ARGUMENTS
from markpatch.probes.formats import TypedFormat, read_format
from markpatch.probes.function_names import FunctionNames
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.locations import Locator
from markpatch.probes.probe import Probe, ProbeKind, ProbePoint, Report, UnpatchableError, ValueGap
from markpatch.probes.tail_calls import at_tail_jump
from markpatch.regexes import regex

if TYPE_CHECKING:
    from markpatch.probes.values.functions import FileValues

_ENTRY_KINDS = ProbeKind.FUNCTION_ENTRY, ProbeKind.TAIL_TARGET_ENTRY
_SIGNAL_RETURNS = regex(r"__restore(_rt)?|__default_\w+_restorer")

_Reported = list[tuple[BoundaryPoint, Report]]
_Functions = list[tuple[FunctionSymbol, Boundaries]]


class FunctionProbes:
    """Describes the entry and return probes of one file's functions."""

    def __init__(
        self, analysis: ProgramAnalysis, names: FunctionNames, locator: Locator, finder: BoundaryFinder
    ) -> None:
        self._elf, self._program = analysis.elf, analysis.program
        self._names, self._finder, self._convention = names, finder, Convention(locator)
        self._go_code = GoCode(self._program) if is_go(self._elf) else None
        self._boundaries: dict[int, Boundaries] = {}  # by pointer; those from an outline are quick to find again
        self._latest: tuple[str | int | None, _Functions] | None = None  # A return is asked for just after its entry.
        self._reporter = functools.cache(self._new_reporter)
        self._file_values = functools.cache(self._new_file_values)

    def probe(self, key: ProbeKey) -> Probe:
        """Return the entry or the return probe of a function or of a tail target. Raises UnpatchableError."""
        if key.is_import_mark:
            return Probe(key.kind, key.name, ())
        request, functions = key.request, self._functions_at(key.place)
        if request and (request.values or request.has_all_parameters or self._has_debug_information):
            return self._probe_by_name(key, functions)
        return self._probe_by_convention(key, functions)

    def _probe_by_convention(self, key: ProbeKey, functions: _Functions) -> Probe:
        """Return a probe that has only arguments or a result, in a file without debug information."""
        kind, points = key.kind, []
        is_entry = kind in _ENTRY_KINDS
        for symbol, found in functions:
            is_known = True
            if symbol.name and "." in symbol.name:  # The compiler has made this copy, and may have changed its type.
                is_changed = has_other_parameters if is_entry else may_lack_result
                is_known = not is_changed(symbol.name) or kind is ProbeKind.TAIL_TARGET_RETURN
            isa = found.function.isa
            report_at = self._reporter(isa, is_entry, key.format, key.request, is_known)
            for point in found.entries if is_entry else found.exits:
                points.append(_probe_point(isa, point, report_at(point.pushed)))
        return Probe(kind, key.name, tuple(points), (), (), False, _only_outline(functions))

    def _new_reporter(
        self, isa: IsaName, is_entry: bool, format: str | None, request: ValueRequest | None, is_known: bool
    ) -> Callable[[int | None], Report]:
        """Return a function that gives a point's report by the calling convention, from the bytes pushed there."""
        if format is not None:
            values = self._typed_format(format)
        else:
            count = min(request.argument_count, MOST_ARGUMENTS) if is_entry and request else 1
            values = untyped(count, self._elf.pointer_size)
        report = self._convention.at_entry if is_entry else self._convention.at_return
        return functools.cache(lambda pushed: report(isa, values, pushed, is_known))

    def _probe_by_name(self, key: ProbeKey, functions: _Functions) -> Probe:
        """Return a probe with named values, or with the types that debug information gives."""
        points: list[ProbePoint] = []
        notices: list[str] = []
        gaps: list[ValueGap] = []
        outline = _only_outline(functions)
        for symbol, found in functions:
            reported = self._by_name(key, symbol, found, notices, gaps)
            if key.kind in _ENTRY_KINDS and [point for point, _ in reported] != found.entries:
                outline = None
            points += [_probe_point(found.function.isa, point, report) for point, report in reported]
        return Probe(key.kind, key.name, tuple(points), tuple(notices), tuple(dict.fromkeys(gaps)), False, outline)

    def _functions_at(self, place: str | int | None) -> _Functions:
        """Return each function of a name, or the one at an address. Raises UnpatchableError."""
        if self._latest is None or self._latest[0] != place:
            functions, starts = [], []
            for symbol in self._symbols_at(place):
                found = self._boundaries_of(symbol)
                if symbol.start not in starts:
                    starts.append(symbol.start)
                    functions.append((symbol, found))
            self._latest = place, functions
        return self._latest[1]

    def forget(self) -> None:
        """Drop the boundaries that have been cached, to free memory."""
        self._boundaries.clear()

    def hook_at_entry(self, key: ProbeKey, pointer: int) -> Probe:
        """Return a hook at the entry of a function that is known to have no loop there. Raises UnpatchableError."""
        isa = self._elf.architecture.isa_of_pointer(pointer).name
        entry = self._finder.entry_without_loop(isa, self._elf.code_address(pointer))
        report = self._convention.at_entry(isa, self._typed_format(key.format or ""), entry.pushed)
        return Probe(key.kind, key.name, (_probe_point(isa, entry, report),))

    def _typed_format(self, format: str) -> TypedFormat:
        if (values := _read_format(format, self._elf.pointer_size, MOST_ARGUMENTS)) is None:
            raise UnpatchableError(f"a function's format can take at most {MOST_ARGUMENTS} arguments")
        return values

    def _by_name(
        self, key: ProbeKey, symbol: FunctionSymbol, found: Boundaries, notices: list[str], gaps: list[ValueGap]
    ) -> _Reported:
        """Return the points with their reports. Unreadable debug information gives a notice, and is not used."""
        from markpatch.dwarf.debug_info import unread_notice
        from markpatch.dwarf.libdw import DebugInfoError

        try:
            return self._reported(self._file_values(self._has_debug_information), key, symbol, found, gaps)
        except DebugInfoError as why:
            notices.append(unread_notice(self._elf, why, "variables and the types of arguments and results"))
            return self._reported(self._file_values(False), key, symbol, found, gaps)

    def _reported(
        self, file: FileValues, key: ProbeKey, symbol: FunctionSymbol, found: Boundaries, gaps: list[ValueGap]
    ) -> _Reported:
        from markpatch.probes.values.functions import FunctionValues

        assert key.request is not None
        values = FunctionValues(file, symbol, found.function.isa, key.request)
        if key.kind in _ENTRY_KINDS:
            format = None if key.format is None else self._typed_format(key.format)
            end = values.late_entry(format)
            entries = (end and self._finder.entries_after_prologue(found.function, end)) or found.entries
            reported = [(point, values.at_entry(point, format)) for point in entries]
        else:
            reported = [(point, values.at_exit(point)) for point in found.exits]
        gaps += values.gaps
        return reported

    @functools.cached_property
    def _has_debug_information(self) -> bool:
        """This is first asked after a function has been found by name, which brings in any separate debug file."""
        return self._elf.dwarf_file.has_debug_information

    def _new_file_values(self, has_debug_info: bool) -> FileValues:
        from markpatch.probes.values.functions import FileValues

        return FileValues(self._elf, self._convention, has_debug_info)

    def _symbols_at(self, place: str | int | None) -> list[FunctionSymbol]:
        """Return the functions of a name, or the one at an address. The target of a tail jump needs no symbol."""
        if isinstance(place, int):
            if self._elf.is_in_plt(place) or not self._elf.is_code(place):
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
            found = self._finder.of(self._traceable_function(symbol))
            if found.outline is None:
                self._boundaries[pointer] = found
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


def _only_outline(functions: _Functions) -> Outline | None:
    """Return the outline of a probe's function, unless it has several or the points are not the outline's."""
    return functions[0][1].outline if len(functions) == 1 else None


def _probe_point(isa: IsaName, point: BoundaryPoint, report: Report) -> ProbePoint:
    """Return the point of a probe. At a tail jump, `report` says what the return of its target is to report."""
    if point.boundary.jumps_from is None:
        return ProbePoint(point.address, isa, report.fields, report.format, None, point.boundary)
    at_once, later = _at_tail_jump(isa, report, point.boundary.is_to_wrapper)
    return ProbePoint(point.address, isa, at_once.fields, at_once.format, None, point.boundary, False, later)


@functools.lru_cache(maxsize=256)
def _at_tail_jump(isa: IsaName, report: Report, has_floats: bool) -> tuple[Report, Report]:
    result = STUBS[isa].saved(STUBS[isa].convention.result)
    assert result is not None
    return at_tail_jump(report, result.offset, has_floats)
