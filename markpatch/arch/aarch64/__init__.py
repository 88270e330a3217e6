"""AArch64."""

from markpatch.arch.isa import Isa, signed_field


def _hints(*numbers: int) -> tuple[bytes, ...]:
    return tuple((0xD503201F | number << 5).to_bytes(4, "little") for number in numbers)


class AArch64(Isa):
    name = "aarch64"
    word = 8
    alignment = 4
    nop = _hints(0)[0]
    call_pads = _hints(34, 38, 25, 27)  # bti c, bti jc, paciasp, pacibsp
    jump_pads = _hints(36, 38)  # bti j, bti jc
    argument_registers = tuple(f"x{n}" for n in range(8))
    preserved_registers = frozenset(["sp", *(f"x{n}" for n in range(19, 30)), *(f"v{n}" for n in range(8, 16))])
    result_register = "x0"
    frame_registers = ("x29",)

    def branch(self, source: int, target: int) -> bytes | None:
        field = signed_field(target - source, 26, 4)
        return None if field is None else (0x14000000 | field).to_bytes(4, "little")
