"""x86-64 and i386."""

from markpatch.arch.isa import Isa, signed_field


class X86(Isa):
    alignment = 1
    nop = b"\x90"
    idle_mnemonics = ("test", "nop")
    branch_mnemonics = ("jmp",)

    def __init__(self, word: int) -> None:
        self.word = word
        self.name = "x86-64" if word == 8 else "i386"
        self.call_pads = self.jump_pads = (b"\xf3\x0f\x1e\xfa" if word == 8 else b"\xf3\x0f\x1e\xfb",)

    def branch(self, source: int, target: int) -> bytes | None:
        field = signed_field(target - source - 5, 32, 1)
        return None if field is None else b"\xe9" + field.to_bytes(4, "little")

    def idle(self, source: int, target: int) -> bytes:
        """`test $rel32, %eax`: the branch with another first byte."""
        return b"\xa9" + ((target - source - 5) & 0xFFFFFFFF).to_bytes(4, "little")
