"""A quick check that a usual nop site is well placed, which saves analysing its whole function."""

from collections.abc import Iterator

from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.evaluation import Evaluator
from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import UNKNOWN, Values, constant, numbers
from markpatch.arch.neutral import Instruction, Load, Transfer
from markpatch.model import Branch, IsaName, Marker, Site
from markpatch.names import whole_name

_FIRST_BYTES = 96


def is_obviously_sound(analysis: ProgramAnalysis, marker: Marker) -> bool:
    """Return whether each site's call path is in its function, and soon takes or reads its own marker's address."""
    return all(isinstance(site.switch, Branch) and _leads_to_marker(analysis, marker, site) for site in marker.sites)


def _leads_to_marker(analysis: ProgramAnalysis, marker: Marker, site: Site) -> bool:
    """Return whether the first few instructions of a site's call path use the address of the marker."""
    if site.call_path is None:
        return False
    holder = analysis.elf.symbols.function_at(site.call_path)
    name = holder and holder.name
    if site.symbol and site.symbol != name and whole_name(site.symbol) != whole_name(name or ""):
        return False
    path = _straight_path(analysis.program, site.isa, site.call_path)
    if any(instruction.operand_address in marker.controls for instruction in path):
        return True
    return any(number in marker.controls for number in _computed_numbers(analysis, path))


def _straight_path(program: Program, isa: IsaName, start: int) -> list[Instruction]:
    """Return the instructions that run from an address up to the first branch, other than one to a thunk."""
    path: list[Instruction] = []
    code, address = iter(program.listing(isa, start, start + _FIRST_BYTES)), start
    for instruction in code:
        if instruction.address != address:  # A listing leaves out data.
            break
        if instruction.transfer is Transfer.NEXT or pc_thunk_register(program, instruction):
            path.append(instruction)
            address = instruction.end
        elif (jump := next(code, None)) and _skips_jump(instruction, jump):
            address = jump.end
        else:
            break
    return path


def _skips_jump(branch: Instruction, jump: Instruction) -> bool:
    """Return whether two instructions are a call path's conditional branch over its jump to a thunk."""
    if branch.transfer is not Transfer.JUMP or branch.condition is None:
        return False
    return jump.transfer is Transfer.JUMP and branch.target == jump.end


def _computed_numbers(analysis: ProgramAnalysis, path: list[Instruction]) -> Iterator[int]:
    """Yield the addresses that some instructions load from, and the constants that they put in registers."""
    evaluator = Evaluator(analysis)
    state: Values = {}
    for instruction in path:
        if register := pc_thunk_register(analysis.program, instruction):
            state[register] = constant(instruction.end)
            continue
        loads = [value for _, value in instruction.sets if isinstance(value, Load)]
        values = [evaluator.value_of(load.address, state) for load in loads]
        evaluator.step(instruction, state)
        values += (state.get(name, UNKNOWN) for name, _ in instruction.sets)
        for value in values:
            yield from numbers(value)
