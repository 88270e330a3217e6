"""The AArch64 architecture and its instruction set."""

import functools

from markpatch.arch.aarch64 import operands
from markpatch.arch.interface import (
    Architecture,
    Columns,
    InstructionSet,
    LandingPads,
    RelocationTypes,
    ShadowStack,
    Toolchain,
    from_module,
    signed_field,
)
from markpatch.model import Place


def _hints(*numbers: int) -> tuple[bytes, ...]:
    """Return the HINT instructions with these numbers, which include nop and bti."""
    return tuple((0xD503201F | number << 5).to_bytes(4, "little") for number in numbers)


class _A64(InstructionSet):
    """The A64 instruction set, which is the only one of AArch64."""

    name = "aarch64"
    alignment = 4
    nop = _hints(0)[0]
    mapping_letter = "x"
    argument_registers = tuple(f"x{n}" for n in range(8))
    preserved_registers = frozenset(["sp", *(f"x{n}" for n in range(19, 30)), *(f"v{n}" for n in range(8, 16))])
    result_register = "x0"
    frame_registers = ("x29",)

    def branch(self, source: int, target: int) -> bytes | None:
        field = signed_field(target - source, 26, 4)
        return None if field is None else (0x14000000 | field).to_bytes(4, "little")


class _AArch64(Architecture):
    """The 64-bit Arm architecture."""

    name = "aarch64"
    title = "AArch64"
    machine = 183
    pointer_size = 8
    largest_page = 1 << 16
    modes = (_A64,)
    threads = from_module("threads", "THREADS")
    rseq_signature = (0xD428BC00).to_bytes(4, "little")
    relocations = RelocationTypes(relative=1027, absolute=257, got=1025, plt=1026)
    indirect_relocation = 1032
    linking = from_module("linking", "LINKING")
    static_linking = from_module("static_linking", "STATIC_LINKING")
    columns = Columns(stack=31, pc=32, return_address=30, pc_is_readable=False)
    landing_pads = LandingPads(
        "BTI",
        0xC0000000,
        for_calls=_hints(34, 38, 25, 27),  # bti c, bti jc, paciasp, pacibsp
        for_jumps=_hints(36, 38),  # bti j, bti jc
    )
    shadow_stack = ShadowStack(0xC0000000, 4, "glibc.cpu.aarch64_gcs=3")  # GCS
    toolchain = Toolchain(
        "aarch64-linux-gnu", "aarch64", ("-mgeneral-regs-only", "-mbranch-protection=bti", "-mno-outline-atomics")
    )

    def parse_place(self, text: str) -> Place | None:
        return operands.parse_place(text)

    def is_written_whole(self, address: int, size: int) -> bool:
        return kernel_copies_whole(address, size)


def kernel_copies_whole(address: int, size: int) -> bool:
    """Return whether an Arm kernel copies a write through /proc/PID/mem atomically.

    It does so for an aligned instruction, unless it uses the copy instructions of FEAT_MOPS. Debuggers rely on that to
    set breakpoints in running code.
    """
    return size == 4 and address % 4 == 0 and not _has_copy_instructions()


@functools.cache
def _has_copy_instructions() -> bool:
    with open("/proc/cpuinfo") as processors:
        return "mops" in processors.read().split()


AARCH64 = _AArch64()
