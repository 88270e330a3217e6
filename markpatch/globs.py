"""Shell-style patterns over marker names (docs/command-line.md). c_src/shared/glob.h must agree with this module.

fnmatch is not used because Python's and C's differ on `[^a]` and on classes such as `[[:digit:]]`.
"""

import functools
import re
from collections.abc import Callable, Iterable

from markpatch.regexes import regex

_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:blank:]": r" \t",
    "[:cntrl:]": r"\x01-\x1f\x7f",
    "[:digit:]": "0-9",
    "[:graph:]": "!-~",
    "[:lower:]": "a-z",
    "[:print:]": " -~",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:space:]": r" \t-\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9A-Fa-f",
}
_MEMBER = regex(rf"(?P<named>{'|'.join(map(re.escape, _CLASSES))})|(?P<low>.)(?:-(?P<high>[^]]))?", re.DOTALL)


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Return the names that a pattern matches. A name always matches itself, even if it has special characters."""
    return list(filter(matcher(pattern), names))


@functools.lru_cache(maxsize=256)
def matcher(pattern: str) -> Callable[[str], bool]:
    """Compile a pattern into a function that tests one name."""
    expression = re.compile(_translate(pattern), re.DOTALL)
    return lambda name: name == pattern or expression.fullmatch(name) is not None


def _translate(pattern: str) -> str:
    """Translate a pattern into a regular expression."""
    runs, at = [""], 0  # the expressions for the parts between the stars
    while at < len(pattern):
        character, at = pattern[at], at + 1
        if character == "*":
            runs.append("")
        elif character == "[" and (found := _read_set(pattern, at)):
            expression, at = found
            runs[-1] += expression
        else:
            runs[-1] += "." if character == "?" else re.escape(character)
    if len(runs) == 1:
        return runs[0]
    # The earliest match of a middle run is as good as any, so the search never goes back for another.
    return runs[0] + "".join(f"(?>.*?{run})" for run in runs[1:-1]) + ".*" + runs[-1]


def _read_set(pattern: str, at: int) -> tuple[str, int] | None:
    """Translate the `[...]` set whose members start at index `at`.

    Returns its regular expression and the index after its `]`, or None if it has no `]`.
    """
    negated = pattern[at : at + 1] in ("!", "^")
    at += negated
    members = r"\x00"  # No name has a NUL. It keeps the set from being empty if every range is reversed.
    while member := _MEMBER.match(pattern, at):
        low, high = member["low"], member["high"] or member["low"]
        if member["named"]:
            members += _CLASSES[member["named"]]
        elif low <= high:
            members += rf"\U{ord(low):08x}-\U{ord(high):08x}"
        at = member.end()
        if pattern.startswith("]", at):
            return f"[{'^' if negated else ''}{members}]", at + 1
    return None
