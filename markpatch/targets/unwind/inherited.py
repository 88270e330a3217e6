"""Writes unwind entries for trampolines whose usual rules would need the load address.

The usual rules say that the function has called the trampoline, and so hold an address in the function. Where no DWARF
expression can read the program counter, only a debugger can work that address out. A program's own unwinder gets these
entries instead: each repeats the function's own rules and handlers, as they are at the displaced instruction.
"""

import contextlib
import itertools
import struct
from collections.abc import Sequence

from markpatch.arch.cfi import FrameRules, StandIn, advance, uleb
from markpatch.elf.exception_tables import read_call_sites
from markpatch.elf.file import ElfFile
from markpatch.elf.frame_rules import DEF_CFA_OFFSET, FrameInterpreter, frame_instructions
from markpatch.elf.unwind import DamagedFramesError, Frame, FrameDescription, FrameSearch, UnwindEntry, describe_frame
from markpatch.targets.unwind.frames import FrameSection, with_rules

_UNDEFINED, _ARGUMENTS_SIZE = b"\x07", b"\x2e"


def inherited_entry(
    description: FrameDescription, stack: int, code: range, stand_ins: Sequence[StandIn]
) -> UnwindEntry:
    """Return a function's FDE, changed to cover the added code that stands for one of its instructions.

    Its relative fields, the code's address and then any handlers', are still to be filled in. `stack` is the stack
    pointer's column. Raises DamagedFramesError.
    """
    if description.entry.other_encodings or description.common.other_encodings:
        raise DamagedFramesError
    entry = with_rules(description, _inherited_rules(description, stack, stand_ins))
    data, (offset, layout) = bytearray(entry.data), entry.relative[0]
    struct.pack_into(layout, data, offset + struct.calcsize(layout), len(code))
    return entry._replace(data=bytes(data))


def _inherited_rules(description: FrameDescription, stack: int, stand_ins: Sequence[StandIn]) -> bytes:
    """Return a function's rules as they are at one instruction, followed by rows for what the added code pushes."""
    assert description.entry.frame
    interpreter, rules = FrameInterpreter(description.data_unit), b""
    for instruction in frame_instructions(description.initial_rules, 0, description.code_unit):
        interpreter.run(instruction)
    own_rules = description.entry.data[description.head_size :]
    for instruction in frame_instructions(own_rules, description.entry.frame.start, description.code_unit):
        if instruction.address <= stand_ins[0].original:
            interpreter.run(instruction)
            rules += instruction.data
    base, offset, _ = interpreter.state
    position = stand_ins[0].address
    for stand_in in stand_ins:
        rules += advance((stand_in.address - position) // description.code_unit)
        position = stand_in.address
        if stand_in.pushed >= 0:  # an unwinder pops this much before it goes to a landing pad
            rules += _ARGUMENTS_SIZE + uleb(stand_in.pushed)
        if base == stack and offset + stand_in.pushed >= 0:
            rules += bytes([DEF_CFA_OFFSET]) + uleb(offset + stand_in.pushed)
        elif base in (stack, None) and stand_in.pushed:  # the frame cannot be found from here on, so the walk ends
            rules += _UNDEFINED + uleb(description.return_column)
    return rules


def runs_of(frame: FrameRules) -> list[tuple[range, list[StandIn]]]:
    """Split added code into the ranges that each stand for one original instruction."""
    runs = [list(run) for _, run in itertools.groupby(frame.stand_ins, key=lambda stand_in: stand_in.original)]
    ends = [run[0].address for run in runs[1:]] + [frame.end]
    return [(range(run[0].address, end), run) for run, end in zip(runs, ends, strict=True)]


class InheritedFrames:
    """The inherited entries for a linked file. They lie outside its .eh_frame, so that debuggers do not use them."""

    def __init__(self, elf: ElfFile, address: int, frames: Sequence[FrameRules]) -> None:
        self._elf, self._address = elf, address
        self.contents = bytearray()
        self.rows: list[tuple[int, int]] = []  # for the search table
        search = FrameSearch(elf) if frames else None
        for code, stand_ins in itertools.chain.from_iterable(map(runs_of, frames)):
            if search and (function := search.at(stand_ins[0].original)):
                with contextlib.suppress(DamagedFramesError):  # the function itself cannot be unwound either
                    self._add(code, stand_ins, function)
        self.starts = {start for start, _ in self.rows}

    def _add(self, code: range, stand_ins: Sequence[StandIn], function: Frame) -> None:
        """Append the call-site table, the CIE and the FDE for one range of added code."""
        elf = self._elf
        description = describe_frame(elf, function)
        entry = inherited_entry(description, elf.architecture.columns.stack, code, stand_ins)
        handlers = self._address + len(self.contents)
        if function.handlers is not None:
            self.contents += read_call_sites(elf, function).for_copy_of(
                stand_ins[0].original, handlers, elf.pointer_size
            )
        self.contents += bytes(-(self._address + len(self.contents)) % 8)
        data = bytearray(entry.data)
        for (offset, layout), target in zip(entry.relative, (code.start, handlers), strict=False):
            struct.pack_into(layout, data, offset, target - entry.address - offset)
        section = FrameSection(self._address + len(self.contents))
        placed = section.add([description.common, entry._replace(data=bytes(data))])
        self.contents += section.contents()
        self.rows.append((code.start, placed[entry.address]))
