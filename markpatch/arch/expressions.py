"""Evaluates the arithmetic in a user's assembly, which keystone would wrap, or group in its own way, in silence."""

import operator
import re
from collections.abc import Callable, Mapping

from markpatch.arch.encoder import CannotEncodeError
from markpatch.classes import NamedTuple
from markpatch.regexes import regex

NAME = r"[A-Za-z_.$][\w.$]*"

_TOKEN = regex(rf"<<|>>|\d[\w.]*|{NAME}(?:@\w+)?|\S")
_NUMBERS = ((r"0x([0-9a-f]+)", 16), (r"([0-9a-f]+)h", 16), (r"0b([01]+)", 2), (r"0([0-7]+)", 8), (r"(0|[1-9]\d*)", 10))
_MOST_TOKENS, _MOST_DIGITS, _MOST_SHIFT = 100, 70, 64
# How tightly each operator binds, for GNU as and for C. An expression must mean the same to both.
_IN_GNU_AS = {"*": 3, "/": 3, "%": 3, "<<": 3, ">>": 3, "|": 2, "&": 2, "^": 2, "+": 1, "-": 1}
_IN_C = {"*": 6, "/": 6, "%": 6, "+": 5, "-": 5, "<<": 4, ">>": 4, "&": 3, "^": 2, "|": 1}
_OF_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "/": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}


class Term(NamedTuple):
    """A register or a symbol, and the number by which it is multiplied."""

    name: str
    factor: int


class LinearSum(NamedTuple):
    """The value of an expression: a number, plus some terms in the order in which they were written."""

    constant: int
    terms: tuple[Term, ...] = ()

    def times(self, factor: int) -> "LinearSum":
        """Return the sum multiplied by a number."""
        return LinearSum(self.constant * factor, tuple(Term(name, own * factor) for name, own in self.terms))


def evaluate(text: str) -> LinearSum:
    """Evaluate an expression. Raises CannotEncodeError."""
    tokens = _TOKEN.findall(text)
    if len(tokens) > _MOST_TOKENS:
        raise CannotEncodeError("an expression is too long")
    first, second = (_ExpressionParser(tokens, binding).whole() for binding in (_IN_GNU_AS, _IN_C))
    if first != second:
        raise CannotEncodeError(f"C and GNU as group '{text.strip()}' differently; add parentheses")
    return first


def as_signed(number: int) -> int:
    """Return the negative number that one of 64 bits stands for, as disassemblers print those. Others stay."""
    return number - (1 << 64) if 1 << 63 <= number < 1 << 64 else number


def fits_in(number: int, bits: int) -> bool:
    """Return whether so many bits can hold a number, with a sign or without."""
    return -(1 << bits - 1) <= number < 1 << bits


class _ExpressionParser:
    """Evaluates some tokens by precedence climbing."""

    def __init__(self, tokens: list[str], binding: Mapping[str, int]) -> None:
        self._tokens, self._binding = tokens[::-1], binding

    def whole(self) -> LinearSum:
        """Evaluate all the tokens."""
        value = self._binary(0)
        if self._tokens:
            raise CannotEncodeError(f"'{self._tokens[-1]}' is out of place")
        return value

    def _binary(self, weakest: int) -> LinearSum:
        """Evaluate up to the first operator that binds no more tightly than `weakest`."""
        value = self._operand()
        while self._tokens and self._binding.get(self._tokens[-1], 0) > weakest:
            sign = self._tokens.pop()
            value = _combined(value, sign, self._binary(self._binding[sign]))
        return value

    def _operand(self) -> LinearSum:
        if not self._tokens:
            raise CannotEncodeError("an operand is incomplete")
        token = self._tokens.pop()
        if token in ("+", "-"):
            return self._operand().times(-1 if token == "-" else 1)
        if token == "~":
            return _combined(self._operand(), "^", LinearSum(-1))
        if token == "(":
            value = self._binary(0)
            if not self._tokens or self._tokens.pop() != ")":
                raise CannotEncodeError("a bracket is not closed where it should be")
            return value
        if token[0].isdigit():
            return LinearSum(_integer(token))
        if not re.match(NAME, token):
            raise CannotEncodeError(f"'{token}' is out of place")
        return LinearSum(0, (Term(token, 1),))


def _integer(token: str) -> int:
    for pattern, base in _NUMBERS if len(token) <= _MOST_DIGITS else ():
        if match := re.fullmatch(pattern, token.lower()):
            return int(match[1], base)
    raise CannotEncodeError(f"'{token}' is not a whole number")


def _combined(left: LinearSum, sign: str, right: LinearSum) -> LinearSum:
    """Apply a binary operator."""
    if sign in ("+", "-"):
        right = right.times(-1 if sign == "-" else 1)
        return LinearSum(left.constant + right.constant, left.terms + right.terms)
    if sign == "*" and not (left.terms and right.terms):
        return left.times(right.constant) if left.terms else right.times(left.constant)
    if terms := left.terms + right.terms:
        raise CannotEncodeError(f"'{terms[0].name}' can only be added")
    if sign in ("/", "%", ">>") and min(left.constant, right.constant) < 0:
        raise CannotEncodeError(f"assemblers differ over '{sign}' with a negative number")
    if (sign in ("/", "%") and not right.constant) or (sign in ("<<", ">>") and not 0 <= right.constant < _MOST_SHIFT):
        raise CannotEncodeError(f"'{sign} {right.constant}' has no result")
    return LinearSum(_OF_NUMBERS[sign](left.constant, right.constant))
