"""Parses a VALUE: the name of a variable, with C's `->`, `.`, `[N]` and `*`, and casts to an integer or to `char *`."""

import re

from markpatch.classes import NamedTuple
from markpatch.errors import MarkpatchError
from markpatch.names import printable
from markpatch.regexes import regex

_NAME = r"(?:[^\W\d]|\$)[\w$]*"
_TOKEN = regex(rf"\s*(?P<token>(?:::)?{_NAME}(?:::{_NAME})*|-?(?:0[xX][0-9a-fA-F]{{1,16}}|[0-9]{{1,19}})\b|->|\S|$)")
_LONGEST = 1000  # characters
_DEEPEST = 32

_TYPE_WORDS = {"const", "volatile", "signed", "unsigned", "char", "short", "int", "long"}
_SIZES: dict[tuple[str, ...], int | None] = {(): 4, ("char",): 1, ("short",): 2, ("long",): None, ("long", "long"): 8}
_POINTER_SIZED = {"size_t": False, "uintptr_t": False, "ssize_t": True, "intptr_t": True, "ptrdiff_t": True}
_FIXED_WIDTH = regex(r"(u?)int(8|16|32|64)_t")


class Variable(NamedTuple):
    """A parameter, a local or a global by its name, or one of `argN`, `ret` and `errno`."""

    name: str


class MemberOf(NamedTuple):
    """`whole.name`, or `whole->name`."""

    whole: "Value"
    name: str


class ElementOf(NamedTuple):
    """`whole[position]`. `*whole` is the same as `whole[0]`."""

    whole: "Value"
    position: int


class IntegerCast(NamedTuple):
    """`(TYPE)whole`."""

    whole: "Value"
    size: int | None  # None is the size of a pointer
    is_signed: bool


class TextCast(NamedTuple):
    """`(char *)whole`."""

    whole: "Value"


Value = Variable | MemberOf | ElementOf | IntegerCast | TextCast


class ValueSyntaxError(MarkpatchError):
    """Some text is no VALUE."""

    def __init__(self, text: str, position: int, why: str) -> None:
        super().__init__(f"'{printable(text[:_LONGEST])}' is no value: at column {position + 1}, {why}")
        self.position, self.why = position, why


def parse_value(text: str) -> Value:
    """Parse some text that is one VALUE and no more. Raises ValueSyntaxError."""
    value, end = parse_value_at(text, 0)
    if text[end:].strip():
        raise ValueSyntaxError(text, len(text) - len(text[end:].lstrip()), "expected `->`, `.`, `[` or the end")
    return value


def parse_value_at(text: str, start: int) -> tuple[Value, int]:
    """Parse the longest VALUE that begins at a position, and return it with its end. Raises ValueSyntaxError."""
    parser = _ValueParser(text, start)
    return parser.value(_DEEPEST), parser.position


def root_of(value: Value) -> str:
    """Return the name of the variable that a value starts from."""
    while not isinstance(value, Variable):
        value = value.whole
    return value.name


def spelling_of(text: str) -> str:
    """Return a VALUE without the spaces that make no difference."""
    return re.sub(r"(?<![\w$]) | (?![\w$])", "", " ".join(text.split()))


class _ValueParser:
    """A recursive-descent parser."""

    def __init__(self, text: str, start: int) -> None:
        self._text, self._start, self.position = text, start, start

    def _peek(self) -> re.Match[str]:
        match = _TOKEN.match(self._text, self.position)
        assert match is not None  # It matches any character, and the end.
        if match.end() - self._start > _LONGEST:
            raise ValueSyntaxError(self._text, self._start, f"it is longer than {_LONGEST} characters")
        return match

    def _accept(self, token: str) -> bool:
        if is_next := (match := self._peek())["token"] == token:
            self.position = match.end()
        return is_next

    def _take(self, pattern: str, wanted: str) -> str:
        """Consume the next token, which must match a pattern."""
        match = self._peek()
        if not re.fullmatch(pattern, match["token"]):
            raise self._error(f"expected {wanted}")
        self.position = match.end()
        return match["token"]

    def _error(self, why: str) -> ValueSyntaxError:
        return ValueSyntaxError(self._text, self._peek().start("token"), why)

    def value(self, depth: int) -> Value:
        if not depth:
            raise self._error(f"it is nested more than {_DEEPEST} deep")
        if self._accept("*"):
            return ElementOf(self.value(depth - 1), 0)
        if not self._accept("("):
            return self._postfixed(Variable(self._take(rf"(::)?{_NAME}(::{_NAME})*", "the name of a variable")))
        if _is_type_word(self._peek()["token"]):
            return self._cast(depth)
        inner = self.value(depth - 1)
        self._take(r"\)", "`)`")
        return self._postfixed(inner)

    def _postfixed(self, value: Value) -> Value:
        for _ in range(_DEEPEST):
            if self._accept("->") or self._accept("."):
                value = MemberOf(value, self._take(_NAME, "the name of a member"))
            elif self._accept("["):
                digits = self._take(r"-?[0-9]\w*", "a whole number")
                value = ElementOf(value, int(digits, 16 if "x" in digits.lower() else 10))
                self._take(r"\]", "`]`")
            else:
                return value
        raise self._error(f"it has more than {_DEEPEST} steps")

    def _cast(self, depth: int) -> Value:
        """Parse a cast from after its opening parenthesis, and the value that it applies to."""
        start, words = self._peek().start("token"), []
        while _is_type_word(self._peek()["token"]):
            words.append(self._take(_NAME, "a type"))
        words = [word for word in words if word not in ("const", "volatile")]
        is_pointer = self._accept("*")
        self._take(r"\)", "`)`")
        if is_pointer and words == ["char"]:
            return TextCast(self.value(depth - 1))
        if is_pointer or (integer := _integer_type(words)) is None:
            raise ValueSyntaxError(self._text, start, "a cast must be to an integer type or to `char *`")
        return IntegerCast(self.value(depth - 1), *integer)


def _is_type_word(word: str) -> bool:
    return word in _TYPE_WORDS or word in _POINTER_SIZED or _FIXED_WIDTH.fullmatch(word) is not None


def _integer_type(words: list[str]) -> tuple[int | None, bool] | None:
    """Return the size of the integer type that some words name, and whether it is signed."""
    if len(words) == 1 and words[0] in _POINTER_SIZED:
        return None, _POINTER_SIZED[words[0]]
    if len(words) == 1 and (fixed := _FIXED_WIDTH.fullmatch(words[0])):
        return int(fixed[2]) // 8, not fixed[1]
    lengths = tuple(word for word in words if word not in ("signed", "unsigned", "int"))
    return (_SIZES[lengths], "unsigned" not in words) if words and lengths in _SIZES else None
