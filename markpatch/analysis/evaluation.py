"""Evaluates one instruction on abstract values, and records its effects on marker slots and memory."""

from collections.abc import Iterator

from markpatch.analysis import conditions
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import (
    FOLD,
    LOST,
    UNKNOWN,
    UNKNOWN_VALUE,
    JumpTable,
    Kind,
    PossibleValue,
    Read,
    Slot,
    Value,
    Values,
    constant,
    dependencies,
    numbers,
    unknown,
    widen,
)
from markpatch.arch.neutral import BOUND, FLAGS, SP, Expr, Instruction, Load, Op, Store
from markpatch.classes import NamedTuple, dataclass, field


class Access(NamedTuple):
    """A load from a slot, or a store to one."""

    slot: Slot
    value: Value
    after: frozenset[Read]  # the loads that its address depends on, on every path
    is_certain: bool = True  # whether the address of a load is that of some slot, on every path


@dataclass(slots=True)
class Effects:
    """The effects that one instruction was found to have."""

    loads: list[Access] = field(default_factory=list)
    stores: list[Access] = field(default_factory=list)
    forms: list[Slot] = field(default_factory=list)  # the slots whose address it may put in a register
    target: Value = UNKNOWN  # the target of an indirect jump or call
    decided_by: frozenset[Read] = frozenset()  # the loads that its condition or target depends on
    stack_reads: list[int] = field(default_factory=list)
    stack_writes: list[int] = field(default_factory=list)
    constants_read: list[tuple[int, int]] = field(default_factory=list)  # (address, size)
    writes_memory: bool = False  # whether it stores to memory other than the stack
    computes: bool = False  # whether it does arithmetic on data that has nothing to do with a slot
    # the _jump_over slots whose address it stores to an unknown place
    escapes: list[Slot] = field(default_factory=list)
    is_blind: bool = False  # it stores through a pointer that may be to any of many slots
    looks_up: PossibleValue | None = None  # the slot address that a call returns, if it is given the slot's name
    hands_slot: bool = False  # it may pass the address of a _jump_over slot to a callee
    leaves_frame: bool = False  # it jumps with the stack as the function found it, as a tail call does
    opaque: bool = False  # it calls code that was not followed


class Evaluator:
    """Runs instructions on a state, in which each register and stack slot has a set of possible values."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis = analysis
        self._pointer_size = analysis.elf.pointer_size
        self._mask = (1 << 8 * self._pointer_size) - 1
        self._state: Values = {}
        self._effects = Effects()
        self._at = 0

    def join(self, left: Value, right: Value) -> Value:
        """Return the value that a register or stack slot holds where two paths meet."""
        return left if left is right or left == right else self._widen(left | right)

    def _widen(self, candidates: Value) -> Value:
        return widen(candidates, self._analysis.is_address, self._analysis.slots.__contains__)

    def value_of(self, expression: Expr, state: Values) -> Value:
        """Evaluate an expression in a state, without changing the state."""
        self._state, self._effects = state, Effects()
        return self._evaluate(expression)

    def step(self, instruction: Instruction, state: Values) -> Effects:
        """Apply an instruction to `state`, and return its effects. What a callee does is left to `calls`."""
        effects = self._effects = Effects()
        condition, is_conditional = instruction.condition_name, instruction.condition is not None
        self._state = state
        self._at = instruction.address
        if instruction.condition is not None:
            effects.decided_by = dependencies(self._evaluate(instruction.condition))
            self._state = conditions.assuming(state, condition)
        if instruction.target is not None and not isinstance(instruction.target, int):
            effects.target = self._evaluate(instruction.target)
            effects.decided_by |= dependencies(effects.target)
        results = [(name, expression, self._evaluate(expression)) for name, expression in instruction.sets]
        stores = [(store, self._evaluate(store.address), self._evaluate(store.value)) for store in instruction.stores]
        self._state = state
        for store, address, value in stores:
            self._store(store, address, value, is_conditional)
        for name, expression, value in results:
            effects.computes |= name not in (FLAGS, BOUND, SP) and _is_computed(expression, value)
            effects.forms += filter(None, map(self._analysis.slot_of, value))
            self._set_register(instruction, name, expression, value)
        if any(name == FLAGS for name, _ in instruction.sets):
            conditions.forget(state)
        return effects

    def _set_register(self, instruction: Instruction, name: str, expression: Expr, value: Value) -> None:
        """Assign a register. Under a condition, also keep its value for each outcome."""
        state, condition, is_conditional = self._state, instruction.condition_name, instruction.condition is not None
        outcomes = None
        if condition in conditions.OPPOSITE and is_conditional:
            outcomes = value, conditions.value_in(state, f"{name}?{conditions.OPPOSITE[condition]}")
        elif condition in conditions.OPPOSITE and isinstance(expression, Op) and expression.name == "either":
            outcomes = self._evaluate(expression.arguments[0]), self._evaluate(expression.arguments[1])
        if outcomes and condition:
            self._assign(name, self.join(*outcomes), False)
            conditions.note_write(state, name, condition, *outcomes)
        else:
            self._assign(name, value, is_conditional)
            conditions.forget(state, name)

    def _assign(self, place: str | int, value: Value, is_conditional: bool) -> None:
        """Assign a register or a stack slot. A conditional assignment keeps the old value as a possibility."""
        if is_conditional:
            value = self.join(value, self._state.get(place, UNKNOWN))
        if value == UNKNOWN:
            self._state.pop(place, None)
        else:
            self._state[place] = value

    def _evaluate(self, expression: Expr) -> Value:
        if isinstance(expression, str):
            return self._state.get(expression, UNKNOWN)
        if isinstance(expression, int):
            return constant(expression & self._mask)
        if isinstance(expression, Load):
            return self._load(expression)
        return self._operate(expression)

    def _operate(self, op: Op) -> Value:
        """Evaluate an arithmetic operation on every combination of its operands' possible values."""
        values = [self._evaluate(argument) for argument in op.arguments]
        if op.name == "mix":
            return unknown(dependencies(candidate for value in values for candidate in value))
        if op.name == "either":
            return self.join(*values)
        if op.name == "extend":
            bits, signed = (numbers(value)[0] for value in values[1:])
            return self._widen(frozenset(self._extend(candidate, bits, bool(signed)) for candidate in values[0]))
        if op.name in ("xor", "sub") and isinstance(op.arguments[0], str) and op.arguments[0] == op.arguments[1]:
            return self._zero(values[0])
        if op.name == "and" and op.arguments[1] == 0:
            return self._zero(values[0])
        return self._widen(frozenset(self._combine(op.name, a, b) for a in values[0] for b in values[1]))

    @staticmethod
    def _zero(source: Value) -> Value:
        """Return a zero that still depends on its source, as `eor x, y, y` makes for an address dependency."""
        return frozenset([PossibleValue(Kind.NUMBER, 0, _common_reads([candidate.depends for candidate in source]))])

    def _extend(self, candidate: PossibleValue, bits: int, signed: bool) -> PossibleValue:
        if candidate.kind is Kind.NUMBER and isinstance(candidate.value, int):
            low = candidate.value & (1 << bits) - 1
            return candidate._replace(value=(low - (low >> bits - 1 << bits) * signed) & self._mask)
        if isinstance(table := candidate.value, JumpTable):
            if table.size * 8 == bits and signed:
                return candidate._replace(value=table._replace(signed=True))
            return candidate
        return PossibleValue(Kind.UNKNOWN, None, candidate.depends)

    def _combine(self, name: str, left: PossibleValue, right: PossibleValue) -> PossibleValue:
        """Apply a binary operation to one possible value of each operand."""
        depends = left.depends | right.depends
        if name == "add" and left.kind is Kind.NUMBER:
            left, right = right, left
        if right.kind is not Kind.NUMBER or not isinstance(amount := right.value, int):
            indexed = name == "add" and not depends and [a for a in (left, right) if a.kind is Kind.INDEXED]
            return indexed[0] if indexed else PossibleValue(Kind.UNKNOWN, None, depends)
        value = left.value
        if left.kind is Kind.NUMBER and isinstance(value, int):
            return PossibleValue(Kind.NUMBER, FOLD[name](value, amount) & self._mask, depends)
        if amount == 0 and name != "and":
            return left._replace(depends=depends)
        signed = amount - (amount >> 8 * self._pointer_size - 1 << 8 * self._pointer_size)
        if left.kind is Kind.STACK and isinstance(value, int) and name in ("add", "sub", "and"):
            return PossibleValue(Kind.STACK, FOLD[name](value, signed), depends)
        if left.kind is Kind.INDEXED and isinstance(value, int) and name in ("add", "sub"):
            return PossibleValue(Kind.INDEXED, FOLD[name](value, amount) & self._mask)
        if isinstance(value, Read) and (name, amount) == ("or", 1):
            return left._replace(kind=Kind.CONTENT_WITH_MODE_BIT)
        if isinstance(value, JumpTable) and name == "add":
            return left._replace(value=value._replace(origin=value.origin + amount))
        if isinstance(value, JumpTable) and name == "shl" and not value.origin and value.shift + amount < 4:
            return left._replace(value=value._replace(shift=value.shift + amount))
        if isinstance(value, JumpTable) and (name, amount) == ("or", 1):
            return left
        if name == "add" and not depends and self._analysis.is_address(amount):
            return PossibleValue(Kind.INDEXED, amount)
        return PossibleValue(Kind.UNKNOWN, None, depends)

    def _load(self, load: Load) -> Value:
        address = self._evaluate(load.address)
        found = frozenset(candidate for place in address for candidate in self._load_from(place, load, address))
        return self._widen(found)

    def _load_from(self, place: PossibleValue, load: Load, address: Value) -> Iterator[PossibleValue]:
        """Yield what a load may give from `place`, which is one of the possible values of its address."""
        if isinstance(place.value, JumpTable) and self._analysis.is_address(place.value.origin):
            place = PossibleValue(Kind.INDEXED, place.value.origin)  # One table's entry is the index into another.
        analysis, pointer_size, where = self._analysis, self._pointer_size, place.value
        if slots := list(self._slots_under(place, load.size)):
            reads = frozenset(Read(slot, self._at) for _, slot in slots)
            is_certain = all(any(self._slots_under(other, load.size)) for other in address)
            self._effects.loads += [
                Access(slot, UNKNOWN, self._always_after(address, slot), is_certain) for _, slot in slots
            ]
            if load.size == pointer_size:
                yield PossibleValue(Kind.CONTENT, Read(slots[0][1], self._at), reads)
            else:
                yield PossibleValue(Kind.UNKNOWN, None, reads)
        elif not isinstance(where, int):
            yield UNKNOWN_VALUE
        elif place.kind is Kind.STACK:
            self._effects.stack_reads.append(where)
            if load.size == pointer_size:
                yield from self._state.get(where, UNKNOWN)
            else:
                words = [self._state.get(at, UNKNOWN) for at in range(where, where + load.size, pointer_size)]
                yield from unknown(dependencies(candidate for word in words for candidate in word))
        elif place.kind is Kind.INDEXED:
            is_table = load.size <= pointer_size and analysis.is_read_only(where)
            yield PossibleValue(Kind.ENTRY, JumpTable(where, load.size, load.signed)) if is_table else UNKNOWN_VALUE
        else:
            yield from self._load_global(where, load)

    def _load_global(self, address: int, load: Load) -> Iterator[PossibleValue]:
        """Yield what a load from a fixed address may give: the file's constant, or what code was seen to store."""
        analysis = self._analysis
        candidate, fixed = analysis.initial(address, load.size, load.signed)
        if candidate and isinstance(candidate.value, str):
            candidate = analysis.named(candidate.value) or candidate
        self._effects.constants_read.append((address, load.size))
        if candidate and fixed:
            yield candidate
            return
        stored = {
            a for at in range(address, address + load.size, self._pointer_size) for a in analysis.variables.get(at, ())
        }
        if load.size != self._pointer_size:
            yield from unknown(dependencies(stored))
            return
        yield from stored or UNKNOWN
        # A variable that starts as a pointer to a slot, or to a slot's name, is taken to stay one.
        if candidate and (
            analysis.concerns_slot(candidate)
            or (isinstance(candidate.value, int) and analysis.looked_up(candidate.value))
        ):
            yield candidate

    def _slots_under(self, place: PossibleValue, size: int) -> Iterator[tuple[int, Slot]]:
        """Yield (offset, slot) for each marker slot that an access of `size` bytes touches."""
        if isinstance(place.value, Slot):
            yield 0, place.value
        elif place.kind is Kind.NUMBER and isinstance(place.value, int):
            for offset in range(0, size, self._pointer_size):
                if slot := self._analysis.slots.get(place.value + offset):
                    yield offset, slot

    def _always_after(self, address: Value, slot: Slot) -> frozenset[Read]:
        """Return the loads that an address depends on along every path on which it points to a slot."""
        return _common_reads([place.depends for place in address if self._analysis.slot_of(place) == slot])

    def _store(self, store: Store, address: Value, value: Value, is_conditional: bool) -> None:
        """Apply a store to the stack, or record its effect on slots and global variables."""
        effects, analysis, pointer_size = self._effects, self._analysis, self._pointer_size
        effects.computes |= _is_computed(store.value, value)
        effects.is_blind |= LOST in address
        value = value if store.size == pointer_size else unknown(dependencies(value))
        for place in address:
            where = place.value
            if place.kind is Kind.STACK and isinstance(where, int):
                effects.stack_writes.append(where)
                for at in {where - where % pointer_size, *range(where, where + store.size, pointer_size)}:
                    self._assign(at, value if at >= where else UNKNOWN, is_conditional or len(address) > 1)
                continue
            effects.writes_memory = not numbers(address, Kind.STACK)
            if slots := list(self._slots_under(place, store.size)):
                effects.stores += [Access(slot, value, place.depends) for _, slot in slots]
            elif place.kind is Kind.NUMBER and isinstance(where, int):
                for at in range(where, where + store.size, pointer_size):
                    if kept := {candidate for candidate in value if analysis.concerns_slot(candidate)}:
                        analysis.variables[at] |= kept
            else:
                stored_slots = filter(None, map(analysis.slot_of, value))
                effects.escapes += [slot for slot in stored_slots if slot.role == "jump_over"]


def _common_reads(ways: list[frozenset[Read]]) -> frozenset[Read]:
    return frozenset.intersection(*ways) if ways else frozenset()


def _is_computed(expression: Expr, value: Value) -> bool:
    """Return whether an expression is arithmetic on the program's data, not a move, a constant or an address."""
    while isinstance(expression, Op) and expression.name == "extend":
        expression = expression.arguments[0]
    is_move = not isinstance(expression, Op) or (expression.name == "mix" and len(expression.arguments) < 2)
    if is_move:
        return False
    return all(candidate.kind in (Kind.UNKNOWN, Kind.MANY) and not candidate.depends for candidate in value)
