"""Turns symbol names into the names that a programmer would write."""

import functools
import re

from markpatch.regexes import regex

_CLONE_SUFFIX = regex(r"(?<=.)\..*", re.DOTALL)
_PART_SUFFIX = regex(r"\.(cold|__part)(\.\d+)?$")
_RUST_STEM = regex(r"_ZN.*17h(?P<hash>[0-9a-f]{16})E(?=\.|$)")  # in the older mangling, which may have dots
# These suffixes mark a copy of a whole function, or keep it apart from a static of another file.
_COPY_SUFFIX = regex(
    r"^\.\d+|\.(isra|constprop|clone|specialized|lto_priv|llvm|__uniq|__part)\.\d+"
    r"|\.(cold|localalias|argprom|argelim|cfi)(\.\d+)?(?=\.|$)"
)
_LONGEST_MANGLED_NAME = 4096
_DECORATION = regex(r"\(anonymous namespace\)::|\[abi:\w+\]")
_LAMBDA = regex(r"::(?:['{]lambda|\$_\d)")  # in main or a C function, no parameter list comes before it
_OPERATOR = regex(r"\boperator\b ?(?:\(\)|<=>|<<=?|<=?|[^(<]+)")
_INNERMOST = regex(r"<[^<>]*>|(?<=decltype)\s?\([^()]*\)")


def base_symbol(symbol: str) -> str:
    """Return a symbol without the suffix that compilers add to copies and parts: .isra.0, .cold, .lto_priv.1."""
    if "." not in symbol:
        return symbol
    stem = _RUST_STEM.match(symbol)
    return stem[0] if stem else _CLONE_SUFFIX.sub("", symbol)


def whole_name(symbol: str) -> str:
    """Return the name of the function that a part such as f.cold was split from. A copy, f.isra.0, stays as it is."""
    return _PART_SUFFIX.sub("", symbol) if "." in symbol else symbol


def has_other_parameters(symbol: str) -> bool:
    """Return whether a symbol is a compiler's copy of a function that may not take the function's own parameters."""
    return ".isra" in symbol or ".constprop" in symbol or ".part." in symbol or ".argprom" in symbol


def may_lack_result(symbol: str) -> bool:
    """Return whether a symbol is a compiler's copy of a function that may have dropped a result which nobody uses."""
    return ".isra" in symbol or ".part." in symbol


def rust_hash(symbol: str) -> str | None:
    """Return the hash that ends a symbol in Rust's older mangling."""
    stem = _RUST_STEM.match(symbol)
    return stem["hash"] if stem else None


@functools.lru_cache(maxsize=4096)
def function_name(symbol: str | None) -> str | None:
    """Return the demangled name of the function that a symbol belongs to."""
    if symbol is None:
        return None
    name = base_symbol(symbol)
    if not name.startswith(("_Z", "_R")) or len(name) > _LONGEST_MANGLED_NAME or not name.isascii():
        return name
    from markpatch.demangling import demangled

    return demangled(name) or name


def traced_name(symbol: str) -> str:
    """Return the name that a trace shows for a function's symbol.

    This is `function_name`, except that only the suffix of a copy is dropped. So a piece such as f.part.0 keeps its
    suffix: f calls the piece, so a call of the piece is not a call of f. And Go's main.price stays whole.
    """
    if "." not in symbol:
        return function_name(symbol) or symbol
    return f"{function_name(symbol)}{_COPY_SUFFIX.sub('', symbol[len(base_symbol(symbol)) :])}"


@functools.lru_cache(maxsize=4096)
def bare_name(function: str) -> str:
    """Reduce a demangled name to its scopes and its own name, with no return type, template arguments or parameters.

    So overloads and instances of a template share one bare name, and a lambda has that of the function around it.
    """
    if function.startswith("<"):  # Rust's <Type as Trait>::method
        return function
    name = _DECORATION.sub("", function[:_LONGEST_MANGLED_NAME]).replace("::<", "<")
    operator = _OPERATOR.search(name)
    name = name[: operator.start()] + "operator" if operator else name
    count = 1
    while count:
        name, count = _INNERMOST.subn("", name)
    name, parenthesis, _ = name.partition("(")
    name = name.rpartition(" ")[2]
    if closure := _LAMBDA.search(name):
        return name[: closure.start()]
    if operator and not parenthesis:
        return name.removesuffix("operator") + operator[0].strip()
    return name or function


def printable(text: str) -> str:
    """Escape the characters that could control a terminal, in text that comes from a binary."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
