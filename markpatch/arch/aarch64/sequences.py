"""Writes the AArch64 code that goes around a user's assembly, or in place of one of its statements."""

from markpatch.arch.aarch64 import linking
from markpatch.arch.aarch64.syntax import ADDRESS_OF, LOW_BITS, RELATIVE, SYNTAX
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
from markpatch.regexes import regex

_NZCV, _LINK = frozenset(["NZCV"]), frozenset([LINK])  # Every instruction that sets a flag sets all four.
_READS_FLAGS = regex(r"bc?\..*|f?csel|cs(?:inc|inv|neg|etm?)|cin[cv]|cneg|f?ccmpe?|ccmn|(?:adc|sbc|ngc)s?|cfinv")
_COMPARES = regex(r"f?c?cmpe?|c?cmn|tst")
_LINK_REGISTER = regex(r"\b(?:[xw]30|lr)\b")
_USES_LINK_UNASKED = regex(r"ret(?:a[ab])?|(?:pac|aut)i[ab](?:sp|z)|xpaclri")
_AUTHENTICATES = regex(r"auti[ab](?:sp|z)|auti[ab] x30, sp|reta[ab]|xpaclri|xpaci x30")
_GOT_PAGE, _GOT_LOW, _GOT_LITERAL = 311, 312, 309


class _AArch64Sequences(Sequences):
    """The sequences of A64."""

    jump = "b"
    flags = _NZCV
    has_link_register = True
    slot_types = {linking.ADRP: _GOT_PAGE, linking.ACCESS_LOW[3]: _GOT_LOW, linking.LITERAL: _GOT_LITERAL}  # noqa: RUF012
    authentication = {  # noqa: RUF012 - it is only read
        signing: f"auti{key}sp" for key in "ab" for signing in (f"paci{key}sp", f"paci{key} x30, sp")
    }

    def state_use(self, instruction: Instruction) -> StateUse:
        name, operands, written = instruction.mnemonic, instruction.operands, dict(instruction.sets)
        if name == "msr" and operands.startswith("nzcv"):
            return StateUse(sets=_NZCV, restores=True)
        reads = _NZCV if _READS_FLAGS.fullmatch(name) or (name == "mrs" and operands.endswith("nzcv")) else NO_STATE
        mentions = len(_LINK_REGISTER.findall(operands))
        writes_link = "x30" in written and name != "movk"
        if mentions > writes_link or (not operands and _USES_LINK_UNASKED.fullmatch(name)):
            reads |= _LINK
        if writes_link and instruction.transfer is Transfer.NEXT:
            return StateUse(reads, _LINK, restores=True)
        sets_flags = FLAGS in written and "[" not in operands
        return StateUse(reads, _NZCV if sets_flags else NO_STATE, only_compares=bool(_COMPARES.fullmatch(name)))

    def authenticates(self, instruction: Instruction) -> bool:
        return _AUTHENTICATES.fullmatch(instruction.text) is not None

    def keeping(self, state: State) -> Enclosure:
        enclosure = Enclosure([], [])
        if LINK in state:
            enclosure = Enclosure(["str x30, [sp, #-16]!"], ["ldr x30, [sp], #16"])
        if state & _NZCV:
            enclosure.before.extend(["str x0, [sp, #-16]!", "mrs x0, nzcv", "str x0, [sp, #8]", "ldr x0, [sp]"])
            enclosure.after[:0] = ["str x0, [sp]", "ldr x0, [sp, #8]", "msr nzcv, x0", "ldr x0, [sp], #16"]
        return enclosure

    def branch_through(self, is_call: bool, is_linked: bool, lazy: LazyBinding | None) -> list[Line]:
        """Do as a PLT entry does. A jump through x17 may land on the pad for calls."""
        lines: list[Line] = [f"adrp x16, {POINTER}", f"ldr x17, [x16, :lo12:{POINTER}]"]
        return [*lines, *[f"add x16, x16, :lo12:{POINTER}"] * bool(lazy), f"{'blr' if is_call else 'br'} x17"]

    def operand_through(self, statement: str, offset: int, is_linked: bool) -> list[Line]:
        """An `adrp` gets the symbol's whole address, so a `:lo12:` has only the offset left to add."""
        if low := LOW_BITS.search(statement):
            return [f"{statement[: low.start()]}#{offset}{statement[low.end() :]}"]
        match = ADDRESS_OF.fullmatch(statement) or RELATIVE.fullmatch(statement)
        assert match is not None
        mnemonic, register = (match.groupdict().get("mnemonic") or "adr").lower(), match["register"].lower()
        if register[0] not in "xw" or not register[1:].isdigit():
            raise CannotEncodeError("its address must first be put in a register, with adr")
        whole = f"x{register[1:]}"
        lines: list[Line] = [f"adrp {whole}, {POINTER}", f"ldr {whole}, [{whole}, :lo12:{POINTER}]"]
        if mnemonic.startswith("ld"):
            return [*lines, f"{mnemonic} {register}, [{whole}, #{offset}]"]
        return [*lines, f"add {whole}, {whole}, #{offset}"] if mnemonic == "adr" and offset else lines


SEQUENCES = [_AArch64Sequences(SYNTAX)]
