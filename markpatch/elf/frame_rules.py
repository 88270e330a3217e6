"""Parses and interprets DWARF call frame instructions, so that they can be copied, cut or translated.

pyelftools interprets them too, but it drops each instruction's bytes, and it reads a whole section at a time.
"""

from collections.abc import Iterator

from markpatch.classes import NamedTuple
from markpatch.elf.unwind import DAMAGE, Cursor, DamagedFramesError

REMEMBER_STATE, RESTORE_STATE, DEF_CFA_OFFSET, DEF_CFA_EXPRESSION = 0x0A, 0x0B, 0x0E, 0x0F

_NOP, _DEF_CFA, _DEF_CFA_REGISTER, _DEF_CFA_SF, _DEF_CFA_OFFSET_SF = 0, 0x0C, 0x0D, 0x12, 0x13
_ADVANCE, _OFFSET, _RESTORE = 0x40, 0x80, 0xC0  # their first operand is in their low six bits
_ADVANCES = (_ADVANCE, 0x02, 0x03, 0x04)
_SAVES = (_OFFSET, 0x05, 0x11)  # of a register at an offset from the frame address
_OTHER_REGISTER_RULES = (_RESTORE, 0x06, 0x07, 0x08, 0x09, 0x10, 0x14, 0x15, 0x16, 0x2F)
# The operands of each opcode: u and s are unsigned and signed LEB128, e is an expression, and the other letters are
# those of `struct`.
_OPERANDS = {
    **dict.fromkeys([_NOP, _ADVANCE, _RESTORE, REMEMBER_STATE, RESTORE_STATE, 0x2D], ""),
    **dict.fromkeys([_OFFSET, 0x06, 0x07, 0x08, _DEF_CFA_REGISTER, DEF_CFA_OFFSET, 0x2E], "u"),
    **dict.fromkeys([0x05, 0x09, _DEF_CFA, 0x14, 0x2F], "uu"),
    **dict.fromkeys([0x11, _DEF_CFA_SF, 0x15], "us"),
    **dict.fromkeys([0x10, 0x16], "ue"),
    0x02: "B",
    0x03: "H",
    0x04: "I",
    DEF_CFA_EXPRESSION: "e",
    _DEF_CFA_OFFSET_SF: "s",
}


class FrameInstruction(NamedTuple):
    """One call frame instruction that changes a rule."""

    address: int  # the address of the code from which the rule holds
    opcode: int
    operands: list[int]
    data: bytes


def frame_instructions(rules: bytes, start: int, code_unit: int) -> Iterator[FrameInstruction]:
    """Parse the call frame instructions for the code at `start`, leaving out nops and advances.

    Raises DamagedFramesError.
    """
    cursor, address = Cursor(rules, 0, 0), start
    try:
        while cursor.at < len(rules):
            first, opcode = cursor.at, cursor.fixed("B")
            opcode, operands = (opcode & 0xC0, [opcode & 0x3F]) if opcode & 0xC0 else (opcode, [])
            operands += [_operand(cursor, letter) for letter in _OPERANDS[opcode]]
            if opcode in _ADVANCES:
                address += operands[0] * code_unit
            elif opcode != _NOP:
                yield FrameInstruction(address, opcode, operands, rules[first : cursor.at])
    except DAMAGE as error:
        raise DamagedFramesError from error


def _operand(cursor: Cursor, letter: str) -> int:
    """Read one operand. An expression is skipped, and gives its size."""
    if letter in "us":
        return cursor.leb(signed=letter == "s")
    if letter != "e":
        return cursor.fixed(f"<{letter}")
    size = cursor.leb()
    cursor.at += size
    return size


class FrameState(NamedTuple):
    """The unwind rules that hold at one address."""

    register: int | None  # the register that the frame address (CFA) counts from; None if an expression gives it
    offset: int  # of the frame address from that register
    saved: dict[int, int | None]  # by register: its offset from the frame address, or None for any other rule


class FrameInterpreter:
    """Runs call frame instructions one at a time, and keeps the resulting rules in `state`."""

    def __init__(self, data_unit: int) -> None:
        self.state = FrameState(None, 0, {})
        self._data_unit = data_unit
        self._remembered: list[FrameState] = []

    def run(self, instruction: FrameInstruction) -> None:
        """Apply one instruction to `state`."""
        state, opcode, operands = self.state, instruction.opcode, instruction.operands
        if opcode == REMEMBER_STATE:
            self._remembered.append(state)
        elif opcode == RESTORE_STATE and self._remembered:
            state = self._remembered.pop()
        elif opcode in _SAVES:
            state = state._replace(saved=state.saved | {operands[0]: operands[1] * self._data_unit})
        elif opcode in _OTHER_REGISTER_RULES:
            state = state._replace(saved=state.saved | {operands[0]: None})
        elif opcode == DEF_CFA_EXPRESSION:
            state = state._replace(register=None)
        if opcode in (_DEF_CFA, _DEF_CFA_SF, _DEF_CFA_REGISTER):
            state = state._replace(register=operands[0])
        if opcode in (_DEF_CFA, DEF_CFA_OFFSET):
            state = state._replace(offset=operands[-1])
        elif opcode in (_DEF_CFA_SF, _DEF_CFA_OFFSET_SF):
            state = state._replace(offset=operands[-1] * self._data_unit)
        self.state = state
