"""Writes the code that loads a site's fields on x86-64. The accumulator is rax, and the record is in rsi."""

from markpatch.arch.field_code import FieldCode
from markpatch.arch.neutral import Instruction
from markpatch.arch.sequences import StateUse
from markpatch.arch.stubs import FIRST_VECTOR, STACK_POINTER
from markpatch.arch.x86.condition_flags import ALL_FLAGS, flag_use
from markpatch.arch.x86.encoder import BITS_64, X86Encoder
from markpatch.arch.x86.stubs import SAVED_IN_64_BITS

# The frame of c_src/tracing_agent/arch/x86-64.S. The other registers still have their values.
_IN_FRAME = {"rdi": 288, "rsi": 296, "rdx": 304, "rcx": 312, "rax": 328}
_SITES_STACK = 472
_PAGE = 4096
_LOADS = {
    1: "movzx eax, byte ptr [rax]",
    2: "movzx eax, word ptr [rax]",
    4: "mov eax, dword ptr [rax]",
    8: "mov rax, qword ptr [rax]",
}
_SIGN_EXTENSIONS = {1: "movsx rax, al", 2: "movsx rax, ax", 4: "cdqe"}
_ZERO_EXTENSIONS = {1: "movzx eax, al", 2: "movzx eax, ax", 4: "mov eax, eax"}


class _Amd64FieldCode(FieldCode):
    """The x86-64 instructions, whose spare register is rdx."""

    encoder: X86Encoder
    flags = ALL_FLAGS
    frame_pointer = "rbp"

    def flag_use(self, instruction: Instruction) -> StateUse:
        return flag_use(instruction)

    def load_register(self, place: int) -> bytes:
        if place == STACK_POINTER:
            return self.encoder.with_number("lea rax, [rsp + 0x10000000]", _SITES_STACK)
        if place >= FIRST_VECTOR:
            number = (place - FIRST_VECTOR) // 8
            return self.encoder.filled("movq rax, xmm0", number >> 3 << 10 | (number & 7) << 35)  # REX.R, and ModRM.reg
        name = SAVED_IN_64_BITS[place // 8]
        if name in _IN_FRAME:
            return self.encoder.with_number("mov rax, qword ptr [rsp + 0x10000000]", _IN_FRAME[name])
        return self.encoder.fixed(f"mov rax, {name}")

    def load_number(self, number: int) -> bytes:
        return self._with_wide_number("movabs rax, 0x1000000000000000", number)

    def add_number(self, number: int) -> bytes:
        if -(1 << 31) <= number < 1 << 31:
            return self.encoder.with_number("add rax, 0x10000000", number)
        return self._with_wide_number("movabs rdx, 0x1000000000000000", number) + self.encoder.fixed("add rax, rdx")

    def _with_wide_number(self, template: str, number: int) -> bytes:
        return self.encoder.fixed(template)[:-8] + (number % (1 << 64)).to_bytes(8, "little")

    def skip_jump_if_in_own_page(self, size: int) -> bytes:
        code = self.encoder.with_number("lea rdx, [rsp + 0x10000000]", _IN_FRAME["rax"])
        code += b"".join(map(self.encoder.fixed, ["and rdx, 0xfffffffffffff000", "neg rdx", "add rdx, rax"]))
        return code + self.encoder.with_number("cmp rdx, 0x10000000", _PAGE - size) + self.encoder.fixed("jbe 7")

    def load_memory(self, size: int) -> bytes:
        return self.encoder.fixed(_LOADS[size])

    def widen(self, size: int, is_signed: bool) -> bytes:
        return self.encoder.fixed((_SIGN_EXTENSIONS if is_signed else _ZERO_EXTENSIONS)[size])

    def store(self, offset: int) -> bytes:
        return self.encoder.with_number("mov qword ptr [rsi + 0x10000000], rax", offset)


FIELD_CODE = [_Amd64FieldCode(BITS_64)]
