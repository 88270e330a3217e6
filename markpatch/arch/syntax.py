"""The interface through which markpatch assembles the statements that a user writes for `patch`."""

import abc
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from markpatch.arch.decoder import Decoder
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import NAME, evaluate, fits_in
from markpatch.classes import NamedTuple

Assemble = Callable[[str], bytes]  # keystone, at address 0

NAMED = rf"(?P<target>(?P<name>{NAME})(?:\s*[+-]\s*\d\w*)?)"  # a symbol or a label, and any offset
TARGET = rf"#?(?P<target>(?:(?P<name>{NAME})|\d\w*)(?:\s*[+-]\s*\d\w*)?)"  # or an address

_DUMMY_TARGET = 8


class Reference(NamedTuple):
    """A field of an assembled instruction that is to be filled with an address later."""

    target: str | int  # as the user wrote it, or a distance from where the instruction would be if nothing moved
    type: int  # the type of the relocation that would fill it
    offset: int  # in the fragment
    bias: int = 0  # a constant to add to that relocation's addend
    names_slot: bool = False  # whether it asks for the target's word in the GOT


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
    spelled: Mapping[str, str] = {}  # the bytes of common instructions that keystone lacks or gets wrong
    other_registers: frozenset[str] = frozenset()  # register names besides those that capstone has
    prefixes: frozenset[str] = frozenset()  # words that belong to the next instruction, even after a semicolon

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
        match = self.direct_branch(statement)
        if match is None:
            return [self._naming_no_address(fragment) for fragment in self.with_operands(statement, assemble)]
        code = self.one(f"{match['head']} {self.constant_prefix}{_DUMMY_TARGET}", assemble)
        start = self.decoder.disassemble(code, 0)[-1].address
        type, offset = self.linking.branch_field(self.isa.name, code[start:])
        return [Fragment(code, Reference(match["target"], type, start + offset, self.linking.kinds[type].bias))]

    def direct_branch(self, statement: str) -> re.Match[str] | None:
        """Split a direct jump or call into the groups `head` and `target`. Returns None for any other statement."""
        match = re.fullmatch(rf"(?P<head>{self.branches})\s*{TARGET}(?:@plt)?", statement, re.IGNORECASE)
        return None if match is None or self.is_register(match["name"]) else match

    def _naming_no_address(self, fragment: Fragment) -> Fragment:
        """Return a fragment, unless it is a direct branch, whose target keystone would have counted from 0."""
        if any(isinstance(instruction.target, int) for instruction in self.decoder.lift(fragment.code, 0)):
            raise CannotEncodeError("write its target as a name or an address, with at most one +N or -N")
        return fragment

    def check_order(self, statements: Sequence[str], assemble: Assemble) -> None:  # noqa: B027 - most have no such rule
        """Raise CannotEncodeError if a statement contradicts an earlier one."""

    @abc.abstractmethod
    def with_operands(self, statement: str, assemble: Assemble) -> list[Fragment]:
        """Assemble any statement other than a direct branch."""

    def one(self, text: str, assemble: Assemble) -> bytes:
        """Assemble one instruction that names no symbol, and check that capstone decodes all of the result."""
        code = assemble(text)
        lines = self.decoder.disassemble(code, 0)
        if not code or sum(line.size for line in lines) != len(code) or not self.is_one(code, len(lines)):
            raise CannotEncodeError("it is not one instruction")
        return code

    def is_one(self, code: bytes, count: int) -> bool:
        """Return whether some bytes that decode as `count` instructions are what one statement should give."""
        return count == 1

    def _spelled_out(self, statement: str) -> bytes:
        """Return the bytes of a .byte directive, which must be whole instructions."""
        directive, _, operands = statement.partition(" ")
        if directive != ".byte":
            raise CannotEncodeError("the only directive is .byte")
        values = [evaluate(operand) for operand in operands.split(",")]
        if any(value.terms or not fits_in(value.constant, 8) for value in values):
            raise CannotEncodeError("each operand of .byte must be a number from 0 to 255")
        code = bytes(value.constant & 0xFF for value in values)
        if sum(line.size for line in self.decoder.disassemble(code, 0)) != len(code):
            raise CannotEncodeError("its bytes are not whole instructions")
        return code
