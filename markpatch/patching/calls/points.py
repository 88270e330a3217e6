"""Finds the instructions before which a call is made, and what a VALUE means at each of them."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence

from markpatch.analysis.listing import JUMPS
from markpatch.analysis.program import Function
from markpatch.arch.code import STUBS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.dwarf.constants import FUNCTION_TAGS
from markpatch.elf.debug_files import attach_debug_file
from markpatch.elf.symbols import FunctionSymbol
from markpatch.patching.instructions import CodeMap
from markpatch.probes.boundaries import BoundaryFinder, BoundaryPoint
from markpatch.probes.convention import Convention
from markpatch.probes.fields import MOST_ARGUMENTS, RESULT, UNKNOWN, FieldType, TypeKind, argument_name
from markpatch.probes.formats import TypedFormat
from markpatch.probes.keys import ValueRequest
from markpatch.probes.locations import Locator
from markpatch.probes.probe import FunctionBoundary, UnpatchableError
from markpatch.probes.source_lines import find_line
from markpatch.probes.values.any_instruction import FrameAtInstruction
from markpatch.probes.values.expressions import Machine
from markpatch.probes.values.frames import is_static
from markpatch.probes.values.functions import FileValues, FunctionValues
from markpatch.probes.values.objects import Object, PlainObject
from markpatch.probes.values.scopes import ERRNO, Scope
from markpatch.probes.values.storage import Lost
from markpatch.probes.values.syntax import Value, root_of

REGISTER_PREFIX = "$"


class CallPoint(NamedTuple):
    """An instruction before which a call is made."""

    address: int
    object_of: Callable[[Value], Object]  # what a VALUE means there; it raises NoSuchValueError and DebugInfoError
    loops: tuple[int, ...] = ()  # a function's own jumps to its entry, which do not make the call again


class PointFinder:
    """Finds the points of one file. Methods raise DebugInfoError, CannotPatchError and UnpatchableError."""

    def __init__(self, code_map: CodeMap) -> None:
        self._code_map, self._elf = code_map, code_map.elf
        self.locator = Locator(code_map.analysis)

    @functools.cached_property
    def _file(self) -> FileValues:
        attach_debug_file(self._elf)
        return FileValues(self._elf, Convention(self.locator), self._elf.dwarf_file.has_debug_information)

    def at_line(self, line: str) -> tuple[list[CallPoint], bool]:
        """Return a point for each copy of a source line, and whether they may be passed too often or too seldom."""
        code = find_line(self._code_map.analysis, self.locator, line)
        return [CallPoint(each.instruction.address, each.values.object_of) for each in code.beginnings], code.is_unsure

    def at_function(
        self, function: Function, values: Sequence[Value], types: Mapping[str, FieldType]
    ) -> list[CallPoint]:
        """Return the points that each call of a function passes once.

        `types` are those of the arguments `argN` that are no words. Only a function with no declaration needs them.
        """
        code_map, roots = self._code_map, {root_of(value) for value in values} - {ERRNO}
        finder = BoundaryFinder(code_map.analysis, code_map.outlines, self.locator, code_map.usdt_nops)
        if roots and not any(root.startswith(REGISTER_PREFIX) for root in roots):
            format = self._format_of(roots, types)
            if end := self._values_of(function, roots).late_entry(format if format.types else None):
                with contextlib.suppress(UnpatchableError):
                    if entries := finder.entries_after_prologue(function, end):
                        return [self._at_entry(function, entry, types) for entry in entries]
        first = code_map.first_insertable(code_map.locate(function.entry, function.isa))
        if first.address in code_map.marker_sites:
            return [self._at_entry(function, entry, types) for entry in finder.of(function).entries]
        boundary = FunctionBoundary(is_entry=True, loops=self._loops(function, first))
        return [self._at_entry(function, BoundaryPoint(first.address, boundary, 0), types)]

    def _loops(self, function: Function, first: Instruction) -> tuple[int, ...]:
        if not self._code_map.program.can_sweep(function.isa):
            return ()
        jumps = (jump for listing in self._code_map.program.listings(function) for jump in listing.select(JUMPS))
        return tuple(jump.address for jump in jumps if jump.transfer is Transfer.JUMP and jump.target == first.address)

    def at_instruction(self, instruction: Instruction, types: Mapping[str, FieldType]) -> CallPoint:
        """Return the point at any instruction."""
        address = instruction.address
        function = self._code_map.program.function_containing(address, instruction.isa)
        if function is None:
            function = Function(None, address, instruction.isa, ())
        elif self._is_first(function, instruction):
            return self._at_entry(function, BoundaryPoint(address, FunctionBoundary(is_entry=True), 0), types)
        return CallPoint(address, functools.partial(self._object_in_body, function, instruction))

    def _is_first(self, function: Function, instruction: Instruction) -> bool:
        """Return whether an instruction is a function's first, apart from a landing pad."""
        code_map = self._code_map
        if function.name is None:  # Without a symbol, what has unwind rules of its own may be only a cold part.
            at_call = self._elf.pointer_size if STUBS[function.isa].isa.pushes_return_address else 0
            if code_map.program.stack_depth(function.entry) != at_call:
                return False
        first = code_map.program.instruction(function.isa, function.entry)
        is_after_pad = first is not None and bool(first.traits & Trait.LANDING_PAD) and first.end == instruction.address
        return is_after_pad or instruction.address == function.entry

    def _values_of(self, function: Function, roots: set[str]) -> FunctionValues:
        symbol = FunctionSymbol(function.name, function.entry, function.entry, 0)
        return FunctionValues(self._file, symbol, function.isa, ValueRequest(values=tuple(roots)))

    def _format_of(self, roots: set[str], types: Mapping[str, FieldType]) -> TypedFormat:
        """Return the types of a function's arguments, as far as the last `argN` among some variables."""
        names = list(map(argument_name, range(MOST_ARGUMENTS)))
        count = max((names.index(root) + 1 for root in roots if root in names), default=0)
        word = FieldType(TypeKind.UNTYPED, self._elf.pointer_size)
        return TypedFormat("", tuple(types.get(name, word) for name in names[:count]))

    def _at_entry(self, function: Function, entry: BoundaryPoint, types: Mapping[str, FieldType]) -> CallPoint:
        def object_of(value: Value) -> Object:
            root = root_of(value)
            scope, _ = self._values_of(function, set()).entry_scope(entry, self._format_of(set(types), types))
            local = None if root in scope.given or scope.parameter(root) else scope.local(root)
            if local and not is_static(local.storage):
                return _unknown("it is a local, which has no value yet at the function's entry; name a source line")
            return _no_result() if root == RESULT and not _has(scope, root) else scope.navigator.object_of(value)

        return CallPoint(entry.address, object_of, entry.boundary.loops)

    def _object_in_body(self, function: Function, instruction: Instruction, value: Value) -> Object:
        """Return what a VALUE means at an instruction that is neither a function's first nor named by a line."""
        root = root_of(value)
        if root == RESULT and instruction.transfer is Transfer.RETURN:
            scope, _ = self._values_of(function, set()).return_scope(instruction.address)
            return scope.navigator.object_of(value)
        scopes = self._scopes_at(instruction)
        is_position = re.fullmatch(r"arg\d+", root)
        if is_position and not scopes[-1].parameters:
            return _unknown("without a declaration of it, an argument is known only at the function's entry")
        scope = scopes[-1] if is_position else next((scope for scope in scopes if _has(scope, root)), scopes[0])
        return _no_result() if root == RESULT and not _has(scope, root) else scope.navigator.object_of(value)

    def _scopes_at(self, instruction: Instruction) -> list[Scope]:
        """Return the variables of each inlined function at an instruction, innermost first, and last its function's."""
        file, address, stubs, size = self._file, instruction.address, STUBS[instruction.isa], self._elf.pointer_size
        thread_offset = functools.partial(file.globals.thread_offset, instruction.isa)
        owners = (
            [each for each in file.lines.info.scopes_at(address) if each.tag in FUNCTION_TAGS] if file.lines else []
        )
        if not owners or file.lines is None:
            return [Scope(file.globals, Machine(stubs, thread_offset), [], size)]
        located = self._code_map.locate(address, instruction.isa)
        frame = FrameAtInstruction(stubs, thread_offset, file.lines, owners[0], located.code, located.position)
        return [Scope(file.globals, frame, file.lines.info.blocks_at(owner, address), size) for owner in owners[::-1]]


def _has(scope: Scope, name: str) -> bool:
    return bool(scope.local(name) or scope.parameter(name))


def _no_result() -> Object:
    return _unknown("a function's result is known only at one of its return instructions")


def _unknown(why: str) -> Object:
    return PlainObject(UNKNOWN, Lost(why))
