"""The interface through which markpatch assembles the statements that a user writes for `patch`."""

import abc
import functools
import itertools
import re
from collections.abc import Callable, Mapping

from markpatch.arch.decoder import Decoder
from markpatch.arch.encoder import CannotEncodeError
from markpatch.classes import NamedTuple
from markpatch.regexes import regex

Assemble = Callable[[str], bytes]  # keystone, at address 0

NAME = r"[A-Za-z_.$][\w.$]*"
NAMED = rf"(?P<target>(?P<name>{NAME})(?:\s*[+-]\s*\d\w*)?)"  # a symbol or a label, and any offset
TARGET = rf"#?(?P<target>(?:(?P<name>{NAME})|\d\w*)(?:\s*[+-]\s*\d\w*)?)"  # or an address

_LITERAL = regex(r"(?<![\w.])(?:0[xX][0-9a-fA-F]+|[1-9]\d*)(?![\w.])")
_DUMMY_TARGET = 8


class Reference(NamedTuple):
    """A field of an assembled instruction that is to be filled with an address later."""

    target: str | int  # as the user wrote it, or a distance from where the instruction would be if nothing moved
    type: int  # the type of the relocation that would fill it
    offset: int  # in the fragment
    bias: int = 0  # a constant to add to that relocation's addend


class Fragment(NamedTuple):
    """One assembled instruction, with any prefix that makes it conditional, or the bytes of a .byte directive."""

    code: bytes
    reference: Reference | None = None
    is_placed: bool = False  # whether it is meant to read the program counter wherever it runs


class Syntax(abc.ABC):
    """Assembles statements into fragments. It takes the symbols out first, since keystone must not see them."""

    branches: str  # a regular expression for what comes before the target of a direct branch
    comment = "//"  # a regular expression for what starts a comment
    constant_prefix = ""
    spelled: Mapping[str, str] = {}  # the bytes of common instructions that keystone lacks
    other_registers: frozenset[str] = frozenset()  # register names besides those that capstone has

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.isa = decoder.isa
        self.linking = decoder.isa.architecture.linking

    @functools.cached_property
    def _registers(self) -> frozenset[str]:
        names = map(self.decoder.new_engine().register_name, itertools.count(1))
        return frozenset(filter(None, itertools.takewhile(bool, names))) | self.other_registers

    def is_register(self, name: str | None) -> bool:
        """Return whether a name is a register's, in which case it cannot be used as a symbol."""
        return name is not None and name.lower() in self._registers

    def translate(self, statement: str, assemble: Assemble) -> list[Fragment]:
        """Assemble one statement. Raises CannotEncodeError."""
        if statement.lower() in self.spelled:
            return [Fragment(bytes.fromhex(self.spelled[statement.lower()]))]
        if statement.startswith("."):
            return [Fragment(self._spelled_out(statement))]
        match = re.fullmatch(rf"(?P<head>{self.branches})\s*{TARGET}(?:@plt)?", statement, re.IGNORECASE)
        if match is None or self.is_register(match["name"]):
            return self.with_operands(statement, assemble)
        code = self.one(f"{match['head']} {self.constant_prefix}{_DUMMY_TARGET}", assemble)
        start = self.decoder.disassemble(code, 0)[-1].address
        type, offset = self.linking.branch_field(self.isa.name, code[start:])
        return [Fragment(code, Reference(match["target"], type, start + offset, self.linking.kinds[type].bias))]

    @abc.abstractmethod
    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        """Assemble any statement other than a direct branch."""

    def one(self, text: str, assemble: Assemble) -> bytes:
        """Assemble one instruction that names no symbol, and check that capstone decodes all of the result."""
        code = assemble(text)
        lines = self.decoder.disassemble(code, 0)
        if not code or sum(line.size for line in lines) != len(code) or not self.is_one(code, len(lines)):
            raise CannotEncodeError("it is not one instruction")
        _check_numbers(text, code, assemble)
        return code

    def is_one(self, code: bytes, count: int) -> bool:
        """Return whether some bytes that decode as `count` instructions are what one statement should give."""
        return count == 1

    def _spelled_out(self, statement: str) -> bytes:
        """Return the bytes of a .byte directive, which must be whole instructions."""
        directive, _, operands = statement.partition(" ")
        if directive != ".byte":
            raise CannotEncodeError("the only directive is .byte")
        try:
            code = bytes(int(operand, 0) for operand in operands.split(","))
        except ValueError:
            raise CannotEncodeError("each operand of .byte must be a number from 0 to 255") from None
        if sum(line.size for line in self.decoder.disassemble(code, 0)) != len(code):
            raise CannotEncodeError("its bytes are not whole instructions")
        return code


def _check_numbers(text: str, code: bytes, assemble: Assemble) -> None:
    """Raise CannotEncodeError if keystone has silently truncated a number in an instruction.

    If it has, then moving the number's highest bit further up gives the same bytes.
    """
    for match in _LITERAL.finditer(text):
        number = int(match[0], 0)
        if number < 0x100:
            continue
        try:
            other = assemble(text[: match.start()] + hex(number + (1 << number.bit_length() - 1)) + text[match.end() :])
        except CannotEncodeError:
            continue
        if other == code:
            raise CannotEncodeError(f"{match[0]} is too large for it")
