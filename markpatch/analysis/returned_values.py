"""Works out what a function has in its integer registers as it returns: constants, its arguments, or neither."""

from markpatch import enums
from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.clobbers import Clobbers, CodeEntry
from markpatch.analysis.no_return import NoReturnAnalysis
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import FOLD
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH
from markpatch.arch.neutral import SP, Expr, Instruction, Load, Op, Transfer
from markpatch.classes import dataclass

_MOST_STEPS = 2000
_LOW_WORD = 0xFFFFFFFF  # Constants are compared by these bits, as the width of a result may not be known.


@dataclass(frozen=True)
class EntryValue:
    """What a register, or the stack at some offset, held as the function began."""

    place: str | int


@dataclass(frozen=True)
class _FrameAddress:
    """An address on the stack."""

    offset: int  # from the stack pointer at the function's entry


class AfterCall(enums.Enum):
    """What a call has left in a register."""

    HARMLESS = enums.auto()  # the result of one of the harmless imports, such as `__real_F`
    OTHER = enums.auto()  # any other function's result, or nothing of use


Held = int | EntryValue | _FrameAddress | AfterCall | None  # None for anything else


@dataclass(slots=True)
class KnownValues:
    """What is known at one point of one path through a function."""

    held: dict[str | int, Held]  # by register, or by offset on the stack. The others have their entry values.
    last_call: Instruction | None = None
    has_called_harmless: bool = False
    has_effects: bool = False  # whether it has stored outside its frame, or has called what is not harmless

    def at(self, place: str | int) -> Held:
        """Return the value of a register, or of the stack at an offset."""
        if place in self.held:
            return self.held[place]
        return EntryValue(place) if isinstance(place, str) or place >= 0 else None

    def value_of(self, expression: Expr) -> Held:
        """Return the value of an expression."""
        if isinstance(expression, int):
            return expression & _LOW_WORD
        if isinstance(expression, str):
            return self.at(expression)
        if isinstance(expression, Load):
            address = self.value_of(expression.address)
            return self.at(address.offset) if isinstance(address, _FrameAddress) else None
        if expression.name == "xor" and expression.arguments[0] == expression.arguments[1]:
            return 0
        values = [self.value_of(argument) for argument in expression.arguments]
        if expression.name == "extend" or (expression.name == "either" and values[0] == values[1]):
            return values[0]
        if expression.name not in FOLD or not isinstance(right := values[1], int):
            return None
        if expression.name == "or" and right == _LOW_WORD:
            return right
        if isinstance(values[0], _FrameAddress) and expression.name in ("add", "sub"):
            return _FrameAddress(FOLD[expression.name](values[0].offset, right - (right >> 31 << 32)))
        return FOLD[expression.name](values[0], right) & _LOW_WORD if isinstance(values[0], int) else None


def states_at_returns(analysis: ProgramAnalysis, clobbers: Clobbers, entry: CodeEntry) -> list[KnownValues] | None:
    """Return the state at each return and after each tail call, or None if not all paths can be followed."""
    program, no_return, function = analysis.program, NoReturnAnalysis(analysis), clobbers.function_of(entry)
    if function is None and (symbol := analysis.elf.symbols.function_at(entry.address)):
        function = program.function_containing(symbol.start, entry.isa)
    if function is None:
        return None
    waiting, ends = [(entry.address, KnownValues({SP: _FrameAddress(0)}))], list[KnownValues]()
    known: dict[tuple[int, int | None, bool, bool], KnownValues] = {}
    for _ in range(_MOST_STEPS):
        if not waiting:
            return ends
        address, state = waiting.pop()
        if address not in function or program.is_data(address):  # It follows a call that does not return.
            continue
        last_call = state.last_call.address if state.last_call else None
        key = address, last_call, state.has_called_harmless, state.has_effects
        if earlier := known.get(key):
            places = earlier.held.keys() | state.held.keys()
            if not (changed := [place for place in places if earlier.at(place) not in (None, state.at(place))]):
                continue
            state = _with(earlier, dict.fromkeys(changed))
        known[key] = state
        if (instruction := program.instruction(entry.isa, address)) is None:
            return None
        transfer, target = instruction.transfer, instruction.target
        waiting += [(way, state) for way in program.flag_ways.get(address, ())]
        waiting += [(instruction.end, state)] * (instruction.condition is not None)
        if transfer is Transfer.NEXT:
            waiting.append((instruction.end, _after(instruction, state)))
        elif transfer is Transfer.RETURN:
            ends.append(_after(instruction, state))
        elif transfer is Transfer.JUMP and isinstance(target, int) and target in function:
            waiting.append((target, state))
        elif transfer is Transfer.STOP or no_return.never_returns(instruction):
            continue
        elif transfer is Transfer.CALL:
            waiting.append((instruction.end, _after_call(clobbers, instruction, state)))
        elif isinstance(target, int) or clobbers.leads_outside(instruction):
            ends.append(_after_call(clobbers, instruction, state))
        else:
            return None
    return None


def _with(state: KnownValues, changes: dict[str | int, Held], has_effects: bool = False) -> KnownValues:
    return KnownValues(
        state.held | changes, state.last_call, state.has_called_harmless, state.has_effects or has_effects
    )


def _after(instruction: Instruction, state: KnownValues) -> KnownValues:
    use = SCRATCH[instruction.isa].use(instruction)
    changes: dict[str | int, Held] = dict.fromkeys(use.written)
    for register, value in instruction.sets:
        # A narrow result is set in part of a register, and the rest of that does not count.
        parts = value.arguments if register in use.restarted and isinstance(value, Op) and value.name == "mix" else ()
        changes[register] = state.value_of(parts[1] if len(parts) == 2 and parts[0] == register else value)
    addresses = [state.value_of(store.address) for store in instruction.stores]
    for store, address in zip(instruction.stores, addresses, strict=True):
        if isinstance(address, _FrameAddress):
            changes[address.offset] = state.value_of(store.value)
    return _with(state, changes, has_effects=not all(isinstance(address, _FrameAddress) for address in addresses))


def _after_call(clobbers: Clobbers, call: Instruction, state: KnownValues) -> KnownValues:
    isa = ISAS[call.isa]
    if register := pc_thunk_register(clobbers.program, call):
        return _with(state, {register: None})
    is_harmless = clobbers.is_harmless(call)
    changes: dict[str | int, Held] = {isa.result_register: AfterCall.HARMLESS}
    if not is_harmless:
        changes = dict.fromkeys(SCRATCH[call.isa].all, AfterCall.OTHER)
    if any(isinstance(state.at(register), _FrameAddress) for register in isa.argument_registers):
        changes.update((place, None) for place in state.held if isinstance(place, int))  # The callee may write there.
    has_called_harmless = state.has_called_harmless or is_harmless
    return KnownValues(state.held | changes, call, has_called_harmless, state.has_effects or not is_harmless)
