"""Finds the extent of a function whose symbol has no size, as assembly without a `.size` directive leaves it.

An unwind entry gives the extent if there is one. Otherwise the function is the code that can be reached from its start,
short of the next symbol. What lies between may be data, so it is left out.
"""

import bisect
import functools
from typing import TYPE_CHECKING

from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.symbols import STT_NOTYPE, Symbol
from markpatch.model import IsaName

if TYPE_CHECKING:
    from markpatch.analysis.program import Program

Ranges = tuple[tuple[int, int], ...]  # the (start, end) of each part, in order


class UnsizedFunctions:
    """The functions of one file whose symbols have no size."""

    def __init__(self, program: "Program") -> None:
        self._program, self._elf = program, program.elf
        self._ranges = functools.cache(self._find_ranges)

    def containing(self, address: int) -> tuple[Symbol, Ranges] | None:
        """Return the symbol and the parts of the function at an address that no sized function holds."""
        position = bisect.bisect(self._starts, address) - 1
        if position < 0:
            return None
        start, sized = self._starts[position], self._elf.symbols.last_function_start(address)
        if sized is not None and sized > start:
            return None
        ranges = self._ranges(start)
        return (self._symbols[start], ranges) if any(begin <= address < end for begin, end in ranges) else None

    @functools.cached_property
    def _symbols(self) -> dict[int, Symbol]:
        """The symbols by address. Of several aliases, a function's is preferred to one without a type."""
        symbols = sorted(self._elf.symbols.without_size(), key=lambda symbol: symbol.type != STT_NOTYPE)
        return {self._elf.code_address(symbol.value): symbol for symbol in symbols}

    @functools.cached_property
    def _starts(self) -> list[int]:
        return sorted(self._symbols)

    @functools.cached_property
    def _boundaries(self) -> list[int]:
        """The addresses at which some other function or some data may begin, in order."""
        return sorted(self._elf.symbols.boundaries())

    def _find_ranges(self, start: int) -> Ranges:
        """Return the parts of the function that starts at an address, or none if that is not known to be code."""
        elf, program = self._elf, self._program
        isa = elf.isa_at(start)
        if not elf.is_code(start) or elf.symbols.function_at(start) or not program.can_sweep(isa):
            return ()
        limit = next(end for begin, end in elf.code_ranges if begin <= start < end)
        # The function's own value may have a mode bit.
        position = bisect.bisect(self._boundaries, start | elf.architecture.mode_mask)
        if position < len(self._boundaries):
            limit = min(limit, elf.code_address(self._boundaries[position]))
        # An unwind index merges the entries of neighbours, so it gives no extents.
        frame = None if elf.architecture.unwind_index else program.frame_at(start)
        if frame:  # A label within an unwind entry that has no name is part of a stripped function.
            return ((start, min(frame.end, limit)),) if frame.start in self._symbols else ()
        reached = self._reached(isa, range(start, limit))
        if any(jump.transfer is Transfer.JUMP and not isinstance(jump.target, int) for jump in reached):
            reached = self._all_if_code(isa, range(start, limit)) or reached
        return self._joined(reached)

    def _is_other_function(self, address: int) -> bool:
        """Return whether an address has an unwind entry, and so belongs to a function that has lost its symbol."""
        return not self._elf.architecture.unwind_index and self._program.frame_at(address) is not None

    def _reached(self, isa: IsaName, span: range) -> list[Instruction]:
        """Return the instructions in a span that direct branches reach from its start, or none if any is invalid."""
        reached: dict[int, Instruction] = {}
        waiting = [span.start]
        while waiting:
            address = waiting.pop()
            if address in reached or address not in span or self._program.is_data(address):
                continue
            if self._is_other_function(address):
                continue
            instruction = self._program.instruction(isa, address)
            if instruction is None or instruction.end > span.stop:
                return []
            reached[address] = instruction
            waiting += self._program.flag_ways.get(address, ())
            if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
                waiting.append(instruction.target)
            if instruction.falls_through:
                waiting.append(instruction.end)
        return [reached[address] for address in sorted(reached)]

    def _all_if_code(self, isa: IsaName, span: range) -> list[Instruction]:
        """Return all of a span's instructions, such as the cases of a switch, or none if any may be data."""
        code: list[Instruction] = []
        for address, instruction in self._program.sweep(isa, span.start, span.stop).items():
            if self._is_other_function(address):
                break
            if instruction is None or instruction.end > span.stop:
                return []
            code.append(instruction)
        while code and code[-1].traits & Trait.PADDING:
            code.pop()
        return [] if code and code[-1].falls_through else code

    def _joined(self, code: list[Instruction]) -> Ranges:
        """Return the ranges that some instructions fill, with any padding between them. They must not overlap."""
        ranges: list[tuple[int, int]] = []
        for instruction in code:
            if ranges and instruction.address < ranges[-1][1]:
                return ()
            if ranges and self._is_filler(instruction.isa, ranges[-1][1], instruction.address):
                ranges[-1] = ranges[-1][0], instruction.end
            else:
                ranges.append((instruction.address, instruction.end))
        return tuple(ranges)

    def _is_filler(self, isa: IsaName, start: int, end: int) -> bool:
        """Return whether a range has only padding, and data that mapping symbols mark."""
        code = self._program.sweep(isa, start, end).values()
        return all(found and found.traits & Trait.PADDING and found.end <= end for found in code)
