"""Tells how AArch64 instructions use the scratch registers.

A callee preserves the lower halves of v8 to v15. So here those names stand for the upper halves.
"""

from collections.abc import Iterable

from markpatch.arch.aarch64 import AARCH64
from markpatch.arch.neutral import Instruction, Trait, split_operands
from markpatch.arch.scratch import NO_REGISTERS, Registers, RegisterSizes, RegisterUse, ScratchRegisters, numbered
from markpatch.regexes import regex

_REGISTER, _SCALABLE = regex(r"\b([xwbhsdqvzp])(\d+)\b"), regex(r"\b[zp]\d+\b")
_SCALABLE_GROUP = 2  # bits 25 to 28 of an SVE instruction
_HALF_PRESERVED = range(8, 16)
_MERGING = regex(r"movk|bfi|bfc|bfm|bfxil|cas\w*|(?:[su]q)?(?:inc|dec)\w+")  # They read their first operand too.
_REPLACING_VECTOR = regex(r"movi?|mvni|fmov|dup|f?add|f?sub|f?mul|fdiv|eor|and|ld1r?")


class _AArch64Scratch(ScratchRegisters):
    """The scratch registers of AArch64."""

    vectors = numbered("v", range(32))
    basic = numbered("x", [*range(16), 18]) | vectors
    all = basic | numbered("p", range(16))
    arguments = numbered("x", range(9)) | numbered("v", range(8))
    inputs = arguments | numbered("p", range(4)) | {"x18"}
    results, first_results = numbered("x", range(2)) | numbered("v", range(4)), Registers(["x0", "v0"])

    def named_in(self, text: str) -> Registers:
        found = _REGISTER.findall(text)
        names = (
            f"{'x' if kind in 'xw' else 'p' if kind == 'p' else 'v'}{number}"
            for kind, number in found
            if kind not in "bhsd" or int(number) not in _HALF_PRESERVED
        )
        return self.all.intersection(names)

    def find_use(self, instruction: Instruction) -> RegisterUse:
        name, operands = instruction.mnemonic, split_operands(instruction.operands)
        written = self.all.intersection(register for register, _ in instruction.sets)
        if instruction.traits & Trait.SYSTEM_CALL:
            return RegisterUse(numbered("x", range(9)), written, NO_REGISTERS)
        if operands and _SCALABLE.match(operands[0]) and operands[0][0] == "p" and not name.startswith(("st", "ptest")):
            written |= self.named_in(operands[0])
        count = 2 if name in ("ldp", "ldpsw", "ldnp") else 1
        first = " ".join(operands[:count])
        is_scalar = first[:1] in "xwbhsdq" and not _MERGING.fullmatch(name)
        is_whole_vector = first[:1] in "v{" and "[" not in first and _REPLACING_VECTOR.fullmatch(name)
        if not written or not self.named_in(first) <= written or not (is_scalar or is_whole_vector):
            return RegisterUse(self.named_in(instruction.operands), written, NO_REGISTERS)
        return RegisterUse(self.named_in(" ".join(operands[count:])), written, self.named_in(first))

    def size_of(self, register: str) -> int:
        return 8 if register[0] == "x" else 16

    def unusual_sizes(self, code: Iterable[Instruction]) -> RegisterSizes:
        operands = " ".join(each.operands for each in code if each.code[3] >> 1 & 15 == _SCALABLE_GROUP)
        return dict.fromkeys(self.named_in(" ".join(_SCALABLE.findall(operands))))

    def may_keep_registers(self, call: Instruction, before: bytes) -> bool:
        return int.from_bytes(before[-4:], "little") & 0xFFC003FF == 0x91000000  # add x0, x0, #offset


SCRATCH = [_AArch64Scratch(AARCH64.instruction_sets[0])]
