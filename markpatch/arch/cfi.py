"""DWARF unwinding rules for added code."""

import functools

from markpatch.arch.interface import InstructionSet

_ADDR, _DEREF, _CONSTU, _DUP, _MUL, _NE, _BREG0 = 0x03, 0x06, 0x10, 0x12, 0x1E, 0x2E, 0x70


def uleb(value: int) -> bytes:
    """A number in seven bits to a byte."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + uleb(value >> 7)


def _sleb(value: int) -> bytes:
    groups = []
    while not -0x40 <= value < 0x40:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value & 0x7F])


def _value_of(register: int, expression: bytes) -> bytes:
    return b"\x16" + uleb(register) + uleb(len(expression)) + expression


def _plus(register: int, offset: int) -> bytes:
    return bytes([_BREG0 + register]) + _sleb(offset)


@functools.lru_cache(maxsize=256)
def _stack_rules(column: int, word: int, pushed: int) -> bytes:
    # Unwinders tell frames apart by their frame address, so this one may not share that of a leaf function.
    return b"\x12" + uleb(column) + _sleb(1 - pushed // word) + _value_of(column, _plus(column, pushed))


class Interruption:
    """Rules that make added code look as if the file's own code had called it, from the place that it stands for.

    An unwinder then goes on with that function's own rules, whatever kind they are. The return address
    is in the column of the program counter.
    """

    def __init__(self, isa: InstructionSet, start: int, is_position_independent: bool) -> None:
        self._isa, self._columns = isa, isa.architecture.columns
        self._is_position_independent = is_position_independent
        self._position = start
        self.rules = b""

    def _advance(self, address: int) -> None:
        distance, self._position = address - self._position, address
        if distance:
            self.rules += bytes([0x40 | distance]) if distance < 0x40 else b"\x04" + distance.to_bytes(4, "little")

    def row(self, address: int, original: int, pushed: int) -> None:
        """From `address` on, it stands for `original`, and the stack pointer is `pushed` bytes below that code's."""
        self._advance(address)
        self.rules += _stack_rules(self._columns.stack, self._isa.word, pushed)
        self.rules += _value_of(self._columns.pc, self._return_address(address, original))

    def inside_call(self, address: int, end: int, original: int) -> None:
        """For a call from `address` to `end`: an unwinder takes the rules from inside it, and the pc from after it."""
        self._advance(address + 1)
        self.rules += _value_of(self._columns.pc, self._return_address(end, original))

    def return_address_at(self, offset: int) -> None:
        """In the latest row, `return_address` of the original place is this far above the stack pointer."""
        self.rules += _value_of(self._columns.pc, _plus(self._columns.stack, offset) + bytes([_DEREF]))

    def saved(self, register: int, offset: int) -> None:
        """From the latest row on, a register is this far above the stack pointer."""
        expression = _plus(self._columns.stack, offset)
        self.rules += b"\x10" + uleb(register) + uleb(len(expression)) + expression

    def restored(self, register: int) -> None:
        """From the latest row on, a register holds its own value again."""
        self.rules += b"\x08" + uleb(register)

    def return_address(self, original: int) -> int:
        """An unwinder looks for a caller's rules just before its return address."""
        return original + self._isa.alignment | self._isa.mode_bit

    def _return_address(self, pc: int, original: int) -> bytes:
        target = self.return_address(original)
        if self._columns.pc_is_readable:
            return _plus(self._columns.pc, target - pc)
        address = bytes([_ADDR]) + target.to_bytes(self._isa.word, "little")
        if not self._is_position_independent:
            return address
        # Debuggers add the load address to it. A program's own unwinder does not, and gets 0, which ends its walk.
        return address + bytes([_DUP, _CONSTU]) + uleb(target) + bytes([_NE, _MUL])
