"""Finds the exit points of a function: its returns and its tail jumps."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.analysis.calls import retpoline_register
from markpatch.analysis.indirect_jumps import LOOK_BACK, IndirectJumps
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.neutral import SP, Instruction, Trait, Transfer
from markpatch.elf.stack_depth import StackDepths

_THUNKS = "__markpatch1_thunk"  # a marker's call path jumps to one of these, which jumps back


class UnknownExitsError(Exception):
    """The exit points of a function cannot be determined. The message says why."""


class Body(NamedTuple):
    """A function's instructions, including its cold parts that have no symbol, and the exits among them."""

    instructions: list[Instruction]
    exits: list[Instruction]  # An indirect jump among these may also stay in the function; see indirect_jumps.py.
    ranges: tuple[tuple[int, int], ...]  # the (start, end) of each part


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
        exits = list(self._exits_among(code))
        if way_on := self._way_into_next_function(code, has_exits=bool(exits)):
            exits.append(way_on)
        return Body(code, exits, self._function.ranges)

    def _way_into_next_function(self, code: list[Instruction], has_exits: bool) -> Instruction | None:
        """Return the last instruction as a tail jump, if it runs on into the next function, as assembly may.

        A compiler's function can seem to do so too, but only where it ends with code that is never reached.
        """
        last, elf = code[-1] if code else None, self._analysis.elf
        if last is None or not last.falls_through or last.transfer is Transfer.CALL or last.traits & Trait.SYSTEM_CALL:
            return None
        if (has_exits and elf.symbols.function_at(self._function.entry)) or self._function.name is None:
            return None
        following = self._program.function_containing(last.end) if elf.is_code(last.end) else None
        if following is None or following.entry != last.end or self._has_frame(last):
            return None
        real = next((other for other in reversed(code) if not other.traits & Trait.PADDING), last)
        if not real.falls_through or real.transfer is Transfer.CALL or real.traits & Trait.SYSTEM_CALL:
            return None
        if last.transfer is not Transfer.NEXT or SP in dict(last.sets):
            raise UnknownExitsError(f"it runs on into the next function, at {last.end:#x}")
        return dataclasses.replace(last, transfer=Transfer.JUMP, target=last.end, condition=None)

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

    def _exits_among(self, code: list[Instruction]) -> Iterator[Instruction]:
        """Yield the returns, and the jumps that may leave the function."""
        indirect_jumps = IndirectJumps(self._analysis, self._function, self._has_frame)
        for index, branch in enumerate(code):
            if branch.transfer is Transfer.RETURN:
                yield branch
            elif branch.transfer is Transfer.JUMP:
                if self._jumps_out(branch):
                    register = retpoline_register(self._program, branch)
                    if register is None or branch.condition is not None:
                        yield branch
                        continue
                    branch = dataclasses.replace(branch, target=register)
                if not isinstance(branch.target, int) and (
                    exit := indirect_jumps.as_exit(branch, code[max(index - LOOK_BACK, 0) : index])
                ):
                    yield exit
