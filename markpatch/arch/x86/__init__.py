"""x86-64 and i386."""

from markpatch.arch.isa import Isa, signed_field


def _registers() -> dict[str, tuple[str, int]]:
    names: dict[str, tuple[str, ...]] = {f"r{n}": (f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)}
    names |= {f"r{c}x": (f"r{c}x", f"e{c}x", f"{c}x", f"{c}l", f"{c}h") for c in "abcd"}
    names |= {f"r{base}": (f"r{base}", f"e{base}", base, f"{base}l") for base in ("si", "di", "bp", "sp")}
    return {
        name: ("sp" if whole == "rsp" else whole, size)
        for whole, parts in names.items()
        for name, size in zip(parts, (8, 4, 2, 1, 1), strict=False)
    }


REGISTERS = _registers()  # each name's whole register, as the neutral form calls it, and its own size


class X86(Isa):
    result_register = "rax"
    frame_registers = ("rbp",)
    pushes_return_address = True
    keeps_order = True
    alignment = 1
    nop = b"\x90"
    idle_mnemonics = ("test", "nop")
    branch_mnemonics = ("jmp",)

    def __init__(self, word: int) -> None:
        self.word = word
        self.name = "x86-64" if word == 8 else "i386"
        wide = word == 8
        self.argument_registers = ("rdi", "rsi", "rdx", "rcx", "r8", "r9") if wide else ("rax", "rdx", "rcx")
        self.preserved_registers = frozenset(
            ["sp", "rbx", "rbp", *(("r12", "r13", "r14", "r15") if wide else ("rsi", "rdi"))]
        )
        self.call_pads = self.jump_pads = (b"\xf3\x0f\x1e\xfa" if word == 8 else b"\xf3\x0f\x1e\xfb",)

    def branch(self, source: int, target: int) -> bytes | None:
        field = signed_field(target - source - 5, 32, 1)
        return None if field is None else b"\xe9" + field.to_bytes(4, "little")

    def idle(self, source: int, target: int) -> bytes:
        """`test $rel32, %eax`: the branch with another first byte."""
        return b"\xa9" + ((target - source - 5) & 0xFFFFFFFF).to_bytes(4, "little")
