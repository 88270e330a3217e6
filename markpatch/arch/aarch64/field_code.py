"""Writes the code that loads a site's fields on AArch64. The accumulator is x1, and the record is in x5."""

from markpatch.arch.aarch64.encoder import ENCODER
from markpatch.arch.aarch64.sequences import SEQUENCES
from markpatch.arch.aarch64.stubs import SAVED_AT
from markpatch.arch.field_code import FieldCode
from markpatch.arch.neutral import Instruction
from markpatch.arch.sequences import StateUse
from markpatch.arch.stubs import FIRST_VECTOR, STACK_POINTER

# The frame of c_src/tracing_agent/arch/aarch64.S, by the numbers of the registers. The others still have their values.
_IN_FRAME = {number: 280 + 8 * number for number in range(1, 7)} | {0: 336, 30: 344}
_SITES_STACK = 368
_ACCUMULATOR, _SPARE = 1, 6
_PAGE = 4096
_LOADS = {1: "ldrb w1, [x1]", 2: "ldrh w1, [x1]", 4: "ldr w1, [x1]", 8: "ldr x1, [x1]"}
_SIGN_EXTENSIONS = {1: "sxtb x1, w1", 2: "sxth x1, w1", 4: "sxtw x1, w1"}
_ZERO_EXTENSIONS = {1: "uxtb w1, w1", 2: "uxth w1, w1", 4: "mov w1, w1"}


class _AArch64FieldCode(FieldCode):
    """The A64 instructions, whose spare register is x6."""

    flags = SEQUENCES[0].flags
    frame_pointer = "x29"

    def flag_use(self, instruction: Instruction) -> StateUse:
        return SEQUENCES[0].state_use(instruction)

    def load_register(self, place: int) -> bytes:
        if place == STACK_POINTER:
            return self.encoder.filled("mov x1, sp", _SITES_STACK << 10)  # This is an `add`.
        if place >= FIRST_VECTOR:
            return self.encoder.filled("fmov x1, d0", (place - FIRST_VECTOR) // 8 << 5)
        number = SAVED_AT.index(place)
        if number in _IN_FRAME:
            return self.encoder.filled("ldr x1, [sp]", _IN_FRAME[number] // 8 << 10)
        return self.encoder.filled("mov x1, x0", number << 16)

    def load_number(self, number: int) -> bytes:
        return self._number_into(_ACCUMULATOR, number)

    def add_number(self, number: int) -> bytes:
        if abs(number) < 1 << 12:
            return self.encoder.filled("sub x1, x1, #0" if number < 0 else "add x1, x1, #0", abs(number) << 10)
        return self._number_into(_SPARE, number) + self.encoder.fixed("add x1, x1, x6")

    def _number_into(self, register: int, number: int) -> bytes:
        """Return code that sets a register, 16 bits at a time."""
        code = self.encoder.filled("mov x0, #0", (number & 0xFFFF) << 5 | register)
        for quarter in range(1, 4):
            if bits := number >> 16 * quarter & 0xFFFF:
                code += self.encoder.filled("movk x0, #0", quarter << 21 | bits << 5 | register)
        return code

    def skip_jump_if_in_own_page(self, size: int) -> bytes:
        code = self.encoder.filled("mov x6, sp", _IN_FRAME[0] << 10)  # This is an `add`.
        code += self.encoder.fixed("and x6, x6, #0xfffffffffffff000") + self.encoder.fixed("sub x6, x1, x6")
        return code + self.encoder.filled("cmp x6, #0", _PAGE - size << 10) + self.encoder.fixed("b.ls #8")

    def load_memory(self, size: int) -> bytes:
        return self.encoder.fixed(_LOADS[size])

    def widen(self, size: int, is_signed: bool) -> bytes:
        return self.encoder.fixed((_SIGN_EXTENSIONS if is_signed else _ZERO_EXTENSIONS)[size])

    def store(self, offset: int) -> bytes:
        return self.encoder.filled("str x1, [x5]", offset // 8 << 10)


FIELD_CODE = [_AArch64FieldCode(ENCODER)]
