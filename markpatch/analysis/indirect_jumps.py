"""Tells the indirect jumps that stay in their function from those that may be tail calls.

A switch stays, which its table shows. So does any jump that is made with a frame on the stack. But a computed goto in
a function without a frame can be the very same instruction as a call through a pointer. Such a jump may leave, and its
probe compares the target with the function's bounds at each hit.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from markpatch.analysis.jump_tables import table_targets
from markpatch.analysis.module_scan import scanned_index
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import LOST, JumpTable, Kind, PossibleValue, contents, numbers
from markpatch.arch import ISAS
from markpatch.arch.code import DECODERS
from markpatch.arch.neutral import SP, Expr, Instruction, Load, Op, Transfer, add, bytes_pushed, mix, without_extension
from markpatch.classes import replace

if TYPE_CHECKING:
    from markpatch.analysis.graph import Graph

LOOK_BACK = 10  # This many instructions before a jump are searched for how its target is computed.
_SMALL_FUNCTION = 256  # In a function of this many bytes, the data-flow analysis is quick enough for any register.


class IndirectJumps:
    """Judges the indirect jumps of one function. The slow data-flow analysis runs only if nothing else can tell."""

    def __init__(self, analysis: ProgramAnalysis, function: Function, has_frame: Callable[[Instruction], bool]) -> None:
        """`has_frame` says whether the unwind tables show a frame on the stack at an instruction."""
        self._analysis, self._elf, self._function, self._has_frame = analysis, analysis.elf, function, has_frame

    def as_exit(self, jump: Instruction, preceding: Sequence[Instruction]) -> Instruction | None:
        """Return None if a jump never leaves the function. Otherwise return it, as a direct jump if it has one target.

        `preceding` are the instructions just before it, in the order of their addresses.
        """
        assert jump.target is not None
        run = _straight_run(preceding, jump.address)
        target = jump.target
        for instruction in run:
            if _has_fixed_table(target):  # What is left to learn is only the index, and lifting is slow.
                break
            target = _before(target, instruction)
        if self._is_switch(target):
            return None
        # Older compilers leave the epilogue out of the unwind tables, which then still show the frame.
        if not any(map(_pops, run)) and self._has_frame(jump):
            return None
        # A marker's jump through a slot looks like any call through a pointer.
        if self._is_pointer(target) and not self._analysis.slot_targets:
            return jump
        return self._as_exit_by_data_flow(jump)

    def _is_pointer(self, target: Expr) -> bool:
        """Return whether a jump's target is a variable, of which the data-flow analysis would learn nothing more."""
        if isinstance(target, str):  # The large code model may have loaded a function's address long before.
            return sum(end - start for start, end in self._function.ranges) > _SMALL_FUNCTION
        if not isinstance(target, Load):
            return False
        if not _is_indexed(target.address) or not any(map(self._may_have_case_in, self._labels())):
            return True
        first = self._elf.code_address(self._first_entry(target) or 0)  # It may be a table of functions.
        other = self._elf.symbols.function_at(first) if first and first not in self._function else None
        return other is not None and other.start == first

    def _labels(self) -> list[range]:
        """Return the function's addresses other than its entry."""
        entry = self._function.entry
        return [range(start + (start == entry), end) for start, end in self._function.ranges]

    def _may_have_case_in(self, span: range) -> bool:
        """Return False if the scan of the whole file shows that no table can lead into a range."""
        isa = self._function.isa
        if not DECODERS[isa].scans_find_tables or ISAS[isa].got_register:
            return True
        return bool(scanned_index(self._analysis).guesses(isa, span))

    def _is_switch(self, target: Expr) -> bool:
        """Return whether a jump's target comes from a table of the function's own labels."""
        terms = terms_of(target)
        entry = next((load for load in map(_unscaled, terms) if isinstance(load, Load)), None)
        if entry is None or not _is_indexed(entry.address):
            return False
        first = self._first_entry(entry)
        if len(terms) == 1:
            return first is not None and self._is_label(self._elf.code_address(first))
        # Compilers make tables of offsets only for labels, but one that is written by hand may lead to functions.
        origins = [term for term in terms if isinstance(term, int)]
        if first is None or not origins or entry not in map(without_extension, terms):
            return True
        address = self._elf.code_address((sum(origins) + first) % (1 << 8 * self._elf.pointer_size))
        other = self._elf.symbols.function_at(address)
        return address in self._function or other is None or other.start != address

    def _first_entry(self, entry: Load) -> int | None:
        """Return the first value in the table that a load reads, if the table's address is a constant."""
        terms = terms_of(entry.address)
        table = sum(term for term in terms if isinstance(term, int))
        if sum(not isinstance(term, int) for term in terms) != 1 or not self._elf.holds(table, entry.size):
            return None
        if entry.size != self._elf.pointer_size:
            return int.from_bytes(self._elf.read(table, entry.size), "little", signed=True)
        pointer = self._elf.pointer(table)
        return pointer if isinstance(pointer, int) else None

    def _is_label(self, address: int) -> bool:
        """Return whether an address is within the function. A jump to its entry is a call."""
        return address in self._function and address != self._function.entry

    @functools.cached_property
    def _graph(self) -> "Graph":
        from markpatch.analysis.dataflow import analyse

        return analyse(self._analysis, self._function)

    def _as_exit_by_data_flow(self, jump: Instruction) -> Instruction | None:
        """Do as `as_exit` for a jump whose table or constant is loaded further away."""
        graph = self._graph
        if graph.why_incomplete:
            return jump
        # The graph's edges are no proof, as it errs toward too many of them.
        nodes = graph.nodes_at.get(jump.address, [])
        values = frozenset(value for node in nodes for value in graph.effects[node].target)
        if contents(values) or LOST in values or (values and all(map(self._leads_to_label, values))):
            return None
        # The large code model computes the address of every function that it calls.
        if len(values) == 1 and jump.condition is None and (addresses := numbers(values)):
            return replace(jump, target=self._elf.code_address(addresses[0]))
        return jump

    def _leads_to_label(self, candidate: PossibleValue) -> bool:
        """Return whether a value is a label, an offset from one, or an entry of a table that begins with one."""
        value = candidate.value
        if isinstance(value, JumpTable):
            return any(map(self._is_label, table_targets(self._analysis.program, self._function, value, 1)))
        is_address = candidate.kind in (Kind.NUMBER, Kind.INDEXED)
        return is_address and isinstance(value, int) and self._is_label(self._elf.code_address(value))

    def has_case_in(self, span: range) -> bool:
        """Return whether a table of the function's own labels also leads into a range of code outside it."""
        if not self._may_have_case_in(span):
            return False
        for table in self._graph.tables:
            targets = table_targets(self._analysis.program, self._function, table, None)
            cases = list(itertools.takewhile(lambda target: target in span or self._is_label(target), targets))
            if any(case in span for case in cases) and any(map(self._is_label, cases)):
                return True
        return False


def terms_of(value: Expr) -> list[Expr]:
    """Return the terms of a sum, or a list of just the value if it is not a sum."""
    if isinstance(value, Op) and value.name == "add":
        return [term for argument in value.arguments for term in terms_of(argument)]
    return [value]


def _straight_run(preceding: Sequence[Instruction], address: int) -> list[Instruction]:
    """Return the instructions that can run straight into an address without a call, the last one first."""
    run = []
    for instruction in reversed(preceding[-LOOK_BACK:]):
        if instruction.end != address or not instruction.falls_through or instruction.transfer is Transfer.CALL:
            break
        run.append(instruction)
        address = instruction.address
    return run


def _before(value: Expr, instruction: Instruction) -> Expr:
    """Express a value in terms of the registers as they were before an instruction."""
    if isinstance(value, str):
        for register, written in instruction.sets:
            if register == value:
                return written if instruction.condition is None else mix()
    elif isinstance(value, Load):
        return Load(_before(value.address, instruction), value.size, value.signed)
    elif isinstance(value, Op) and value.name != "mix":
        arguments = tuple(_before(argument, instruction) for argument in value.arguments)
        return add(*arguments) if value.name == "add" else Op(value.name, arguments)
    return value


def _has_fixed_table(target: Expr) -> bool:
    """Return whether a target's only variable is the index of a table whose address is a constant."""
    variables = [term for term in terms_of(target) if not isinstance(term, int)]
    entry = _unscaled(variables[0]) if len(variables) == 1 else None
    if not isinstance(entry, Load):
        return False
    terms = terms_of(entry.address)
    indexes = [term for term in terms if not isinstance(term, int)]
    return len(indexes) == 1 < len(terms) and isinstance(indexes[0], Op) and indexes[0].name == "shl"


def _unscaled(value: Expr) -> Expr:
    """Return the value that is widened or shifted to the left, or any other value as it is."""
    while isinstance(value, Op) and value.name in ("extend", "shl"):
        value = value.arguments[0]
    return value


def _is_indexed(address: Expr) -> bool:
    """Return whether an address is that of an array's element, with an index that is not a constant."""
    variables = [term for term in terms_of(address) if not isinstance(term, int)]
    return len(variables) > 1 or any(isinstance(term, Op) for term in variables)


def _pops(instruction: Instruction) -> bool:
    """Return whether an instruction may raise the stack pointer."""
    return SP in dict(instruction.sets) and bytes_pushed(instruction) <= 0
