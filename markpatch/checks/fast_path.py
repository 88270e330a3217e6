"""A quick check that a usual nop site is well placed, which saves analysing its whole function."""

from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.evaluation import Evaluator
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import UNKNOWN, Values, constant, numbers
from markpatch.arch.neutral import Instruction, Load, Transfer
from markpatch.model import Branch, Marker, Site
from markpatch.names import whole_name

_FIRST_STEPS = 20


def is_obviously_sound(analysis: ProgramAnalysis, marker: Marker) -> bool:
    """Return whether each site's call path is in its function, and soon takes or reads its own marker's address."""
    return all(isinstance(site.switch, Branch) and _leads_to_marker(analysis, marker, site) for site in marker.sites)


def _leads_to_marker(analysis: ProgramAnalysis, marker: Marker, site: Site) -> bool:
    """Return whether the first few instructions of a site's call path use the address of the marker."""
    evaluator, address = Evaluator(analysis), site.call_path
    if address is None:
        return False
    holder = analysis.elf.symbols.function_at(address)
    if site.symbol and whole_name(site.symbol) != (holder and whole_name(holder.name or "")):
        return False
    state: Values = {}
    for _ in range(_FIRST_STEPS):
        instruction = analysis.program.instruction(site.isa, address)
        if instruction is None:
            break
        if (resumed := _past_thunk(analysis, instruction)) is not None:
            address = resumed
            continue
        if register := pc_thunk_register(analysis.program, instruction):
            state[register], address = constant(instruction.end), instruction.end
            continue
        if instruction.transfer is not Transfer.NEXT:
            break
        loads = [value for _, value in instruction.sets if isinstance(value, Load)]
        values = [evaluator.value_of(load.address, state) for load in loads]
        evaluator.step(instruction, state)
        values += (state.get(name, UNKNOWN) for name, _ in instruction.sets)
        if any(number in marker.controls for value in values for number in numbers(value)):
            return True
        address = instruction.end
    return False


def _past_thunk(analysis: ProgramAnalysis, branch: Instruction) -> int | None:
    """Return where a call path continues, if an instruction is its conditional branch over the jump to a thunk."""
    if branch.transfer is not Transfer.JUMP or branch.condition is None:
        return None
    jump = analysis.program.instruction(branch.isa, branch.end)
    return jump.end if jump and jump.transfer is Transfer.JUMP and branch.target == jump.end else None
