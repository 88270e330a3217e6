"""Decodes instructions in a stripped file that mixes two instruction sets and data, with nothing to mark which.

An instruction is certain if a probe's note points at it, or if it is reached from the start of an exported function. So
is one that a certain instruction falls through to. The one before a certain instruction is certain if nothing else can
lead to the latter, which `branch_targets` has to show.
"""

from markpatch.analysis.branch_targets import BranchTargetFinder
from markpatch.analysis.program import Program
from markpatch.analysis.reachable import reachable
from markpatch.arch import ISAS
from markpatch.arch.neutral import Instruction, Load, Op, Transfer
from markpatch.elf.symbols import FunctionSymbol
from markpatch.model import IsaName

_LOOK_BACK = 128  # bytes
_MOST_FOLLOWING = 8  # instructions


def reached_instruction(program: Program, address: int) -> Instruction | None:
    """Return the instruction at an address, if direct branches lead there from the start of its function's symbol."""
    function = program.elf.symbols.function_at(address)
    if function is None:
        return None
    literals: set[int] = set()
    while True:  # a call that never returns can run on into constants, which a later round knows of
        reached = _reached(program, function, literals)
        found = {at for instruction in reached.values() for at in _literal_bytes(instruction)}
        if found <= literals:
            return reached.get(address)
        literals |= found


def _reached(program: Program, function: FunctionSymbol, literals: set[int]) -> dict[int, Instruction]:
    """Return the instructions that direct branches reach from a function's start, without entering `literals`."""
    isa, span = program.elf.isa_at(function.start), range(function.start, function.end)
    code = reachable(program, isa, function.start, lambda address: address in span and address not in literals)
    return {instruction.address: instruction for instruction in code}


def _literal_bytes(instruction: Instruction) -> list[int]:
    """Return the address of each byte of constant data that an instruction loads."""
    values = [value for _, value in instruction.sets]
    values += [part for value in values if isinstance(value, Op) for part in value.arguments]
    loads = [value for value in values if isinstance(value, Load)]
    return [
        at for load in loads if isinstance(load.address, int) for at in range(load.address, load.address + load.size)
    ]


def instructions_around(program: Program, finder: BranchTargetFinder, isa: IsaName, address: int) -> list[Instruction]:
    """Return a certain instruction with those just before and after it, in order, as far as they can be decoded."""
    code, raw = _preceding(program, finder, isa, address), finder.raw_scan(isa)
    for _ in range(_MOST_FOLLOWING):
        instruction = program.instruction(isa, address) if program.elf.is_code(address) else None
        if instruction is None:
            break
        code.append(instruction)
        if not instruction.falls_through or instruction.transfer is Transfer.CALL:
            break
        address = instruction.end
        if raw and raw.may_be_constant(address):  # as after __builtin_unreachable()
            break
    return code


def _preceding(program: Program, finder: BranchTargetFinder, isa: IsaName, address: int) -> list[Instruction]:
    """Return the instructions that run straight into an address."""
    around = range(address - _LOOK_BACK, address, ISAS[isa].alignment)
    raw = finder.raw_scan(isa)
    code: list[Instruction] = []
    starts = raw.starts_before(around, finder.guessed(isa, around)) if raw else around
    for start in starts:
        instruction = program.instruction(isa, start) if program.elf.is_code(start) else None
        code = [*code, instruction] if instruction else []
    return code
