"""Assembles a user's AArch64 statements."""

import re

from markpatch.arch.aarch64 import linking
from markpatch.arch.aarch64.decoder import DECODER
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.syntax import NAMED, TARGET, Assemble, Fragment, Reference, Syntax
from markpatch.regexes import regex

_RELATIVE = regex(rf"(?P<head>(?P<mnemonic>adrp?|ldr|ldrsw|prfm)\s+\w+\s*,)\s*{TARGET}", re.IGNORECASE)
_ADDRESS_OF = regex(rf"ldr\s+(?P<register>x\d+)\s*,\s*={NAMED}", re.IGNORECASE)
_LOW_BITS = regex(rf"#?:lo12:{TARGET}", re.IGNORECASE)
_HINTS = {"bti": 32, "bti c": 34, "bti j": 36, "bti jc": 38, "paciasp": 25, "autiasp": 29, "pacibsp": 27, "autibsp": 31}


class _AArch64Syntax(Syntax):
    """The syntax of A64 assembly."""

    branches = r"(?:bl?|b\.?[a-z]{2})\s|cbn?z\s+\w+\s*,|tbn?z\s+\w+\s*,\s*#?\w+\s*,"
    constant_prefix = "#"
    spelled = {name: (0xD503201F | n << 5).to_bytes(4, "little").hex() for name, n in _HINTS.items()}  # noqa: RUF012
    other_registers = frozenset(["x29", "x30", "ip0", "ip1"])

    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        if match := _ADDRESS_OF.fullmatch(statement):
            register, target = match["register"], match["target"]
            parts = f"adrp {register}, {target}", f"add {register}, {register}, :lo12:{target}"
            return [fragment for part in parts for fragment in self.with_operands(part, assemble)]
        if "=" in statement:
            raise CannotEncodeError("there is no room for a constant among the code; build it with mov and movk")
        if (match := _RELATIVE.fullmatch(statement)) and not self.is_register(match["name"]):
            type = {"adr": linking.ADR, "adrp": linking.ADRP}.get(match["mnemonic"].lower(), linking.LITERAL)
            return [Fragment(self.one(f"{match['head']} #0", assemble), Reference(match["target"], type, 0))]
        if match := _LOW_BITS.search(statement):
            code = self.one(f"{statement[: match.start()]}#0{statement[match.end() :]}", assemble)
            return [Fragment(code, Reference(match["target"], _low_bits_type(code), 0))]
        return [Fragment(self.one(statement, assemble))]


def _low_bits_type(code: bytes) -> int:
    """Return the type of the :lo12: relocation that suits an instruction."""
    word = int.from_bytes(code, "little")
    if word & 0x7FC00000 == 0x11000000:
        return linking.ADD_LOW
    if word & 0x3B000000 != 0x39000000:
        raise CannotEncodeError(":lo12: is for an add, or for the offset of a plain load or store")
    is_quad = word & 0x04800000 == 0x04800000
    return linking.ACCESS_LOW[4 if is_quad else word >> 30]


SYNTAXES = [_AArch64Syntax(DECODER)]
