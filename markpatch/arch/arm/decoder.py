"""Decodes Arm and Thumb-2 code."""

from markpatch.arch.arm import ARM
from markpatch.arch.arm.lift import lift
from markpatch.arch.decoder import Decoder, Disassembled
from markpatch.arch.neutral import Instruction


class _ArmDecoder(Decoder):
    """The decoder for Arm-mode code, on which the one for Thumb-2 builds."""

    has_exclusive_accesses = True

    def lift(self, code: bytes, address: int) -> list[Instruction]:
        return lift(self, code, address)


class _ThumbDecoder(_ArmDecoder):
    """The decoder for Thumb-2 code."""

    nearby = 2052

    def disassemble(self, code: bytes, address: int) -> list[Disassembled]:
        """Disassemble with a new engine each time, since an engine remembers an open IT block."""
        return [Disassembled(*row) for row in self.new_engine().disasm_lite(code, address)] if code else []


# Without V8, capstone does not know `dmb ishld`, `lda` or `stl`.
_CS_ARCH_ARM, _CS_MODE_ARM, _CS_MODE_THUMB, _CS_MODE_V8 = 0, 0, 1 << 4, 1 << 6  # from capstone.h
A32 = _ArmDecoder(ARM.instruction_sets[0], _CS_ARCH_ARM, _CS_MODE_ARM | _CS_MODE_V8)
THUMB = _ThumbDecoder(ARM.instruction_sets[1], _CS_ARCH_ARM, _CS_MODE_THUMB | _CS_MODE_V8)
DECODERS = [A32, THUMB]
