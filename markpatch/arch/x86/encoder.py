"""Writes and relocates x86 instructions."""

import re
import struct
from collections.abc import Sequence
from typing import ClassVar

from markpatch.arch.decoder import Decoder
from markpatch.arch.encoder import Barrier, CannotEncodeError, Encoder, MarkTest, in_range, out_of_range
from markpatch.arch.interface import signed_field
from markpatch.arch.neutral import SP, Instruction, Transfer
from markpatch.arch.x86 import decoder
from markpatch.arch.x86.decoder import RIP_RELATIVE, relative_operand
from markpatch.classes import NamedTuple
from markpatch.model import IsaName
from markpatch.regexes import regex

_CONDITIONAL = regex(rb"[\x2e\x3e\xf2]?(?:([\x70-\x7f]).|\x0f([\x80-\x8f])....)", re.DOTALL)
_INDIRECT_CALL = regex(rb"\x3e?[\x40-\x4f]?\xff[\x10-\x17\x50-\x57\x90-\x97\xd0-\xd7]")
_CALLS = ("call", "lcall")
_PUSH_PC = b"\xe8\0\0\0\0"  # a call of the next instruction, which shadow stacks pass over
_LONG_JUMP = regex(rb"[\x2e\x3e\xf2]?(?:\xe9|\x0f[\x80-\x8f])....", re.DOTALL)
_LONG_BRANCH = struct.Struct("<Bi")  # an opcode and a distance
_LEA_FROM_RIP = struct.Struct("<3si")


class _MarkSteps(NamedTuple):
    """The instructions of a test for a stack mark, each with the bytes that it pushes."""

    comparing: dict[str, int]  # they leave the counter register zero if there is a mark
    jump_if_zero: str
    unmarked: dict[str, int]
    marked: dict[str, int]


class X86Encoder(Encoder):
    """The parts of the encoder that x86-64 and i386 share.

    The return address of a call to a copy is dropped and made again later, as there may be no red zone to keep it in.
    """

    jump_size = 5
    short_jump_size = 2
    filler = b"\xcc"
    flag_for_nop, flag_for_call = b"\xf9", b"\xf8"  # stc, clc
    barriers: ClassVar[dict[Barrier, str]] = {"loads": "lfence", "stores": "sfence", "full": "mfence"}
    stack_mark = b"\x54"  # push rsp, or push esp
    mark_steps: ClassVar[_MarkSteps]

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self._jump_opcode, self._call_opcode = self.fixed("jmp 0x1000")[0], self.fixed("call 0x1000")[0]

    def with_number(self, template: str, number: int) -> bytes:
        """Return a fixed instruction with another number in its last four bytes."""
        return self.fixed(template)[:-4] + (number & 0xFFFFFFFF).to_bytes(4, "little")

    def _branch(self, opcode: bytes, size: int, source: int, target: int) -> bytes:
        """Return a branch that consists of an opcode and a distance of `size` bytes."""
        try:
            return opcode + self.distance(source + len(opcode) + size, target).to_bytes(size, "little", signed=True)
        except OverflowError:
            raise out_of_range(source, target) from None

    def jump(self, source: int, target: int) -> bytes:
        try:
            return _LONG_BRANCH.pack(self._jump_opcode, target - source - 5)
        except struct.error:
            return self._branch(bytes([self._jump_opcode]), 4, source, target)

    def direct_call(self, source: int, target: int) -> bytes:
        """Return a direct call."""
        try:
            return _LONG_BRANCH.pack(self._call_opcode, target - source - 5)
        except struct.error:
            return self._branch(bytes([self._call_opcode]), 4, source, target)

    def call(self, source: int, target: int, mode: IsaName) -> bytes:
        return self.direct_call(source, target)

    def short_jump(self, source: int, target: int) -> bytes:
        return self._branch(self.fixed("jmp 2")[:1], 1, source, target)

    def _conditional_jump(self, condition: int, source: int, target: int) -> bytes:
        """Return a long conditional jump. The conditions are numbered from that of `jo`, which is 0."""
        return self._branch(self.filled("jo 0x1000", condition << 8)[:2], 4, source, target)

    def is_long_jump(self, code: bytes) -> bool:
        return _LONG_JUMP.fullmatch(code) is not None

    def relocate(self, instruction: Instruction, at: int) -> bytes:
        target = instruction.target
        if (operand := instruction.operand_address) is not None and instruction.displacement_offset:
            return _with_displacement(instruction.code, instruction.displacement_offset, at, operand)
        if instruction.transfer is not Transfer.JUMP and instruction.mnemonic.rpartition(" ")[2] in _CALLS:
            raise CannotEncodeError("it reads the program counter")
        if not isinstance(target, int):
            return self._rebased(instruction, at)
        if instruction.condition is None:
            return self.jump(at, target)
        if match := _CONDITIONAL.fullmatch(instruction.code):
            return self._conditional_jump((match[1] or match[2])[0] & 15, at, target)
        raise CannotEncodeError("it has no long form")

    def _rebased(self, instruction: Instruction, at: int) -> bytes:
        """Return an instruction for address `at`, with any RIP-relative displacement adjusted."""
        code = instruction.code
        if "ip" not in instruction.operands:
            return code
        operand = relative_operand(instruction)
        if operand is None:
            if "eip" in instruction.operands:
                raise CannotEncodeError("it reads the program counter")
            return code
        old = self.distance(instruction.end, operand).to_bytes(4, "little", signed=True)
        # The displacement is followed by an immediate of 0, 1, 2 or 4 bytes.
        starts = [len(code) - 4 - after for after in (0, 1, 2, 4) if code.endswith(old, 0, len(code) - after)]
        for start in starts:
            candidate = _with_displacement(code, start, at, operand)
            if len(starts) == 1:
                return candidate
            decoded = self.decoder.lift(candidate, at)
            if decoded and relative_operand(decoded[0]) == operand and _shape(decoded[0]) == _shape(instruction):
                return candidate
        raise CannotEncodeError("its displacement cannot be found")

    def check_movable_call(self, displaced: Sequence[Instruction], checks_pads: bool) -> None:
        *others, call = displaced
        leaves_stack = all(
            i.transfer is Transfer.NEXT and "sp" not in i.operands and SP not in dict(i.sets) for i in others
        )
        has_jump_form = isinstance(call.target, int) or (_INDIRECT_CALL.match(call.code) and "sp" not in call.operands)
        if not has_jump_form or not leaves_stack:
            raise CannotEncodeError("moving it would change its return address")

    def call_as_jump(self, call: Instruction, at: int) -> bytes:
        if isinstance(call.target, int):
            return self.jump(at, call.target)
        form = _INDIRECT_CALL.match(call.code)
        assert form is not None  # check_movable_call saw to it
        code = bytearray(call.code)
        code[form.end() - 1] ^= 0x30  # the opcode's extension, from 2 to 4
        return self._rebased(self.decoder.lift(bytes(code), call.address)[0], at)

    def moved_indirect_call(self, call: Instruction, at: int) -> bytes:
        return self._rebased(call, at)

    def jump_on_call_flag(self, source: int, target: int) -> bytes:
        return self._conditional_jump(3, source, target)  # jnc

    def mark_test(self, at: int, unmarked: int, marked: int) -> MarkTest:
        code, depths = bytearray(), {}

        def add(steps: dict[str, int], depth: int) -> int:
            for text, pushed in steps.items():
                depths[len(code)] = depth
                code.extend(self.fixed(text))
                depth += pushed
            return depth

        def leave(steps: dict[str, int], depth: int, target: int) -> None:
            add(steps, depth)
            depths[len(code)] = 0
            code.extend(self.jump(at + len(code), target))

        depth = add(self.mark_steps.comparing | {self.mark_steps.jump_if_zero: 0}, 0)
        branch_end = len(code)
        leave(self.mark_steps.unmarked, depth, unmarked)
        code[branch_end - 1] = len(code) - branch_end
        leave(self.mark_steps.marked, depth, marked)
        return MarkTest(bytes(code), depths)

    def retarget(self, branch: Instruction, target: int) -> bytes:
        if not _LONG_JUMP.fullmatch(branch.code):
            return super().retarget(branch, target)
        return self._branch(branch.code[:-4], 4, branch.address, target)


def _with_displacement(code: bytes, offset: int, at: int, operand: int) -> bytes:
    """Return an instruction for the address `at`, whose RIP-relative displacement at some offset leads to `operand`."""
    field = in_range(signed_field(BITS_64.distance(at + len(code), operand), 32, 1), at, operand)
    return code[:offset] + field.to_bytes(4, "little") + code[offset + 4 :]


def _shape(instruction: Instruction) -> tuple[int, str]:
    """Return an instruction's size and text without its RIP-relative operand, for comparison."""
    return len(instruction.code), RIP_RELATIVE.sub("", instruction.text)


class _Amd64Encoder(X86Encoder):
    """The encoder for x86-64 code."""

    keystone_settings = "KS_ARCH_X86", "KS_MODE_64"
    # The stack pointer at the start, plus 8, minus the word on top of the stack, is found without changing a flag.
    mark_steps = _MarkSteps(
        comparing={
            "lea rsp, [rsp - 0x80]": 0x80,
            "push rcx": 8,
            "mov rcx, qword ptr [rsp + 0x88]": 0,
            "not rcx": 0,
            "lea rcx, [rsp + rcx + 0x91]": 0,
        },
        jump_if_zero="jrcxz 2",
        unmarked={"pop rcx": -8, "lea rsp, [rsp + 0x80]": -0x80},
        marked={"pop rcx": -8, "lea rsp, [rsp + 0x88]": -0x88},
    )

    def hide_return_address(self) -> bytes:
        return self.fixed("lea rsp, [rsp + 8]")

    def restore_return_address(self, call: Instruction, at: int) -> bytes:
        pushes = self.fixed("push rax") * 2
        address = self.address_into_accumulator(at + len(pushes), call.end)
        return pushes + address + self.fixed("mov qword ptr [rsp + 8], rax") + self.fixed("pop rax")

    def address_into_accumulator(self, at: int, address: int) -> bytes:
        """Return a `lea`, for the address `at`, that puts an address in rax."""
        try:
            return _LEA_FROM_RIP.pack(self._templates["lea rax, [rip]"], address - at - 7)
        except struct.error:
            return self._branch(self._templates["lea rax, [rip]"][:3], 4, at, address)


class _I386Encoder(X86Encoder):
    """The encoder for i386 code."""

    keystone_settings = "KS_ARCH_X86", "KS_MODE_32"
    # The stack pointer at the start, plus 4, minus the word on top of the stack, is found without changing a flag.
    mark_steps = _MarkSteps(
        comparing={"push ecx": 4, "mov ecx, dword ptr [esp + 4]": 0, "not ecx": 0, "lea ecx, [esp + ecx + 9]": 0},
        jump_if_zero="jecxz 2",
        unmarked={"pop ecx": -4},
        marked={"pop ecx": -4, "lea esp, [esp + 4]": -4},
    )

    def hide_return_address(self) -> bytes:
        return self.fixed("lea esp, [esp + 4]")

    def restore_return_address(self, call: Instruction, at: int) -> bytes:
        return self._push_address(at, call.end)

    def relocate(self, instruction: Instruction, at: int) -> bytes:
        if instruction.code == _PUSH_PC:
            return self._push_address(at, instruction.end)
        return super().relocate(instruction, at)

    def _push_address(self, at: int, address: int) -> bytes:
        """Return position-independent code for `at` that pushes an address, and changes no other register or flag."""
        adjust = self.with_number("lea eax, [eax + 0x10000000]", address - at - len(_PUSH_PC))
        before, after = ("push eax", "mov eax, dword ptr [esp + 4]"), ("mov dword ptr [esp + 4], eax", "pop eax")
        return b"".join([_PUSH_PC, *map(self.fixed, before), adjust, *map(self.fixed, after)])


BITS_64, BITS_32 = _Amd64Encoder(decoder.BITS_64), _I386Encoder(decoder.BITS_32)
ENCODERS = [BITS_64, BITS_32]
