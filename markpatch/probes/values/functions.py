"""Says what the entries and the exits of a function report, by its debug information and for any named values.

A parameter, and all that is reached from one, is read at the entry. The result, errno and the locals are read at the
return. A global is read at both.
"""

import functools

from markpatch.arch import ISAS
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import STUBS
from markpatch.dwarf.constants import At
from markpatch.dwarf.debug_info import debug_info_of
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import has_types, is_by_gcc, is_variadic, parameters_of
from markpatch.dwarf.lines import LineTable
from markpatch.dwarf.prologues import prologue_end
from markpatch.dwarf.types import Category, Type
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol
from markpatch.model import IsaName
from markpatch.names import has_other_parameters, may_lack_result
from markpatch.probes.boundaries import BoundaryPoint
from markpatch.probes.convention import Convention, untyped
from markpatch.probes.fields import (
    FRAME,
    MOST_ARGUMENTS,
    RESULT,
    UNKNOWN,
    Field,
    FieldType,
    TypeKind,
    argument_name,
)
from markpatch.probes.formats import TypedFormat
from markpatch.probes.keys import ValueRequest
from markpatch.probes.probe import Report, UnpatchableError, ValueGap
from markpatch.probes.values.expressions import Machine
from markpatch.probes.values.frames import FrameAtEntry, FrameAtReturn, FrameInBody, is_static
from markpatch.probes.values.globals import Globals
from markpatch.probes.values.objects import NoSuchValueError, Object, PlainObject, TypedObject, through_references
from markpatch.probes.values.passing import (
    completed,
    contradicts,
    has_gaps,
    hidden_kinds,
    parameter_kinds,
    result_storage,
    storage_at,
    storage_of,
)
from markpatch.probes.values.reports import ReportBuilder
from markpatch.probes.values.scopes import ERRNO, Scope
from markpatch.probes.values.signatures import (
    follows_convention,
    is_unoptimized,
    keeps_result,
    possibly_assigned,
)
from markpatch.probes.values.storage import Lost, Storage, UnknownValueError, plus
from markpatch.probes.values.syntax import parse_value, root_of

MOST_PARTS = 8  # of a parameter that is not asked for by name
_DROPPED = Lost("the compiler may have changed how the function is called, and dropped its result")
_CHANGED = "the compiler has made this copy of the function with other parameters"


class FileValues:
    """What is known of the values of one file."""

    def __init__(self, elf: ElfFile, convention: Convention, has_debug_info: bool) -> None:
        """Raises DebugInfoError."""
        self.elf, self.convention = elf, convention
        self.lines = LineTable(debug_info_of(elf)) if has_debug_info else None
        self.globals = Globals(elf, self.lines.info if self.lines else None)

    def function_at(self, symbol: FunctionSymbol) -> Entry | None:
        """Return the entry of the function that starts at a symbol, if that gives its types. Raises DebugInfoError."""
        found = self.lines.info.function_at(symbol.start, symbol.name) if self.lines else None
        return found if found and found.ranges()[0].start == symbol.start and has_types(found) else None


class FunctionValues:
    """The values of one function. Methods raise DebugInfoError, and UnpatchableError if there are too many."""

    def __init__(self, file: FileValues, symbol: FunctionSymbol, isa: IsaName, request: ValueRequest) -> None:
        self._file, self._symbol, self._isa, self._request = file, symbol.name or "", isa, request
        self._function, self._pointer_size = file.function_at(symbol), file.elf.pointer_size
        self._thread_offset = functools.partial(file.globals.thread_offset, isa)
        self._values = [parse_value(text) for text in request.values]
        self.gaps: list[ValueGap] = []  # why any value of the reports so far is unknown

    def late_entry(self, format: TypedFormat | None) -> int | None:
        """Return the end of the prologue if the entry has to be there, as unoptimized code has only then stored the
        parameters where its debug information says."""
        function, lines, request = self._function, self._file.lines, self._request
        count = len(format.types) if format else request.argument_count
        if function is None or lines is None or not (count or request.has_all_parameters or request.values):
            return None
        if not parameters_of(function) or self._has_variable_arguments(count) or not is_unoptimized(function):
            return None
        return prologue_end(lines, function)

    def _has_variable_arguments(self, count: int) -> bool:
        """Return whether the first `count` arguments include some that stand for the function's `...`."""
        return self._function is not None and is_variadic(self._function) and count > len(parameters_of(self._function))

    def at_entry(self, point: BoundaryPoint, format: TypedFormat | None) -> Report:
        """Return the report of an entry."""
        request, builder = self._request, ReportBuilder(self._file.globals.complete, self.gaps)
        scope, frame = self.entry_scope(point, format)
        count = len(format.types) if format else min(request.argument_count, MOST_ARGUMENTS)
        all_count = min(len(scope.parameters), MOST_ARGUMENTS) if request.has_all_parameters and not format else 0
        for index in range(max(count, all_count)):
            name, absent = argument_name(index), PlainObject(UNKNOWN, Lost("the function has no such parameter"))
            found = scope.given.get(name) or scope.parameter(name) or absent
            builder.add_argument(name, found, format.types[index] if format else None, is_needed=index < count)
        if request.has_all_parameters:
            if self._function is None:
                self.gaps.append(ValueGap("--args", "the function has no debug information"))
            for name, parameter in scope.parameters.items():
                builder.add_named(name, through_references(scope.given.get(name, parameter)), most_parts=MOST_PARTS)
        for number, (text, value) in enumerate(zip(request.values, self._values, strict=True), 1):
            if not self._is_only_at_return(scope, root_of(value)):
                self._add_value(builder, scope, text, number)
        is_all_named = request.has_all_parameters and self._function is not None
        return builder.finish(format.text if format else "" if is_all_named else None, [frame])

    def entry_scope(self, point: BoundaryPoint, format: TypedFormat | None) -> tuple[Scope, Field]:
        """Return the variables at an entry, and its frame field."""
        file, function, stubs = self._file, self._function, STUBS[self._isa]
        return_address_size = self._pointer_size if ISAS[self._isa].pushes_return_address else 0
        machine: Machine
        if point.pushed is None:
            assert function is not None and file.lines is not None
            machine = FrameInBody(stubs, self._thread_offset, file.lines, function, point.address)
            try:
                location = plus(machine.frame_address(), -return_address_size)._replace(size=self._pointer_size)
            except UnknownValueError as why:
                raise UnpatchableError(f"at {point.address:#x}, {why}") from None
            frame = Field(FRAME, FieldType(TypeKind.POINTER, self._pointer_size), location)
            return Scope(file.globals, machine, [function], self._pointer_size), frame
        frame = file.convention.frame(self._isa, point.pushed)
        if function is None or file.lines is None:
            scope = Scope(file.globals, Machine(stubs, self._thread_offset), [], self._pointer_size)
        else:
            assert frame.location is not None
            frame_address = plus(frame.location._replace(size=0), return_address_size)
            machine = FrameAtEntry(
                stubs, self._thread_offset, file.lines, function, point.original or point.address, frame_address
            )
            scope = Scope(file.globals, machine, [function], self._pointer_size)
            if not is_by_gcc(function):
                scope.parameters |= possibly_assigned(function, scope.parameters)
        scope.given |= self._by_convention(scope, point.pushed, format)
        return scope, frame

    def _by_convention(self, scope: Scope, pushed: int, format: TypedFormat | None) -> dict[str, Object]:
        """Return the arguments that only the calling convention can locate, by their names."""
        function, parameters = self._function, list(scope.parameters.items())
        extra_types: tuple[FieldType, ...] = ()  # of the arguments that have no declaration
        if function is None or is_variadic(function):
            given = format.types if format else ()
            extra_types = (*given, *untyped(MOST_ARGUMENTS - len(given), self._pointer_size).types)[len(parameters) :]
        elif not any(has_gaps(parameter.storage) for _, parameter in parameters):
            return {}
        passed = self._passed_storage(extra_types, pushed)
        if any(contradicts(own.storage, storage) for (_, own), storage in zip(parameters, passed, strict=False)):
            passed = []
        found = dict[str, Object]()
        for index, (_, located) in enumerate(parameters_of(function)[: len(passed)] if function else ()):
            name, described = parameters[index]
            storage = completed(described, located, passed[index])
            found[name] = found[argument_name(index)] = TypedObject(described.type, storage)
        for index, own_type in enumerate(extra_types, len(parameters)):
            found[argument_name(index)] = PlainObject(
                own_type, passed[index] if index < len(passed) else Lost(_CHANGED)
            )
        return found

    def _passed_storage(self, extra_types: tuple[FieldType, ...], pushed: int) -> list[Storage]:
        """Return where the convention has the first arguments, as far as that is certain."""
        function, convention = self._function, self._file.convention
        hidden: list[ArgumentKind] | None = []
        kinds = list(map(convention.kind_of, extra_types))
        if function is None:
            is_usable = not has_other_parameters(self._symbol)
        else:
            is_usable = follows_convention(function, self._symbol, self._isa) or is_variadic(function)
            hidden = hidden_kinds(function, STUBS[self._isa].convention)
            declared = parameter_kinds(function, STUBS[self._isa].convention)
            kinds = declared + kinds if len(declared) == len(parameters_of(function)) else declared
        if not is_usable or hidden is None:
            return []
        return list(map(storage_of, kinds, convention.part_locations(self._isa, hidden + kinds, pushed)[len(hidden) :]))

    def at_exit(self, point: BoundaryPoint) -> Report:
        """Return the report of a return. At a tail jump it says what the return of the jump's target is to report."""
        assert point.pushed is not None
        request, builder = self._request, ReportBuilder(self._file.globals.complete, self.gaps)
        scope, result = self.return_scope(point.original or point.address)
        is_void = isinstance(result, TypedObject) and result.type.category is Category.VOID
        builder.add_argument(RESULT, result, is_needed=False)
        if request.has_all_parameters and not is_void:
            builder.add_named(RESULT, through_references(result), most_parts=MOST_PARTS)
        for number, (text, value) in enumerate(zip(request.values, self._values, strict=True), 1):
            if self._is_at_return(scope, root_of(value)):
                self._add_value(builder, scope, text, number)
        format = "" if request.has_all_parameters else None
        return builder.finish(format, [self._file.convention.frame(self._isa, point.pushed)])

    def return_scope(self, address: int) -> tuple[Scope, Object]:
        """Return the variables at a return, and the result, which is among them."""
        file, function, stubs = self._file, self._function, STUBS[self._isa]
        result: Object
        if function is None or file.lines is None:
            scope = Scope(file.globals, Machine(stubs, self._thread_offset), [], self._pointer_size)
            field = file.convention.at_return(self._isa, untyped(1, self._pointer_size), 0).fields[0]
            assert field.location is not None
            is_dropped = may_lack_result(self._symbol)
            result = PlainObject(field.type, Lost(_CHANGED) if is_dropped else storage_at(field.location))
        else:
            machine = FrameAtReturn(stubs, self._thread_offset, file.lines, function, address)
            scope = Scope(file.globals, machine, [function], self._pointer_size)
            declared = Type(function.reference(At.TYPE), self._pointer_size)
            is_kept = keeps_result(function, self._symbol)
            if declared.category is Category.RECORD:
                is_kept = is_kept and follows_convention(function, self._symbol, self._isa)
            result = TypedObject(declared, result_storage(function, declared, stubs, machine) if is_kept else _DROPPED)
        scope.given[RESULT] = result
        return scope, result

    def _is_only_at_return(self, scope: Scope, name: str) -> bool:
        """Return whether a variable has no value yet at the entry."""
        local = scope.local(name)
        return name in (RESULT, ERRNO) or (local is not None and not is_static(local.storage))

    def _is_at_return(self, scope: Scope, name: str) -> bool:
        """Return whether a variable is read at the return. The entry tells of one that does not exist."""
        if name in (RESULT, ERRNO) or scope.local(name):
            return True
        try:
            return scope.parameter(name) is None and is_static(scope.variable(name).storage)
        except NoSuchValueError:
            return False

    def _add_value(self, builder: ReportBuilder, scope: Scope, text: str, number: int) -> None:
        try:
            builder.add_named(text, scope.navigator.object_of(self._values[number - 1]), number)
        except NoSuchValueError as why:
            builder.add_missing(text, str(why))
