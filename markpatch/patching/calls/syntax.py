"""Parses the text of a `--call` patch, such as `check(req->path, &req->size, $rdi, 10, "here")`."""

import re

from markpatch.c_literals import BadEscapeError, unescape
from markpatch.classes import NamedTuple
from markpatch.patching.instructions import CannotPatchError
from markpatch.probes.values.syntax import Value, ValueSyntaxError, parse_value_at
from markpatch.regexes import regex

_HEAD = regex(r"\s*(?P<function>[A-Za-z_$][\w$]*(?:::[A-Za-z_]\w*)*)\s*\(\s*")
_FLOAT = regex(r"(?P<digits>[-+]?(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+))(?P<single>[fF])?(?![\w.])")
_INTEGER = regex(
    r"(?P<digits>[-+]?(?:0[xX][0-9a-fA-F]{1,32}|0[0-7]{0,32}|[1-9]\d{0,31}))(?P<suffix>[uUlL]{0,3})(?![\w.])"
)
_QUOTED = regex(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_SPACE = regex(r"\s*")


class NumberLiteral(NamedTuple):
    """A number or a character."""

    value: int | float
    size: int | None  # of its type in C, if that is the same on every machine; None is the size of a pointer


class TextLiteral(NamedTuple):
    """A string in double quotes."""

    data: bytes  # without the zero that ends it


class ReadValue(NamedTuple):
    """A VALUE or a register, or with `&` the address of a VALUE."""

    value: Value
    is_address: bool


class WrittenArgument(NamedTuple):
    """One argument, with its text for messages."""

    text: str
    meaning: NumberLiteral | TextLiteral | ReadValue


class WrittenCall(NamedTuple):
    """A parsed call."""

    function: str
    arguments: list[WrittenArgument]

    @property
    def values(self) -> list[Value]:
        """The VALUEs and the registers among the arguments."""
        return [meaning.value for _, meaning in self.arguments if isinstance(meaning, ReadValue)]


def parse_call(text: str) -> WrittenCall:
    """Parse `F(ARGUMENT, ...)`. Raises CannotPatchError."""
    if (head := _HEAD.match(text)) is None:
        raise _malformed(text, _past_space(text, 0), "expected a function's name and then `(`")
    arguments, position = list[WrittenArgument](), head.end()
    while arguments or not text.startswith(")", position):
        meaning, end = _argument_at(text, position)
        arguments.append(WrittenArgument(text[position:end], meaning))
        position = _past_space(text, end)
        if text.startswith(")", position):
            break
        if not text.startswith(",", position):
            raise _malformed(text, position, "expected `,` or `)`; an argument is one value, with no arithmetic")
        position = _past_space(text, position + 1)
    if text[position + 1 :].strip() not in ("", ";"):
        raise _malformed(text, _past_space(text, position + 1), "expected the end")
    return WrittenCall(head["function"], arguments)


def _argument_at(text: str, start: int) -> tuple[NumberLiteral | TextLiteral | ReadValue, int]:
    """Parse the argument that begins at a position, and return it with its end."""
    if match := _FLOAT.match(text, start):
        return NumberLiteral(float(match["digits"]), 4 if match["single"] else 8), match.end()
    if match := _INTEGER.match(text, start):
        return _integer(text, match), match.end()
    if match := _QUOTED.match(text, start):
        data = _unescaped(text, match)
        if match[0].startswith('"'):
            return TextLiteral(data), match.end()
        if len(data) != 1:
            raise _malformed(text, start, "single quotes hold one character; put a string in double quotes")
        return NumberLiteral(data[0], None), match.end()
    is_address = text.startswith("&", start)
    try:
        value, end = parse_value_at(text, start + is_address)
    except ValueSyntaxError as error:
        raise _malformed(text, error.position, error.why) from None
    return ReadValue(value, is_address), end


def _integer(text: str, match: re.Match[str]) -> NumberLiteral:
    is_octal = re.fullmatch(r"[-+]?0\d+", match["digits"])
    value = int(match["digits"], 8 if is_octal else 0)
    if not -(1 << 63) <= value < 1 << 64:
        raise _malformed(text, match.start(), "the number has more than 64 bits")
    is_wide = "ll" in match["suffix"].lower() or not -(1 << 31) <= value < 1 << 32
    return NumberLiteral(value, 8 if is_wide else None)


def _unescaped(text: str, quoted: re.Match[str]) -> bytes:
    """Return the bytes between some quotes, with C's escape sequences replaced."""
    try:
        return unescape(quoted[0][1:-1].encode(errors="surrogateescape"))
    except BadEscapeError as error:
        raise _malformed(text, quoted.start(), str(error)) from None


def _past_space(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    assert match is not None
    return match.end()


def _malformed(text: str, position: int, why: str) -> CannotPatchError:
    return CannotPatchError(f"{text!r} is not a call such as 'check(size, 10)': at column {position + 1}, {why}")
