"""Assembles a user's Arm and Thumb-2 statements."""

import itertools
import re
from collections.abc import Sequence

from markpatch.arch.arm.encoder import ENCODERS, ArmEncoder
from markpatch.arch.arm.lift import CONDITIONS
from markpatch.arch.arm.linking import MOVE_WIDE
from markpatch.arch.arm.operands import CORE_NUMBERS
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import evaluate, fits_in
from markpatch.arch.immediates import check_constants, with_plain_constants
from markpatch.arch.neutral import number
from markpatch.arch.syntax import NAMED, TARGET, Assemble, Fragment, Reference, Syntax
from markpatch.classes import NamedTuple
from markpatch.regexes import regex

_CONDITION = "|".join([*CONDITIONS, "cs", "cc"])
_ADDRESS_OF = regex(rf"(?P<mnemonic>ldr)(?:\.w)?\s+(?P<register>\w+)\s*,\s*=\s*{NAMED}", re.IGNORECASE)
_AT_ADDRESS = regex(rf"(?P<mnemonic>adr|ldr(?:s?[bh])?)(?:\.w)?\s+(?P<register>\w+)\s*,\s*+(?!#){TARGET}", re.I)
_CONSTANT = regex(r"ldr(?:\.w)?\s+(\w+)\s*,\s*=(.*)", re.IGNORECASE)
_PC = regex(r"\b(?:pc|r15)\b", re.IGNORECASE)
_HALF = regex(rf"(?P<head>mov(?:(?P<low>w)|t)\w*\s+\w+\s*,)\s*#?:(?(low)lower|upper)16:{TARGET}", re.IGNORECASE)
_IT = regex(rf"i(t[te]{{0,3}})\s+({_CONDITION})", re.IGNORECASE)
_CONDITIONAL = regex(rf"\w+?({_CONDITION})\b", re.IGNORECASE)
_SYNONYMS = {"cs": "hs", "cc": "lo"}
_OPPOSITES = ({"vmov", "vmvn"}, {"vand", "vbic"}, {"vorr", "vorn"})  # An assembler swaps these to fit a constant.


class AddressUse(NamedTuple):
    """A statement that puts an address in a register, and may then load from it."""

    register: str
    target: str
    load: str | None  # the mnemonic of that load


def address_use(statement: str) -> AddressUse | None:
    """Parse `adr r0, v`, `ldr r0, =v` or `ldr r0, v`. Returns None for any other statement."""
    match = _ADDRESS_OF.fullmatch(statement) or _AT_ADDRESS.fullmatch(statement)
    if match is None or (match["name"] or "").lower() in CORE_NUMBERS:
        return None
    mnemonic = match["mnemonic"].lower()
    is_load = mnemonic != "adr" and "=" not in statement
    return AddressUse(match["register"].lower(), match["target"], mnemonic if is_load else None)


class _ArmSyntax(Syntax):
    """The syntax of Arm-mode assembly, on which that of Thumb-2 builds."""

    branches = rf"(?:b|bl|blx)(?:{_CONDITION})?(?:\.[wn])?\s|cbn?z\s+\w+\s*,"
    comment = r"//|@(?!plt\b)"
    constant_prefix = "#"
    spelled = {"udf": "f000f0e7"}  # noqa: RUF012 - it is only read
    other_registers = frozenset([*CORE_NUMBERS, "r15"])

    def __init__(self, encoder: ArmEncoder) -> None:
        super().__init__(encoder.decoder)
        self._encoder = encoder

    def translate(self, statement: str, assemble: Assemble) -> list[Fragment]:
        """Assemble one statement. An IT gives nothing, since the statements after it repeat its conditions."""
        return [] if _IT.fullmatch(statement) else super().translate(statement, assemble)

    def check_order(self, statements: Sequence[str], assemble: Assemble) -> None:
        """Raise CannotEncodeError unless the statements after each IT have the conditions that it gives them."""
        for position, statement in enumerate(statements):
            if not (block := _IT.fullmatch(statement.lower())):
                continue
            first = CONDITIONS.index(_SYNONYMS.get(block[2], block[2]))
            for inner, letter in itertools.zip_longest(statements[position + 1 :][: len(block[1])], block[1]):
                fragments = self.translate(inner, assemble) if inner else []
                found = {self.decoder.lift(each.code, 0)[-1].condition_name or "al" for each in fragments}
                if found != {meant := CONDITIONS[first ^ (letter == "e")]}:
                    raise CannotEncodeError(f"`{statement}` needs the condition {meant} on `{inner or '(nothing)'}`")

    def one(self, text: str, assemble: Assemble) -> bytes:
        mnemonic = text.partition(" ")[0].lower()
        text = with_plain_constants(text, 64 if mnemonic.endswith("i64") else 32, mnemonic.startswith("v"))
        code = self._conditional(text, assemble)
        decoded = self.decoder.lift(code, 0)[-1]
        if _PC.search(decoded.operands) and not _PC.search(text) and not mnemonic.startswith("adr"):
            raise CannotEncodeError("put its address in a register first, with adr")
        if mnemonic.startswith(decoded.mnemonic):  # Otherwise it is another spelling, such as sub for add.
            widths = (8, 16, 32, 64) if any(mnemonic[:4] in pair for pair in _OPPOSITES) else (32,)
            check_constants(text.partition(" ")[2], decoded.operands, widths)
        elif {mnemonic[:4], decoded.mnemonic} in _OPPOSITES and "#" in text:
            bits = int(size[0]) if (size := re.search(r"\d+$", mnemonic)) else 32
            held = ~(number(decoded.operands.rpartition(" ")[2]) or 0) % (1 << bits)
            check_constants(text.rpartition(",")[2], str(held), (bits,))
        elif "#" in text and mnemonic.startswith(("ror", "vcvt")) and not decoded.mnemonic.startswith("mov"):
            raise CannotEncodeError(f"it would be assembled as `{decoded.text}`")
        return code

    def _conditional(self, text: str, assemble: Assemble) -> bytes:
        """Assemble one instruction, together with whatever gives it its condition."""
        return super().one(text, assemble)

    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        first = MOVE_WIDE[self.isa.name]
        if use := address_use(statement):
            address = self._address_of(use.register, use.target)
            load = [f"{use.load} {use.register}, [{use.register}]"] if use.load else []
            return address + [Fragment(self.one(text, assemble)) for text in load]
        if match := _CONSTANT.fullmatch(statement):
            value = evaluate(match[2])
            if value.terms or not fits_in(value.constant, 32):
                raise CannotEncodeError("it takes a number of 32 bits, or a name with at most one +N or -N")
            high, low = divmod(value.constant % (1 << 32), 1 << 16)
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

    spelled = {"udf": "00de"}  # noqa: RUF012 - it is only read

    def _conditional(self, text: str, assemble: Assemble) -> bytes:
        match = _CONDITIONAL.match(text)
        # keystone gives nothing, and no error, for an instruction that lacks its IT.
        return super()._conditional(f"it {match[1]}; {text}" if match and not assemble(text) else text, assemble)

    def is_one(self, code: bytes, count: int) -> bool:
        return count == (2 if code[1] == 0xBF and code[0] & 15 else 1)


_A32, _THUMB = ENCODERS
SYNTAXES = [_ArmSyntax(_A32), _ThumbSyntax(_THUMB)]
