"""Parses one argument of -f."""

import os
from collections.abc import Callable, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.errors import MarkpatchError
from markpatch.globs import matcher
from markpatch.probes.name_patterns import NamePattern
from markpatch.regexes import regex

_OPERATOR_WITH_EQUALS = regex(r"[^=]*\boperator ?(?:<=>|(?:<<|>>|[-+*/%^&|<>!=])?=)(?=$|[(<#@=])")


class FunctionSelector(NamedTuple):
    """One argument of -f: `PATTERN[@MODULE][=FORMAT]`."""

    word: str  # the whole argument, as it was typed
    pattern: str
    module: str | None
    format: str | None

    @property
    def has_wildcard(self) -> bool:
        """Whether the pattern has a character that is special in a glob."""
        return any(sign in self.pattern for sign in "*?[")

    def takes_name(self, name: str) -> bool:
        """Return whether the pattern matches a function's name as a trace shows it, which may end in @MODULE."""
        name, _, module = name.partition("@")
        return NamePattern(self.pattern).takes(name) and (not module or self.takes_file(module))

    def chosen_files(
        self, executable: ElfFile | None, libraries: Sequence[ElfFile], has_match: Callable[[ElfFile], object]
    ) -> list[ElfFile]:
        """Return the files that have a match. Without MODULE, libraries count only if the executable has none."""

        def is_chosen(file: ElfFile) -> bool:
            is_named = self.takes_file(file.path) or self.takes_file(os.path.realpath(file.path))
            return is_named and bool(has_match(file))

        files = [executable] if executable and is_chosen(executable) else []
        return files if files and not self.module else files + list(filter(is_chosen, libraries))

    def takes_file(self, path: str) -> bool:
        """Return whether MODULE matches a file's path or name. `libc` and `libc.so` both match libc.so.6."""
        name = os.path.basename(path)
        return any(
            map(matcher(self.module or "*"), (path, name, name.partition(".so")[0], name.partition(".so")[0] + ".so"))
        )


def parse_function(word: str) -> FunctionSelector:
    """Parse one argument of -f. Raises MarkpatchError."""
    operator = _OPERATOR_WITH_EQUALS.match(word) if "operator" in word else None
    name = operator[0] if operator else ""
    rest, has_format, format = word[len(name) :].partition("=")
    place = name + rest
    pattern, has_module, module = place.partition("@")
    if not pattern or (has_module and not module) or "\0" in word:
        raise MarkpatchError(f"{word!r} is not PATTERN[@MODULE][=FORMAT], such as 'parse_*' or 'open@libc=%s %x'")
    return FunctionSelector(word, pattern, module or None, format if has_format else None)
