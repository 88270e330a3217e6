"""Models the effect of a call on registers and the stack, when the analysis does not follow the callee."""

from markpatch.analysis.listing import Role
from markpatch.analysis.program import Function, Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import UNKNOWN, UNKNOWN_VALUE, Kind, PossibleValue, Value, Values, constant, numbers
from markpatch.arch import ISAS
from markpatch.arch.neutral import SP, Instruction, Load, Trait, Transfer
from markpatch.classes import replace
from markpatch.model import IsaName

_LONGEST_THUNK = 32  # bytes


def arguments(isa: IsaName, state: Values) -> list[Value]:
    """Return the known values that a callee may take as its arguments, in order."""
    places: list[str | int] = list(ISAS[isa].argument_registers)
    if count := ISAS[isa].stack_arguments:
        tops = numbers(state.get(SP, UNKNOWN), Kind.STACK)[:1]
        places[:0] = [top + ISAS[isa].pointer_size * index for top in tops for index in range(count)]
    return [state[place] for place in places if place in state]


def looked_up(analysis: ProgramAnalysis, isa: IsaName, state: Values) -> PossibleValue | None:
    """Return the slot address that a call returns, if it is given a slot's name. Any such call counts as a dlsym."""
    found = (analysis.looked_up(number) for value in arguments(isa, state) for number in numbers(value))
    return next(filter(None, found), None)


def apply_call(
    analysis: ProgramAnalysis, instruction: Instruction, state: Values, result: PossibleValue | None
) -> None:
    """Update `state` for a call, by forgetting what the callee may change. `result` is what it is known to return."""
    isa, target = ISAS[instruction.isa], instruction.target
    if register := pc_thunk_register(analysis.program, instruction):
        state[register] = constant(instruction.end)
        return
    # A compiler that has seen the callee may keep values in the registers that it leaves alone.
    is_local = isinstance(target, int) and analysis.elf.symbols.function_at(target) is not None
    for place, value in list(state.items()):
        if isinstance(place, str) and place not in isa.preserved_registers:
            kept = [candidate for candidate in value if _may_survive(analysis, candidate)] if is_local else []
            state[place] = frozenset([*kept, UNKNOWN_VALUE])
            if not kept:
                del state[place]
        elif result and isinstance(place, int) and any(analysis.looked_up(n) == result for n in numbers(value)):
            del state[place]  # a used-up argument, which the next call must not seem to get
    state.pop(isa.result_register, None)
    if result:
        state[isa.result_register] = frozenset([result])


def kept_by_callee(program: Program, target: Value, state: Values) -> Values:
    """Return the registers that a function leaves alone, for an indirect call that can only be to that function.

    The large code model makes every call so, and gcc keeps addresses that it has computed in just such registers.
    """
    addresses = numbers(target) if len(target) == 1 else []
    callee = program.function_containing(addresses[0]) if addresses else None
    if callee is None or callee.entry != addresses[0] or not program.can_sweep(callee.isa):
        return {}
    code = [instruction for span in callee.ranges for instruction in program.sweep(callee.isa, *span).values()]
    written = {register for instruction in code if instruction for register, _ in instruction.sets}
    written.add(ISAS[callee.isa].result_register)
    return {place: value for place, value in state.items() if isinstance(place, str) and place not in written}


def without_return_address(isa: IsaName, state: Values) -> Values:
    """Return a copy of a state in which any return address has been taken off the stack."""
    state = dict(state)
    if ISAS[isa].pushes_return_address and (tops := numbers(state.get(SP, UNKNOWN), Kind.STACK)):
        state[SP] = frozenset(PossibleValue(Kind.STACK, top + ISAS[isa].pointer_size) for top in tops)
    return state


def _may_survive(analysis: ProgramAnalysis, candidate: PossibleValue) -> bool:
    """Return whether a value is worth keeping in a register that a local callee may leave alone."""
    if candidate.kind is Kind.NUMBER and isinstance(candidate.value, int):
        return analysis.is_address(candidate.value) and not analysis.looked_up(candidate.value)
    return candidate.kind is Kind.NAMED_SLOT


def pc_thunk_register(program: Program, call: Instruction) -> str | None:
    """If a call is to a thunk such as gcc's get_pc_thunk, return the register that gets the return address."""
    is_call = call.transfer is Transfer.CALL and ISAS[call.isa].got_register
    first = program.instruction(call.isa, call.target) if is_call and isinstance(call.target, int) else None
    first = _past_barrier(program, first) if first else None
    if first is None or len(first.sets) != 1 or first.sets[0][1] != Load(SP, 4):
        return None
    second = program.instruction(call.isa, first.end)
    return first.sets[0][0] if second and second.transfer is Transfer.RETURN else None


def _past_barrier(program: Program, first: Instruction) -> Instruction | None:
    """Return a callee's first instruction, also where `fence` has led the call through a barrier and a jump."""
    only_orders = program.is_added(first.address) and first.traits & Trait.FULL_BARRIER
    jump = program.instruction(first.isa, first.end) if only_orders else None
    if jump and jump.transfer is Transfer.JUMP and jump.condition is None and isinstance(jump.target, int):
        return program.instruction(first.isa, jump.target)
    return first


def emulated_call(program: Program, function: Function, jump: Instruction) -> Instruction | None:
    """If a trampoline's jump stands for a call in a function, return a call that ends where that one did.

    Such a jump is followed by a call of the return address, which never runs.
    """
    if jump.condition is not None or not program.is_added(jump.address):
        return None
    note = program.instruction(jump.isa, jump.end)
    if note is None or note.transfer is not Transfer.CALL or not isinstance(note.target, int):
        return None
    if note.target - 1 not in function or note.target == function.entry or program.is_added(note.target):
        return None
    return replace(jump, address=note.target - len(jump.code), transfer=Transfer.CALL)


def retpoline_register(program: Program, instruction: Instruction) -> str | None:
    """If a direct call or jump is to a retpoline thunk, return the register that holds its real target."""
    if not isinstance(instruction.target, int):
        return None
    if imported := program.elf.import_at(instruction.target):
        return ISAS[instruction.isa].thunk_register(imported)
    if (symbol := program.elf.symbols.function_at(instruction.target)) is None:
        return _register_of_unnamed_thunk(program, instruction.isa, instruction.target)
    return ISAS[instruction.isa].thunk_register(symbol.name or "") if symbol.start == instruction.target else None


def _register_of_unnamed_thunk(program: Program, isa: IsaName, address: int) -> str | None:
    """Know a retpoline thunk by its code: a call of a place that overwrites the return address, and returns.

    A stripped file has no symbol for it, and gcc's symbol has no size.
    """
    if not ISAS[isa].pushes_return_address or not program.listing(isa, address, address + 1).has(Role.CALL):
        return None  # The listing spares nearly every target the lifter.
    call = program.instruction(isa, address)
    if call is None or call.transfer is not Transfer.CALL or not isinstance(call.target, int):
        return None
    store = program.instruction(isa, call.target) if 0 < call.target - address < _LONGEST_THUNK else None
    back = program.instruction(isa, store.end) if store else None
    if store is None or back is None or back.transfer is not Transfer.RETURN or len(store.stores) != 1:
        return None
    return value if store.stores[0].address == SP and isinstance(value := store.stores[0].value, str) else None
