"""Decodes AArch64 code."""

from markpatch.arch.aarch64 import AARCH64
from markpatch.arch.aarch64.lift import lift
from markpatch.arch.decoder import Decoder
from markpatch.arch.neutral import Instruction


class _AArch64Decoder(Decoder):
    """The decoder for A64 code."""

    has_exclusive_accesses = True

    def lift(self, code: bytes, address: int) -> list[Instruction]:
        return lift(self, code, address)


_CS_ARCH_ARM64, _CS_MODE_ARM = 1, 0  # from capstone.h
DECODER = _AArch64Decoder(AARCH64.instruction_sets[0], _CS_ARCH_ARM64, _CS_MODE_ARM)
DECODERS = [DECODER]
