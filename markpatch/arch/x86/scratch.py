"""Tells how x86 instructions use the scratch registers."""

from collections.abc import Iterable

from markpatch.arch.neutral import Instruction, Transfer, split_operands
from markpatch.arch.scratch import NO_REGISTERS, Registers, RegisterSizes, RegisterUse, ScratchRegisters, numbered
from markpatch.arch.x86 import I386, X86_64
from markpatch.arch.x86.operands import REGISTERS
from markpatch.regexes import regex

_WORD, _VECTOR_OR_MASK = regex(r"\b[a-z]\w+"), regex(r"(?:[xyz]mm|k)(\d+)")
_LOADS_FAR_ADDRESS = regex(rb"(?s)[\x48\x49][\xb8-\xbf]....(?:\0{4}|\xff{4})")  # a movabs of what needs none
_VEX = regex(rb"[\x64\x65\x67]*[\x62\xc4\xc5]")
_VEX_OR_SSE = regex(rb"[\x64-\x67\xf2\xf3]*(?:[\x62\xc4\xc5]|\x0f[^\x80-\x9f])")
# These give their first operand a value that does not depend on its old one. So does any other that has a `v` before
# it and three operands, unless it accumulates.
_REPLACING = regex(
    r"mov|movabs|mov[sz]x|movsxd|lea|pop|popcnt|[tl]zcnt|cvtt?s[sd]2si|v?p?movmsk\w+|v?pextr\w|rorx|andn|s[ah][lr]x"
    r"|v?mov(?:[au]p[sd]|dq[au]\d*|[dq]|ddup)|pshuf(?:d|[hl]w)|v?pmov[sz]x\w+|vp?broadcast\w+|kmov\w|v?cvtt?(?:p|dq)\w+"
)
_ACCUMULATING = regex(r"vfn?m\w+|vpternlog\w|vperm[it]2\w+|vpdp\w+|vpmadd52\w+|vpsh[lr]dv\w|v\w*gather\w+|vfixup\w+")
_ZEROING = regex(r"v?p?xor(?:p[sd]|[dq])?|sub|sbb|v?pcmpeq[bwdq]")  # with one register for every source
_WRITING_NO_OPERAND = regex(r"v?ptest|vtestp\w|k(?:or)?test\w|v?pcmp[ei]str[im]|v?maskmov(?:q|dqu)|vzero\w+")
# The registers that an instruction reads without naming them:
_IMPLIED = (
    (regex(r"i?div|xsave\w*|xrstor\w*|v?pcmpestr[im]"), ("rax", "rdx")),
    (regex(r"mul|c[bw]w|cwde?|cdqe?|cqo|sahf|xlatb|cmpxchg"), ("rax",)),
    (regex(r"cmpxchg\d+b|cpuid|wrpkru"), ("rax", "rcx", "rdx")),
    (regex(r"mulx"), ("rdx",)),
    (regex(r"loop\w*|j[er]cxz|xgetbv|rdpkru|rdpmc"), ("rcx",)),
    (regex(r"v?maskmov(?:q|dqu)"), ("rdi",)),
    (regex(r"p?blendv\w+|sha256rnds2"), ("v0",)),
    (regex(r"syscall"), ("rax", "rdi", "rsi", "rdx", "r10", "r8", "r9")),
    (regex(r"int|sysenter"), ("rax", "rcx", "rdx")),
)


class _X86Scratch(ScratchRegisters):
    """What the two modes share."""

    has_vectors_always = True  # If not, code that names none may be for a processor without them.

    def named_in(self, text: str) -> Registers:
        return self.all.intersection(map(_whole, _WORD.findall(text)))

    def find_use(self, instruction: Instruction) -> RegisterUse:
        *prefixes, name = instruction.mnemonic.split()
        operands = split_operands(instruction.operands)
        if name == "nop":
            return RegisterUse(NO_REGISTERS, NO_REGISTERS, NO_REGISTERS)
        first = self.named_in(operands[0].split()[0]) if operands and "[" not in operands[0] else NO_REGISTERS
        written = self.all.intersection(register for register, _ in instruction.sets)
        if _WRITING_NO_OPERAND.fullmatch(name):
            disturbed = self.vectors if name.startswith("vzero") else written
            return RegisterUse(self._read(name, prefixes, operands), NO_REGISTERS, NO_REGISTERS, disturbed)
        if first and operands[0][0] == "k" and instruction.transfer is Transfer.NEXT:
            written |= first
        if len(operands) > 1 and len(set(operands[-2:])) == 1 and _ZEROING.fullmatch(name) and _is_whole(operands[0]):
            return RegisterUse(NO_REGISTERS, written, first)
        if first and first <= written and _replaces_first(name, operands):
            return RegisterUse(self._read(name, prefixes, operands[1:]), written, first)
        replaced = Registers(["rdx"]) if name in ("cdq", "cqo") else NO_REGISTERS
        restarted = first if first and self._restarts_first(name, operands) else NO_REGISTERS
        return RegisterUse(self._read(name, prefixes, operands), written, replaced, restarted=restarted)

    def _restarts_first(self, name: str, operands: list[str]) -> bool:
        """Return whether an instruction that seems to read its first operand, a register, only sets its low part."""
        first, *sources = operands
        if first.endswith("h"):  # Such a byte can be used beside the lowest.
            return False
        if sources == [first]:
            return _ZEROING.fullmatch(name) is not None
        if self.named_in(first) & self.named_in(" ".join(sources)):
            return False
        is_constant = (name, *sources) in (("or", "0xffffffff"), ("and", "0"))
        is_product = name == "imul" and len(sources) == 2
        return is_constant or is_product or name.startswith(("set", "fnstsw")) or _REPLACING.fullmatch(name) is not None

    def _read(self, name: str, prefixes: list[str], operands: list[str]) -> Registers:
        implied = [register for pattern, registers in _IMPLIED if pattern.fullmatch(name) for register in registers]
        implied += ["rax"] * (name == "imul" and len(operands) == 1)
        implied += ["rcx"] * any(prefix.startswith("rep") and bool(operands) for prefix in prefixes)
        return self.named_in(" ".join(operands)) | self.all.intersection(implied)

    def size_of(self, register: str) -> int:
        return 16 if register in self.vectors else self.isa.pointer_size

    def unusual_sizes(self, code: Iterable[Instruction]) -> RegisterSizes:
        pattern = _VEX if self.has_vectors_always else _VEX_OR_SSE  # Lifting every instruction would be slow.
        words = _WORD.findall(" ".join(each.operands for each in code if pattern.match(each.code)))
        names = sorted(filter(_VECTOR_OR_MASK.fullmatch, set(words)))
        sizes: RegisterSizes = {} if names or self.has_vectors_always else dict.fromkeys(self.vectors, 0)
        for name in names:  # The widest name of each register comes last.
            if (register := _whole(name)) not in self.basic:
                sizes[register] = 8 if name[0] == "k" else 64
            elif name[0] != "x":
                sizes[register] = 32 if name[0] == "y" else 64
        return sizes

    def may_keep_registers(self, call: Instruction, before: bytes) -> bool:
        if call.operands in REGISTERS:  # The large code model makes every call so.
            return self.isa.pointer_size == 8 and _LOADS_FAR_ADDRESS.search(before) is not None
        return call.operands.endswith(("[rax]", "[eax]")) or "gs:" in call.operands  # The last calls the kernel.


def _whole(name: str) -> str:
    """Return the name of the register that a word of an operand is part of, or else that word."""
    if name in REGISTERS:
        return REGISTERS[name].whole
    match = _VECTOR_OR_MASK.fullmatch(name)
    return f"v{match[1]}" if match and name[0] != "k" else name


def _is_whole(operand: str) -> bool:
    """Return whether a write to a register leaves nothing of the old value."""
    return "{" not in operand and (operand not in REGISTERS or REGISTERS[operand].size >= 4)


def _replaces_first(name: str, operands: list[str]) -> bool:
    """Return whether an instruction gives its first operand, a register, a value that the others alone decide."""
    if not _is_whole(operands[0]):
        return False
    if len(operands) >= 3 and (name == "imul" or name[0] in "vk"):
        return not _ACCUMULATING.fullmatch(name)
    is_scalar_load = name in ("movss", "movsd", "vmovss", "vmovsd") and "[" in operands[-1]
    return is_scalar_load or _REPLACING.fullmatch(name) is not None


class _Amd64Scratch(_X86Scratch):
    """The scratch registers of x86-64."""

    vectors = numbered("v", range(32))
    basic = numbered("r", range(8, 12)) | numbered("v", range(16)) | {"rax", "rcx", "rdx", "rsi", "rdi"}
    all = basic | vectors | numbered("k", range(8))
    arguments = numbered("v", range(8)) | {"rdi", "rsi", "rdx", "rcx", "r8", "r9"}
    inputs = arguments | {"rax", "r10"}
    results, first_results = Registers(["rax", "rdx", "v0", "v1"]), Registers(["rax", "v0"])


class _I386Scratch(_X86Scratch):
    """The scratch registers of i386. Only vectors are passed in any, unless the convention is private."""

    has_vectors_always = False
    vectors = numbered("v", range(8))
    basic = vectors | {"rax", "rcx", "rdx"}
    all = basic | numbered("k", range(8))
    arguments = numbered("v", range(3))
    inputs = numbered("v", range(4)) | {"rax", "rcx", "rdx"}
    results, first_results = Registers(["rax", "rdx", "v0"]), Registers(["rax", "v0"])


SCRATCH = [_Amd64Scratch(X86_64.instruction_sets[0]), _I386Scratch(I386.instruction_sets[0])]
