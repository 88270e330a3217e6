"""Writes and relocates Arm and Thumb-2 instructions."""

import abc
import itertools
import re
import struct
from collections.abc import Sequence
from typing import ClassVar

from markpatch.arch.arm import decoder
from markpatch.arch.arm.lift import CONDITIONS
from markpatch.arch.arm.operands import CORE_NUMBERS
from markpatch.arch.encoder import Barrier, CannotEncodeError, Encoder, flipped, in_range, out_of_range
from markpatch.arch.interface import signed_field
from markpatch.arch.neutral import Instruction, Transfer, number
from markpatch.classes import NamedTuple
from markpatch.model import IsaName
from markpatch.regexes import regex

_PC = regex(r"\bpc\b")
_PAIR = regex(r"strd (\w+), (\w+), \[(\w+)(?:, #(-?\w+))?\]")
_IP, _LINK, _PC_NUMBER = 12, 14, 15
_NAMES = {number: name for name, number in CORE_NUMBERS.items()}  # as capstone spells them


class _Rebased(NamedTuple):
    """An instruction that takes from a spare register what it took from the program counter."""

    code: bytes
    address: int  # what that register must hold


def _reads_pc(instruction: Instruction) -> bool:
    """Return whether an instruction uses the value of the program counter, other than as a direct branch."""
    name, operands = instruction.mnemonic, instruction.operands
    if name in ("adr", "tbb", "tbh") or (name == "add" and operands.startswith("pc")):
        return True
    if instruction.transfer is Transfer.NEXT or name == "bx":
        return bool(_PC.search(operands))
    return "{" not in operands and bool(_PC.search(operands.partition(", ")[2]))  # the first is what it writes


def _with_spare(instruction: Instruction, spare: int) -> str:
    """Return an instruction's text with a spare register in place of pc."""
    return f"{instruction.mnemonic} {_PC.sub(f'r{spare}', instruction.operands)}"


class ArmEncoder(Encoder):
    """The parts of the encoder that Arm and Thumb-2 share."""

    jump_size = 4
    # ARMv7 has no barrier for loads alone.
    barriers: ClassVar[dict[Barrier, str]] = {"loads": "dmb ish", "stores": "dmb ishst", "full": "dmb ish"}
    pc_bias: int  # how far ahead of an instruction the pc reads

    @abc.abstractmethod
    def unless(self, condition: str, size: int) -> bytes:
        """Return a branch over the next `size` bytes, which is taken if a condition fails."""

    @abc.abstractmethod
    def _half_fields(self, register: int, half: int) -> int:
        """Return the operand bits of a movw or a movt of a 16-bit value to a register."""

    @abc.abstractmethod
    def _add_pc(self, register: int) -> bytes:
        """Return an instruction that adds the pc to a register, and changes no flag."""

    @abc.abstractmethod
    def _store(self, value: int, base: int, offset: int) -> bytes:
        """Return a `str` of the register `value` to [base, #offset]. The caller checks the encoding."""

    @abc.abstractmethod
    def _stack_spare(self, spare: int) -> tuple[bytes, bytes]:
        """Return a push and a pop of the spare register."""

    @abc.abstractmethod
    def _rebased(self, instruction: Instruction, spare: int) -> _Rebased:
        """Rewrite an instruction that reads the pc so that it reads the spare register instead."""

    @abc.abstractmethod
    def branch_to(self, register: int) -> bytes:
        """Return a `bx` to a register."""

    def restore_return_address(self, call: Instruction, at: int) -> bytes:
        return self.address_into(_LINK, at, call.end | self.isa.mode_bit)

    def address_into(self, register: int, at: int, target: int) -> bytes:
        """Return a movw, a movt and an add of the pc, for address `at`, that put `target` in a register."""
        distance = target - (at + 8 + self.pc_bias) & 0xFFFFFFFF
        code = self.filled("movw r0, #0", self._half_fields(register, distance & 0xFFFF))
        code += self.filled("movt r0, #0", self._half_fields(register, distance >> 16))
        return code + self._add_pc(register)

    def split_store(self, instruction: Instruction, index: int) -> bytes:
        match = _PAIR.fullmatch(instruction.text)
        if match is None or match[3] == "pc":
            return super().split_store(instruction, index)
        value, base, offset = match[1 + index], match[3], int(match[4] or "0", 0) + 4 * index
        code = self._store(CORE_NUMBERS[value], CORE_NUMBERS[base], offset)
        return self.reading_as(code, f"str {value}, [{base}, #{offset:#x}]")

    def relocate(self, instruction: Instruction, at: int) -> bytes:
        reads_pc = _reads_pc(instruction)
        if instruction.mnemonic != "b" and not reads_pc:
            return self.copy(instruction)
        if reads_pc and instruction.transfer is not Transfer.NEXT:
            raise CannotEncodeError("it jumps relative to the program counter")
        condition = instruction.condition_name
        start = at + (len(self.unless(condition, 4)) if condition else 0)
        target = instruction.target
        body = self.jump(start, target) if isinstance(target, int) else self._with_old_pc(instruction, start)
        return (self.unless(condition, len(body)) if condition else b"") + body

    def _with_old_pc(self, instruction: Instruction, at: int) -> bytes:
        """Relocate an instruction that reads the pc, by saving a spare register and loading the old pc into that."""
        operands = instruction.operands
        if "sp" in operands or "{" in operands or "!" in operands:
            raise CannotEncodeError("it reads both the program counter and the stack pointer")
        spare = next(n for n in range(6) if not re.search(rf"\br{n}\b", operands))
        push, pop = self._stack_spare(spare)
        rebased = self._rebased(instruction, spare)
        return push + self.address_into(spare, at + len(push), rebased.address) + rebased.code + pop

    def check_movable_call(self, displaced: Sequence[Instruction], checks_pads: bool) -> None:
        *others, call = displaced
        plain = all(i.transfer is Transfer.NEXT and not i.block for i in others)
        if call.condition is not None or not plain or any(re.search(r"\blr\b", i.operands) for i in displaced):
            raise CannotEncodeError("moving it would change its return address")

    def call_as_jump(self, call: Instruction, at: int) -> bytes:
        if not isinstance(call.target, int):
            return self.branch_to(CORE_NUMBERS[call.operands])
        if call.mnemonic == "blx":  # any call may lose ip to a linker's veneer
            return self.address_into(_IP, at, call.target | (self.isa.mode_bit ^ 1)) + self.branch_to(_IP)
        return self.jump(at, call.target)


class _A32Encoder(ArmEncoder):
    """The encoder for Arm-mode code."""

    filler = decoder.A32.isa.nop
    keystone_settings = "KS_ARCH_ARM", "KS_MODE_ARM"
    pc_bias = 8

    def jump(self, source: int, target: int) -> bytes:
        return self.filled("b #8", in_range(signed_field(self.distance(source + 8, target), 24, 4), source, target))

    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        field = in_range(signed_field(self.distance(source + 8, target), 24, 4), source, target)
        return self.filled("bl #8" if mode == "arm" else "blx #8", field)

    def is_long_jump(self, code: bytes) -> bool:
        return len(code) == 4 and code[3] == self.fixed("b #8")[3]

    def unless(self, condition: str, size: int) -> bytes:
        return struct.pack("<I", (CONDITIONS.index(condition) ^ 1) << 28 | 0x0A000000 | (size - 4) // 4)

    def _half_fields(self, register: int, half: int) -> int:
        return half >> 12 << 16 | register << 12 | half & 0xFFF

    def _add_pc(self, register: int) -> bytes:
        return self.filled("add r0, r0, pc", register << 16 | register << 12)

    def _store(self, value: int, base: int, offset: int) -> bytes:
        return flipped(self.fixed("str r0, [r0]"), (offset < 0) << 23 | base << 16 | value << 12 | abs(offset))

    def _stack_spare(self, spare: int) -> tuple[bytes, bytes]:
        push, pop = (
            self.with_operand_bits(f"{name} sp!, {{r0}}", 1 ^ 1 << spare, f"{name} sp!, {{r{spare}}}")
            for name in ("stmdb", "ldm")
        )
        return push, pop

    def _rebased(self, instruction: Instruction, spare: int) -> _Rebased:
        """Replace pc by the spare register. It can be in any of four fields, so each choice is tried on the decoder."""
        always = instruction.code[:3] + bytes([max(instruction.code[3], instruction.code[3] & 15 | 0xE0)])
        word, text = int.from_bytes(always, "little"), _with_spare(instruction, spare)
        choices = ((0, (_PC_NUMBER ^ spare) << low) for low in (0, 8, 12, 16) if word >> low & 15 == _PC_NUMBER)
        for flips in itertools.product(*choices):
            if self.reads_as(code := flipped(always, sum(flips)), text) and any(flips):
                return _Rebased(code, instruction.address + self.pc_bias)
        raise CannotEncodeError(f"`{text}` cannot be encoded")

    def branch_to(self, register: int) -> bytes:
        return self.with_operand_bits("bx r0", register, f"bx {_NAMES[register]}")


class _ThumbEncoder(ArmEncoder):
    """Writes Thumb-2 code. Where a wide instruction is taken as a number, its first halfword is the lower."""

    filler = decoder.THUMB.isa.nop
    keystone_settings = "KS_ARCH_ARM", "KS_MODE_THUMB"
    short_jump_size = 2
    pc_bias = 4

    def _wide(self, template: str, source: int, origin: int, target: int) -> bytes:
        """Return a 32-bit b.w, bl or blx at `source`, whose distance counts from `origin`."""
        field = in_range(signed_field(self.distance(origin, target), 24, 2), source, target)
        sign = field >> 23
        j1, j2 = field >> 22 & 1 ^ sign, field >> 21 & 1 ^ sign  # both are set in the template
        return self.filled(template, (j1 << 13 | j2 << 11 | field & 0x7FF) << 16 | sign << 10 | field >> 11 & 0x3FF)

    def jump(self, source: int, target: int) -> bytes:
        return self._wide("b.w #4", source, source + 4, target)

    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        if mode == "thumb":
            return self._wide("bl #4", source, source + 4, target)
        return self._wide("blx #4", source, source + 4 & ~3, target)

    def is_long_jump(self, code: bytes) -> bool:
        return len(code) == 4 and code[1] & 0xF8 == 0xF0 and code[3] & 0xD0 == 0x90  # b.w

    def short_jump(self, source: int, target: int) -> bytes:
        code = self.isa.branch(source, target)
        if code is None:
            raise out_of_range(source, target)
        return code

    def retarget(self, branch: Instruction, target: int) -> bytes:
        """Retarget an unconditional b.w. A conditional one reaches only 1 MiB, and added code may be further away."""
        if branch.mnemonic != "b" or len(branch.code) != 4 or branch.condition is not None:
            return super().retarget(branch, target)
        return self.jump(branch.address, target)

    def unless(self, condition: str, size: int) -> bytes:
        return struct.pack("<H", 0xD000 | (CONDITIONS.index(condition) ^ 1) << 8 | (size - 2) // 2)

    def _half_fields(self, register: int, half: int) -> int:
        second = (half >> 8 & 7) << 12 | register << 8 | half & 0xFF
        return second << 16 | (half >> 11 & 1) << 10 | half >> 12

    def _add_pc(self, register: int) -> bytes:
        return self.filled("add r0, pc", _destination(register))

    def _store(self, value: int, base: int, offset: int) -> bytes:
        if offset < 0:
            return flipped(self.fixed("str r0, [r0, #-1]"), value << 28 | (-offset & 0xFF ^ 1) << 16 | base)
        return flipped(self.fixed("str.w r0, [r0]"), value << 28 | offset << 16 | base)

    def _stack_spare(self, spare: int) -> tuple[bytes, bytes]:
        push, pop = (
            self.with_operand_bits(f"{name} {{r0}}", 1 ^ 1 << spare, f"{name} {{r{spare}}}") for name in ("push", "pop")
        )
        return push, pop

    def _rebased(self, instruction: Instruction, spare: int) -> _Rebased:
        name, code, old_pc = instruction.mnemonic, instruction.code, instruction.address + self.pc_bias
        first = instruction.operands.partition(",")[0]
        offset = number(instruction.operands.rstrip("]").rpartition(", ")[2]) or 0
        if name in ("adr", "addw", "subw"):
            move = self.with_operand_bits(
                "mov r0, r0", spare << 3 | _destination(CORE_NUMBERS[first]), f"mov {first}, r{spare}"
            )
            return _Rebased(move, (old_pc & ~3) + (-offset if name == "subw" else offset))
        if "[pc" not in instruction.operands:  # add, cmp or mov
            other = flipped(code, (_PC_NUMBER ^ spare) << 3)
            return _Rebased(self.reading_as(other, _with_spare(instruction, spare)), old_pc)
        if name in ("ldrd", "vldr"):
            other = flipped(code, _PC_NUMBER ^ spare)
            return _Rebased(self.reading_as(other, _with_spare(instruction, spare)), old_pc & ~3)
        # From another base, the other loads have less reach backward. So the spare takes the whole address.
        text = f"{name} {instruction.operands.partition('[')[0]}[r{spare}]"
        if len(code) == 2:
            load = self.with_operand_bits("ldr r0, [r0]", spare << 3 | CORE_NUMBERS[first], text)
        else:
            load = self.reading_as(bytes([code[0] & 0x70 | 0x80 | spare, code[1], 0, code[3] & 0xF0]), text)
        return _Rebased(load, (old_pc & ~3) + offset)

    def branch_to(self, register: int) -> bytes:
        return self.with_operand_bits("bx r0", register << 3, f"bx {_NAMES[register]}")

    def copy(self, instruction: Instruction) -> bytes:
        """Copy an instruction. An IT block is taken apart: each of its instructions gets an IT of its own."""
        if instruction.block is None:
            return instruction.code
        if instruction.condition_name is None:
            return b""
        return bytes([CONDITIONS.index(instruction.condition_name) << 4 | 8, 0xBF]) + instruction.code

    def relocate(self, instruction: Instruction, at: int) -> bytes:
        if instruction.condition_name in ("al", "nv"):
            raise CannotEncodeError("its condition has no opposite")
        if instruction.mnemonic not in ("cbz", "cbnz"):
            return super().relocate(instruction, at)
        assert isinstance(instruction.target, int)
        opposite = (int.from_bytes(instruction.code, "little") & 0xFD07 ^ 0x0800 | 1 << 3).to_bytes(2, "little")
        return self.confirmed(opposite, at, Transfer.JUMP, at + 6) + self.jump(at + 2, instruction.target)


def _destination(register: int) -> int:
    """Return the bits that name a destination register in a 16-bit Thumb add or mov."""
    return register >> 3 << 7 | register & 7


ENCODERS = [_A32Encoder(decoder.A32), _ThumbEncoder(decoder.THUMB)]
