"""Writes the Arm and Thumb-2 code that goes around a user's assembly, or in place of one of its statements."""

from markpatch.arch.arm.operands import CORE_NUMBERS
from markpatch.arch.arm.syntax import SYNTAXES, address_use
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import FLAGS, Instruction, Transfer
from markpatch.arch.sequences import (
    LINK,
    NO_STATE,
    POINTER,
    Enclosure,
    LazyBinding,
    Line,
    Sequences,
    State,
    StateUse,
)
from markpatch.arch.syntax import Fragment, Reference
from markpatch.regexes import regex

_NZCV, _LINK, _OF_FLOATS = frozenset("NZCV"), frozenset([LINK]), frozenset(["FPSCR"])
_FLAG_MOVES = ((_NZCV, "mrs r0, apsr", "msr apsr_nzcvq, r0"), (_OF_FLOATS, "vmrs r0, fpscr", "vmsr fpscr, r0"))
_TESTED = {"eq": "Z", "ne": "Z", "hs": "C", "lo": "C", "mi": "N", "pl": "N", "vs": "V", "vc": "V"}
_TESTED |= {"hi": "CZ", "ls": "CZ", "ge": "NV", "lt": "NV", "gt": "NVZ", "le": "NVZ"}
_SETS_ALL = regex(r"cm[pn]|(?:ad[cd]|s[bu]b|sbc|rs[bc])s")
_SETS_TWO = regex(r"tst|teq|(?:and|or[rn]|eor|bic|mov|mvn|ls[lr]|asr|ror|rrx|mul|mla|[su]m(?:ul|la)l)s")
_MAY_SHIFT_OUT = regex(r"(?:ls[lr]|asr|ror|rrx).*|.*, (?:ls[lr]|asr|ror|rrx).*|.*#(?:0x\w{3,}|-\w+)")
_READS_CARRY = regex(r"(?:adc|sbc|rsc|rrx).*|.*, rrx")
_LINK_REGISTER = regex(r"\blr\b")
_DISTANCE, _GOT_DISTANCE = 3, 96  # R_ARM_REL32 and R_ARM_GOT_PREL


def _flag_use(instruction: Instruction) -> StateUse:
    """Return what an instruction does with the flags, if its condition holds."""
    name, operands = instruction.mnemonic, instruction.operands.lower()
    text = f"{name} {operands}"
    reads = frozenset(_TESTED.get(instruction.condition_name or "", "") + "C" * bool(_READS_CARRY.fullmatch(text)))
    if name == "mrs" or name.startswith("vsel"):
        return StateUse(reads | _NZCV)
    if name == "msr" and operands.startswith(("apsr_n", "cpsr_f")):
        return StateUse(reads, _NZCV, restores=True)
    if name == "vmsr" or name.startswith("vcmp"):
        return StateUse(reads, _OF_FLOATS, restores=name == "vmsr", only_compares=name != "vmsr")
    if name == "vmrs":
        is_test = operands.startswith("apsr")
        return StateUse(reads | _OF_FLOATS, _NZCV if is_test else NO_STATE, only_compares=is_test)
    only_compares = name in ("cmp", "cmn", "tst", "teq")
    if _SETS_TWO.fullmatch(name):
        carry = frozenset("C" * bool(_MAY_SHIFT_OUT.fullmatch(text)))
        return StateUse(reads, frozenset("NZ"), carry, only_compares=only_compares)
    sets_all = _SETS_ALL.fullmatch(name) or FLAGS in dict(instruction.sets)
    return StateUse(reads, _NZCV if sets_all else NO_STATE, only_compares=only_compares)


class _ArmSequences(Sequences):
    """The sequences of Arm and of Thumb-2, which are written alike."""

    jump = "b"
    flags = _NZCV | _OF_FLOATS
    has_link_register = True
    slot_types = {_DISTANCE: _GOT_DISTANCE}  # noqa: RUF012 - it is only read

    def state_use(self, instruction: Instruction) -> StateUse:
        use, operands = _flag_use(instruction), instruction.operands
        is_move = instruction.mnemonic.startswith(("ld", "pop", "mov", "mvn", "adr")) and instruction.mnemonic != "movt"
        writes_link = "lr" in dict(instruction.sets) and instruction.transfer is not Transfer.CALL
        if len(_LINK_REGISTER.findall(operands)) > (writes_link and (is_move or operands.count(",") > 1)):
            use = use._replace(reads=use.reads | _LINK)
        if writes_link:
            use = use._replace(sets=use.sets | _LINK, restores=not use.sets)
        if instruction.condition_name in _TESTED:
            return use._replace(sets=NO_STATE, may_set=use.sets | use.may_set)
        return use

    def keeping(self, state: State) -> Enclosure:
        enclosure = Enclosure([], [])
        if LINK in state:
            enclosure = Enclosure(["push {r0, lr}"], ["add sp, sp, #4", "pop {lr}"])
        for flags, reading, writing in _FLAG_MOVES:
            if state & flags:
                enclosure.before.extend(["push {r0, r1}", reading, "str r0, [sp, #4]", "ldr r0, [sp]"])
                enclosure.after[:0] = ["str r0, [sp]", "ldr r0, [sp, #4]", writing, "ldr r0, [sp]", "add sp, sp, #8"]
        return enclosure

    def split_condition(self, statement: str, instruction: Instruction) -> tuple[str, str]:
        if instruction.condition_name is None:
            return super().split_condition(statement, instruction)
        match = self.syntax.direct_branch(statement)
        operands = match["target"] if match else instruction.operands
        return f"b{instruction.condition_name}", f"{instruction.mnemonic} {operands}"

    def branch_through(self, is_call: bool, is_linked: bool, lazy: LazyBinding | None) -> list[Line]:
        """Leave the word's address in ip, where the dynamic linker looks for it."""
        return [f"adr ip, {POINTER}", *(["ldr lr, [ip]", "blx lr"] if is_call else ["ldr pc, [ip]"])]

    def operand_through(self, statement: str, offset: int, is_linked: bool) -> list[Line]:
        use = address_use(statement)
        if use is None:
            raise CannotEncodeError("its address is not known until it is loaded; use `ldr REGISTER, =NAME`")
        register = use.register
        lines = [f"adr {register}, {POINTER}", f"ldr {register}, [{register}]"] if is_linked else _from_got(register)
        if use.load:
            return [*lines, f"{use.load} {register}, [{register}, #{offset}]"]
        return [*lines, f"add {register}, {register}, #{offset}"] if offset else [*lines]


def _from_got(register: str) -> list[Line]:
    """Return code for an object file that loads a word of the GOT. Only a constant among the code can lead to one."""
    spare = "r1" if CORE_NUMBERS[register] == 0 else "r0"
    distance = Fragment(bytes(4), Reference(POINTER, _DISTANCE, 0))
    lines: list[Line] = [f"mov {register}, pc", "b .Lpast", distance, ".Lpast:", f"push {{{spare}}}"]
    return [*lines, f"ldr {spare}, [{register}]", f"ldr {register}, [{register}, {spare}]", f"pop {{{spare}}}"]


SEQUENCES = [_ArmSequences(syntax) for syntax in SYNTAXES]
