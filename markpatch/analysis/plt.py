"""Reads the entries of a linked file's PLT, through which it calls the functions of other files."""

from collections.abc import Iterator

from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import Values, constant
from markpatch.arch import ISAS
from markpatch.arch.neutral import Load, Trait, Transfer
from markpatch.model import IsaName

_LONGEST_STUB = 6  # instructions


def import_behind(analysis: ProgramAnalysis, isa: IsaName, address: int) -> str | None:
    """Return the name of the imported function that the PLT entry at an address leads to, if any."""
    known = analysis.imports_behind
    if (isa, address) not in known:
        known[isa, address] = _plain_stub(analysis, isa, address) or _follow_stub(analysis, isa, address)
    return known[isa, address]


def _plain_stub(analysis: ProgramAnalysis, isa: IsaName, address: int) -> str | None:
    """Return the import if the entry starts with a jump through its slot. That needs no evaluator."""
    elf = analysis.elf
    jump = analysis.program.instruction(isa, address) if elf.is_in_plt(address) else None
    if jump and jump.transfer is Transfer.JUMP and isinstance(jump.target, Load):
        slot = jump.target.address
        if isinstance(slot, int) and (relocation := elf.relocations.at(slot)) and relocation.symbol:
            return elf.dynamic_symbol(relocation.symbol).name
    return None


def _follow_stub(analysis: ProgramAnalysis, isa: IsaName, address: int) -> str | None:
    """Return the import whose slot an entry reads, however it forms the slot's address."""
    from markpatch.analysis.evaluation import Evaluator

    elf, evaluator = analysis.elf, Evaluator(analysis)
    got_register = ISAS[isa].got_register
    state: Values = {got_register: constant(analysis.got)} if got_register and analysis.got else {}
    for _ in range(_LONGEST_STUB):
        instruction = analysis.program.instruction(isa, address)
        if instruction is None:
            return None
        for slot, _ in evaluator.step(instruction, state).constants_read:
            if (relocation := elf.relocations.at(slot)) and relocation.symbol:
                return elf.dynamic_symbol(relocation.symbol).name
        if instruction.transfer is not Transfer.NEXT:
            return None
        address = instruction.end
    return None


def entry_for(analysis: ProgramAnalysis, name: str) -> int | None:
    """Return the address of the PLT entry for a function. The entry is in the architecture's default mode."""
    isa = analysis.elf.architecture.instruction_sets[0].name
    return next((at for at in _entries(analysis, isa) if import_behind(analysis, isa, at) == name), None)


def _entries(analysis: ProgramAnalysis, isa: IsaName) -> Iterator[int]:
    """Yield each address at which a PLT entry may start, which is whatever follows a jump.

    Padding is skipped, which may be zeros, and so is data, which at best decodes as conditional instructions.
    """
    for section in analysis.elf.sections:
        address, is_between = section.address, True
        while section.name.startswith(".plt") and address < section.address + section.size:
            instruction = analysis.program.instruction(isa, address)
            is_padding = instruction and (instruction.traits & Trait.PADDING or not any(instruction.code))
            if instruction and instruction.condition is None and not is_padding:
                if is_between:
                    yield address
                is_between = not instruction.falls_through
            address = instruction.end if instruction else address + ISAS[isa].alignment
