"""Splits a user's assembly into statements and labels."""

import re
from collections.abc import Collection

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.expressions import NAME
from markpatch.c_literals import BadEscapeError, unescape
from markpatch.classes import NamedTuple
from markpatch.regexes import regex

_LABEL = regex(rf"({NAME}|\d+)\s*:\s*")
_NUMBERED = regex(r"(?<![\w.#])(\d+)([bf])(?=\]?$)")  # such as 1f: the next label 1
_CHARACTER = r"'(?P<character>\\x[0-9a-fA-F]{1,2}|\\[0-7]{1,3}|\\.|[^\\\r\n]|\\(?='))(?:'|(?![\w']))"


class Statements(NamedTuple):
    """Instructions as text, and for each label the index of the one that it comes before."""

    texts: list[str]
    labels: dict[str, int]


def split_statements(source: str, comment: str, prefixes: Collection[str] = ()) -> Statements:
    """Split assembly at semicolons and line ends, and take out its labels. Raises CannotEncodeError.

    `comment` is a regular expression for what starts a comment that runs to the end of its line. `prefixes` are words
    that belong to the next statement. Each character constant becomes a number.
    """
    pattern = rf"/\*.*?\*/|(?:{comment})[^\r\n]*|{_CHARACTER}"
    code = re.sub(pattern, _number_or_space, source.removeprefix("\ufeff"), flags=re.DOTALL)
    texts: list[str] = []
    labels: dict[str, int] = {}
    counts: dict[str, int] = {}  # how often each numbered label has come so far
    for piece in re.split(r"[;\r\n]", code):
        text = " ".join(piece.split())
        while match := _LABEL.match(text):
            name, text = match[1], text[match.end() :]
            if name.isdigit():
                counts[name] = counts.get(name, 0) + 1
                name = f".L{name}.{counts[name]}"
            if name in labels:
                raise CannotEncodeError(f"the label '{name}' comes twice")
            labels[name] = len(texts)
        if strange := next((character for character in text if not " " <= character <= "~"), None):
            raise CannotEncodeError(f"`{text}` has the character U+{ord(strange):04X}, which is not plain ASCII")
        if "'" in text or '"' in text:
            raise CannotEncodeError(f"`{text}` has a quote, but a character constant is one character, such as 'a'")
        if any(text.count(opening) != text.count(closing) for opening, closing in ("()", "[]", "{}")):
            raise CannotEncodeError(f"`{text}` has a bracket too many")
        if text and not text[0].isalpha() and text[0] != ".":
            raise CannotEncodeError(f"`{text}` does not start with a mnemonic")
        if match := _NUMBERED.search(text):
            count = counts.get(match[1], 0) + (match[2] == "f")
            text = f"{text[: match.start()]}.L{match[1]}.{count}{text[match.end() :]}"
        if text and texts and texts[-1].lower() in prefixes and len(texts) not in labels.values():
            texts[-1] += f" {text}"
        elif text:
            texts.append(text)
    if not texts:
        raise CannotEncodeError("there is no instruction; `nop` is the one that does nothing")
    return Statements(texts, labels)


def _number_or_space(match: re.Match[str]) -> str:
    """Return what stands for a character constant, or for a comment."""
    text = match["character"]
    if text is None:
        return " "
    try:  # A lone backslash between quotes is itself, as in GNU as.
        value = unescape(text.encode(errors="surrogatepass"))
    except BadEscapeError:
        value = b""
    if len(value) != 1:
        raise CannotEncodeError(f"{match[0]} is not one byte, as C would write it; give its number")
    return f"({value[0]})"  # The brackets keep it apart from any digits beside it.
