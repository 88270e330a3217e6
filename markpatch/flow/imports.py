"""The entries of a linked file's PLT, through which it calls the functions of other files."""

from collections.abc import Iterator

from markpatch.arch import ISAS
from markpatch.arch.neutral import Trait, Transfer
from markpatch.flow.evaluation import Evaluator
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.values import Values, constant
from markpatch.model import IsaName

_LONGEST_STUB = 6  # instructions


def import_behind(knowledge: Knowledge, isa: IsaName, address: int) -> str | None:
    """The name of the function that the entry at an address leads to."""
    elf, evaluator = knowledge.elf, Evaluator(knowledge)
    got_register = ISAS[isa].got_register
    state: Values = {got_register: constant(knowledge.got)} if got_register and knowledge.got else {}
    for _ in range(_LONGEST_STUB):
        instruction = knowledge.program.instruction(isa, address)
        if instruction is None:
            return None
        for slot, _ in evaluator.step(instruction, state).constants_read:
            if (relocation := elf.relocations.at(slot)) and relocation.symbol:
                return elf.dynamic_symbol(relocation.symbol).name
        if instruction.transfer is not Transfer.NEXT:
            return None
        address = instruction.end
    return None


def entry_for(knowledge: Knowledge, name: str) -> int | None:
    """The address of the entry for a function, which is in the architecture's first instruction set."""
    isa = knowledge.elf.architecture.instruction_sets[0].name
    return next((at for at in _entries(knowledge, isa) if import_behind(knowledge, isa, at) == name), None)


def _entries(knowledge: Knowledge, isa: IsaName) -> Iterator[int]:
    """Whatever follows a jump, but for padding and for data, which decodes as conditional instructions at best."""
    for section in knowledge.elf.sections:
        address, is_between = section.address, True
        while section.name.startswith(".plt") and address < section.address + section.size:
            instruction = knowledge.program.instruction(isa, address)
            if instruction and instruction.condition is None and not instruction.traits & Trait.PADDING:
                if is_between:
                    yield address
                is_between = not instruction.falls_through
            address = instruction.end if instruction else address + ISAS[isa].alignment
