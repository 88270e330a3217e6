"""The x86-64 and i386 architectures and their instruction sets."""

import re

from markpatch.arch.interface import (
    Architecture,
    Columns,
    InstructionSet,
    KeyForm,
    LandingPads,
    RelocationTypes,
    ShadowStack,
    Toolchain,
    from_module,
    signed_field,
)
from markpatch.arch.x86 import operands
from markpatch.model import Place

_LONG_NOP = rb"[\x66\x2e]*(?:\x90|\x0f\x1f)"
_KERNEL_NOPS = b"\x0f\x1f\x44\0\0", b"\x3e\x8d\x74\x26\0"
_THUNK = r"__(?:x86_indirect_thunk|llvm_retpoline|llvm_external_retpoline)_[er](\w+)"
_FEATURE_PROPERTY = 0xC0000002
_ENDBR64, _ENDBR32 = b"\xf3\x0f\x1e\xfa", b"\xf3\x0f\x1e\xfb"


class _X86Mode(InstructionSet):
    """What the instruction sets of x86-64 and i386 share."""

    alignment = 1
    nop = b"\x90"
    idle_mnemonics = ("test", "nop")
    branch_mnemonics = ("jmp",)
    result_register = "rax"
    frame_registers = ("rbp",)
    pushes_return_address = True
    keeps_order = True

    def branch(self, source: int, target: int) -> bytes | None:
        field = signed_field(target - source - 5, 32, 1)
        return None if field is None else b"\xe9" + field.to_bytes(4, "little")

    def idle(self, source: int, target: int) -> bytes:
        """Return `test $rel32, %eax`, which differs from the site's branch only in its first byte."""
        return b"\xa9" + ((target - source - 5) & 0xFFFFFFFF).to_bytes(4, "little")

    def key_forms(self, source: int, target: int) -> list[KeyForm]:
        near = signed_field(target - source - 2, 8, 1)
        short = KeyForm(b"\x66\x90", None if near is None else bytes([0xEB, near]))
        return [short, *(KeyForm(nop, self.branch(source, target)) for nop in _KERNEL_NOPS)]

    def thunk_register(self, function: str) -> str | None:
        match = re.fullmatch(_THUNK, function)
        return f"r{match[1]}" if match else None


class _LongMode(_X86Mode):
    """The 64-bit instruction set, with the System V calling convention."""

    name = "x86-64"
    other_nops = _LONG_NOP
    argument_registers = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
    preserved_registers = frozenset(["sp", "rbx", "rbp", "r12", "r13", "r14", "r15"])


class _ProtectedMode(_X86Mode):
    """The 32-bit instruction set, with the System V calling convention."""

    name = "i386"
    # Also a `mov` or a `lea` of %esi to itself.
    other_nops = _LONG_NOP + rb"|\x89\xf6|\x2e?\x8d(?:\x76|\x74\x26|\xb6\0\0\0|\xb4\x26\0\0\0)\0"
    argument_registers = ("rax", "rdx", "rcx")  # for static functions only
    stack_arguments = 4
    preserved_registers = frozenset(["sp", "rbx", "rbp", "rsi", "rdi"])
    got_register = "rbx"


class _X86(Architecture):
    """What the x86-64 and i386 architectures share."""

    largest_page = 1 << 12
    relocations = RelocationTypes(relative=8, absolute=1, got=6, plt=7)
    rseq_signature = (0x53053053).to_bytes(4, "little")


class _Amd64(_X86):
    """The x86-64 architecture."""

    name = title = "x86-64"
    machine = 62
    indirect_relocation = 37
    pointer_size = 8
    modes = (_LongMode,)
    threads = from_module("threads", "BITS_64")
    linking = from_module("linking", "BITS_64")
    static_linking = from_module("static_linking", "BITS_64")
    columns = Columns(stack=7, pc=16, return_address=16, pc_is_readable=True)
    landing_pads = LandingPads("IBT", _FEATURE_PROPERTY, (_ENDBR64,), (_ENDBR64,))
    shadow_stack = ShadowStack(_FEATURE_PROPERTY, 2, "glibc.cpu.x86_shstk=on", ("x86_Thread_features", "shstk"))
    toolchain = Toolchain(
        "x86_64-linux-gnu", "x86_64", ("-march=x86-64", "-mprfchw", "-mgeneral-regs-only", "-fcf-protection=branch")
    )

    def parse_place(self, text: str) -> Place | None:
        return operands.parse_place(text, operands.BITS_64)


class _I386(_X86):
    """The 32-bit x86 architecture."""

    name = title = "i386"
    machine = 3
    indirect_relocation = 42
    pointer_size = 4
    modes = (_ProtectedMode,)
    threads = from_module("threads", "BITS_32")
    linking = from_module("linking", "BITS_32")
    static_linking = from_module("static_linking", "BITS_32")
    has_got_offsets = True
    columns = Columns(stack=4, pc=8, return_address=8, pc_is_readable=True)
    landing_pads = LandingPads("IBT", _FEATURE_PROPERTY, (_ENDBR32,), (_ENDBR32,))
    toolchain = Toolchain(
        "i686-linux-gnu",
        "i[3-6]86",
        ("-march=i686", "-mgeneral-regs-only", "-fcf-protection=none"),
        sibling="x86-64",
        sibling_flag="-m32",
    )

    def parse_place(self, text: str) -> Place | None:
        return operands.parse_place(text, operands.BITS_32)


X86_64, I386 = _Amd64(), _I386()
