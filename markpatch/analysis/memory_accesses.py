"""Finds which memory each instruction of a function loads and stores: fixed addresses, its frame, or its arguments'."""

import bisect
import enum
import functools
from collections.abc import Callable, Iterator

from markpatch.analysis.clobbers import Clobbers
from markpatch.analysis.dataflow import analyse
from markpatch.analysis.evaluation import Effects, Evaluator
from markpatch.analysis.graph import Graph, Node
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import Kind, PossibleValue, Value, Values, constant
from markpatch.arch import ISAS
from markpatch.arch.neutral import SP, Expr, Instruction, Load, Op, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.symbols import STT_OBJECT, Symbol
from markpatch.model import Import

# The data-flow analysis follows offsets from the stack pointer. So each argument is given one, this far from the next.
_ARGUMENT_SPACING = 1 << 40
_MOST_STACK_ARGUMENTS = 8
_ERRNO_NUMBER = 100  # The address of errno is followed like that of one more argument.
UNKNOWN_EXTENT = 255  # the size that is given to an array whose end is not known; no single access has it


class Base(enum.Enum):
    """What an address counts from, other than an argument."""

    FILE = enum.auto()
    FRAME = enum.auto()  # the stack pointer at the function's entry
    ERRNO = enum.auto()


class MemorySpan(NamedTuple):
    """Some bytes of memory."""

    base: Base | int  # A number is the place of an argument among those that are passed as words.
    start: int
    size: int

    def overlaps(self, other: "MemorySpan") -> bool:
        """Return whether the two have a byte in common."""
        return self.base == other.base and -other.size < other.start - self.start < self.size


class Accesses(NamedTuple):
    """The memory that one instruction uses. An element with a varying index stands for all of its array."""

    loads: list[MemorySpan]
    stores: list[MemorySpan]
    has_unknown_store: bool  # whose address or extent is not known
    formed: list[MemorySpan]  # the addresses that it puts in registers
    arguments: list[list[MemorySpan]]  # for a call or a jump: what each argument, by its place, may point to


class FunctionAccesses(NamedTuple):
    """One function's control-flow graph, with the accesses of each instruction by its address."""

    graph: Graph
    at: dict[int, Accesses]

    def all(self, are_stores: bool) -> set[MemorySpan]:
        """Return all that the function's own instructions load, or store."""
        return {location for each in self.at.values() for location in (each.stores if are_stores else each.loads)}

    def reached_without(self, stops: Callable[[Node], bool]) -> set[Node]:
        """Return the instructions that can run before any of some others has."""
        entries = [node for node in self.graph.entries if node in self.graph.instructions and not stops(node)]
        return {node for entry in entries for node in (entry, *self.graph.reach(entry, stops)) if not stops(node)}


class FileAccesses:
    """The accesses of one file's functions, each of which is analysed once."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self.analysis = analysis
        self._functions: dict[Function, FunctionAccesses] = {}

    def of(self, function: Function) -> FunctionAccesses:
        """Return the accesses of a function."""
        if function not in self._functions:
            recorder = _AccessRecorder(self, function)
            graph = analyse(self.analysis, function, evaluator=recorder)
            self._functions[function] = FunctionAccesses(graph, recorder.accesses)
        return self._functions[function]

    def variable_at(self, address: int) -> Symbol | None:
        """Return the symbol of the variable that holds an address."""
        position = bisect.bisect(self._variables, address, key=lambda symbol: symbol.value) - 1
        nearest = self._variables[position] if position >= 0 else None
        return nearest if nearest and address < nearest.value + nearest.size else None

    def possible_users(self, span: MemorySpan) -> set[Function | None]:
        """Return at least the functions of a linked file that form a variable's address, by a quick scan."""
        analysis, variable = self.analysis, self.variable_at(span.start)
        elf, program = analysis.elf, analysis.program
        pointers = {span.start, span.start + span.size - 1, variable.value if variable else span.start}
        addresses = set(pointers)
        if got := elf.section_named(".got"):
            wanted = {*pointers, Import(variable.name)} if variable else pointers
            slots = range(got.address, got.address + got.size - elf.pointer_size + 1, elf.pointer_size)
            addresses.update(slot for slot in slots if elf.pointer(slot) in wanted)
        origins = [] if elf.is_position_independent else [0]
        origins += [analysis.got] if analysis.got and elf.architecture.has_got_offsets else []
        sets = [isa.name for isa in elf.architecture.instruction_sets]
        places = (
            at
            for block in program.blocks
            for isa in sets
            for at in program.index.mentions(isa, block, addresses, origins)
        )
        return set(map(program.function_containing, places))

    @functools.cached_property
    def _variables(self) -> list[Symbol]:
        sized = (symbol for symbol in self.analysis.elf.symbols.of_type(STT_OBJECT) if symbol.size)
        return sorted(sized, key=lambda symbol: symbol.value)


def parts_of(*expressions: Expr | None) -> Iterator[Expr]:
    """Yield some expressions, and all that they are made of."""
    for expression in expressions:
        if expression is not None:
            yield expression
        if isinstance(expression, Op):
            yield from parts_of(*expression.arguments)
        elif isinstance(expression, Load):
            yield from parts_of(expression.address)


class _AccessRecorder(Evaluator):
    """Takes note of each instruction's accesses. Its last evaluation is the one that holds for every path."""

    def __init__(self, file: FileAccesses, function: Function) -> None:
        super().__init__(file.analysis)
        self._file, self._entry, self._isa = file, function.entry, ISAS[function.isa]
        self._clobbers = Clobbers(file.analysis)
        self._after_errno_calls: set[int] = set()  # where the result of a call is the address of errno
        self.accesses: dict[int, Accesses] = {}

    def step(self, instruction: Instruction, state: Values) -> Effects:
        if instruction.address == self._entry:
            for number, place in enumerate(self._argument_places(self._isa.pointer_size), 1):
                state.setdefault(place, frozenset([PossibleValue(Kind.STACK, number * _ARGUMENT_SPACING)]))
        if instruction.address in self._after_errno_calls:
            state[self._isa.result_register] = frozenset([PossibleValue(Kind.STACK, _ERRNO_NUMBER * _ARGUMENT_SPACING)])
        values = [value for _, value in instruction.sets] + [store.value for store in instruction.stores]
        parts = (part for part in parts_of(instruction.condition, *values) if isinstance(part, Load))
        loads = [each for load in parts for each in self._locate(self.value_of(load.address, state), load.size)]
        stores = [self._locate(self.value_of(store.address, state), store.size) for store in instruction.stores]
        arguments = self._arguments(instruction, state)
        effects = super().step(instruction, state)
        if instruction.transfer is Transfer.CALL and self._clobbers.import_of(instruction) == "__errno_location":
            self._after_errno_calls.add(instruction.end)
        for register in state.keys() & dict(instruction.sets):
            state[register] = self._with_own_addresses(state[register])
        formed = [each for register, _ in instruction.sets for each in self._locate(state.get(register), 1)]
        # A string instruction leaves its pointer at an unknown distance from where it began.
        is_repeated = any(
            store.address == register and register not in state
            for store in instruction.stores
            for register, _ in instruction.sets
        )
        stored = [location for each in stores for location in each]
        self.accesses[instruction.address] = Accesses(loads, stored, is_repeated or not all(stores), formed, arguments)
        return effects

    def _with_own_addresses(self, value: Value) -> Value:
        """Put the file's own address in place of a name from the GOT, so that an offset can be added."""
        name = next(iter(value)).value if len(value) == 1 else None
        symbols = self._file.analysis.elf.symbols.named(name) if isinstance(name, str) else []
        return next((constant(symbol.value) for symbol in symbols if symbol.value), value)

    def _arguments(self, branch: Instruction, state: Values) -> list[list[MemorySpan]]:
        if branch.transfer not in (Transfer.CALL, Transfer.JUMP):
            return []
        top = next((each.start for each in self._locate(state.get(SP), 1)), None)
        if top is None and self._isa.stack_arguments:
            return []
        first_on_stack = (top or 0) + self._isa.pointer_size * (branch.transfer is Transfer.JUMP)
        return [self._locate(state.get(place), 1) for place in self._argument_places(first_on_stack)]

    def _argument_places(self, first_on_stack: int) -> list[str | int]:
        """Return the registers, or else the offsets on the stack, in which the standard convention has arguments."""
        if self._isa.stack_arguments:
            return [first_on_stack + self._isa.pointer_size * index for index in range(_MOST_STACK_ARGUMENTS)]
        return list(self._isa.argument_registers)

    def _locate(self, address: Value | None, size: int) -> list[MemorySpan]:
        """Return the places at which so many bytes may be, given the possible values of their address."""
        found = []
        for kind, value, _ in address or ():
            if not isinstance(value, int):
                continue
            if kind is Kind.STACK:
                number = round(value / _ARGUMENT_SPACING)
                base: Base | int = {0: Base.FRAME, _ERRNO_NUMBER: Base.ERRNO}.get(number, number - 1)
                found.append(MemorySpan(base, value - number * _ARGUMENT_SPACING, size))
            elif kind is Kind.INDEXED and (array := self._written_variable_at(value)):
                found.append(MemorySpan(Base.FILE, array.value, array.size))
            elif kind is Kind.INDEXED:  # Its array is another file's, or has no symbol.
                found.append(MemorySpan(Base.FILE, value, max(size, UNKNOWN_EXTENT)))
            else:
                found.append(MemorySpan(Base.FILE, value, size))
        return found

    def _written_variable_at(self, address: int) -> Symbol | None:
        return None if self._file.analysis.is_read_only(address) else self._file.variable_at(address)
