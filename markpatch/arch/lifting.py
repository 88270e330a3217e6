"""From bytes to neutral instructions, for any instruction set."""

from markpatch.arch.aarch64 import lift as aarch64
from markpatch.arch.arm import lift as arm
from markpatch.arch.neutral import Instruction
from markpatch.arch.x86 import lift as x86
from markpatch.model import IsaName

LOOKAHEAD = 18  # bytes: the longest x86 instruction is 15, and the longest IT block 18
_LIFTERS = {"x86-64": x86.lift, "i386": x86.lift, "aarch64": aarch64.lift, "arm": arm.lift, "thumb": arm.lift}


def lift(isa: IsaName, code: bytes, address: int) -> list[Instruction]:
    """The instruction at the start of `code`, and any that it governs, as an IT does; none if it is unknown."""
    return _LIFTERS[isa](isa, code, address)
