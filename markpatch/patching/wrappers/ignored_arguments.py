"""Finds the arguments that a function ignores and its wrapper uses, where callers show nothing of what they pass.

clang passes any value for an argument that it has seen to be unused. A register that no caller sets gives that away,
which conventions.py looks for. But a narrow integer is passed as 0, and the stack always holds something.
"""

from collections.abc import Callable, Sequence

from markpatch.analysis.callers import DirectCall
from markpatch.analysis.clobbers import CodeEntry
from markpatch.analysis.memory_accesses import Base, FileAccesses, MemorySpan
from markpatch.analysis.opaque_calls import OpaqueCalls
from markpatch.analysis.register_arguments import RegisterArguments
from markpatch.analysis.register_flow import RegisterFlow, Uses
from markpatch.arch import ISAS
from markpatch.arch.calling_convention import ArgumentKind
from markpatch.arch.code import STUBS
from markpatch.arch.scratch import Registers
from markpatch.model import Memory, Register
from markpatch.patching.wrappers.pairs import WrapperPair

_NARROWEST_UNEXTENDED = 4  # bytes
_ZERO = [MemorySpan(Base.FILE, 0, 1)]  # an argument of 0, as `Accesses` has it


class IgnoredArguments:
    """Checks one wrapper. `informed_calls` gives the calls that were optimized with the original's code in sight."""

    def __init__(self, pair: WrapperPair, informed_calls: Callable[[], Sequence[DirectCall]]) -> None:
        self._pair, self._informed_calls = pair, informed_calls
        self._convention = STUBS[pair.original.isa].convention
        self._in_target, self._in_fix = FileAccesses(pair.analysis), FileAccesses(pair.fix_analysis)

    def first(self) -> int | None:
        """Return the position of the first such argument, counted from 1, if there is one."""
        prototype, described = self._pair.prototype, self._pair.original_prototype
        if prototype is None or prototype.arguments is None:
            return None
        placed = zip(prototype.arguments, self._convention.places(prototype.arguments, 0), strict=True)
        for position, (kind, places) in enumerate(placed, 1 - prototype.has_hidden_pointer):
            # clang describes no place for an unused parameter. It may lose track of one that is used, too.
            is_unlocated = described is not None and position in described.unlocated
            registers = self._pair.scratch.named_in(" ".join(it.name for it in places if isinstance(it, Register)))
            if registers:
                is_ignored = self._is_ignored_in(registers, kind, is_unlocated)
            elif places and isinstance(places[0], Memory):
                is_ignored = self._is_ignored_on_stack(places[0].displacement, kind, is_unlocated)
            else:
                continue
            if is_ignored and position:
                return position
        return None

    def _is_ignored_in(self, registers: Registers, kind: ArgumentKind, is_unlocated: bool) -> bool:
        pair = self._pair
        if kind.size >= _NARROWEST_UNEXTENDED and not is_unlocated:
            return False
        original = self._uses(pair.reliance.flow, pair.original, registers)
        wrapper = self._uses(pair.wrapper_flow, pair.wrapper, registers)
        if original.read or original.returned or not (wrapper.inputs or wrapper.returned):
            return False
        # Whatever it leaves in a register seems to be handed on to its callees.
        return is_unlocated or not original.inputs or self._is_always_zero(min(registers))

    def _uses(self, flow: RegisterFlow, function: CodeEntry, registers: Registers) -> Uses:
        """Return what becomes of some arguments. Only those that are left as the result count as returned."""
        uses, prototype = flow.uses_from(*function, registers, are_arguments=True), self._pair.prototype
        if prototype and prototype.result_registers is not None:
            uses.returned &= prototype.result_registers
        return uses

    def _is_always_zero(self, register: str) -> bool:
        """Return whether each informed call passes 0 in a register."""
        order = ISAS[self._pair.original.isa].argument_registers
        if register not in order:
            return False
        for call in self._informed_calls():
            own = self._in_target.of(call.caller).at.get(call.instruction.address) if call.caller else None
            if own is None or own.arguments[order.index(register)] != _ZERO:
                return False
        return True

    def _is_ignored_on_stack(self, offset: int, kind: ArgumentKind, is_unlocated: bool) -> bool:
        pair, argument = self._pair, MemorySpan(Base.FRAME, offset, kind.size)
        # The lifter does not show every load of a floating-point number.
        if not _loads(self._in_fix, pair.wrapper, argument) and not (kind.is_float and is_unlocated):
            return False
        if pair.is_local and RegisterArguments(pair.reliance, pair.original).may_take_any:
            return False  # Its arguments are elsewhere.
        used = pair.stack_used_by_original
        if used is not None and offset >= self._convention.first_on_stack + used:
            return True
        exits = OpaqueCalls(pair.analysis, pair.clobbers).exits_of(pair.original)
        are_all_seen = used is not None and all(each.falls_through for each in exits)
        return (is_unlocated or are_all_seen) and _loads(self._in_target, pair.original, argument) is False


def _loads(file: FileAccesses, entry: CodeEntry, argument: MemorySpan) -> bool | None:
    """Return whether a function's own instructions load any of an argument, or None if its bounds are unknown."""
    function = file.analysis.program.function_containing(entry.address, entry.isa)
    if function is None:
        return None
    return any(map(argument.overlaps, file.of(function).all(are_stores=False)))
