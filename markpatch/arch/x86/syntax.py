"""Assembles a user's x86 statements, in Intel's syntax."""

import re

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.syntax import NAME, Assemble, Fragment, Reference, Syntax
from markpatch.arch.x86 import decoder, linking
from markpatch.arch.x86.linking import DISTANCE
from markpatch.regexes import regex

_PLACEHOLDER = 0x11223344
_HEAD = regex(r"(?:(?:lock|rep\w*|x(?:acquire|release)|bnd|notrack)\s+)*\S*", re.IGNORECASE)
_KEYWORD = regex(r"ptr|offset|st|t?byte|(?:[dqfxo]|[xyz]mm)?word", re.IGNORECASE)
_WORDS = regex(rf"\{{[^}}]*\}}|'.'|\d\w*|(?P<name>{NAME})(?P<got>@gotoff)?(?P<offset>\s*[+-]\s*\d\w*(?!\s*\*))?", re.I)
_FROM_RIP = regex(r"\[\s*rip\b", re.IGNORECASE)
_RESERVED_NOP, _LONG_NOP = b"\x0f\x18", b"\x0f\x1f"
_ABSOLUTE, _FROM_GOT = 1, 9


class _X86Syntax(Syntax):
    """The parts of Intel's assembly syntax that x86-64 and i386 share."""

    branches = r"(?:j[a-z]+|call|loop\w*)\s"
    comment = "//|#"
    spelled = {"endbr64": "f30f1efa", "endbr32": "f30f1efb"}  # noqa: RUF012 - it is only read
    address_operand: int

    def one(self, text: str, assemble: Assemble) -> bytes:
        code = super().one(text, assemble)
        if not text.lower().startswith("nop") or (at := code.find(_RESERVED_NOP)) < 0:
            return code
        # keystone takes a long nop from among the prefetches that are not yet defined.
        return code[:at] + _LONG_NOP + bytes([code[at + 2] & 0xC7]) + code[at + 3 :]

    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        if "%" in statement:
            raise CannotEncodeError("write it in Intel's syntax, as `show` does: mov eax, 1")
        symbols = [word for word in _WORDS.finditer(statement, _head_size(statement)) if self._is_symbol(word)]
        if len(symbols) > 1:
            raise CannotEncodeError(f"it has two names, '{symbols[0]['name']}' and '{symbols[1]['name']}'")
        if symbols:
            return [self._with_symbol(statement, symbols[0], assemble)]
        code = self.one(statement, assemble)
        distance = decoder.relative_operand(self.decoder.lift(code, 0)[0])
        if distance is None:
            return [Fragment(code)]
        code = self.one(re.sub(r"(?i)\[\s*rip[^]]*", f"[rip + {_PLACEHOLDER:#x}", statement), assemble)
        return [Fragment(code, _distance(code, distance))]

    def _is_symbol(self, word: re.Match[str]) -> bool:
        if word["name"] is None or self.is_register(word["name"]):
            return False
        return word.string[word.end() :].lstrip().startswith("]") or not _KEYWORD.fullmatch(word["name"])

    def _with_symbol(self, statement: str, word: re.Match[str], assemble: Assemble) -> Fragment:
        """Assemble a statement with a placeholder for its one symbol, and note the field that is to refer to it."""
        before, after = statement[: word.start()], statement[word.end() :]
        target = word["name"] + (word["offset"] or "")
        if before.rstrip().endswith(("-", "*")) or after.lstrip().startswith("*"):
            raise CannotEncodeError(f"the address of '{word['name']}' can only be added")
        if before.count("[") == before.count("]"):
            before, count = re.subn(r"(?i)\boffset\s+$", "", before)
            if not count:
                raise CannotEncodeError(f"write `[{target}]` for what is there, or `offset {target}` for its address")
        elif self.isa.pointer_size == 8 and before.rstrip().endswith("[") and after.lstrip().startswith("]"):
            before += "rip + "
        code = self.one(f"{before}{_PLACEHOLDER:#x}{after}", assemble)
        if _FROM_RIP.search(before):
            return Fragment(code, _distance(code, target))
        if word["got"] and self.isa.got_register is None:
            raise CannotEncodeError(f"write `[rip + {target}]`")
        is_wide = self.decoder.disassemble(code, 0)[0].mnemonic == "movabs"
        type = _FROM_GOT if word["got"] else _ABSOLUTE if is_wide else self.address_operand
        return Fragment(code, Reference(target, type, _placeholder_in(code)))


def _head_size(statement: str) -> int:
    """Return the length of a statement's prefixes and mnemonic."""
    match = _HEAD.match(statement)
    return match.end() if match else 0


def _placeholder_in(code: bytes) -> int:
    placeholder = _PLACEHOLDER.to_bytes(4, "little")
    if code.count(placeholder) != 1:
        raise CannotEncodeError("it has no room for an address there")
    return code.index(placeholder)


def _distance(code: bytes, target: str | int) -> Reference:
    """Return the reference for a RIP-relative placeholder, which counts from the end of the instruction."""
    offset = _placeholder_in(code)
    return Reference(target, DISTANCE, offset, offset - len(code))


class _Amd64Syntax(_X86Syntax):
    """The syntax of x86-64 assembly."""

    address_operand = linking.BITS_64.address_operand


class _I386Syntax(_X86Syntax):
    """The syntax of i386 assembly."""

    address_operand = linking.BITS_32.address_operand


SYNTAXES = [_Amd64Syntax(decoder.BITS_64), _I386Syntax(decoder.BITS_32)]
