"""Works out from a DWARF location expression where an object is, in terms of the registers at a hit.

An expression is a program for a stack machine. It is run here on sums in place of numbers. What does not come to a
register plus a constant, with any loads after that, is not understood.
"""

from collections.abc import Callable

from markpatch.arch.stubs import ProbeStubs
from markpatch.dwarf.constants import Operator
from markpatch.dwarf.entries import Expression, Operation
from markpatch.layouts.dispatcher import FIRST_VECTOR, NO_REGISTER, OPERAND_RELATIVE, OPERAND_THREAD
from markpatch.probes.fields import Location
from markpatch.probes.values.storage import (
    OPTIMIZED_OUT,
    Computed,
    Constant,
    InMemory,
    Lost,
    Pieces,
    Storage,
    UnknownValueError,
    constant,
    is_constant,
    loaded,
    plus,
)

_SERIES = 32  # of literals, and of registers
_NOT_UNDERSTOOD = "the compiler describes it by a computation that a hit cannot make"


def register_in(operation: Operation) -> int | None:
    """Return the DWARF number of the register that an operation says an object is in."""
    if operation.code == Operator.REGX:
        return operation.first
    return operation.code - Operator.REG0 if 0 <= operation.code - Operator.REG0 < _SERIES else None


class Machine:
    """Evaluates the expressions that hold at one instruction. A subclass says what the frame is there.

    The methods that return a sum raise UnknownValueError.
    """

    def __init__(self, stubs: ProbeStubs, thread_offset: Callable[[int], int]) -> None:
        """`thread_offset` gives the distance from the thread pointer for an offset among the file's thread-locals."""
        self._stubs, self._thread_offset = stubs, thread_offset
        self._word_bits = 8 * stubs.isa.pointer_size

    def frame_base(self) -> Location:
        """Return what the function's DW_OP_fbreg counts from."""
        raise UnknownValueError(_NOT_UNDERSTOOD)

    def frame_address(self) -> Location:
        """Return the CFA, which is the stack pointer from before the call."""
        raise UnknownValueError(_NOT_UNDERSTOOD)

    def base_register(self, number: int) -> Location:
        """Return the value of a register that an address or a number is computed from."""
        return self.register(number).value

    def register_at_entry(self, number: int) -> Location:
        """Return the value that a register had when the function was called."""
        raise UnknownValueError("the register that it came in has been used for something else")

    def register(self, number: int) -> Computed:
        """Return the storage that is the register with a DWARF number."""
        name = self._stubs.dwarf_registers.get(number)
        if name is None or (saved := self._stubs.saved(name)) is None:
            raise UnknownValueError("it is in a register that a hit cannot read")
        bit_count = 8 * saved.size if saved.offset >= FIRST_VECTOR else self._word_bits
        return Computed(Location(0, saved.offset), bit_count)

    def thread_local(self, offset: int) -> Location:
        """Return the address of the variable at an offset among the file's thread-locals."""
        return constant(self._thread_offset(offset))._replace(flags=OPERAND_THREAD)

    def storage(self, expression: Expression) -> Storage:
        """Return where an expression says that its object is."""
        parts, start = [], 0
        for at, operation in enumerate(expression):
            if operation.code == Operator.PIECE:
                parts.append((8 * operation.first, self._piece(expression[start:at])))
            elif operation.code == Operator.BIT_PIECE:
                part = self._piece(expression[start:at])
                if operation.second and isinstance(part, Computed):
                    part = part._replace(skipped=part.skipped + operation.second)
                elif operation.second:
                    part = Lost(_NOT_UNDERSTOOD)
                parts.append((operation.first, part))
            else:
                continue
            start = at + 1
        return Pieces(tuple(parts)) if parts else self._piece(expression)

    def _piece(self, expression: Expression) -> Storage:
        """Return the storage for an expression that has no pieces."""
        if not expression:
            return OPTIMIZED_OUT
        try:
            if len(expression) == 1 and (number := register_in(expression[0])) is not None:
                return self.register(number)
            if len(expression) == 1 and expression[0].code == Operator.IMPLICIT_VALUE:
                return Constant(int.from_bytes(expression[0].data, "little"))
            if expression[-1].code != Operator.STACK_VALUE:
                return InMemory(self.sum(expression))
            return self._computed(expression[:-1])
        except UnknownValueError as why:
            return Lost(str(why))

    def _computed(self, expression: Expression) -> Storage:
        """Return the number that an expression computes. It may end by taking some of the bits of a sum."""
        bit_count, skipped = self._word_bits, 0
        while expression and expression[-1].code == Operator.CONVERT:
            bit_count, expression = min(bit_count, 8 * expression[-1].first), expression[:-1]
        if len(expression) > 2 and expression[-1].code == Operator.SHR:
            distance = self.sum(expression[-2:-1])
            if is_constant(distance) and 0 <= distance.displacement < self._word_bits:
                skipped, expression = distance.displacement, expression[:-2]
        value = self.sum(expression)
        if is_constant(value) and (bit_count, skipped) == (self._word_bits, 0):
            return Constant(value.displacement)
        return Computed(value, min(skipped + bit_count, self._word_bits), skipped)

    def sum(self, expression: Expression) -> Location:
        """Return the number or the address that an expression computes."""
        stack: list[Location] = []
        for operation in expression:
            if (pushed := self._operand(operation)) is not None:
                stack.append(pushed)
            elif stack and (changed := self._unary(operation, stack[-1])) is not None:
                stack[-1] = changed
            elif len(stack) > 1 and (combined := _binary(operation.code, *stack[-2:])) is not None:
                stack[-2:] = [combined]
            else:
                raise UnknownValueError(_NOT_UNDERSTOOD)
        if not stack:
            raise UnknownValueError(_NOT_UNDERSTOOD)
        return stack[-1]

    def _operand(self, operation: Operation) -> Location | None:
        """Return what an operation pushes, if it takes nothing from the stack."""
        code = operation.code
        if 0 <= code - Operator.LIT0 < _SERIES:
            return constant(code - Operator.LIT0)
        if Operator.CONST1U <= code <= Operator.CONSTS:
            return constant(operation.first)
        if code == Operator.ADDR:
            if operation.first in (0, -1):  # The linker has discarded it.
                raise UnknownValueError(OPTIMIZED_OUT.why)
            return constant(operation.first)._replace(flags=OPERAND_RELATIVE)
        if 0 <= code - Operator.BREG0 < _SERIES:
            return plus(self.base_register(code - Operator.BREG0), operation.first)
        if code == Operator.BREGX:
            return plus(self.base_register(operation.first), operation.second)
        if code == Operator.FBREG:
            return plus(self.frame_base(), operation.first)
        if code == Operator.CALL_FRAME_CFA:
            return self.frame_address()
        if code == Operator.ENTRY_VALUE and len(operation.inner) == 1:
            number = register_in(operation.inner[0])
            return None if number is None else self.register_at_entry(number)
        return None

    def _unary(self, operation: Operation, top: Location) -> Location | None:
        """Return what an operation makes of the top of the stack, if it takes just that."""
        code = operation.code
        if code == Operator.PLUS_UCONST:
            return plus(top, operation.first)
        if code == Operator.DEREF or (code == Operator.DEREF_SIZE and 8 * operation.first == self._word_bits):
            return loaded(top)
        if code in (Operator.FORM_TLS_ADDRESS, Operator.GNU_PUSH_TLS_ADDRESS) and is_constant(top):
            return self.thread_local(top.displacement)
        return None


def _binary(code: int, left: Location, right: Location) -> Location | None:
    """Return the result of an operation on two sums, if that is a sum too."""
    if code == Operator.PLUS and is_constant(left):
        return plus(right, left.displacement)
    if code in (Operator.PLUS, Operator.MINUS) and is_constant(right):
        return plus(left, right.displacement if code == Operator.PLUS else -right.displacement)
    is_two_registers = right == Location(0, right.base, displacement=right.displacement) and not left.offsets
    if code == Operator.PLUS and is_two_registers and left.scaled == NO_REGISTER:
        return plus(left, right.displacement)._replace(scaled=right.base, scale=1)
    return None
