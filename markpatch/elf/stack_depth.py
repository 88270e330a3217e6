"""Reads from .eh_frame how deep a function's stack is at each instruction."""

import bisect

from markpatch.elf.file import ElfFile
from markpatch.elf.frame_rules import FrameInterpreter, frame_instructions
from markpatch.elf.unwind import DamagedFramesError, Frame, describe_frame


class StackDepths:
    """The stack depths within one unwind entry. An entry that is damaged, or is not DWARF's, gives none."""

    def __init__(self, elf: ElfFile, frame: Frame) -> None:
        try:
            self._depths = _depths_by_start(elf, frame)
        except DamagedFramesError:
            self._depths = {}
        self._starts = sorted(self._depths)

    def at(self, address: int) -> int | None:
        """Return the distance from the stack pointer up to the caller's stack pointer, at an instruction.

        The result is -1 if the frame is found through another register, and None if it is not known.
        """
        position = bisect.bisect(self._starts, address) - 1
        return self._depths[self._starts[position]] if position >= 0 else None


def _depths_by_start(elf: ElfFile, frame: Frame) -> dict[int, int]:
    """Return the depth from each address at which a rule changes. Raises DamagedFramesError."""
    description = describe_frame(elf, frame)
    rules = description.initial_rules + description.entry.data[description.head_size :]
    interpreter, stack = FrameInterpreter(description.data_unit), elf.architecture.columns.stack
    depths = {}
    for instruction in frame_instructions(rules, frame.start, description.code_unit):
        interpreter.run(instruction)
        depths[instruction.address] = interpreter.state.offset if interpreter.state.register == stack else -1
    return depths
