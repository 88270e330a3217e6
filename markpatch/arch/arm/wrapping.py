"""Writes the code that leads to a wrapper on Arm and Thumb-2. It is free to use ip, and a thunk is in Arm mode."""

import struct

from markpatch.arch.arm.encoder import ENCODERS, ArmEncoder
from markpatch.arch.wrapping import KeptRegister, Thunk, ThunkWriter, WrapperCode

_A32, _THUMB = ENCODERS
_BASE, _IP, _SP, _LR = 4, 12, 13, 14  # A thunk finds its frame through r4.
_COPY_LOOP = (
    0xE084E00C,  # add lr, r4, ip
    0xE59EE004,  # ldr lr, [lr, #4]
    0xE25CC004,  # subs ip, ip, #4
    0xE78DE00C,  # str lr, [sp, ip]
    0x1AFFFFFA,  # bne to the first
)


def _words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _into_ip(value: int) -> int:
    return 0xE300C000 | value >> 12 << 16 | value & 0xFFF  # movw ip, value


def _move(register: KeptRegister, below: int, is_store: bool) -> bytes:
    """Return an instruction that stores a register at some distance below r4, or loads it."""
    kind, number = register.name[0], int(register.name[1:])
    if kind == "r":
        word = 0xE5000000 | number << 12 | below  # str
    elif kind == "s":
        word = 0xED000A00 | (number & 1) << 22 | number >> 1 << 12 | below // 4  # vstr
    else:
        word = 0xED000B00 | number >> 4 << 22 | (number & 15) << 12 | below // 4
    return _words(word | (not is_store) << 20 | _BASE << 16)


class _ArmWrapperCode(WrapperCode):
    """What the two modes share."""

    encoder: ArmEncoder
    compares_link: bytes  # cmp lr, ip
    loads_byte: bytes  # ldrb ip, [ip]
    compares_byte: int  # cmp ip, #0
    byte_field: int  # where in that the constant is

    def jump_to(self, at: int, pointer: int) -> bytes:
        if pointer & 1 == self.isa.mode_bit:
            return self.encoder.jump(at, pointer & ~1)
        return self.encoder.address_into(_IP, at, pointer) + self.encoder.branch_to(_IP)

    def skip_unless_returning_to(self, at: int, pointer: int, size: int) -> bytes:
        return self.encoder.address_into(_IP, at, pointer) + self.compares_link + self.encoder.unless("eq", size)

    def skip_unless_byte_is(self, at: int, address: int, value: int, size: int) -> bytes:
        comparison = self.loads_byte + _words(self.compares_byte | value << self.byte_field)
        return self.encoder.address_into(_IP, at, address) + comparison + self.encoder.unless("eq", size)

    def thunk(self, thunk: Thunk, at: int, callee: int) -> ThunkWriter:
        out = ThunkWriter(_A32, at)
        out.frame_at(_SP, 0)
        out.put(_words(0xE92D4010))  # push {r4, lr}
        out.frame_at(_SP, 8)
        out.stored(_BASE, 2)
        out.stored(_LR, 1)
        out.put(_words(0xE1A0400D))  # mov r4, sp
        out.frame_at(_BASE, 8)
        slots, below = {}, 0
        for register in thunk.kept:
            below = slots[register] = below + register.size
        size = 4 * len(thunk.stack)
        out.put(_words(_into_ip(below + size + -(below + size) % 8), 0xE04DD00C))  # sub sp, sp, ip
        for register, offset in slots.items():
            out.put(_move(register, offset, is_store=True))
        if size:
            out.put(_words(_into_ip(size), *_COPY_LOOP))
        if callee & 1:
            out.put(_A32.address_into(_IP, out.address, callee) + _words(0xE12FFF3C))  # blx ip
        else:
            out.put(_A32.call(out.address, callee, "arm"))
        for register, offset in slots.items():
            out.put(_move(register, offset, is_store=False))
        out.put(_words(0xE1A0D004, 0xE8BD8010))  # mov sp, r4; pop {r4, pc}
        return out


class _A32WrapperCode(_ArmWrapperCode):
    """The code for Arm mode."""

    compares_link, loads_byte = _words(0xE15E000C), _words(0xE5DCC000)
    compares_byte, byte_field = 0xE35C0000, 0


class _ThumbWrapperCode(_ArmWrapperCode):
    """The code for Thumb-2. The first halfword of a wide instruction is the lower."""

    compares_link, loads_byte = b"\xe6\x45", _words(0xC000F89C)
    compares_byte, byte_field = 0x0F00F1BC, 16


WRAPPER_CODE = [_A32WrapperCode(_A32), _ThumbWrapperCode(_THUMB)]
