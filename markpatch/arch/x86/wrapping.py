"""Writes the code that leads to a wrapper on x86-64 and i386."""

import struct

from markpatch.arch.neutral import Instruction, number
from markpatch.arch.wrapping import KeptRegister, PrivateConvention, Thunk, ThunkWriter, WrapperCode
from markpatch.arch.x86.encoder import BITS_32, BITS_64, X86Encoder

_NUMBERS = {"rax": 0, "rcx": 1, "rdx": 2, "rsi": 6, "rdi": 7, **{f"r{n}": n for n in range(8, 12)}}
_MOST_UNROLLED = 16  # words of arguments that are pushed without a loop
_WIDEST_VECTOR = 64  # An argument on the stack may need this alignment.
_PUSH_AX, _POP_AX, _JNE, _PUSH_PC = b"\x50", b"\x58", b"\x75", b"\xe8\0\0\0\0"


def _distance(value: int) -> bytes:
    return struct.pack("<i", value)


def _in_frame(field: int, offset: int) -> bytes:
    """Return the ModRM byte and the displacement of [rbp + offset], with a register or an opcode's extension."""
    return bytes([0x85 | (field & 7) << 3]) + _distance(offset)


class _X86WrapperCode(WrapperCode):
    """What the two modes share. A thunk finds all through rbp, since it aligns the stack pointer."""

    encoder: X86Encoder
    relaxed_alignment = 16
    wide: bytes  # the prefix for operands of a pointer's size
    frame_column: int  # DWARF's number for rbp

    def popped_by(self, instruction: Instruction) -> int:
        return number(instruction.operands) or 0

    def thunk(self, thunk: Thunk, at: int, callee: int) -> ThunkWriter:
        word, stack = self.isa.pointer_size, self.isa.architecture.columns.stack
        out = ThunkWriter(self.encoder, at)
        out.frame_at(stack, word)
        out.stored(self.isa.architecture.columns.return_address, 1)
        out.put(b"\x55")  # push rbp
        out.frame_at(stack, 2 * word)
        out.stored(self.frame_column, 2)
        out.put(self.wide + b"\x89\xe5")  # mov rbp, rsp
        out.frame_at(self.frame_column, 2 * word)
        slots, end = {}, -word  # The first word is for the loop that copies arguments.
        for register in thunk.kept:
            end = slots[register] = end - register.size
        alignment = _WIDEST_VECTOR if thunk.stack else 16
        out.put(self._lower_stack(-end) + self.wide + b"\x83\xe4" + bytes([-alignment & 0xFF]))  # and rsp, -alignment
        for register, offset in slots.items():
            out.put(self._move(register, offset, is_store=True))
        if padding := -len(thunk.stack) * word % alignment:
            out.put(self._lower_stack(padding))
        out.put(self._push_arguments(thunk))
        for name, index in thunk.loaded:
            out.put(self._move(KeptRegister(name, word), (2 + index) * word, is_store=False))
        out.put(self.encoder.direct_call(out.address, callee))
        for register, offset in slots.items():
            out.put(self._move(register, offset, is_store=False))
        out.put(b"\xc9")  # leave
        out.frame_at(stack, word)
        out.restored(self.frame_column)
        out.put(b"\xc2" + struct.pack("<H", thunk.popped) if thunk.popped else b"\xc3")  # ret
        return out

    def _lower_stack(self, size: int) -> bytes:
        return self.wide + b"\x81\xec" + _distance(size)  # sub rsp, size

    def _push_arguments(self, thunk: Thunk) -> bytes:
        """Return code that pushes the callee's stack arguments, and changes no register."""
        word, count = self.isa.pointer_size, len(thunk.stack)
        if count <= _MOST_UNROLLED or thunk.stack != range(count):
            return b"".join(
                bytes([0x50 | _NUMBERS[source]]) if isinstance(source, str) else self._push_word(source)
                for source in reversed(thunk.stack)
            )
        counter, scale = KeptRegister("rax", word), word.bit_length() - 1
        loop = bytes([0xFF, 0x74, scale << 6 | 5, word]) + b"\xff\xc8"  # push [rbp + rax * word + word]; dec eax
        loop += _JNE + bytes([-len(loop) - 2 & 0xFF])
        start = self._move(counter, -word, is_store=True) + b"\xb8" + _distance(count)  # mov eax, count
        return start + loop + self._move(counter, -word, is_store=False)

    def _push_word(self, index: int) -> bytes:
        return b"\xff" + _in_frame(6, (2 + index) * self.isa.pointer_size)

    def _move(self, register: KeptRegister, offset: int, is_store: bool) -> bytes:
        """Return an instruction that stores a register at an offset from rbp, or loads it."""
        name, size = register
        field = _NUMBERS[name] if name in _NUMBERS else int(name[1:])
        is_high = field >> 3 & 1
        if name in _NUMBERS:
            opcode = bytes(prefix | is_high << 2 for prefix in self.wide) + bytes([0x89 if is_store else 0x8B])  # mov
        elif name[0] == "k":
            opcode = bytes([0xC4, 0xE1, 0xF8, 0x90 | is_store])  # kmovq
        elif size == 64:
            inverted = (is_high ^ 1) << 7 | (field >> 4 ^ 1) << 4
            opcode = bytes([0x62, inverted | 0x61, 0x7C, 0x48, 0x10 | is_store])  # vmovups with zmm
        elif size == 32:
            opcode = bytes([0xC5, (is_high ^ 1) << 7 | 0x7C, 0x10 | is_store])  # vmovups with ymm
        else:
            opcode = b"\x44" * is_high + bytes([0x0F, 0x10 | is_store])  # movups
        return opcode + _in_frame(field, offset)


class _Amd64WrapperCode(_X86WrapperCode):
    """The code for x86-64."""

    wide, frame_column = b"\x48", 6

    def skip_unless_returning_to(self, at: int, pointer: int, size: int) -> bytes:
        comparison = BITS_64.address_into_accumulator(at + 1, pointer) + b"\x48\x39\x44\x24\x08"  # cmp [rsp + 8], rax
        return _PUSH_AX + comparison + _POP_AX + _JNE + bytes([size])

    def skip_unless_byte_is(self, at: int, address: int, value: int, size: int) -> bytes:
        comparison = b"\x80\x3d" + _distance(address - at - 7) + bytes([value])  # cmp byte [rip + distance], value
        return comparison + _JNE + bytes([size])


class _I386WrapperCode(_X86WrapperCode):
    """The code for i386, where only a call can read the program counter."""

    wide, frame_column = b"", 5
    private_conventions = (
        PrivateConvention("gcc", ("rax", "rdx", "rcx"), splits_arguments=False),  # regparm(3)
        PrivateConvention("clang", ("rcx", "rdx"), splits_arguments=True),  # fastcc
    )

    def skip_unless_returning_to(self, at: int, pointer: int, size: int) -> bytes:
        return self._skip_unless(at, pointer, b"\x39\x44\x24\x04", size)  # cmp [esp + 4], eax

    def skip_unless_byte_is(self, at: int, address: int, value: int, size: int) -> bytes:
        return self._skip_unless(at, address, b"\x80\x38" + bytes([value]), size)  # cmp byte [eax], value

    def _skip_unless(self, at: int, address: int, comparison: bytes, size: int) -> bytes:
        """Return code that skips `size` bytes unless a comparison, made with an address in eax, finds equality."""
        head = _PUSH_AX + _PUSH_PC
        loading = _POP_AX + BITS_32.with_number("lea eax, [eax + 0x10000000]", address - at - len(head))
        return head + loading + comparison + _POP_AX + _JNE + bytes([size])


WRAPPER_CODE = [_Amd64WrapperCode(BITS_64), _I386WrapperCode(BITS_32)]
