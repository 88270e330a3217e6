"""Converts between C string literals, as they are spelled in source code, and their values."""

import functools
import re

from markpatch.regexes import regex

_LITERAL = regex(
    rb'R"(?P<fence>[^ ()\\]{0,16})\((?P<raw>.*?)\)(?P=fence)"|"(?P<plain>(?:[^"\\]++|\\.)*+)"|"', re.DOTALL
)
_ESCAPE = regex(
    rb"\\(?:(?P<octal>[0-7]{1,3})|x(?P<hex>[0-9a-fA-F]+)|(?P<point>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(?P<other>.))",
    re.DOTALL,
)
_NAMED = dict(zip(b"abfnrtveE", b"\a\b\f\n\r\t\v\x1b\x1b", strict=True))


@functools.lru_cache(maxsize=256)  # Each site has its own copy of its file's name.
def literal_value(spelling: bytes) -> str:
    """Return the string that printf would get from adjacent literals, such as `"%" "l" "u"`."""
    pieces = []
    for match in _LITERAL.finditer(spelling):
        if match["raw"] is None and match["plain"] is None:
            break  # never closed
        pieces.append(match["raw"] if match["plain"] is None else _ESCAPE.sub(_unescape, match["plain"]))
    return b"".join(pieces).partition(b"\0")[0].decode(errors="replace")


def _unescape(match: re.Match[bytes]) -> bytes:
    if match["point"]:
        return chr(min(int(match["point"][1:], 16), 0x10FFFF)).encode(errors="replace")
    if match["other"]:
        return bytes([_NAMED.get(match["other"][0], match["other"][0])])
    return bytes([(int(match["octal"], 8) if match["octal"] else int(match["hex"][-2:], 16)) & 0xFF])


def spelling_of(text: bytes) -> bytes:
    """Return a C string literal whose value is `text`."""
    return b'"' + re.sub(rb'["\\]', rb"\\\g<0>", text) + b'"'
