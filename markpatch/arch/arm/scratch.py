"""Tells how Arm and Thumb-2 instructions use the scratch registers.

A vector register is taken as its smallest parts that have names: s0 to s15, and d16 to d31.
"""

from markpatch.arch.arm import ARM
from markpatch.arch.neutral import Instruction, Trait, split_operands
from markpatch.arch.scratch import NO_REGISTERS, Registers, RegisterUse, ScratchRegisters, numbered
from markpatch.regexes import regex

_REGISTER = regex(r"\b([rsdq])(\d+)\b")
_CORE = numbered("r", range(4))
# These replace their first operand. So do those with three operands that work on core registers, unless they merge.
_REPLACING = regex(
    r"movs?|movw|mvns?|[su]xt[bh]|clz|rev\w*|rbit|adr|ld[ra]\w*|pop|vpop|vldr|vmov|vmvn|vdup|vmrs"
    r"|v(?:add|sub|n?mul|div|neg|abs|sqrt|cvt)"
)
_MERGING = regex(r"bfi|bfc|[su]mlal\w*|umaal|smlsld\w*")


def _parts(kind: str, number: int) -> Registers:
    if kind in "rs":
        return Registers([f"{kind}{number}"])
    doubles = [number] if kind == "d" else [2 * number, 2 * number + 1]
    halves = [2 * double + half for double in doubles for half in (0, 1)]
    return numbered("d", doubles) if doubles[0] >= 16 else numbered("s", halves)


class _ArmScratch(ScratchRegisters):
    """The scratch registers of either mode."""

    basic = arguments = inputs = _CORE | numbered("s", range(16))
    vectors = numbered("s", range(16)) | numbered("d", range(16, 32))
    all = basic | vectors
    results, first_results = numbered("r", range(2)) | numbered("s", range(16)), Registers(["r0", "s0", "s1"])

    def named_in(self, text: str) -> Registers:
        return self.all & NO_REGISTERS.union(*(_parts(kind, int(number)) for kind, number in _REGISTER.findall(text)))

    def find_use(self, instruction: Instruction) -> RegisterUse:
        name, operands = instruction.mnemonic, split_operands(instruction.operands)
        named, set_names = self.named_in(instruction.operands), [register for register, _ in instruction.sets]
        written = _CORE.intersection(set_names)
        if instruction.traits & Trait.SYSTEM_CALL:
            return RegisterUse(_CORE, written, NO_REGISTERS)
        if not operands:
            return RegisterUse(NO_REGISTERS, written, NO_REGISTERS)
        # The lifter names whole quadwords. Of those, an instruction writes the parts in its first vector operand.
        quadwords = self.named_in(" ".join(register for register in set_names if register[0] == "q"))
        vectors = (self.named_in(operand) & self.vectors for operand in operands)
        written |= next(filter(None, vectors), NO_REGISTERS) & quadwords
        disturbed = named & quadwords
        count = 2 if name == "ldrd" else 1
        first = self.named_in(" ".join(operands[:count]))
        has_sources = len(operands) >= 3 and name[0] != "v" and not _MERGING.fullmatch(name)
        is_replacing = (has_sources or _REPLACING.fullmatch(name)) and "[" not in operands[0]
        if not first <= written or not is_replacing or not set_names:
            return RegisterUse(named, written, NO_REGISTERS, disturbed)
        replaced = first if instruction.condition is None else NO_REGISTERS
        return RegisterUse(self.named_in(" ".join(operands[count:])), written, replaced, disturbed)

    def size_of(self, register: str) -> int:
        return 8 if register[0] == "d" else 4


SCRATCH = [_ArmScratch(isa) for isa in ARM.instruction_sets]
