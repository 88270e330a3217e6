"""Assembles a user's Arm and Thumb-2 statements."""

import re

from markpatch.arch.arm.encoder import ENCODERS, ArmEncoder
from markpatch.arch.arm.lift import CONDITIONS
from markpatch.arch.arm.linking import MOVE_WIDE
from markpatch.arch.arm.operands import CORE_NUMBERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.syntax import NAMED, TARGET, Assemble, Fragment, Reference, Syntax
from markpatch.regexes import regex

_CONDITION = "|".join([*CONDITIONS, "cs", "cc"])
_ADDRESS_OF = regex(rf"(?:adr(?:\.w)?\s+(?P<to>\w+)\s*,|ldr\s+(?P<into>\w+)\s*,\s*=)\s*{NAMED}", re.IGNORECASE)
_CONSTANT = regex(r"ldr\s+(\w+)\s*,\s*=\s*(-?(?:0x[0-9a-f]{1,8}|0|[1-9]\d{0,9}))", re.IGNORECASE)
_HALF = regex(rf"(?P<head>mov(?:(?P<low>w)|t)\w*\s+\w+\s*,)\s*#?:(?(low)lower|upper)16:{TARGET}", re.IGNORECASE)
_IT = regex(rf"it[te]{{0,3}}\s+(?:{_CONDITION})", re.IGNORECASE)
_CONDITIONAL = regex(rf"\w+?({_CONDITION})\b", re.IGNORECASE)


class _ArmSyntax(Syntax):
    """The syntax of Arm-mode assembly, on which that of Thumb-2 builds."""

    branches = rf"(?:b|bl|blx)(?:{_CONDITION})?(?:\.[wn])?\s|cbn?z\s+\w+\s*,"
    comment = r"//|@(?!plt\b)"
    constant_prefix = "#"
    other_registers = frozenset([*CORE_NUMBERS, "r15"])

    def __init__(self, encoder: ArmEncoder) -> None:
        super().__init__(encoder.decoder)
        self._encoder = encoder

    def translate(self, statement: str, assemble: Assemble) -> list[Fragment]:
        """Assemble one statement. An IT gives nothing, since the statements after it repeat its conditions."""
        return [] if _IT.fullmatch(statement) else super().translate(statement, assemble)

    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        first = MOVE_WIDE[self.isa.name]
        if match := _ADDRESS_OF.fullmatch(statement):
            return self._address_of((match["to"] or match["into"]).lower(), match["target"])
        if (match := _CONSTANT.fullmatch(statement)) and int(match[2], 0) < 1 << 32:
            high, low = divmod(int(match[2], 0) % (1 << 32), 1 << 16)
            parts = f"movw {match[1]}, #{low}", f"movt {match[1]}, #{high}"
            return [Fragment(self.one(part, assemble)) for part in parts]
        if match := _HALF.fullmatch(statement):
            code = self.one(f"{match['head']} #0", assemble)
            return [Fragment(code, Reference(match["target"], first if match["low"] else first + 1, len(code) - 4))]
        return [Fragment(self.one(statement, assemble))]

    def _address_of(self, register: str, target: str) -> list[Fragment]:
        """Return a movw, a movt and an add of the pc, which reach any address and need no constant among the code."""
        if register not in CORE_NUMBERS or register == "sp":
            raise CannotEncodeError(f"{register} cannot take an address")
        code, first = self._encoder.address_into(CORE_NUMBERS[register], 0, 0), MOVE_WIDE[self.isa.name] + 2
        pc = 8 + self._encoder.pc_bias
        low, high = (Fragment(code[at : at + 4], Reference(target, first + at // 4, 0, at - pc)) for at in (0, 4))
        return [low, high, Fragment(code[8:], is_placed=True)]


class _ThumbSyntax(_ArmSyntax):
    """Assembles Thumb-2, where each conditional instruction gets an IT of its own."""

    def one(self, text: str, assemble: Assemble) -> bytes:
        match = _CONDITIONAL.match(text)
        # keystone gives nothing, and no error, for an instruction that lacks its IT.
        return super().one(f"it {match[1]}; {text}" if match and not assemble(text) else text, assemble)

    def is_one(self, code: bytes, count: int) -> bool:
        return count == (2 if code[1] == 0xBF and code[0] & 15 else 1)


_A32, _THUMB = ENCODERS
SYNTAXES = [_ArmSyntax(_A32), _ThumbSyntax(_THUMB)]
