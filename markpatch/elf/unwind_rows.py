"""Works out the registers of a function's caller from .eh_frame, as an unwinder does."""

import operator
from collections.abc import Callable, Mapping

from markpatch.classes import NamedTuple
from markpatch.elf.frame_rules import (
    DEF_CFA_EXPRESSION,
    REMEMBER_STATE,
    RESTORE_STATE,
    FrameInstruction,
    FrameInterpreter,
    FrameState,
    frame_instructions,
)
from markpatch.elf.unwind import DAMAGE, Cursor, DamagedFramesError, FrameDescription

WordReader = Callable[[int], int]  # gives the word at an address, or raises KeyError

_UNDEFINED, _SAME_VALUE, _REGISTER, _EXPRESSION, _VAL_EXPRESSION = 0x07, 0x08, 0x09, 0x10, 0x16
_RESTORES, _OFFSETS, _VAL_OFFSETS = (0xC0, 0x06), (0x80, 0x05, 0x11), (0x14, 0x15)
_REGISTER_RULES = (_UNDEFINED, _SAME_VALUE, _REGISTER, _EXPRESSION, _VAL_EXPRESSION, *_OFFSETS, *_VAL_OFFSETS)
_AUGMENTATION = 9  # its offset in a CIE

# The operations of DWARF expressions that compilers, C libraries and markpatch use in unwind rules.
_ADDR, _DEREF, _CONSTU, _CONSTS, _DUP, _DROP, _PLUS_UCONST = 0x03, 0x06, 0x10, 0x11, 0x12, 0x13, 0x23
_LITERALS, _BASE_REGISTERS = range(0x30, 0x50), range(0x70, 0x90)
_CONSTANTS = {0x08: "B", 0x09: "b", 0x0A: "<H", 0x0B: "<h", 0x0C: "<I", 0x0D: "<i", 0x0E: "<Q", 0x0F: "<q"}
_OPERATORS: dict[int, Callable[[int, int], int]] = {
    0x1A: operator.and_,
    0x1C: operator.sub,
    0x1E: operator.mul,
    0x22: operator.add,
    0x24: lambda value, bits: value << min(bits, 64),
    0x2A: operator.ge,
    0x2E: operator.ne,
}


class UnwindRow(NamedTuple):
    """The rules that hold at one address. Registers are given by their DWARF numbers."""

    frame: FrameState  # says where the frame address is
    frame_expression: FrameInstruction | None  # gives the frame address, if `frame` does not
    rules: dict[int, FrameInstruction]  # a register with no rule keeps its value
    data_unit: int
    return_column: int
    is_signal_frame: bool  # the caller was interrupted, so its program counter is no return address

    @property
    def is_outermost(self) -> bool:
        """Whether the function has no caller, as the first of a thread does not."""
        rule = self.rules.get(self.return_column)
        return rule is not None and rule.opcode == _UNDEFINED

    def caller(self, registers: Mapping[int, int], read: WordReader, stack: int, pointer_size: int) -> dict[int, int]:
        """Return those of the caller's registers that can be known. `stack` is the number of the stack pointer.

        Raises DamagedFramesError if the frame itself cannot be found.
        """
        try:
            if self.frame.register is not None:
                address = registers[self.frame.register] + self.frame.offset
            elif self.frame_expression:
                address = _evaluate(self.frame_expression, [], registers, read, pointer_size)
            else:
                raise DamagedFramesError
        except DAMAGE as error:
            raise DamagedFramesError from error
        found = {**registers, stack: address}
        for number, rule in self.rules.items():
            try:
                found[number] = self._value(rule, address, registers, read, pointer_size)
            except DAMAGE:
                found.pop(number, None)
        return found

    def _value(
        self, rule: FrameInstruction, frame: int, registers: Mapping[int, int], read: WordReader, pointer_size: int
    ) -> int:
        """Return the value that a rule gives its register. Raises one of DAMAGE if that is not known."""
        opcode = rule.opcode
        if opcode in (_SAME_VALUE, _REGISTER):
            return registers[rule.operands[-1]]
        if opcode == _UNDEFINED:
            raise ValueError("the register has no value")
        if opcode in (_EXPRESSION, _VAL_EXPRESSION):
            value = _evaluate(rule, [frame], registers, read, pointer_size)
        else:
            value = frame + rule.operands[1] * self.data_unit
        return value if opcode == _VAL_EXPRESSION or opcode in _VAL_OFFSETS else read(value)


def row_at(description: FrameDescription, offset: int) -> UnwindRow:
    """Return the rules at an offset in the code that an FDE describes. Raises DamagedFramesError."""
    initial = list(frame_instructions(description.initial_rules, 0, description.code_unit))
    own = frame_instructions(description.entry.data[description.head_size :], 0, description.code_unit)
    initial_rules = {each.operands[0]: each for each in initial if each.opcode in _REGISTER_RULES}
    interpreter = FrameInterpreter(description.data_unit)
    rules: dict[int, FrameInstruction] = {}
    expression: FrameInstruction | None = None
    remembered: list[tuple[dict[int, FrameInstruction], FrameInstruction | None]] = []
    for instruction in (*initial, *own):
        if instruction.address > offset:
            break
        interpreter.run(instruction)
        opcode = instruction.opcode
        if opcode == REMEMBER_STATE:
            remembered.append((dict(rules), expression))
        elif opcode == RESTORE_STATE and remembered:
            rules, expression = remembered.pop()
        elif opcode == DEF_CFA_EXPRESSION:
            expression = instruction
        elif opcode in _REGISTER_RULES:
            rules[instruction.operands[0]] = instruction
        elif opcode in _RESTORES and (number := instruction.operands[0]) in initial_rules:
            rules[number] = initial_rules[number]
        elif opcode in _RESTORES:
            rules.pop(instruction.operands[0], None)
    is_signal_frame = b"S" in description.common.data[_AUGMENTATION:].partition(b"\0")[0]
    units = description.data_unit, description.return_column
    return UnwindRow(interpreter.state, expression, rules, *units, is_signal_frame)


def row_of(state: FrameState, return_column: int) -> UnwindRow:
    """Return the row for a frame whose registers are all kept, lost, or saved at offsets from the frame address."""
    rules = {
        number: FrameInstruction(0, _UNDEFINED if offset is None else _OFFSETS[0], [number, offset or 0], b"")
        for number, offset in state.saved.items()
    }
    return UnwindRow(state, None, rules, 1, return_column, is_signal_frame=False)


def _evaluate(
    rule: FrameInstruction, stack: list[int], registers: Mapping[int, int], read: WordReader, pointer_size: int
) -> int:
    """Return the value of the expression with which a rule ends. Raises one of DAMAGE."""
    cursor = Cursor(rule.data[len(rule.data) - rule.operands[-1] :], 0, pointer_size)
    while cursor.at < len(cursor.data):
        operation = cursor.fixed("B")
        if operation == _DROP:
            stack.pop()
        else:
            stack.append(_operate(operation, cursor, stack, registers, read) % (1 << 8 * pointer_size))
    return stack[-1]


def _operate(operation: int, cursor: Cursor, stack: list[int], registers: Mapping[int, int], read: WordReader) -> int:
    """Take an operation's operands from the expression and from its stack, and return the value that it pushes."""
    if operation in _BASE_REGISTERS:
        return registers[operation - _BASE_REGISTERS.start] + cursor.leb(signed=True)
    if operation in _LITERALS:
        return operation - _LITERALS.start
    if operation in _CONSTANTS:
        return cursor.fixed(_CONSTANTS[operation])
    if operation in (_CONSTU, _CONSTS):
        return cursor.leb(signed=operation == _CONSTS)
    if operation == _ADDR:
        return cursor.encoded(0)
    if operation == _DEREF:
        return read(stack.pop())
    if operation == _DUP:
        return stack[-1]
    if operation == _PLUS_UCONST:
        return stack.pop() + cursor.leb()
    second = stack.pop()
    return _OPERATORS[operation](stack.pop(), second)
