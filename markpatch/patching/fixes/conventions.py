"""Tells whether a static function takes its arguments in registers where the ABI passes them on the stack.

Compilers do that when they see all of a function's callers, and keep its name. A fix would call it wrongly.
"""

from collections.abc import Iterator

from markpatch.analysis.program import Program
from markpatch.arch.interface import InstructionSet
from markpatch.arch.neutral import SP, Expr, Instruction, Load, Op, Transfer

_MOST_STEPS = 400


def takes_register_arguments(program: Program, isa: InstructionSet, start: int) -> bool:
    """Return whether some path from a function's start reads an argument register that it has not set."""
    linking, body = isa.architecture.static_linking, _after_pushes(program, isa, start)
    waiting = [(start, frozenset(isa.argument_registers))]
    seen: set[tuple[int, frozenset[str]]] = set()
    while waiting and len(seen) < _MOST_STEPS:
        address, unset = state = waiting.pop()
        instruction = program.instruction(isa.name, address) if unset and state not in seen else None
        if instruction is None:
            continue
        seen.add(state)
        is_input = not start <= address < body and not linking.ignores_old_value(instruction)
        if is_input and not unset.isdisjoint(_inputs(instruction)):
            return True
        unset = unset.difference(dict(instruction.sets))
        if instruction.transfer is not Transfer.CALL:
            waiting += [(instruction.end, unset)] * instruction.falls_through
        elif (changed := _set_by_thunk(program, instruction)) is not None:
            waiting.append((instruction.end, unset - changed))
        if isinstance(instruction.target, int):  # A callee may be handed the arguments as they are.
            waiting.append((instruction.target, unset))
    return False


def _after_pushes(program: Program, isa: InstructionSet, address: int) -> int:
    """Return where the pushes end with which a function starts. One of those may only be there to make space."""
    while instruction := program.instruction(isa.name, address):
        changed = dict(instruction.sets).keys()
        is_push = instruction.stores and SP in changed and instruction.transfer is Transfer.NEXT
        if not is_push and not (changed and changed <= set(isa.frame_registers) and [*_inputs(instruction)] == [SP]):
            break
        address = instruction.end
    return address


def _set_by_thunk(program: Program, call: Instruction) -> set[str] | None:
    """Return the registers that a call changes, if it leads to one instruction and a return."""
    first = program.instruction(call.isa, call.target) if isinstance(call.target, int) else None
    second = program.instruction(call.isa, first.end) if first else None
    return set(dict(first.sets)) if first and second and second.transfer is Transfer.RETURN else None


def _inputs(instruction: Instruction) -> Iterator[str]:
    """Yield the registers that an instruction reads."""
    waiting: list[Expr | None] = [instruction.target, *(value for _, value in instruction.sets)]
    waiting += (part for store in instruction.stores for part in (store.address, store.value))
    while waiting:
        expression = waiting.pop()
        if isinstance(expression, str):
            yield expression
        elif isinstance(expression, Op):
            waiting += expression.arguments
        elif isinstance(expression, Load):
            waiting.append(expression.address)
