"""Writes the code that leads to a wrapper on AArch64. It is free to use x16 and x17."""

import struct

from markpatch.arch.aarch64.encoder import ENCODER
from markpatch.arch.neutral import Instruction
from markpatch.arch.wrapping import KeptRegister, Thunk, ThunkWriter, WrapperCode

_IP0, _FP, _LR, _SP = 16, 29, 30, 31
_UNSIGNING = {"paciasp": 0xD50323BF, "pacibsp": 0xD50323FF}  # autiasp, autibsp
_COPY_LOOP = (
    0x8B1003B1,  # add x17, x29, x16
    0xF9400631,  # ldr x17, [x17, #8]
    0xD1002210,  # sub x16, x16, #8
    0xF8306BF1,  # str x17, [sp, x16]
    0xB5FFFF90,  # cbnz x16, to the first
)


def _words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _skip_if_different(size: int) -> int:
    return 0x54000001 | (size // 4 + 1) << 5  # b.ne


def _move(register: KeptRegister, offset: int, is_store: bool) -> bytes:
    """Return an instruction that stores a register at an offset from sp, or loads it."""
    opcode = 0xF9000000 if register.name[0] == "x" else 0x3D800000  # str of x, or of q
    return _words(opcode | (not is_store) << 22 | offset // register.size << 10 | _SP << 5 | int(register.name[1:]))


class _AArch64WrapperCode(WrapperCode):
    """The code for AArch64."""

    def unsigning(self, instruction: Instruction) -> bytes | None:
        return _words(_UNSIGNING[instruction.mnemonic]) if instruction.mnemonic in _UNSIGNING else None

    def skip_unless_returning_to(self, at: int, pointer: int, size: int) -> bytes:
        return ENCODER.address_into(_IP0, at, pointer) + _words(0xEB1003DF, _skip_if_different(size))  # cmp x30, x16

    def skip_unless_byte_is(self, at: int, address: int, value: int, size: int) -> bytes:
        comparison = 0x39400210, 0x7100021F | value << 10  # ldrb w16, [x16]; cmp w16, value
        return ENCODER.address_into(_IP0, at, address) + _words(*comparison, _skip_if_different(size))

    def thunk(self, thunk: Thunk, at: int, callee: int) -> ThunkWriter:
        out = ThunkWriter(self.encoder, at)
        out.frame_at(_SP, 0)
        out.put(_words(0xA9BF7BFD))  # stp x29, x30, [sp, #-16]!
        out.frame_at(_SP, 16)
        out.stored(_FP, 2)
        out.stored(_LR, 1)
        out.put(_words(0x910003FD))  # mov x29, sp
        out.frame_at(_FP, 16)
        slots, end = {}, 0
        for register in sorted(thunk.kept, key=lambda register: -register.size):
            slots[register], end = end, end + register.size
        below_frame = _words(0xD10003BF | end + -end % 16 << 10)  # sub sp, x29, size
        out.put(below_frame)
        for register, offset in slots.items():
            out.put(_move(register, offset, is_store=True))
        if size := 8 * len(thunk.stack):
            out.put(_words(0xD2800010 | size + -size % 16 << 5, 0xCB3063FF))  # mov x16, size; sub sp, sp, x16
            out.put(_words(0xD2800010 | size << 5, *_COPY_LOOP))
        out.put(self.encoder.call(out.address, callee, self.isa.name) + below_frame)
        for register, offset in slots.items():
            out.put(_move(register, offset, is_store=False))
        out.put(_words(0x910003BF, 0xA8C17BFD))  # mov sp, x29; ldp x29, x30, [sp], #16
        out.frame_at(_SP, 0)
        out.restored(_FP)
        out.restored(_LR)
        out.put(_words(0xD65F03C0))  # ret
        return out


WRAPPER_CODE = [_AArch64WrapperCode(ENCODER)]
