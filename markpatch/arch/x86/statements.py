"""Parses a statement in Intel's syntax, and prints it again in the one plain form that keystone reads reliably."""

import re
from collections.abc import Callable

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import LinearSum, Term, as_signed, evaluate
from markpatch.arch.x86.operands import REGISTERS
from markpatch.classes import dataclass, replace
from markpatch.regexes import regex

PREFIXES = frozenset(["lock", "rep", "repe", "repz", "repne", "repnz", "xacquire", "xrelease", "bnd", "notrack"])

_OPERAND = regex(
    r"(?:(?P<size>t?byte|(?:[dqfxo]|[xyz]mm)?word)\b)? ?(?:ptr\b)? ?(?P<offset>offset (?:flat ?:)?)?"
    r"(?P<value>[^{]*)(?P<decoration>\{.*\})?",
    re.IGNORECASE,
)
_SEGMENT = regex(r"\b([c-gs]s) ?:", re.IGNORECASE)
_AS_IT_IS = regex(r"st ?(?:\( ?\d ?\))?|", re.IGNORECASE)
_NO_INDEX = ("riz", "eiz")


@dataclass(frozen=True)
class IntelOperand:
    """A register, a constant or a memory operand."""

    register: str | None = None
    is_memory: bool = False
    size: str = ""  # such as dword, if it was written
    segment: str = ""
    registers: tuple[Term, ...] = ()  # of an address: any base, and then any index
    symbol: str | None = None  # with any suffix, such as @gotoff
    number: int = 0  # the constant, or the displacement
    decoration: str = ""  # such as {k1}{z}

    @property
    def is_constant(self) -> bool:
        """Whether the operand is an immediate, which may be a symbol's address."""
        return self.register is None and not self.is_memory

    @property
    def has_base(self) -> bool:
        """Whether a register of the address is not scaled."""
        return any(factor == 1 for _, factor in self.registers)

    def __str__(self) -> str:
        if self.register is not None:
            return self.register + self.decoration
        size = f"{self.size} ptr " if self.size else ""
        terms = [name if factor == 1 else f"{name}*{factor}" for name, factor in self.registers]
        value = " + ".join([*terms, *filter(None, [self.symbol])])
        if self.number or not value:
            value = f"{value} {'-' if self.number < 0 else '+'} {abs(self.number):#x}" if value else hex(self.number)
        if not self.is_memory:
            return size + value
        return f"{size}{self.segment}{':' * bool(self.segment)}[{value}]{self.decoration}"


@dataclass(frozen=True)
class IntelStatement:
    """One instruction."""

    prefixes: tuple[str, ...]
    mnemonic: str
    operands: tuple[IntelOperand, ...]

    def with_operand(self, old: IntelOperand, new: IntelOperand) -> "IntelStatement":
        """Return the statement with another operand in the place of one."""
        return replace(self, operands=tuple(new if operand is old else operand for operand in self.operands))

    def __str__(self) -> str:
        return " ".join([*self.prefixes, self.mnemonic, ", ".join(map(str, self.operands))]).rstrip()


def parse_statement(text: str, is_register: Callable[[str], bool]) -> IntelStatement:
    """Parse an instruction. Raises CannotEncodeError."""
    if re.search(r"%[A-Za-z]", text):
        raise CannotEncodeError("write it in Intel's syntax, as `show` does: mov eax, 1")
    prefixes = []
    while (match := re.fullmatch(r"([\w.]*) ?(.*)", text)) and match[1].lower() in PREFIXES and match[2]:
        prefixes.append(match[1].lower())
        text = match[2]
    assert match is not None
    operands = [_parse_operand(operand.strip(), is_register) for operand in match[2].split(",")] if match[2] else []
    return IntelStatement(tuple(prefixes), match[1].lower(), tuple(operands))


def _parse_operand(text: str, is_register: Callable[[str], bool]) -> IntelOperand:
    match = _OPERAND.fullmatch(text)
    if match is None:
        raise CannotEncodeError(f"'{text}' is no operand")
    size, value, decoration = (match["size"] or "").lower(), match["value"].strip(), match["decoration"] or ""
    if not size and (is_register(value) or _AS_IT_IS.fullmatch(value)):
        return IntelOperand(value.lower(), decoration=decoration)
    segment = _SEGMENT.search(value)
    is_memory = "[" in value or segment is not None
    total = evaluate(_SEGMENT.sub("", value, 1).replace("[", "+(").replace("]", ")"))
    registers = [Term(name.lower(), factor) for name, factor in total.terms if is_register(name)]
    symbol = _only_symbol(total, is_register)
    if registers and not is_memory:
        raise CannotEncodeError(f"'{registers[0].name}' must stand alone, or in brackets")
    if symbol and not is_memory and not match["offset"]:
        raise CannotEncodeError(f"write `[{value}]` for what is there, or `offset {value}` for its address")
    if match["offset"] and not symbol:
        symbol, total = hex(total.constant), LinearSum(0)  # The user says that this number is an address.
    segment_name = segment[1].lower() if segment else ""
    number = as_signed(total.constant)
    return IntelOperand(None, is_memory, size, segment_name, _base_and_index(registers), symbol, number, decoration)


def _only_symbol(total: LinearSum, is_register: Callable[[str], bool]) -> str | None:
    symbols = [term for term in total.terms if not is_register(term.name)]
    if len(symbols) > 1:
        raise CannotEncodeError(f"it has two names, '{symbols[0].name}' and '{symbols[1].name}'")
    if symbols and symbols[0].factor != 1:
        raise CannotEncodeError(f"the address of '{symbols[0].name}' can only be added")
    return symbols[0].name if symbols else None


def _base_and_index(registers: list[Term]) -> tuple[Term, ...]:
    """Put the registers of an address in order. Raises CannotEncodeError unless an instruction can have them."""

    def must_be_base(name: str) -> bool:
        return name in ("rip", "eip", "rsp", "esp")

    def rank(term: Term) -> tuple[bool, bool]:
        return not must_be_base(term.name), term.factor != 1 or term.name not in REGISTERS

    terms = sorted((term for term in registers if term.name not in _NO_INDEX), key=rank)
    names = [name for name, _ in terms]
    indexes = [term for position, term in enumerate(terms) if position or term.factor != 1]
    is_valid = len(indexes) < 2 and all(factor in (1, 2, 4, 8) and not must_be_base(name) for name, factor in indexes)
    if not is_valid or "eip" in names or ("rip" in names and indexes):
        raise CannotEncodeError(
            "an address is a base register, plus an index register times 1, 2, 4 or 8, plus a number"
        )
    return tuple(terms)
