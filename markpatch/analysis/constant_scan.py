"""A quick scan of the constants that a function forms, to decide whether it is worth a full analysis."""

from collections.abc import Iterator

from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.values import FOLD
from markpatch.arch import ISAS
from markpatch.arch.neutral import Expr, Instruction, Load, Op, Transfer

_REMEMBERED = 4  # constants for each register or stack slot


def formed_addresses(analysis: ProgramAnalysis, function: Function) -> set[int] | None:
    """Return the addresses that a function may form, or None if it cannot be decoded.

    It reads the code once, in order, carrying constants forward along branches and past jumps.
    """
    tracker = _ConstantTracker(analysis, function)
    for span in sorted(function.ranges, key=lambda span: span[0] != function.entry):
        for instruction in analysis.program.sweep(function.isa, *span).values():
            if instruction is None:
                return None
            tracker.arrive(instruction)
            if register := pc_thunk_register(analysis.program, instruction):
                tracker.remember(register, [instruction.end], keep=False)
            if instruction.target:
                tracker.values(instruction.target)
            for store in instruction.stores:
                for expression in (store.address, store.value):
                    if expression:
                        tracker.values(expression)
            # Every result is computed before any register is assigned.
            results = [(register, tracker.values(expression)) for register, expression in instruction.sets]
            for register, values in results:
                tracker.remember(register, values, instruction.condition is not None)
            for store in instruction.stores:
                tracker.remember(_stack_slot_name(store.address), tracker.values(store.value), keep=True)
    return tracker.formed


def _stack_slot_name(address: Expr) -> str:
    """Return a name for the stack slot at an address expression. All other memory shares the empty name."""
    base, offset = address.arguments[:2] if isinstance(address, Op) and address.name == "add" else (address, 0)
    return f"{base}+{offset}" if isinstance(base, str) and isinstance(offset, int) else ""


class _ConstantTracker:
    """Keeps a few possible constants for each register and stack slot, and collects in `formed` all that it sees."""

    def __init__(self, analysis: ProgramAnalysis, function: Function) -> None:
        self._elf = analysis.elf
        self._mask = (1 << 8 * self._elf.pointer_size) - 1
        self._got = analysis.got if ISAS[function.isa].got_register else None
        self._got_is_spilled = False
        self._places: dict[str, list[int]] = {}
        self._at_jump_targets: dict[int, list[dict[str, list[int]]]] = {}
        self._at_indirect_branches: dict[str, list[int]] = {}
        self._after_jump = False
        self.formed: set[int] = set()

    def arrive(self, instruction: Instruction) -> None:
        """Take in the constants that jumps bring to an instruction, and save the current ones if it is a branch."""
        for earlier in self._at_jump_targets.pop(instruction.address, ()):
            for place, values in earlier.items():
                self.remember(place, values, keep=True)
        if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
            self._at_jump_targets.setdefault(instruction.target, []).append(dict(self._places))
        if self._after_jump:  # it may be a table's target, or a handler: entered with what an earlier place had
            for place, values in self._at_indirect_branches.items():
                self.remember(place, values, keep=True)
        self._after_jump = instruction.transfer in (Transfer.JUMP, Transfer.RETURN) and instruction.condition is None
        if instruction.transfer is not Transfer.NEXT and not isinstance(instruction.target, int):
            self._at_indirect_branches |= self._places

    def remember(self, place: str, values: list[int], keep: bool) -> None:
        """Assign constants to a register or stack slot. With `keep`, its earlier ones stay possible."""
        earlier = self._places.pop(place, [])
        self._got_is_spilled |= place.startswith("sp+") and self._got in values
        if kept := values + earlier if keep else values:
            self._places[place] = list(dict.fromkeys(kept))[:_REMEMBERED]

    def values(self, expression: Expr) -> list[int]:
        """Return the constants that an expression may have, and add them to `formed`."""
        if isinstance(expression, str):
            return self._places.get(expression, [])
        found = [value & self._mask for value in self._compute(expression)]
        self.formed.update(found)
        return found

    def _compute(self, expression: int | Op | Load) -> Iterator[int]:
        if isinstance(expression, int):
            yield expression
        elif isinstance(expression, Load):
            yield from self._places.get(_stack_slot_name(expression.address), ())  # spilled
            if self._got and self._got_is_spilled and _stack_slot_name(expression.address).startswith("sp+"):
                yield self._got  # such code pushes arguments, so a spill's offset keeps changing
            for address in self.values(expression.address):
                if self._elf.is_code(address, 4):  # a literal
                    yield int.from_bytes(self._elf.read(address, 4), "little", signed=True)
        else:
            operands = [self.values(argument) for argument in expression.arguments]
            if expression.name in FOLD:
                yield from (FOLD[expression.name](left, right) for left in operands[0] for right in operands[1])
            elif expression.name == "either":
                yield from operands[0] + operands[1]
            elif expression.name == "extend":
                yield from operands[0]
