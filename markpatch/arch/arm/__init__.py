"""The 32-bit Arm architecture and its two instruction sets, Arm and Thumb-2."""

from markpatch.arch.aarch64 import kernel_copies_whole
from markpatch.arch.arm import operands
from markpatch.arch.interface import (
    Architecture,
    Columns,
    InstructionSet,
    KeyForm,
    RelocationTypes,
    Toolchain,
    from_module,
    signed_field,
)
from markpatch.model import Place


class _ArmMode(InstructionSet):
    """What the two instruction sets of 32-bit Arm share, above all the calling convention."""

    has_data_in_code = True
    argument_registers = ("r0", "r1", "r2", "r3")
    preserved_registers = frozenset(["sp", *(f"r{n}" for n in range(4, 12)), *(f"q{n}" for n in range(4, 8))])
    result_register = "r0"
    frame_registers = ("r7", "r11")


class _A32(_ArmMode):
    """The Arm instruction set, whose instructions all have four bytes."""

    name = "arm"
    alignment = 4
    nop = (0xE320F000).to_bytes(4, "little")
    other_nops = b"\0\0\xa0\xe1"  # mov r0, r0, as before ARMv6K
    mapping_letter = "a"
    has_branch_rows = True

    def branch(self, source: int, target: int) -> bytes | None:
        field = signed_field(target - source - 8, 24, 4)
        return None if field is None else (0xEA000000 | field).to_bytes(4, "little")

    def key_forms(self, source: int, target: int) -> list[KeyForm]:
        return [KeyForm(nop, self.branch(source, target)) for nop in (self.nop, self.other_nops)]


class _Thumb(_ArmMode):
    """The Thumb-2 instruction set, whose instructions have two or four bytes."""

    name = "thumb"
    alignment = 2
    nop = (0xBF00).to_bytes(2, "little")
    other_nops = rb"\xc0\x46|\xaf\xf3\0\x80"  # mov r8, r8; nop.w
    mode_bit = 1
    mapping_letter = "t"

    def branch(self, source: int, target: int) -> bytes | None:
        """Return the 16-bit branch. The architecture does not let b.w replace code that is running."""
        field = signed_field(target - source - 4, 11, 2)
        return None if field is None else (0xE000 | field).to_bytes(2, "little")

    def key_forms(self, source: int, target: int) -> list[KeyForm]:
        """Return nop.w and b.w, which the kernel uses."""
        from markpatch.arch.arm.linking import wide_jump

        return [KeyForm(b"\xaf\xf3\0\x80", wide_jump(source, target))]


class _Arm(Architecture):
    """The 32-bit Arm architecture, with the hard-float ABI."""

    name = "arm"
    title = "32-bit Arm"
    machine = 40
    pointer_size = 4
    largest_page = 1 << 16
    modes = (_A32, _Thumb)
    threads = from_module("threads", "THREADS")
    rseq_signature = (0xE7F5DEF3).to_bytes(4, "little")
    relocations = RelocationTypes(relative=23, absolute=2, got=21, plt=22)
    indirect_relocation = 160
    linking = from_module("linking", "LINKING")
    static_linking = from_module("static_linking", "STATIC_LINKING")
    has_got_offsets = True
    columns = Columns(stack=13, pc=15, return_address=14, pc_is_readable=False)
    unwind_index = from_module("unwind", "EXCEPTION_INDEX")
    toolchain = Toolchain("arm-linux-gnueabihf", "armv[78]l", ("-march=armv7-a", "-marm", "-mfloat-abi=soft"))

    def parse_place(self, text: str) -> Place | None:
        return operands.parse_place(text)

    def is_written_whole(self, address: int, size: int) -> bool:
        return kernel_copies_whole(address, size)


ARM = _Arm()
