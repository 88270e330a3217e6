"""Splits a user's assembly into statements and labels."""

import re

from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.syntax import NAME
from markpatch.classes import NamedTuple
from markpatch.regexes import regex

_LABEL = regex(rf"({NAME}|\d+)\s*:\s*")
_NUMBERED = regex(r"(?<![\w.#])(\d+)([bf])$")  # such as 1f: the next label 1


class Statements(NamedTuple):
    """Instructions as text, and for each label the index of the one that it comes before."""

    texts: list[str]
    labels: dict[str, int]


def split_statements(source: str, comment: str) -> Statements:
    """Split assembly at semicolons and line ends, and take out its labels. Raises CannotEncodeError.

    `comment` is a regular expression for what starts a comment that runs to the end of its line.
    """
    code = re.sub(rf"/\*.*?\*/|(?:{comment})[^\r\n]*", " ", source.removeprefix("\ufeff"), flags=re.DOTALL)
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
        if any(text.count(opening) != text.count(closing) for opening, closing in ("()", "[]", "{}")):
            raise CannotEncodeError(f"`{text}` has a bracket too many")
        if text and not text[0].isalpha() and text[0] != ".":
            raise CannotEncodeError(f"`{text}` does not start with a mnemonic")
        if match := _NUMBERED.search(text):
            text = f"{text[: match.start()]}.L{match[1]}.{counts.get(match[1], 0) + (match[2] == 'f')}"
        texts += [text] if text else []
    if not texts:
        raise CannotEncodeError("there is no instruction; `nop` is the one that does nothing")
    return Statements(texts, labels)
