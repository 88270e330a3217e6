"""Proves the usual nop site well placed, at a small part of the cost of analysing its function."""

from markpatch.arch.neutral import Transfer
from markpatch.flow.evaluation import Evaluator
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.values import UNKNOWN, Values, numbers
from markpatch.model import Branch, Marker, Site
from markpatch.names import whole_name

_FIRST_STEPS = 12


def is_plainly_sound(knowledge: Knowledge, marker: Marker) -> bool:
    """Whether each site's call path is in its function, and starts by taking its own marker's address."""
    return all(isinstance(site.switch, Branch) and _leads_to_marker(knowledge, marker, site) for site in marker.sites)


def _leads_to_marker(knowledge: Knowledge, marker: Marker, site: Site) -> bool:
    evaluator, address = Evaluator(knowledge), site.call_path
    if address is None:
        return False
    holder = knowledge.elf.symbols.function_at(address)
    if site.symbol and whole_name(site.symbol) != (holder and whole_name(holder.name or "")):
        return False
    state: Values = {}
    for _ in range(_FIRST_STEPS):
        instruction = knowledge.program.instruction(site.isa, address)
        if instruction is None or instruction.transfer is not Transfer.NEXT:
            break
        evaluator.step(instruction, state)
        if any(
            number in marker.controls for name, _ in instruction.sets for number in numbers(state.get(name, UNKNOWN))
        ):
            return True
        address = instruction.end
    return False
