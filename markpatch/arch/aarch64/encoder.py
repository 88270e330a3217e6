"""Writes and relocates AArch64 instructions."""

from collections.abc import Sequence
from typing import ClassVar

from markpatch.arch.aarch64.decoder import DECODER
from markpatch.arch.encoder import Barrier, CannotEncodeError, Encoder, in_range
from markpatch.arch.interface import signed_field
from markpatch.arch.neutral import Instruction, Transfer, number, split_operands
from markpatch.model import IsaName
from markpatch.regexes import regex

_PLAIN_ACCESS = regex(r"(ldr|str) (x\w+, \[\w+\])")
_PAIR = regex(r"stp (\w+), (\w+), \[(\w+)(?:, #(-?\w+))?\]")
_LINK = 30
_VALUE, _BASE = 0x1F, 0x3E0  # the fields of a load's or a store's registers


def _word(value: int) -> bytes:
    return value.to_bytes(4, "little")


class _AArch64Encoder(Encoder):
    """The encoder for A64 code."""

    jump_size = 4
    filler = _word(0)
    barriers: ClassVar[dict[Barrier, str]] = {"loads": "dmb ishld", "stores": "dmb ishst", "full": "dmb ish"}
    keystone_settings = "KS_ARCH_ARM64", "KS_MODE_LITTLE_ENDIAN"

    def address_into(self, register: int, at: int, target: int) -> bytes:
        """Return an `adrp` and an `add`, 8 bytes for address `at`, that put `target` in a register."""
        pages, low = in_range(signed_field(self.distance(at & -4096, target) >> 12, 21, 1), at, target), target & 0xFFF
        page = self.filled("adrp x0, #0", (pages & 3) << 29 | pages >> 2 << 5 | register)
        return page + self.filled("add x0, x0, #0", low << 10 | register << 5 | register)

    def _nearest_address(self, register: int, at: int, target: int) -> bytes:
        """Return code that puts `target` in a register.

        An `adr` is preferred, as an object needs no relocation for it.
        """
        distance = signed_field(self.distance(at, target), 21, 1)
        if distance is None:
            return self.address_into(register, at, target)
        return self.filled("adr x0, #0", (distance & 3) << 29 | distance >> 2 << 5 | register)

    def page_dependent(self, code: bytes, at: int) -> list[int]:
        return [line.address for line in self.decoder.disassemble(code, at) if line.mnemonic == "adrp"]

    def restore_return_address(self, call: Instruction, at: int) -> bytes:
        return self._nearest_address(_LINK, at, call.end)

    def with_ordering(self, instruction: Instruction) -> bytes | None:
        match = _PLAIN_ACCESS.fullmatch(instruction.text)
        if match is None:
            return None
        name, word = "ldar" if match[1] == "ldr" else "stlr", int.from_bytes(instruction.code, "little")
        return self.with_operand_bits(f"{name} x0, [x0]", word & (_VALUE | _BASE), f"{name} {match[2]}")

    def split_store(self, instruction: Instruction, index: int) -> bytes:
        match = _PAIR.fullmatch(instruction.text)
        if match is None:
            return super().split_store(instruction, index)
        word, size, register = int.from_bytes(instruction.code, "little"), instruction.stores[0].size, match[1 + index]
        offset = int(match[4] or "0", 0) + index * size
        name, field = ("stur", (offset & 0x1FF) << 12) if offset < 0 else ("str", offset // size << 10)
        fields = field | word & _BASE | word >> 10 * index & _VALUE
        return self.with_operand_bits(
            f"{name} {register[0]}0, [x0]", fields, f"{name} {register}, [{match[3]}, #{offset:#x}]"
        )

    def jump(self, source: int, target: int) -> bytes:
        return self.filled("b #0", in_range(signed_field(self.distance(source, target), 26, 4), source, target))

    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        return self.filled("bl #0", in_range(signed_field(self.distance(source, target), 26, 4), source, target))

    def is_long_jump(self, code: bytes) -> bool:
        return len(code) == 4 and code[3] & 0xFC == self.fixed("b #0")[3]

    def relocate(self, instruction: Instruction, at: int) -> bytes:
        word, target = int.from_bytes(instruction.code, "little"), instruction.target
        if isinstance(target, int):
            if instruction.condition is None:
                return self.jump(at, target)
            # Taken, it goes to a long branch two instructions on; not taken, it steps over that.
            field = 0x3FFF if instruction.mnemonic.startswith("tb") else 0x7FFFF
            near = self.confirmed(_word(word & ~(field << 5) | 2 << 5), at, Transfer.JUMP, at + 8)
            return near + self.jump(at + 4, at + 12) + self.jump(at + 8, target)
        is_literal = word & 0x3B000000 == 0x18000000
        if instruction.mnemonic not in ("adr", "adrp") and not is_literal:
            return instruction.code
        register, operand = split_operands(instruction.operands)
        if register[0] not in "xw" or word & 31 == 31 or (address := number(operand)) is None:
            raise CannotEncodeError("it reads the program counter, and has no register to spare")
        code, name, own = self._nearest_address(word & _VALUE, at, address), instruction.mnemonic, word & _VALUE
        if not is_literal:
            return code
        return code + self.with_operand_bits(
            f"{name} {register[0]}0, [x0]", own << 5 | own, f"{name} {register}, [x{own}]"
        )

    def check_movable_call(self, displaced: Sequence[Instruction], checks_pads: bool) -> None:
        (call,) = displaced
        if call.mnemonic not in ("bl", "blr") or call.operands == "x30":
            raise CannotEncodeError("moving it would change its return address")
        if call.mnemonic == "blr" and checks_pads and call.operands not in ("x16", "x17"):
            raise CannotEncodeError("as a jump it would need another BTI landing pad")

    def call_as_jump(self, call: Instruction, at: int) -> bytes:
        if isinstance(call.target, int):
            return self.jump(at, call.target)
        return self.with_operand_bits("br x0", int.from_bytes(call.code, "little") & _BASE, f"br {call.operands}")


ENCODER = _AArch64Encoder(DECODER)
ENCODERS = [ENCODER]
