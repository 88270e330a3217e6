"""Recognizes Go programs, tells their Go code from their C, and finds where they install a seccomp filter.

Go makes system calls without the C library. It passes a call's number to a function such as syscall.RawSyscall.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from markpatch.analysis.program import Program
from markpatch.arch.code import CALL_SITES
from markpatch.arch.neutral import Instruction, Load, Trait, Transfer, without_extension
from markpatch.elf.file import ElfFile
from markpatch.model import IsaName

if TYPE_CHECKING:
    from markpatch.arch.call_sites import CallSites

PR_SET_SECCOMP = 22

_MOST_INSTRUCTIONS = 64  # This many are read from each place that the search starts at.
_MOST_NESTED_CALLS = 6  # A system call is at most this many calls below the function that gets its number.
_LARGEST_SURE_IMMEDIATE, _LITERAL_REACH = 255, 4096  # A larger number may lie this many bytes after its load.
_PRCTL_SIZE = 160  # A function such as unix.Prctl loads its call's number within this many bytes.


def is_go(elf: ElfFile) -> bool:
    """Return whether a linked file has Go's runtime in it."""
    return elf.section_named(".go.buildinfo") is not None


class GoCode:
    """Tells which code of a Go program may run on a goroutine's stack. cgo runs C on the thread's own stack."""

    def __init__(self, program: Program) -> None:
        self._program, self._elf = program, program.elf

    def holds(self, address: int) -> bool:
        """Return whether the code at an address is Go's, or cannot be shown not to be."""
        if self._text is not None:
            return address in self._text
        # Go's linker writes no .eh_frame entry for Go code. An unwind index has entries for any code.
        return bool(self._elf.architecture.unwind_index) or self._program.frame_at(address) is None

    @functools.cached_property
    def _text(self) -> range | None:
        """The code that Go's own linker has laid out, if the file has the symbols that mark it."""
        starts, ends = map(self._elf.symbols.named, ("runtime.text", "runtime.etext"))
        return range(starts[0].value, ends[0].value) if starts and ends else None


def go_installs_filter(elf: ElfFile) -> bool:
    """Return whether Go code makes the seccomp system call, or prctl(PR_SET_SECCOMP), with a constant number."""
    program = Program(elf)
    sites = CALL_SITES[elf.architecture.instruction_sets[0].name]
    if any(_enters_kernel(program, run[-1]) for run in _calls_passing(program, sites, sites.watched["seccomp"])):
        return True
    prctls = [run for run in _calls_passing(program, sites, sites.watched["prctl"]) if _enters_kernel(program, run[-1])]
    if not prctls:
        return False
    if any(_writes(instruction, PR_SET_SECCOMP) for run in prctls for instruction in run):
        return True
    # The option may also be the first argument of a function that makes one of those calls.
    callees = {run[-1].target for run in _calls_passing(program, sites, PR_SET_SECCOMP)}
    return any(
        isinstance(callee, int) and 0 <= run[0].address - callee < _PRCTL_SIZE and _leads_to(program, callee, run[0])
        for callee in callees
        for run in prctls
    )


def _calls_passing(program: Program, sites: CallSites, number: int) -> Iterator[list[Instruction]]:
    """Yield the instructions from each load of a number as a first argument, up to and including the next call."""
    for start in _loads_of(program, sites, number):
        run = []
        for instruction in _straight_on(program, sites.isa.name, start):
            run.append(instruction)
            if instruction.transfer is Transfer.CALL:
                yield run
                break


def _loads_of(program: Program, sites: CallSites, number: int) -> Iterator[int]:
    """Yield the address of each instruction that may load a number: as an immediate, or from among the code."""
    isa = sites.isa
    for block in program.blocks:
        for match in re.finditer(sites.go_first_argument_regex(number), block.code, re.DOTALL):
            yield block.start + match.start()
        if not isa.has_data_in_code or number <= _LARGEST_SURE_IMMEDIATE:
            continue
        for match in re.finditer(re.escape(number.to_bytes(4, "little")), block.code):
            literal = block.start + match.start()
            for address in range(max(literal - _LITERAL_REACH, block.start), literal, isa.alignment):
                instruction = program.instruction(isa.name, address)
                if instruction and any(value == Load(literal, 4) for _, value in instruction.sets):
                    yield address


def _straight_on(program: Program, isa: IsaName, address: int) -> Iterator[Instruction]:
    """Yield the instructions that run from an address if every call returns, and no conditional branch is taken."""
    for _ in range(_MOST_INSTRUCTIONS):
        instruction = program.instruction(isa, address)
        if instruction is None:
            return
        yield instruction
        if instruction.falls_through:
            address = instruction.end
        elif instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
            address = instruction.target
        else:
            return


def _leads_to(program: Program, address: int, goal: Instruction) -> bool:
    return any(instruction.address == goal.address for instruction in _straight_on(program, goal.isa, address))


def _enters_kernel(program: Program, call: Instruction) -> bool:
    """Return whether a call soon leads to a system call instruction. This needs no symbols."""
    calls, seen = [call], set[int]()
    for _ in range(_MOST_NESTED_CALLS):
        callees = {each.target for each in calls if isinstance(each.target, int)} - seen
        seen |= callees
        code = [instruction for callee in callees for instruction in _straight_on(program, call.isa, callee)]
        if any(instruction.traits & Trait.SYSTEM_CALL for instruction in code):
            return True
        calls = [instruction for instruction in code if instruction.transfer is Transfer.CALL]
    return False


def _writes(instruction: Instruction, number: int) -> bool:
    """Return whether an instruction puts a constant in a register or in memory."""
    values = [*(value for _, value in instruction.sets), *(store.value for store in instruction.stores)]
    return number in map(without_extension, values)
