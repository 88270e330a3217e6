"""Writes DWARF call frame information (CFI) for added code."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from markpatch.arch.interface import InstructionSet, SavedAt

_ADDR, _DEREF, _CONSTU, _DUP, _MUL, _NE, _BREG0 = 0x03, 0x06, 0x10, 0x12, 0x1E, 0x2E, 0x70


class StandIn(NamedTuple):
    """The state of the stack from one instruction of added code on, relative to the code that it stands for."""

    address: int
    original: int  # the address of the instruction that it stands for
    pushed: int  # how many more bytes are on the stack than at that instruction
    saved: tuple[SavedAt, ...] = ()  # the registers among those bytes
    is_call: bool = False


class FrameRules(NamedTuple):
    """How to unwind from some added code: DWARF call frame instructions, which start from no rules at all."""

    start: int
    end: int
    rules: bytes
    return_column: int
    code_unit: int = 1  # the unit of the rules' advances
    data_unit: int | None = None  # the unit of the rules' offsets; by default, minus the size of a pointer
    # the same rules for a trampoline or a stub, in a form for unwind tables other than DWARF's
    stand_ins: Sequence[StandIn] = ()
    is_for_debuggers: bool = False  # the rules need the load address, which a program's own unwinder does not add
    is_dispatcher_entry: bool = False  # whether the code is markpatch_enter, which saves all of a site's registers


def uleb(value: int) -> bytes:
    """Encode a number as unsigned LEB128."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + uleb(value >> 7)


def _sleb(value: int) -> bytes:
    groups = []
    while not -0x40 <= value < 0x40:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value & 0x7F])


def advance(distance: int) -> bytes:
    """Return the instruction that starts a new row this many code units after the last."""
    if not distance:
        return b""
    return bytes([0x40 | distance]) if distance < 0x40 else b"\x04" + distance.to_bytes(4, "little")


def same_value(register: int) -> bytes:
    """Return the instruction that says that a register holds its caller's value."""
    return b"\x08" + uleb(register)


def _value_of(register: int, expression: bytes) -> bytes:
    """Return DW_CFA_val_expression, which gives a register's value in the caller."""
    return b"\x16" + uleb(register) + uleb(len(expression)) + expression


def _plus(register: int, offset: int) -> bytes:
    """Return the DWARF expression for a register plus an offset."""
    return bytes([_BREG0 + register]) + _sleb(offset)


@functools.lru_cache(maxsize=256)
def _stack_rules(column: int, pointer_size: int, pushed: int) -> bytes:
    """Return the rules for the frame address and the stack pointer, after `pushed` bytes have been pushed."""
    # Unwinders tell frames apart by their frame address, so this one may not share that of a leaf function.
    return b"\x12" + uleb(column) + _sleb(1 - pushed // pointer_size) + _value_of(column, _plus(column, pushed))


class UnwindRuleWriter:
    """Writes rules that make added code look as if it had been called from the instruction that it stands for.

    An unwinder then goes on with that function's own rules, whatever kind they are. The return address is in the column
    of the program counter.
    """

    def __init__(self, isa: InstructionSet, start: int, load_bias: int | None) -> None:
        """Begin rules for the code at `start`. `load_bias` is what loading adds to addresses, or None if unknown."""
        self._isa, self._columns = isa, isa.architecture.columns
        self._load_bias = load_bias
        self._start = self._position = start
        self._rules = b""
        self._stand_ins: list[StandIn] = []
        self._saved: tuple[SavedAt, ...] = ()
        self._is_for_debuggers = False

    def up_to(self, end: int) -> FrameRules:
        """Return the finished rules, for code that ends at `end`."""
        frame = FrameRules(self._start, end, self._rules, self._columns.pc)
        return frame._replace(stand_ins=self._stand_ins, is_for_debuggers=self._is_for_debuggers)

    def _advance(self, address: int) -> None:
        self._rules += advance(address - self._position)
        self._position = address

    def row(self, address: int, original: int, pushed: int, return_address_at: int | None = None) -> None:
        """Start a row at `address`, for code that stands for `original` and has pushed `pushed` more bytes.

        If the code has stored `return_address(original)`, `return_address_at` is its place above the stack pointer.
        """
        self._advance(address)
        self._stand_ins.append(StandIn(address, original, pushed, self._saved))
        self._rules += _stack_rules(self._columns.stack, self._isa.pointer_size, pushed)
        if return_address_at is None:
            self._rules += _value_of(self._columns.pc, self._return_address(address, original))
        else:
            self._rules += _value_of(self._columns.pc, _plus(self._columns.stack, return_address_at) + bytes([_DEREF]))

    def inside_call(self, address: int, end: int, original: int) -> None:
        """Add a row for a call from `address` to `end`.

        An unwinder takes the rules from inside the call, but the program counter from after it.
        """
        self._advance(address + 1)
        self._stand_ins[-1] = self._stand_ins[-1]._replace(is_call=True)
        self._rules += _value_of(self._columns.pc, self._return_address(end, original))

    def saved(self, register: int, offset: int) -> None:
        """Record that, from the latest row on, a register is saved at an offset above the stack pointer."""
        expression = _plus(self._columns.stack, offset)
        self._rules += b"\x10" + uleb(register) + uleb(len(expression)) + expression
        self._set_saved((*self._saved, SavedAt(register, offset)))

    def restored(self, register: int) -> None:
        """Record that, from the latest row on, a register holds its own value again."""
        self._rules += same_value(register)
        self._set_saved(tuple(place for place in self._saved if place.register != register))

    def _set_saved(self, saved: tuple[SavedAt, ...]) -> None:
        self._saved = saved
        self._stand_ins[-1] = self._stand_ins[-1]._replace(saved=saved)

    def return_address(self, original: int) -> int:
        """Return the address to show as the return address for code that stands for `original`.

        It is a little later, since an unwinder looks for a caller's rules just before the return address.
        """
        return original + self._isa.alignment | self._isa.mode_bit

    def _return_address(self, pc: int, original: int) -> bytes:
        """Return a DWARF expression for that return address, which is evaluated with the program counter at `pc`."""
        target = self.return_address(original)
        if self._columns.pc_is_readable:
            return _plus(self._columns.pc, target - pc)
        address = bytes([_ADDR]) + (target + (self._load_bias or 0)).to_bytes(self._isa.pointer_size, "little")
        if self._load_bias is not None:
            return address
        # Debuggers add the load address to it. Any other unwinder that gets here computes 0, which ends its walk.
        self._is_for_debuggers = True
        return address + bytes([_DUP, _CONSTU]) + uleb(target) + bytes([_NE, _MUL])
