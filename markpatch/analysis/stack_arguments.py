"""Finds how many bytes of arguments a function takes from the stack, where no prototype tells.

It follows the registers that point into the stack. Each is known by its distance from the stack pointer at the entry.
"""

from collections.abc import Iterator

from markpatch.analysis.clobbers import Clobbers, CodeEntry, callee_of
from markpatch.arch import ISAS
from markpatch.arch.calling_convention import RecordPassing
from markpatch.arch.code import STUBS
from markpatch.arch.neutral import SP, Expr, Instruction, Load, Op, Trait, Transfer

Offsets = dict[str, int]

_MOST_INSTRUCTIONS = 5000


class _UnboundedError(Exception):
    """The function may reach any number of bytes, as through the address of an argument."""


def stack_argument_size(clobbers: Clobbers, entry: CodeEntry, may_hand_on: bool) -> int | None:
    """Return how many bytes of stack arguments a function reads or writes, or None if that cannot be told.

    With `may_hand_on`, a tail call of another file's function is taken to use no more of them.
    """
    try:
        return _StackWalk(clobbers, entry, may_hand_on).size()
    except _UnboundedError:
        return None


class _StackWalk:
    """One pass over the code that a function reaches by jumps."""

    def __init__(self, clobbers: Clobbers, entry: CodeEntry, may_hand_on: bool) -> None:
        self._clobbers, self._program, self._entry, self._may_hand_on = clobbers, clobbers.program, entry, may_hand_on
        self._isa, convention = ISAS[entry.isa], STUBS[entry.isa].convention
        self._first = self._end = convention.first_on_stack
        # Under this convention, a function pushes register arguments so that they adjoin those on the stack.
        is_split = convention.records is RecordPassing.SPLIT
        self._lowest = self._first - len(convention.integers) * convention.pointer_size * is_split

    def size(self) -> int:
        """Return the distance from the first argument to the end of the last that is used."""
        waiting, seen = [(self._entry, {SP: 0})], set[int]()
        while waiting:
            (isa, address), offsets = waiting.pop()
            if address in seen:
                continue
            seen.add(address)
            instruction = self._program.instruction(isa, address)
            if instruction is None or len(seen) > _MOST_INSTRUCTIONS:
                raise _UnboundedError
            if ways := self._program.flag_ways.get(address):
                waiting += [(CodeEntry(isa, way), offsets) for way in ways]
                continue
            waiting += self._successors(instruction, offsets, self._step(instruction, offsets))
        return self._end - self._first

    def _successors(
        self, instruction: Instruction, before: Offsets, after: Offsets
    ) -> Iterator[tuple[CodeEntry, Offsets]]:
        transfer, following = instruction.transfer, CodeEntry(instruction.isa, instruction.end)
        if transfer is Transfer.CALL:
            function = self._program.function_containing(instruction.address, instruction.isa)
            if not function or (instruction.end in function and not self._program.is_data(instruction.end)):
                yield following, self._after_call(instruction, before)
        elif instruction.falls_through:
            yield following, after if transfer is Transfer.NEXT else before
        if transfer is not Transfer.JUMP or self._clobbers.is_harmless(instruction):
            return
        if isinstance(instruction.target, int) and not self._clobbers.leads_outside(instruction):
            yield callee_of(instruction), after
        elif not (self._may_hand_on and self._clobbers.leads_outside(instruction)):
            raise _UnboundedError

    def _after_call(self, call: Instruction, offsets: Offsets) -> Offsets:
        """Return the offsets once a call has returned. Unwind tables show what the callee has popped."""
        depth = self._program.stack_depth(call.end) if self._isa.stack_arguments else None
        return offsets if depth is None or depth < 0 else offsets | {SP: self._first - depth}

    def _step(self, instruction: Instruction, offsets: Offsets) -> Offsets:
        """Note an instruction's accesses to the stack, and return the offsets after it."""
        values = [instruction.target, *(value for _, value in instruction.sets)]
        values += [store.value for store in instruction.stores]
        accesses = [(load.address, load.size) for value in values for load in _loads_in(value)]
        accesses += [(store.address, store.size) for store in instruction.stores]
        if "[" in instruction.operands and not (accesses or instruction.sets or instruction.traits & Trait.PADDING):
            raise _UnboundedError  # The lifter has no model of it.
        for address, size in accesses:
            if (offset := self._offset_of(address, offsets)) is not None:
                self._end = max(self._end, offset + size)
            elif (base := self._offset_of(address, offsets, is_indexed=True)) is not None and base >= self._lowest:
                raise _UnboundedError
        after = dict(offsets)
        for register, value in instruction.sets:
            if (offset := self._offset_of(value, offsets)) is None:
                after.pop(register, None)
            else:
                after[register] = offset
            lowest = self._first if register in self._isa.frame_registers else self._lowest
            pointer = self._offset_of(value, offsets, is_indexed=True)
            if register != SP and pointer is not None and pointer >= lowest:
                raise _UnboundedError
        return after

    def _offset_of(self, value: Expr, offsets: Offsets, is_indexed: bool = False) -> int | None:
        """Return where in the stack a value points, if it does. With `is_indexed`, any index counts as 0."""
        if isinstance(value, str):
            return offsets.get(value)
        if not isinstance(value, Op) or value.name not in ("add", "sub"):
            return None
        left, right = value.arguments
        base, bits = self._offset_of(left, offsets, is_indexed), 8 * self._isa.pointer_size
        if isinstance(right, int) and base is not None:
            amount = (right + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
            return base + amount if value.name == "add" else base - amount
        if not is_indexed:
            return None
        return self._offset_of(right, offsets, is_indexed) if base is None else base


def _loads_in(value: Expr | None) -> Iterator[Load]:
    if isinstance(value, Load):
        yield value
        yield from _loads_in(value.address)
    elif isinstance(value, Op):
        for argument in value.arguments:
            yield from _loads_in(argument)
