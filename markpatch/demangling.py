"""Demangles the symbols of C++ and Rust. This module is imported only for a file that has some."""

import ctypes
import functools
import re

from pycxxfilt import demangle

from markpatch.regexes import regex

_RUST_HASH = regex(r"h[0-9a-f]{16}")
_LENGTH = regex(r"[1-9]\d*")
_RUST_ESCAPE = regex(r"\$(SP|BP|RF|LT|GT|LP|RP|C|u[0-9a-f]{2,5})\$|\.\.")
_RUST_SIGNS = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ",", None: "::"}


def demangled(symbol: str) -> str | None:
    """Return the name that a symbol without a compiler's suffix stands for, or None if it cannot be read."""
    if symbol[-20:-17] == "17h" and (path := _rust_path(symbol)):
        return path
    try:
        return demangle(symbol)
    except ValueError:
        return _by_gnu_library(symbol) if symbol.startswith("_Z") else None


def _rust_path(symbol: str) -> str | None:
    """Read Rust's older mangling, which is a nested name of C++ with escapes, and leave out its hash."""
    parts, at = [], len("_ZN")
    while length := _LENGTH.match(symbol, at):
        at = length.end() + int(length[0])
        parts.append(symbol[length.end() : at])
    if symbol[at:] != "E" or len(parts) < 2 or not _RUST_HASH.fullmatch(parts.pop()):
        return None
    return "::".join(_RUST_ESCAPE.sub(_unescaped, part[1:] if part.startswith("_$") else part) for part in parts)


def _unescaped(escape: re.Match[str]) -> str:
    sign = _RUST_SIGNS.get(escape[1]) or chr(int(escape[1][1:], 16))
    return sign if sign.isprintable() else escape[0]


def _by_gnu_library(symbol: str) -> str | None:
    """Ask the host's libstdc++, which reads some symbols of g++ that LLVM's demangler does not."""
    if (library := _gnu_library()) is None:
        return None
    function = library["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    if not (address := function(symbol.encode(), None, None, None)):
        return None
    name = ctypes.string_at(address).decode(errors="replace")
    library.free(ctypes.c_void_p(address))
    return re.sub(r"(?<=>) (?=>)", "", name)  # as LLVM's writes it


@functools.cache
def _gnu_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
