"""Recognizes, in a static program that has no symbols, the functions through which its unwinder finds a table.

A wrong guess does no harm, since the hook that is put there acts only on an address in added code.
"""

import re
from collections.abc import Iterator

from markpatch.analysis.constant_scan import formed_addresses
from markpatch.analysis.program import Function, Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import CALL_SITES
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.elf.file import ElfFile

_SOURCE_FILE_REACH = 16 << 10  # A callback lies at most this far from the function that passes it on.


class UnwinderCode:
    """Searches one file. Each method returns a pointer to a function, or None if the file seems to lack it."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf, self._program = elf, Program(elf)
        self._isa = elf.architecture.instruction_sets[0].name
        self._patterns = CALL_SITES[self._isa].unwinder
        # These look for PT_GNU_EH_FRAME among a module's program headers.
        self._header_readers = self._functions_with(self._patterns.segment_type)

    def find_object(self) -> int | None:
        """Find _dl_find_object. libgcc calls it before it checks the search table, and it reads program headers."""
        for caller in self._functions_with(self._patterns.table_check):
            for callee in self._callees(caller):
                if self._reads_headers(callee, depth=2):
                    return callee.entry
        return None

    def iterate_phdr(self) -> int | None:
        """Find dl_iterate_phdr. Its caller forms the address of a callback that reads program headers.

        musl's has no unwind tables, without which it cannot be patched. The result is then the call of it, if the
        arguments are in the same places there.
        """
        analysis = ProgramAnalysis(self._program)
        for callback in self._header_readers:
            start, end = callback.entry - _SOURCE_FILE_REACH, callback.entry + _SOURCE_FILE_REACH
            neighbours = self._program.functions_between(max(start, 0), end, self._isa)
            for caller in sorted(neighbours, key=lambda function: abs(function.entry - callback.entry)):
                call = self._call_given(analysis, caller, callback)
                if call and isinstance(call.target, int):
                    has_bounds = self._program.function_containing(call.target) is not None
                    return call.target if has_bounds or ISAS[self._isa].stack_arguments else call.address
        return None

    def index_search(self) -> int | None:
        """Find libgcc's binary search of the architecture's unwind index."""
        for isa in self._elf.architecture.instruction_sets:
            for address in self._matches(CALL_SITES[isa.name].unwinder.index_search):
                if address % isa.alignment == 0:
                    return address | isa.mode_bit
        return None

    def _matches(self, pattern: bytes | None) -> Iterator[int]:
        if pattern is None:
            return
        for block in self._program.blocks:
            for match in re.finditer(pattern, block.code, re.DOTALL):
                yield block.start + match.start()

    def _functions_with(self, pattern: bytes | None) -> list[Function]:
        functions = (self._program.function_containing(address) for address in self._matches(pattern))
        return list(dict.fromkeys(filter(None, functions)))

    def _instructions(self, function: Function) -> Iterator[Instruction]:
        for span in function.ranges:
            yield from filter(None, self._program.sweep(function.isa, *span).values())

    def _callees(self, function: Function) -> Iterator[Function]:
        """Yield the functions that one calls or jumps to directly."""
        for instruction in self._instructions(function):
            if isinstance(instruction.target, int) and instruction.target not in function:
                callee = self._program.function_containing(instruction.target)
                if callee and callee.entry == instruction.target:
                    yield callee

    def _call_given(self, analysis: ProgramAnalysis, caller: Function, callback: Function) -> Instruction | None:
        """Return the first call after `caller` has formed a callback's address, if it forms that."""
        if caller == callback or callback.entry not in (formed_addresses(analysis, caller) or ()):
            return None
        if callback in self._callees(caller):  # The target of a direct call counts as formed too.
            return None
        for call in self._instructions(caller):
            if call.transfer is not Transfer.NEXT and isinstance(call.target, int) and call.target not in caller:
                so_far = caller._replace(ranges=((caller.entry, call.end),))
                if callback.entry in (formed_addresses(analysis, so_far) or ()):
                    return call
        return None

    def _reads_headers(self, function: Function, depth: int) -> bool:
        if function in self._header_readers:
            return True
        return depth > 0 and any(self._reads_headers(callee, depth - 1) for callee in self._callees(function))
