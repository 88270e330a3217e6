"""32-bit Arm, in its two modes."""

from markpatch.arch.isa import Isa, signed_field
from markpatch.model import IsaName

OTHER_MODE: dict[IsaName, IsaName] = {"arm": "thumb", "thumb": "arm"}


class _Arm32(Isa):
    word = 4
    argument_registers = ("r0", "r1", "r2", "r3")
    preserved_registers = frozenset(["sp", *(f"r{n}" for n in range(4, 12)), *(f"q{n}" for n in range(4, 8))])
    result_register = "r0"
    frame_registers = ("r7", "r11")


class Arm(_Arm32):
    name = "arm"
    alignment = 4
    nop = (0xE320F000).to_bytes(4, "little")

    def branch(self, source: int, target: int) -> bytes | None:
        field = signed_field(target - source - 8, 24, 4)
        return None if field is None else (0xEA000000 | field).to_bytes(4, "little")


class Thumb(_Arm32):
    name = "thumb"
    alignment = 2
    nop = (0xBF00).to_bytes(2, "little")

    def branch(self, source: int, target: int) -> bytes | None:
        """The 16-bit form: the architecture does not let b.w replace code that is running."""
        field = signed_field(target - source - 4, 11, 2)
        return None if field is None else (0xE000 | field).to_bytes(2, "little")
