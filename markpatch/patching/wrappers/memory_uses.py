"""Finds the target's memory that a wrapper uses: its variables, errno, and what the arguments point to."""

from collections.abc import Iterator, Mapping

from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.graph import Node
from markpatch.analysis.held_values import HeldValue
from markpatch.analysis.memory_accesses import UNKNOWN_EXTENT, Base, FileAccesses, FunctionAccesses, MemorySpan
from markpatch.analysis.opaque_calls import OpaqueCalls
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.register_flow import RegisterFlow
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction
from markpatch.arch.scratch import Registers
from markpatch.classes import NamedTuple
from markpatch.elf.objects import ObjectFile
from markpatch.elf.patch_records import REAL_PREFIX
from markpatch.elf.symbols import STT_FUNC, STT_OBJECT
from markpatch.patching.fixes.reading import Fixes
from markpatch.patching.wrappers.pairs import WrapperPair

_MOST_FUNCTIONS = 30  # of the target, that are followed from the fix
_IMPORT_SPACING = 4096  # between the addresses that an object file's undefined symbols are given


class MemoryUse(NamedTuple):
    """A load or a store of some of the target's memory."""

    location: MemorySpan
    is_store: bool
    follows_original: bool = False  # whether it is a load through an argument, made only after a call of the original


class WrapperMemory:
    """Follows the calls of one wrapper through the fixes, and into the target."""

    def __init__(self, pair: WrapperPair, target: FileAccesses, fixes: Fixes, defines: Mapping[str, str | int]) -> None:
        self._pair, self._target, self._fixes, self._defines = pair, target, fixes, defines
        self._fix_accesses = {fix: FileAccesses(ProgramAnalysis(Program(fix))) for fix in fixes.objects}
        self._in_fixes: list[tuple[ObjectFile, CodeEntry]] = [(pair.fix, pair.wrapper)]  # the code that is reached
        self._in_target: list[CodeEntry] = []

    def uses(self) -> set[MemoryUse]:
        """Return what the wrapper may use, other than by calling the original."""
        found: set[MemoryUse] = set()
        for reached in self._in_fixes:  # The list grows as it is walked.
            found.update(self._uses_in_fix(*reached))
        calls = OpaqueCalls(self._pair.analysis, self._pair.clobbers)
        for entry in self._in_target:  # So does this one.
            if entry != self._pair.original and (function := self._pair.clobbers.function_of(entry)):
                found.update(use for use in _own_uses(self._target.of(function)) if use.location.base is Base.FILE)
                for callee in filter(None, map(calls.own_callee, calls.exits_of(entry))):
                    self._reach_target(callee)
        return {use for use in found if use.location.base is not Base.FILE or self._is_writable(use.location.start)}

    def _uses_in_fix(self, fix: ObjectFile, entry: CodeEntry) -> Iterator[MemoryUse]:
        """Yield the uses of one function of a fix, and take note of the code that it calls or points to."""
        file = self._fix_accesses[fix]
        function = file.analysis.program.function_containing(entry.address, entry.isa)
        if function is None:
            return
        accesses, clobbers = file.of(function), Clobbers(file.analysis)
        used: set[str] = set()
        early_loads = self._loads_before_original(accesses, clobbers)
        for location, is_store, _ in _own_uses(accesses):
            if isinstance(location.base, int) and (fix, entry) == self._in_fixes[0]:
                yield MemoryUse(location, is_store, not is_store and location not in early_loads)
            elif location.base is Base.ERRNO and is_store:
                yield MemoryUse(location, is_store)
            elif location.base is Base.FILE and (name := _import_around(fix, location.start)):
                used.add(name)
                part = location._replace(start=location.start % _IMPORT_SPACING)
                if not is_store and self._is_only_updated(file.analysis, accesses, location):
                    continue
                yield from (MemoryUse(each, is_store) for each in self._in_variable(name, part))
        # A variable whose address is handed on, or is used in a way that is not followed, may be used in any way.
        handed: set[str | None] = set()
        for instruction in accesses.graph.instructions.values():
            own, callee = accesses.at[instruction.address], clobbers.import_of(instruction)
            pointers = [each.start for each in own.formed if each.base is Base.FILE]
            handed |= {_import_around(fix, pointer) for pointer in pointers} - used
            if own.arguments and instruction.target not in function and callee != REAL_PREFIX + self._pair.name:
                handed |= {_import_around(fix, each.start) for each in own.arguments[0] if each.base is Base.FILE}
            for pointer in [*pointers, *([instruction.target] if isinstance(instruction.target, int) else [])]:
                self._reach(fix, pointer, callee or fix.import_at(pointer))
            if callee:
                self._reach(fix, 0, callee)
        for name in filter(None, handed):
            whole = self._in_variable(name, MemorySpan(Base.FILE, 0, UNKNOWN_EXTENT))
            yield from (MemoryUse(each, is_store) for each in whole for is_store in (False, True))

    def _loads_before_original(self, function: FunctionAccesses, clobbers: Clobbers) -> set[MemorySpan]:
        """Return what a function of a fix may load before it has called the original."""

        def calls_original(node: Node) -> bool:
            instruction = function.graph.instructions[node]
            return instruction.condition is None and clobbers.import_of(instruction) == REAL_PREFIX + self._pair.name

        return {load for node in function.reached_without(calls_original) for load in function.at[node.address].loads}

    def _is_only_updated(self, fix: ProgramAnalysis, function: FunctionAccesses, variable: MemorySpan) -> bool:
        """Return whether a function of a fix reads a variable just to store it again, which counts as a store."""
        pair, flow = self._pair, RegisterFlow(fix, Clobbers(fix))
        arguments = pair.prototype.argument_registers if pair.prototype else pair.scratch.arguments

        def are_used(start: Instruction, registers: Registers) -> bool:
            uses = flow.uses_from(start.isa, start.address, registers & pair.scratch.all)
            kept = registers & ISAS[start.isa].preserved_registers
            is_handed_on = uses.passed & arguments or uses.returned & pair.scratch.first_results
            return bool(kept or uses.read or uses.pushed or is_handed_on)

        is_stored = any(map(variable.overlaps, function.all(are_stores=True)))
        return is_stored and HeldValue(function, variable, lambda _call, _is_store: False).is_only_updated(are_used)

    def _reach(self, fix: ObjectFile, pointer: int, name: str | None) -> None:
        """Take note of any function at an address of a fix, or of the one that it imports by a name."""
        if name and (defined := self._fixes.function(name)):
            fix, pointer = defined.elf, defined.symbol.value
        elif name:
            elf, place = self._pair.elf, self._place_of(name.removeprefix(REAL_PREFIX))
            symbols = [] if isinstance(place, int) else elf.symbols.named(place)
            for each in [place] if isinstance(place, int) else [it.value for it in symbols if it.type == STT_FUNC]:
                if elf.is_code(address := elf.code_address(each)):
                    self._reach_target(CodeEntry(elf.isa_at(address), address))
            return
        symbol = fix.symbols.function_at(fix.code_address(pointer))
        if symbol and (reached := (fix, CodeEntry(fix.isa_at(symbol.start), symbol.start))) not in self._in_fixes:
            self._in_fixes.append(reached)

    def _reach_target(self, entry: CodeEntry) -> None:
        if entry not in self._in_target and len(self._in_target) < _MOST_FUNCTIONS:
            self._in_target.append(entry)

    def _place_of(self, name: str) -> str | int:
        """Return the target's symbol, or the address, that a name of the fixes stands for."""
        place = self._defines.get(name, name)
        return place if isinstance(place, int) else place.rpartition(":")[2]

    def _in_variable(self, name: str, part: MemorySpan) -> list[MemorySpan]:
        """Return where the target has a part of a variable that the fixes name. Of several statics, it may be any."""
        own = (symbol for fix in self._fixes.objects for symbol in fix.symbols.named(name))
        if any(symbol.is_defined and not symbol.is_local for symbol in own):
            return []
        if isinstance(place := self._place_of(name), int):
            return [part._replace(start=place + part.start)]
        symbols = self._pair.elf.symbols
        named = [*symbols.named(place), *symbols.starting_with(f"{place}.lto_priv.".encode(errors="replace"))]
        return [
            MemorySpan(Base.FILE, symbol.value, symbol.size)
            if part.size == UNKNOWN_EXTENT or symbol.size > _IMPORT_SPACING
            else part._replace(start=symbol.value + part.start)
            for symbol in named
            if symbol.type == STT_OBJECT and symbol.is_defined
        ]

    def _is_writable(self, address: int) -> bool:
        analysis = self._pair.analysis
        is_loaded = analysis.elf.segment_at(address) is not None
        return is_loaded and not analysis.is_read_only(address) and not analysis.in_got(address)


def _own_uses(function: FunctionAccesses) -> list[MemoryUse]:
    return [MemoryUse(location, is_store) for is_store in (False, True) for location in function.all(is_store)]


def _import_around(fix: ObjectFile, address: int) -> str | None:
    """Return the undefined symbol of a fix to which an address belongs."""
    return None if fix.segment_at(address) else fix.import_at(address - address % _IMPORT_SPACING)
