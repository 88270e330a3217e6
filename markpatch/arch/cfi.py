"""Writes DWARF call frame information (CFI) for added code.

The rules make added code look as if it had been called from the instruction that it stands for. An unwinder then goes
on with that function's own rules, whatever kind they are. The return address is in the column of the program counter.
"""

import array
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence

from markpatch.arch.interface import InstructionSet, SavedAt
from markpatch.classes import NamedTuple, dataclass
from markpatch.templates import wrapped_words

_ADDR, _DEREF, _CONST4U, _CONST4S, _CONST8U, _CONSTU, _CONSTS = 0x03, 0x06, 0x0C, 0x0D, 0x0E, 0x10, 0x11
_MUL, _PLUS, _NE, _BREG0 = 0x1E, 0x22, 0x2E, 0x70
_DUP, _SWAP, _ROT, _PLUS_UCONST, _BRA, _EQ = 0x12, 0x16, 0x17, 0x23, 0x28, 0x29


class StandIn(NamedTuple):
    """The state of the stack from one instruction of added code on, relative to the code that it stands for."""

    address: int
    original: int  # the address of the instruction that it stands for
    pushed: int  # how many more bytes are on the stack than at that instruction
    saved: tuple[SavedAt, ...] = ()  # the registers among those bytes
    call_size: int = 0  # the size of the instruction, if that is a call
    return_address_at: int | None = None  # where above the stack pointer the code has stored `shown_return_address`


class FrameRules(NamedTuple):
    """How to unwind from some added code: DWARF call frame instructions, which start from no rules at all."""

    start: int
    end: int
    rules: bytes
    return_column: int
    code_unit: int = 1  # the unit of the rules' advances
    data_unit: int | None = None  # the unit of the rules' offsets; by default, minus the size of a pointer
    rows: Sequence[StandIn] = ()  # of a trampoline or a stub; they count from `start` and from `origin`
    origin: int = 0
    is_for_debuggers: bool = False  # the rules need the load address, which a program's own unwinder does not add
    is_dispatcher_entry: bool = False  # whether the code is markpatch_enter, which saves all of a site's registers

    @property
    def stand_ins(self) -> list[StandIn]:
        """The rules of a trampoline or a stub, in a form for unwind tables other than DWARF's."""
        return [
            row._replace(address=self.start + row.address, original=self.origin + row.original) for row in self.rows
        ]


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


def _stack_rules(column: int, pointer_size: int, pushed: int) -> bytes:
    """Return the rules for the frame address and the stack pointer, after `pushed` bytes have been pushed."""
    # Unwinders tell frames apart by their frame address, so this one may not share that of a leaf function.
    return b"\x12" + uleb(column) + _sleb(1 - pushed // pointer_size) + _value_of(column, _plus(column, pushed))


def _saving_rules(column: int, before: Sequence[SavedAt], after: Sequence[SavedAt]) -> bytes:
    """Return the rules for the registers that are saved above the stack pointer, or restored, between two rows."""
    rules = b"".join(same_value(place.register) for place in before if place not in after)
    for place in after:
        if place not in before:
            expression = _plus(column, place.offset)
            rules += b"\x10" + uleb(place.register) + uleb(len(expression)) + expression
    return rules


def rules_past_marks(isa: InstructionSet, depths: Mapping[int, int]) -> bytes:
    """Return the rules for code whose return address lies under any number of stack marks.

    A mark is a word that points just above itself. `depths` gives, by the offset of each instruction, how many more
    bytes have been pushed on top of the marks.
    """
    columns = isa.architecture.columns
    # Step over one word, and go round again if that word was the address after it.
    step = bytes([_DUP, _DEREF, _SWAP, _PLUS_UCONST, isa.pointer_size, _DUP, _ROT, _EQ, _BRA])
    loop = step + (-len(step) - 2).to_bytes(2, "little", signed=True)
    rules, position = bytes([0x80 | columns.return_address, 1]), 0  # DW_CFA_offset: one word below the frame address
    for offset, depth in depths.items():
        expression = _plus(columns.stack, depth) + loop
        rules += advance(offset - position) + b"\x0f" + uleb(len(expression)) + expression  # DW_CFA_def_cfa_expression
        position = offset
    return rules


def leaf_frame(isa: InstructionSet, code: range) -> FrameRules:
    """Return the rules for a function that uses no stack, and leaves its return address where the call has put it."""
    columns = isa.architecture.columns
    rules = bytes([0x0C, columns.stack, isa.pointer_size * isa.pushes_return_address])  # DW_CFA_def_cfa
    if isa.pushes_return_address:
        rules += bytes([0x80 | columns.return_address, 1])  # DW_CFA_offset
    return FrameRules(code.start, code.stop, rules, columns.return_address)


def shown_return_address(isa: InstructionSet, original: int) -> int:
    """Return the address to show as the return address for code that stands for the instruction at `original`.

    It is a little later, since an unwinder looks for a caller's rules just before the return address.
    """
    return original + isa.alignment | isa.mode_bit


def frame_standing_for(isa: InstructionSet, code: range, original: int, load_bias: int) -> FrameRules:
    """Return the rules for code that uses no stack, and all of which stands for the instruction at `original`."""
    columns = isa.architecture.columns
    return_address = bytes([_CONSTU]) + uleb(shown_return_address(isa, original + load_bias))
    rules = _stack_rules(columns.stack, isa.pointer_size, 0) + _value_of(columns.pc, return_address)
    return FrameRules(code.start, code.stop, rules, columns.pc, rows=[StandIn(0, 0, 0)], origin=original)


class FrameTemplate:
    """The unwind rules of every trampoline or stub that has some rows, wherever it is and whatever it stands for.

    Only one number differs among those, the *locator*. It is the address of the original code, or where the rules can
    read the program counter, the distance from the added code to there.
    """

    def __init__(self, isa: InstructionSet, rows: Sequence[StandIn], size: int, load_bias: int | None) -> None:
        """Encode the rows of `size` bytes. They count from the start of the added code and of the original code.

        `load_bias` is what loading adds to addresses, or None if that is not known.
        """
        self._isa, self._columns, self._rows, self._load_bias = isa, isa.architecture.columns, rows, load_bias
        self._locator_size = 4 if self._columns.pc_is_readable else isa.pointer_size
        self.size = size
        self.is_for_debuggers = False
        self._parts = [b""]  # the locator goes between each two
        self._position, self._return_rule = 0, [b""]
        for index, row in enumerate(rows):
            self._add_row(row, rows[index - 1] if index else None)

    def locators(self, starts: Iterable[int], origins: Iterable[int]) -> "array.array[int]":
        """Return the locator for the code at each start, which stands for that at its origin."""
        if self._columns.pc_is_readable:
            return wrapped_words(map(operator.sub, origins, starts), self._locator_size)
        return wrapped_words(map(operator.add, origins, itertools.repeat(self._load_bias or 0)), self._locator_size)

    @property
    def locator_offsets(self) -> list[int]:
        """Where the call frame instructions hold the locator."""
        ends = itertools.accumulate(len(part) + self._locator_size for part in self._parts[:-1])
        return [end - self._locator_size for end in ends]

    def filled(self, start: int, origin: int) -> FrameRules:
        """Return the rules for the code at `start`, which stands for the code from `origin` on."""
        rules, end = self.locators([start], [origin]).tobytes().join(self._parts), start + self.size
        return FrameRules(start, end, rules, self._columns.pc, 1, None, self._rows, origin, self.is_for_debuggers)

    def _add_row(self, row: StandIn, before: StandIn | None) -> None:
        """Add the rules in which a row differs from the one before."""
        stack = self._columns.stack
        if before is None or row.pushed != before.pushed:
            self._add_rule(row.address, [_stack_rules(stack, self._isa.pointer_size, row.pushed)])
        if saving := _saving_rules(stack, before.saved if before else (), row.saved):
            self._add_rule(row.address, [saving])
        self._set_return_address(row.address, self._return_address(row, row.address))
        if row.call_size:  # An unwinder takes the rules from inside a call, but the program counter from after it.
            self._set_return_address(row.address + 1, self._return_address(row, row.address + row.call_size))

    def _add_rule(self, address: int, parts: list[bytes]) -> None:
        """Add a rule that holds from an address on. The locator goes between its parts."""
        self._parts[-1] += advance(address - self._position) + parts[0]
        self._parts += parts[1:]
        self._position = address

    def _set_return_address(self, address: int, expression: list[bytes]) -> None:
        """Have an expression give the return address from an address on, unless it does so already."""
        size = sum(map(len, expression)) + self._locator_size * (len(expression) - 1)
        rule = [b"\x16" + uleb(self._columns.pc) + uleb(size) + expression[0], *expression[1:]]
        if rule != self._return_rule:
            self._add_rule(address, rule)
            self._return_rule = rule

    def _return_address(self, row: StandIn, pc: int) -> list[bytes]:
        """Return the parts of a DWARF expression for a row's return address, given the program counter's offset."""
        if row.return_address_at is not None:
            return [_plus(self._columns.stack, row.return_address_at) + bytes([_DEREF])]
        offset = shown_return_address(self._isa, row.original)
        if self._columns.pc_is_readable:
            return [_plus(self._columns.pc, offset - pc) + bytes([_CONST4S]), bytes([_PLUS])]
        adding = bytes([_CONSTS]) + _sleb(offset) + bytes([_PLUS])
        if self._load_bias is not None:
            return [bytes([_ADDR]), adding]
        # Debuggers add the load address to DW_OP_addr. Any other unwinder that gets here computes 0, and so stops.
        self.is_for_debuggers = True
        constant = _CONST8U if self._locator_size == 8 else _CONST4U
        return [bytes([_ADDR]), adding + bytes([_ADDR]), bytes([constant]), bytes([_NE, _MUL])]


@dataclass(slots=True)
class FrameSeries:
    """Some pieces of added code that have one template. Tables are written for a whole series at a time."""

    template: FrameTemplate
    starts: list[int]
    origins: list[int]  # the address of the original code that each piece stands for


def frames_of(series: Iterable[FrameSeries]) -> list[FrameRules]:
    """Return the rules of each piece of code in some series, in order of address."""
    frames = (frame for each in series for frame in map(each.template.filled, each.starts, each.origins))
    return sorted(frames, key=lambda frame: frame.start)
