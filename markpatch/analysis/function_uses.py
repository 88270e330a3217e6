"""Finds what in a linked file calls a function, or may hold its address."""

from markpatch.analysis.callers import Callers, UnknownCallersError
from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.neutral import Transfer

_MOST_SCANNED = 50  # functions that may form an address; with more, one of them is taken to


class FunctionUses:
    """The uses of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis, self._elf, self._program = analysis, analysis.elf, analysis.program
        self._callers = Callers(analysis, Clobbers(analysis))

    def callers_of(self, function: Function) -> list[Function | None] | None:
        """Return each function that calls or jumps to one, or None if that is not known. One with no bounds is None."""
        try:
            branches = self._callers.branches_to(CodeEntry(function.isa, function.entry))
        except UnknownCallersError:
            return None
        return list(dict.fromkeys(caller for _, caller in branches))

    def is_unused(self, function: Function) -> bool:
        """Return whether nothing else calls a function, exports it or takes its address. In doubt, something does."""
        pointer = function.entry | ISAS[function.isa].mode_bit
        if not self._program.can_sweep(function.isa) or self._is_stored(pointer):
            return False
        callers = self.callers_of(function)
        if callers is None or any(caller != function for caller in callers):
            return False
        return not self._may_be_fallen_into(function) and not self._may_be_formed(pointer)

    def _is_stored(self, pointer: int) -> bool:
        """Return whether the loaded bytes have a pointer: as data, in a relocation, or as an exported symbol."""
        elf, stored = self._elf, pointer.to_bytes(self._elf.pointer_size, "little")
        for load in elf.loads:
            at = load.offset - 1
            while (at := elf.data.find(stored, at + 1, load.offset + load.file_size)) >= 0:
                if at % elf.pointer_size == 0:
                    return True
        return False

    def _may_be_fallen_into(self, function: Function) -> bool:
        before = self._program.function_containing(function.entry - 1)
        if before is None:
            return False
        last = self._program.listing(before.isa, *before.part_at(function.entry - 1)).last
        return last is None or (
            last.end == function.entry and last.falls_through and last.transfer is not Transfer.CALL
        )

    def _may_be_formed(self, pointer: int) -> bool:
        """Return whether some code may compute a pointer."""
        from markpatch.analysis.constant_scan import formed_addresses

        elf, program, got = self._elf, self._program, self._analysis.got
        origins = [] if elf.is_position_independent else [0]
        origins += [got] if got and elf.architecture.has_got_offsets else []
        scanned: set[Function] = set()
        for block in program.blocks:
            for place in program.index.mentions(elf.isa_at(block.start), block, [pointer], origins):
                if (function := program.function_containing(place)) is None:
                    continue  # It is in the PLT, or in start-up code that knows nothing of the program's functions.
                if function not in scanned:
                    scanned.add(function)
                    formed = formed_addresses(self._analysis, function)
                    if formed is None or pointer in formed or len(scanned) > _MOST_SCANNED:
                        return True
        return False
