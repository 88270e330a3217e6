"""Moving AArch64 instructions."""

import re
from collections.abc import Sequence
from typing import ClassVar

from markpatch.arch.assembly import CannotEncodeError, assemble
from markpatch.arch.isa import signed_field
from markpatch.arch.lifting import lift
from markpatch.arch.mover import Barrier, Mover, in_range
from markpatch.arch.neutral import Instruction, Transfer, number, split_operands
from markpatch.model import IsaName

_PLAIN_ACCESS = re.compile(r"(ldr|str) (x\w+, \[\w+\])")


def _word(value: int) -> bytes:
    return value.to_bytes(4, "little")


def address_into(register: int, at: int, target: int) -> bytes:
    """`adrp` and `add`: 8 bytes."""
    pages = in_range(signed_field((target >> 12) - (at >> 12), 21, 1), at, target)
    page = _word(0x90000000 | (pages & 3) << 29 | pages >> 2 << 5 | register)
    if lift("aarch64", page, at)[0].sets != ((f"x{register}", target & ~0xFFF),):
        raise CannotEncodeError(f"the address {target:#x} does not decode as it was meant")
    return page + assemble("aarch64", f"add x{register}, x{register}, #{target & 0xFFF:#x}")


class AArch64Mover(Mover):
    jump_size = 4
    filler = _word(0)
    barriers: ClassVar[dict[Barrier, str]] = {"loads": "dmb ishld", "stores": "dmb ishst", "full": "dmb ish"}

    def strengthened(self, instruction: Instruction) -> bytes | None:
        match = _PLAIN_ACCESS.fullmatch(instruction.text)
        return assemble(self.isa, f"{'ldar' if match[1] == 'ldr' else 'stlr'} {match[2]}") if match else None

    def _branch(self, opcode: int, source: int, target: int, transfer: Transfer) -> bytes:
        field = in_range(signed_field(target - source, 26, 4), source, target)
        return self.confirmed(_word(opcode | field), source, transfer, target)

    def jump(self, source: int, target: int) -> bytes:
        return self._branch(0x14000000, source, target, Transfer.JUMP)

    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        return self._branch(0x94000000, source, target, Transfer.CALL)

    def move(self, instruction: Instruction, at: int) -> bytes:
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
        load = assemble(self.isa, f"{instruction.mnemonic} {register}, [x{word & 31}]") if is_literal else b""
        return address_into(word & 31, at, address) + load

    def entry_mode(self, window: Sequence[Instruction], checks_pads: bool) -> IsaName:
        (call,) = window
        if call.mnemonic not in ("bl", "blr") or call.operands == "x30":
            raise CannotEncodeError("moving it would change its return address")
        if call.mnemonic == "blr" and checks_pads and call.operands not in ("x16", "x17"):
            raise CannotEncodeError("as a jump it would need another BTI landing pad")
        return self.isa

    def call_as_jump(self, call: Instruction, at: int) -> bytes:
        return self.jump(at, call.target) if isinstance(call.target, int) else assemble(self.isa, f"br {call.operands}")
