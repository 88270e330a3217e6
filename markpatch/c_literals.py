"""Converts between C's string literals and escape sequences, as they are spelled in source code, and their values."""

import functools
import re

from markpatch.regexes import regex

_LITERAL = regex(
    rb'R"(?P<fence>[^ ()\\]{0,16})\((?P<raw>.*?)\)(?P=fence)"|"(?P<plain>(?:[^"\\]++|\\.)*+)"|"', re.DOTALL
)
_ESCAPE = regex(
    rb"\\(?:(?P<octal>[0-7]{1,3})|x(?P<hex>[0-9a-fA-F]+)|(?P<point>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(?P<letter>.))",
    re.DOTALL,
)
_LETTERS = dict(zip(b"abeEfnrtv\\'\"?", b"\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))
_SURROGATES = range(0xD800, 0xE000)
_LAST_CODE_POINT = 0x10FFFF


class BadEscapeError(ValueError):
    """An escape sequence that C does not allow. The message is a clause that names it."""


def unescape(text: bytes, *, is_strict: bool = True) -> bytes:
    """Return the bytes that some text between quotes stands for. A code point becomes UTF-8.

    Raises BadEscapeError for a sequence that a compiler would warn of. For text that a compiler has accepted already,
    `is_strict=False` gives what gcc makes of such a sequence.
    """

    def replace(escape: re.Match[bytes]) -> bytes:
        value, fault = _meaning(escape)
        if fault and is_strict:
            raise BadEscapeError(f"{escape[0].decode(errors='replace')} {fault}")
        return value

    return _ESCAPE.sub(replace, text)


def _meaning(escape: re.Match[bytes]) -> tuple[bytes, str | None]:
    """Return the value of an escape sequence, and what is wrong with the sequence, if anything."""
    if letter := escape["letter"]:
        if letter[0] in _LETTERS:
            return bytes([_LETTERS[letter[0]]]), None
        return letter, "is an escape sequence that C does not know"
    if escape["point"]:
        point = int(escape["point"][1:], 16)
        if point in _SURROGATES or point > _LAST_CODE_POINT:
            return b"?", "is not a character"
        return chr(point).encode(), None
    number = int(escape["octal"], 8) if escape["octal"] else int(escape["hex"], 16)
    return bytes([number & 0xFF]), "is more than a byte" if number > 0xFF else None


@functools.lru_cache(maxsize=256)  # Each site has its own copy of its file's name.
def literal_value(spelling: bytes) -> str:
    """Return the string that printf would get from adjacent literals, such as `"%" "l" "u"`."""
    pieces = []
    for match in _LITERAL.finditer(spelling):
        if match["raw"] is None and match["plain"] is None:
            break  # never closed
        pieces.append(match["raw"] if match["plain"] is None else unescape(match["plain"], is_strict=False))
    return b"".join(pieces).partition(b"\0")[0].decode(errors="replace")


def spelling_of(text: bytes) -> bytes:
    """Return a C string literal whose value is `text`."""
    return b'"' + re.sub(rb'["\\]', rb"\\\g<0>", text) + b'"'
