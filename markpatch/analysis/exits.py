"""Finds the exit points of a function: its returns and its tail jumps."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.analysis.dataflow import analyse
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction, Op, Transfer
from markpatch.elf.stack_depth import StackDepths

_THUNKS = "__markpatch1_thunk"  # a marker's call path jumps to one of these, which jumps back


class UnknownExitsError(Exception):
    """The exit points of a function cannot be determined. The message says why."""


class Body(NamedTuple):
    """A function's instructions, including its cold parts that have no symbol, and the exits among them."""

    instructions: list[Instruction]
    exits: list[Instruction]


def body_of(analysis: ProgramAnalysis, function: Function) -> Body:
    """Decode a function and find its exit points. Raises UnknownExitsError."""
    return _ExitFinder(analysis, function).find()


class _ExitFinder:
    """Finds the parts and the exit points of one function."""

    def __init__(self, analysis: ProgramAnalysis, function: Function) -> None:
        self._analysis, self._program, self._function = analysis, analysis.program, function
        self._depths = functools.cache(functools.partial(StackDepths, analysis.elf))
        isa = ISAS[function.isa]
        self._entry_depth = isa.pointer_size if isa.pushes_return_address else 0

    def find(self) -> Body:
        """Decode the function and each cold part that it jumps to, and pick out the exits."""
        code = [instruction for span in self._function.ranges for instruction in self._sweep(span)]
        for instruction in code:  # The list grows as parts are found.
            if part := self._part_entered_by(instruction):
                self._function = self._function._replace(ranges=(*self._function.ranges, part))
                code += self._sweep(part)
        exits = [branch for branch in code if branch.transfer is Transfer.RETURN or self._jumps_out(branch)]
        return Body(code, [*exits, *self._indirect_tail_jumps(code)])

    def _sweep(self, span: tuple[int, int]) -> Iterator[Instruction]:
        for address, instruction in self._program.sweep(self._function.isa, *span).items():
            if instruction is None:
                raise UnknownExitsError(f"the instruction at {address:#x} cannot be decoded")
            yield instruction

    def _jumps_out(self, jump: Instruction) -> bool:
        """Return whether an instruction is a direct jump that leaves the function."""
        if jump.transfer is not Transfer.JUMP or not isinstance(jump.target, int) or jump.target in self._function:
            return False
        symbol = self._analysis.elf.symbols.function_at(jump.target)
        if self._program.is_added(jump.target):
            raise UnknownExitsError("markpatch has added code to it in its file")
        is_label = jump.target == jump.end  # what the compiler knows to be unreachable may lie past the end
        return not (symbol and (symbol.name or "").startswith(_THUNKS)) and not (is_label and self._has_frame(jump))

    def _has_frame(self, instruction: Instruction) -> bool:
        """Return whether the function is known to have a frame on the stack at an instruction."""
        frame = self._program.frame_at(instruction.address)
        return bool(frame) and self._depths(frame).at(instruction.address) not in (None, self._entry_depth)

    def _part_entered_by(self, jump: Instruction) -> tuple[int, int] | None:
        """Return the range of the cold part without a symbol that a jump enters, if it enters one.

        Unlike a tail-called function, such a part is entered with a frame on the stack, or jumps back, or is never
        left.
        """
        if not self._jumps_out(jump):
            return None
        assert isinstance(jump.target, int)
        frame, is_named = self._program.frame_at(jump.target), self._analysis.elf.symbols.function_at(jump.target)
        if frame is None or is_named or frame.start in self._function or self._analysis.elf.architecture.unwind_index:
            return None
        if self._has_frame(jump):
            return frame.start, frame.end
        if jump.condition is None:
            return None
        code = list(filter(None, self._program.sweep(self._function.isa, frame.start, frame.end).values()))
        targets = [branch.target for branch in code if branch.transfer in (Transfer.JUMP, Transfer.RETURN)]
        jumps_back = any(target in self._function and target != self._function.entry for target in targets)
        is_never_left = all(isinstance(target, int) and frame.start <= target < frame.end for target in targets)
        return (frame.start, frame.end) if jumps_back or is_never_left else None

    def _indirect_tail_jumps(self, code: list[Instruction]) -> list[Instruction]:
        """Return the indirect jumps that leave the function.

        The data-flow analysis is slow, so it runs only if a jump could be either a tail call or a switch.
        """
        doubtful = []
        for before, jump in zip([None, *code], code, strict=False):
            is_indirect = jump.transfer is Transfer.JUMP and not isinstance(jump.target, int)
            if is_indirect and not _adds_to_target(before, jump) and not self._has_frame(jump):
                doubtful.append(jump)
        if not doubtful:
            return []
        graph = analyse(self._analysis, self._function)
        if graph.why_incomplete:
            raise UnknownExitsError(f"it has an indirect jump at {doubtful[0].address:#x}, and {graph.why_incomplete}")

        def stays(jump: Instruction) -> bool:
            nodes = [node for node in graph.nodes_at.get(jump.address, []) if node not in graph.unresolved]
            targets = (successor.address for node in nodes for successor in graph.successors[node])
            return any(
                target in self._function and (target != jump.end or jump.condition is None) for target in targets
            )

        return [jump for jump in doubtful if not stays(jump)]


def _adds_to_target(before: Instruction | None, jump: Instruction) -> bool:
    """Return whether a jump's target is a sum of two variables, as in a switch. No function's address is."""
    value = dict(before.sets).get(jump.target) if before and isinstance(jump.target, str) else None
    if not isinstance(value, Op) or value.name != "add":
        return False
    return not any(isinstance(argument, int) for argument in value.arguments)
