"""Symbol names as a programmer would write them."""

import functools
import re

_CLONE_SUFFIX = re.compile(r"(?<=.)\..*", re.DOTALL)
_LONGEST_MANGLED_NAME = 4096


def base_symbol(symbol: str) -> str:
    """The symbol without what compilers add to copies and parts: .isra.0, .cold, .lto_priv.1."""
    return _CLONE_SUFFIX.sub("", symbol)


@functools.lru_cache(maxsize=4096)
def function_name(symbol: str | None) -> str | None:
    """The function that a symbol belongs to, demangled."""
    if symbol is None:
        return None
    name = base_symbol(symbol)
    if not name.startswith("_Z") or len(name) > _LONGEST_MANGLED_NAME or not name.isascii():
        return name
    from pycxxfilt import demangle

    try:
        return demangle(name) or name
    except ValueError:
        return name


def printable(text: str) -> str:
    """Text from a binary, with whatever could steer a terminal written as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
