"""Parses the expression of --where."""

import re
from collections.abc import Callable

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError
from markpatch.names import printable
from markpatch.probes.values.syntax import ValueSyntaxError, parse_value_at
from markpatch.regexes import regex
from markpatch.tracing.events.fields import EventField, field_named
from markpatch.tracing.filter.conditions import COMPARISONS, Combination, Condition, FieldTest

_TOKEN = regex(
    r"""\s*(?:(?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(?P<sign>[<>=!]=|[()<>~])|(?P<word>[^\s()<>=!~"'&|]+)|(?P<other>\S))""",
    re.DOTALL,
)
_NUMBER = regex(
    r"(?P<hex>[-+]?0x[0-9a-f]{1,32})|(?P<decimal>[-+]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:e[-+]?\d\d?)?)(?P<unit>[a-zµμ]*)",
    re.IGNORECASE | re.ASCII,
)
_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9}
_MEANT_INSTEAD = {"=": "==", "&": "and", "|": "or", "!": "not"}
_NUMERIC, _TEXTUAL = ("pid", "tid", "duration"), ("name", "stack")
_DEEPEST = 50


class _Token(NamedTuple):
    """A word, a sign or a quoted text, and where it starts in the expression."""

    kind: str  # the name of a group of _TOKEN, or "end"
    text: str
    start: int


def parse_where(text: str) -> Condition:
    """Parse a condition. Raises MarkpatchError, with a line that points at the place."""
    return _ConditionParser(text).parse()


class _ConditionParser:
    """A recursive-descent parser."""

    def __init__(self, text: str) -> None:
        self._text, self._position, self._depth = text, 0, 0

    def parse(self) -> Condition:
        condition = self._disjunction()
        if (token := self._peek()).kind != "end":
            raise self._unexpected(token, "`and`, `or` or the end")
        return condition

    def _peek(self) -> _Token:
        if (match := _TOKEN.match(self._text, self._position)) is None:
            return _Token("end", "", len(self._text.rstrip()))
        kind = match.lastgroup or ""
        return _Token(kind, match[kind], match.start(kind))

    def _take(self) -> _Token:
        token = self._peek()
        self._position = token.start + len(token.text)
        return token

    def _accept(self, text: str) -> bool:
        """Consume the next token if it is this word or sign, and return whether it was."""
        if is_next := self._peek().text.lower() == text:
            self._take()
        return is_next

    def _starts_with_value(self) -> bool:
        """Return whether a test comes next whose VALUE begins with a parenthesis, as a cast does."""
        try:
            _, end = parse_value_at(self._text, self._position)
        except ValueSyntaxError:
            return False
        return self._text[end:].lstrip()[:1] in ("<", ">", "=", "!", "~")

    def _disjunction(self) -> Condition:
        return self._joined("or", lambda: self._joined("and", self._operand))

    def _joined(self, word: str, part: Callable[[], Condition]) -> Condition:
        parts = [part()]
        while self._accept(word):
            parts.append(part())
        return Combination(word, tuple(parts)) if len(parts) > 1 else parts[0]

    def _operand(self) -> Condition:
        """Parse a test, a negation, or a condition in parentheses."""
        self._depth += 1
        if self._depth > _DEEPEST:
            raise self._error(self._peek(), f"this is nested more than {_DEEPEST} deep")
        if self._accept("not"):
            condition: Condition = Combination("not", (self._operand(),))
        elif self._peek().text == "(" and not self._starts_with_value():
            self._take()
            condition = self._disjunction()
            if not self._accept(")"):
                raise self._unexpected(self._peek(), "`)`")
        else:
            condition = self._test()
        self._depth -= 1
        return condition

    def _test(self) -> FieldTest:
        if (name := self._peek()).kind != "word" and name.text != "(":
            raise self._unexpected(name, "a field, such as arg0 or duration")
        try:
            _, self._position = parse_value_at(self._text, name.start)
            field = field_named(self._text[name.start : self._position])
        except ValueSyntaxError as error:
            raise self._error(name._replace(start=error.position), error.why) from None
        except MarkpatchError as error:
            raise self._error(name, str(error)) from None
        if (sign := self._take()).text not in (*COMPARISONS, "~"):
            raise self._unexpected(sign, "one of == != < <= > >= ~")
        if (value := self._take()).kind not in ("word", "text") or value.text.lower() in ("and", "or", "not"):
            raise self._unexpected(value, "a number or a quoted text")
        return FieldTest(field, sign.text, self._value(field, sign.text, value))

    def _value(self, field: EventField, sign: str, token: _Token) -> int | float | str:
        """Return the value that a field is compared with. A word needs no quotes where only text makes sense."""
        from decimal import Decimal

        is_text = sign == "~" or field.name in _TEXTUAL
        if token.kind == "word" and (is_text or (field.is_value and token.text.isidentifier())):  # an enumerator
            return token.text
        if token.kind == "text" and (is_text or field.name not in _NUMERIC):
            return re.sub(r"""\\(["'\\])""", r"\1", token.text[1:-1])
        if not (number := _NUMBER.fullmatch(token.text)):
            raise self._error(token, f"{field.name} is a number" if field.name in _NUMERIC else "text needs quotes")
        if number["hex"]:
            return int(number["hex"], 16)
        unit = number["unit"].lower()
        if not unit and field.name == "duration" and self._peek().text.lower() in _UNITS:
            unit = self._take().text.lower()
        if unit and unit not in _UNITS:
            raise self._error(token, "the units are ns, us, ms and s")
        amount = Decimal(number["decimal"]) * _UNITS.get(unit, 1)
        return int(amount) if amount == amount.to_integral_value() else float(amount)

    def _unexpected(self, token: _Token, wanted: str) -> MarkpatchError:
        if token.text in ("'", '"'):
            return self._error(token, "this quote is not closed")
        advice = f"; write `{_MEANT_INSTEAD[token.text]}`" if token.text in _MEANT_INSTEAD else ""
        return self._error(token, f"expected {wanted}{advice}")

    def _error(self, token: _Token, why: str) -> MarkpatchError:
        pointer = " " * len(printable(self._text[: token.start])) + "^"
        return MarkpatchError(
            f"--where, at column {token.start + 1}: {why}", f"  {printable(self._text)}", f"  {pointer}"
        )
