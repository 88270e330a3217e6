"""Decodes x86 code."""

from markpatch.arch.decoder import Decoder
from markpatch.arch.neutral import Instruction
from markpatch.arch.x86 import I386, X86_64
from markpatch.arch.x86.lift import lift
from markpatch.regexes import regex

_CS_ARCH_X86, _CS_MODE_32, _CS_MODE_64 = 3, 1 << 2, 1 << 3  # from capstone.h

RIP_RELATIVE = regex(r"\[rip(?: ([+-]) (\w+))?\]")


def relative_operand(instruction: Instruction) -> int | None:
    """Return the address that a RIP-relative operand names."""
    match = RIP_RELATIVE.search(instruction.operands)
    return None if match is None else instruction.end + int((match[1] or "") + (match[2] or "0"), 0)


class _X86Decoder(Decoder):
    """The decoder for x86-64 or i386 code."""

    nearby = 130
    scans_find_tables = True

    def lift(self, code: bytes, address: int) -> list[Instruction]:
        return lift(self, code, address)


BITS_64 = _X86Decoder(X86_64.instruction_sets[0], _CS_ARCH_X86, _CS_MODE_64)
BITS_32 = _X86Decoder(I386.instruction_sets[0], _CS_ARCH_X86, _CS_MODE_32)
DECODERS = [BITS_64, BITS_32]
