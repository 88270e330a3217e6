"""Matches what a user types for a function against the names that a trace shows.

Both have the form `[FILE:]NAME[#TAG]`. A shown name has a file or a tag only if it would otherwise be another
function's too.
"""

from collections.abc import Iterable

from markpatch.classes import NamedTuple
from markpatch.elf.symbols import FunctionSymbol
from markpatch.globs import matcher
from markpatch.regexes import regex

_QUALIFIED = regex(r"(?:(?P<file>[^:(<]*\.[\w*?+]+):(?!:))?(?P<plain>.*?)(?:#(?P<tag>[\w-]+))?")


class QualifiedName(NamedTuple):
    """A function's name, or a pattern for one, in its parts."""

    file: str | None
    plain: str
    tag: str | None

    def __str__(self) -> str:
        return (f"{self.file}:" if self.file else "") + self.plain + (f"#{self.tag}" if self.tag else "")


def split_name(name: str) -> QualifiedName:
    """Split a name or a pattern. A file is known by the dot in its name, and by the single colon after it."""
    parts = _QUALIFIED.fullmatch(name) if ":" in name or "#" in name else None
    return QualifiedName(*parts.groups()) if parts else QualifiedName(None, name, None)


def is_path_of(pattern: str, path: str) -> bool:
    """Return whether a glob matches a source file's path, or what follows any slash in it."""
    pattern = pattern.removeprefix("./")
    return matcher(pattern)(path) or matcher(f"*/{pattern}")(path)


class NamePattern:
    """The PATTERN of -f."""

    def __init__(self, text: str) -> None:
        self._file, self.name, self._tag = split_name(text)
        self.is_qualified = bool(self._file or self._tag)
        self.may_be_literal = any(sign in self.name for sign in ("(", "<", "operator"))  # as the star of f(char *) is
        self._matches = matcher(self.name)

    def takes(self, shown: str) -> bool:
        """Return whether the pattern matches a name, of whose function nothing else is known."""
        file, plain, tag = split_name(shown)
        return self.takes_plain_name(plain) and self.takes_tag(tag) and self.takes_source([file] if file else [])

    def takes_plain_name(self, plain: str) -> bool:
        """Return whether NAME matches a demangled name, or any shorter way to write that."""
        if self._matches(plain):
            return True
        if "(" not in plain and "<" not in plain:
            return False
        from markpatch.probes.spellings import normalized, spellings_of

        return any(map(matcher(normalized(self.name)), spellings_of(plain)))

    def spells(self, plain: str) -> bool:
        """Return whether NAME is a way to write a demangled name, if its stars and brackets are taken literally."""
        if self.name == plain or ("(" not in plain and "<" not in plain):
            return self.name == plain
        from markpatch.probes.spellings import normalized, spellings_of

        return normalized(self.name) in spellings_of(plain)

    def takes_symbol_of(self, functions: Iterable[FunctionSymbol]) -> bool:
        """Return whether NAME matches a symbol. A wildcard would find too much, unless NAME starts like one."""
        symbols = [function.name or "" for function in functions]
        return any(map(self._matches, symbols)) if self.name.startswith(("_Z", "_R")) else self.name in symbols

    def takes_tag(self, tag: str | None) -> bool:
        """Return whether the pattern has this tag, or none."""
        return self._tag in (None, tag)

    def takes_source(self, paths: Iterable[str]) -> bool:
        """Return whether the pattern names one of a function's source files, or names no file."""
        return self._file is None or any(is_path_of(self._file, path) for path in paths)
