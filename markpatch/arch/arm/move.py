"""Moving Arm and Thumb-2 instructions."""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import ClassVar

from markpatch.arch import ISAS
from markpatch.arch.arm import OTHER_MODE
from markpatch.arch.arm.lift import CONDITIONS
from markpatch.arch.assembly import CannotEncodeError, assemble
from markpatch.arch.isa import signed_field
from markpatch.arch.mover import Barrier, FarBranch, Mover, in_range
from markpatch.arch.neutral import Instruction, Transfer, number
from markpatch.model import IsaName

_PC = re.compile(r"\bpc\b")
_WIDE_BRANCH = re.compile(rb"(?=(.[\xf0-\xf7].[\x80-\xff]))", re.DOTALL)


def _reads_pc(instruction: Instruction) -> bool:
    name, operands = instruction.mnemonic, instruction.operands
    if name in ("adr", "tbb", "tbh") or (name == "add" and operands.startswith("pc")):
        return True
    if instruction.transfer is Transfer.NEXT or name == "bx":
        return bool(_PC.search(operands))
    return "{" not in operands and bool(_PC.search(operands.partition(", ")[2]))  # the first is what it writes


class _Arm32Mover(Mover):
    jump_size = 4
    # ARMv7 has no barrier for loads alone.
    barriers: ClassVar[dict[Barrier, str]] = {"loads": "dmb ish", "stores": "dmb ishst", "full": "dmb ish"}
    pc_bias: int

    def _unless(self, condition: str, size: int) -> bytes:
        """A branch over the next `size` bytes, taken when the condition fails."""
        raise NotImplementedError

    def _copy(self, instruction: Instruction) -> bytes:
        return instruction.code

    def move(self, instruction: Instruction, at: int) -> bytes:
        reads_pc = _reads_pc(instruction)
        if instruction.mnemonic != "b" and not reads_pc:
            return self._copy(instruction)
        if reads_pc and instruction.transfer is not Transfer.NEXT:
            raise CannotEncodeError("it jumps relative to the program counter")
        condition = instruction.condition_name
        start = at + (len(self._unless(condition, 4)) if condition else 0)
        target = instruction.target
        body = self.jump(start, target) if isinstance(target, int) else self._with_old_pc(instruction, start)
        return (self._unless(condition, len(body)) if condition else b"") + body

    def _with_old_pc(self, instruction: Instruction, at: int) -> bytes:
        """Borrow a register to hold what the program counter was."""
        name, operands = instruction.mnemonic, instruction.operands
        if "sp" in operands or "{" in operands or "!" in operands:
            raise CannotEncodeError("it reads both the program counter and the stack pointer")
        spare = next(f"r{n}" for n in range(6) if not re.search(rf"\br{n}\b", operands))
        old_pc = instruction.address + self.pc_bias
        last = number(operands.rpartition(", ")[2])
        if name == "adr" or "[pc" in operands or last is not None:
            old_pc &= ~3
        if name in ("adr", "addw", "subw") and last is not None:
            old_pc += -last if name == "subw" else last
            text = f"mov {operands.partition(',')[0]}, {spare}"
        else:
            text = f"{name} {_PC.sub(spare, operands)}"
        push, pop = (
            assemble(self.isa, f"{verb} {{{spare}}}" if self.isa == "thumb" else form.format(spare))
            for verb, form in (("push", "stmdb sp!, {{{}}}"), ("pop", "ldm sp!, {{{}}}"))
        )
        distance = old_pc - (at + len(push) + 8 + self.pc_bias) & 0xFFFFFFFF
        steps = [
            f"movw {spare}, #{distance & 0xFFFF:#x}",
            f"movt {spare}, #{distance >> 16:#x}",
            f"add {spare}, pc" if self.isa == "thumb" else f"add {spare}, {spare}, pc",
            text,
        ]
        return push + b"".join(assemble(self.isa, step) for step in steps) + pop

    def entry_mode(self, window: Sequence[Instruction], checks_pads: bool) -> IsaName:
        call = window[-1]
        fits = call.end - window[0].address == self.jump_size and call.condition is None
        plain = all(i.transfer is Transfer.NEXT and not i.block for i in window[:-1])
        if not fits or not plain or any(re.search(r"\blr\b", i.operands) for i in window):
            raise CannotEncodeError("moving it would change its return address")
        if call.mnemonic == "blx" and isinstance(call.target, int):
            return OTHER_MODE[self.isa]
        return self.isa

    def call_as_jump(self, call: Instruction, at: int) -> bytes:
        return self.jump(at, call.target) if isinstance(call.target, int) else assemble(self.isa, f"bx {call.operands}")


class ArmMover(_Arm32Mover):
    filler = ISAS["arm"].nop
    pc_bias = 8

    def jump(self, source: int, target: int) -> bytes:
        field = in_range(signed_field(target - source - 8, 24, 4), source, target)
        return self.confirmed(struct.pack("<I", 0xEA000000 | field), source, Transfer.JUMP, target)

    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        field = in_range(signed_field(target - source - 8, 24, 4), source, target)
        opcode = 0xEB000000 if mode == "arm" else 0xFA000000
        return self.confirmed(struct.pack("<I", opcode | field), source, Transfer.CALL, target)

    def _unless(self, condition: str, size: int) -> bytes:
        return struct.pack("<I", (CONDITIONS.index(condition) ^ 1) << 28 | 0x0A000000 | (size - 4) // 4)


class ThumbMover(_Arm32Mover):
    filler = ISAS["thumb"].nop
    nearby = 2052
    pc_bias = 4

    def _wide(self, opcode: int, source: int, origin: int, target: int, transfer: Transfer) -> bytes:
        field = in_range(signed_field(target - origin, 24, 2), source, target)
        sign = field >> 23
        j1, j2 = (~(field >> bit) & 1 ^ sign for bit in (22, 21))
        halves = 0xF000 | sign << 10 | field >> 11 & 0x3FF, opcode | j1 << 13 | j2 << 11 | field & 0x7FF
        return self.confirmed(struct.pack("<HH", *halves), source, transfer, target)

    def jump(self, source: int, target: int) -> bytes:
        return self._wide(0x9000, source, source + 4, target, Transfer.JUMP)

    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        if mode == "thumb":
            return self._wide(0xD000, source, source + 4, target, Transfer.CALL)
        return self._wide(0xC000, source, source + 4 & ~3, target, Transfer.CALL)

    def _unless(self, condition: str, size: int) -> bytes:
        return struct.pack("<H", 0xD000 | (CONDITIONS.index(condition) ^ 1) << 8 | (size - 2) // 2)

    def _copy(self, instruction: Instruction) -> bytes:
        """An IT block is taken apart: each of its instructions gets an IT of its own."""
        if instruction.block is None:
            return instruction.code
        if instruction.condition_name is None:
            return b""
        return bytes([CONDITIONS.index(instruction.condition_name) << 4 | 8, 0xBF]) + instruction.code

    def move(self, instruction: Instruction, at: int) -> bytes:
        if instruction.condition_name in ("al", "nv"):
            raise CannotEncodeError("its condition has no opposite")
        if instruction.mnemonic not in ("cbz", "cbnz"):
            return super().move(instruction, at)
        assert isinstance(instruction.target, int)
        opposite = (int.from_bytes(instruction.code, "little") & 0xFD07 ^ 0x0800 | 1 << 3).to_bytes(2, "little")
        return self.confirmed(opposite, at, Transfer.JUMP, at + 6) + self.jump(at + 2, instruction.target)

    def far_branches(self, code: bytes, start: int) -> Iterator[FarBranch]:
        for match in _WIDE_BRANCH.finditer(code):
            if (at := start + match.start()) % 2:
                continue
            first, second = struct.unpack("<HH", match[1])
            sign, j1, j2 = first >> 10 & 1, second >> 13 & 1, second >> 11 & 1
            if second & 0x1000:
                high, bits = (j1 ^ sign ^ 1) << 11 | (j2 ^ sign ^ 1) << 10 | first & 0x3FF, 24
            else:
                high, bits = j2 << 7 | j1 << 6 | first & 0x3F, 20
            yield FarBranch(at + 4, at + 4 + (high << 12 | (second & 0x7FF) << 1) - (sign << bits))
