"""Assembles a user's AArch64 statements."""

import re

from markpatch.arch.aarch64 import linking
from markpatch.arch.aarch64.decoder import DECODER
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import evaluate
from markpatch.arch.immediates import check_constants, with_plain_constants
from markpatch.arch.syntax import NAMED, TARGET, Assemble, Fragment, Reference, Syntax
from markpatch.regexes import regex

RELATIVE = regex(
    rf"(?P<head>(?P<mnemonic>adrp?|ldr|ldrsw|prfm)\s+(?P<register>\w+)\s*,)\s*(?P<got>:got:)?{TARGET}", re.IGNORECASE
)
ADDRESS_OF = regex(rf"ldr\s+(?P<register>x\d+)\s*,\s*={NAMED}", re.IGNORECASE)
LOW_BITS = regex(rf"#?:(?P<got>got_)?lo12:{TARGET}", re.IGNORECASE)

_CONDITIONS = "eq|ne|cs|hs|cc|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le|al|nv"
_TAKES_64_BITS = regex(r"(?:mov|ands?|bics?|orr|orn|eor|eon|tst) (?:x|sp|lr|fp).*|movi .*", re.IGNORECASE)
_LITERAL_LOAD = regex(r"(?:adrp?|ldr|ldrsw|prfm) [^[]*")
_HINTS = {"bti": 32, "bti c": 34, "bti j": 36, "bti jc": 38, "paciasp": 25, "autiasp": 29, "pacibsp": 27, "autibsp": 31}
_HINTS |= {"xpaclri": 7, "paciaz": 24, "pacibz": 26, "autiaz": 28, "autibz": 30, "esb": 16, "csdb": 20}
_HINTS |= {"pacia1716": 8, "pacib1716": 10, "autia1716": 12, "autib1716": 14}
_WORDS = {name: 0xD503201F | number << 5 for name, number in _HINTS.items()}
_WORDS |= {"retaa": 0xD65F0BFF, "retab": 0xD65F0FFF, "sb": 0xD50330FF, "ssbb": 0xD503309F, "pssbb": 0xD503349F}


class _AArch64Syntax(Syntax):
    """The syntax of A64 assembly."""

    branches = rf"(?:bl?|b\.?(?:{_CONDITIONS}))\s|cbn?z\s+\w+\s*,|tbn?z\s+\w+\s*,[^,]+,"
    constant_prefix = "#"
    spelled = {name: word.to_bytes(4, "little").hex() for name, word in _WORDS.items()}  # noqa: RUF012
    other_registers = frozenset(["x29", "x30", "ip0", "ip1"])

    def one(self, text: str, assemble: Assemble) -> bytes:
        text = re.sub(r"(?i)\bip([01])\b", lambda match: f"x{16 + int(match[1])}", text)
        mnemonic, bits = text.partition(" ")[0].lower(), 64 if _TAKES_64_BITS.fullmatch(text) else 32
        text = with_plain_constants(text, bits, takes_fractions=mnemonic.startswith("f"))
        try:
            code = super().one(text, assemble)
        except CannotEncodeError as why:
            raise CannotEncodeError(str(why).replace("unknown error", "invalid operand")) from None
        (line,) = self.decoder.disassemble(code, 0)
        if line.mnemonic == mnemonic:
            is_narrow = line.operands.startswith("w") and "[" not in line.operands
            widths = (8, 16, 32, 64) if mnemonic == "movi" else (32,) if is_narrow else (64,)
            check_constants(text.partition(" ")[2], line.operands, widths)
        return code

    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        if match := ADDRESS_OF.fullmatch(statement):
            register, target = match["register"], match["target"]
            parts = f"adrp {register}, {target}", f"add {register}, {register}, :lo12:{target}"
            return [fragment for part in parts for fragment in self.with_operands(part, assemble)]
        if "=" in statement:
            raise CannotEncodeError("there is no room for a constant among the code; build it with mov and movk")
        if (match := RELATIVE.fullmatch(statement)) and not self.is_register(match["name"]):
            type = {"adr": linking.ADR, "adrp": linking.ADRP}.get(match["mnemonic"].lower(), linking.LITERAL)
            reference = Reference(match["target"], type, 0, names_slot=bool(match["got"]))
            return [Fragment(self.one(f"{match['head']} #0", assemble), reference)]
        if match := LOW_BITS.search(statement):
            if statement[match.end() :].strip() not in ("", "]"):
                raise CannotEncodeError("write its address as a name, with at most one +N or -N")
            code = self.one(f"{statement[: match.start()]}#0{statement[match.end() :]}", assemble)
            return [Fragment(code, Reference(match["target"], _low_bits_type(code), 0, names_slot=bool(match["got"])))]
        if statement.lower().startswith("udf "):
            return [Fragment(_undefined(statement[4:]))]
        code = self.one(statement, assemble)
        if _LITERAL_LOAD.fullmatch(str(self.decoder.disassemble(code, 0)[0])):
            raise CannotEncodeError("write its address as a name or a number, with at most one +N or -N")
        return [Fragment(code)]


def _undefined(operand: str) -> bytes:
    """Return a `udf`, which keystone lacks."""
    value = evaluate(operand.removeprefix("#"))
    if value.terms or not 0 <= value.constant <= 0xFFFF:
        raise CannotEncodeError("it takes a number from 0 to 65535")
    return value.constant.to_bytes(4, "little")


def _low_bits_type(code: bytes) -> int:
    """Return the type of the :lo12: relocation that suits an instruction."""
    word = int.from_bytes(code, "little")
    if word & 0x7FC00000 == 0x11000000:
        return linking.ADD_LOW
    if word & 0x3B000000 != 0x39000000:
        raise CannotEncodeError(":lo12: is for an add, or for the offset of a plain load or store")
    is_quad = word & 0x04800000 == 0x04800000
    return linking.ACCESS_LOW[4 if is_quad else word >> 30]


SYNTAX = _AArch64Syntax(DECODER)
SYNTAXES = [SYNTAX]
