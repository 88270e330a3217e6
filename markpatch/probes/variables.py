"""Finds the variable that a symbol in an operand means.

A USDT note has only the name, as the compiler wrote it. Several files of a program can each have a
static of that name, and stripping leaves only an exported one, which may be another variable.
"""

import functools

from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.elf.headers import SHT_SYMTAB
from markpatch.elf.symbols import STT_FILE, STT_FUNC, STT_OBJECT, STT_TLS, Symbol

_PAGE = 4096
_FIRST_SYMBOLS = 2000  # the start-up code's own statics are among this many


class UnknownOperandError(Exception):
    """An operand cannot be read for certain. The message says why."""


class Variables:
    """The variables of one file, by the names that its notes give them."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis = analysis
        self._elf = analysis.elf
        self._formed = functools.cache(self._addresses_formed_by)

    def named(self, name: str, site: int, is_thread_local: bool) -> Symbol:
        """Return the symbol that a name surely means at a site's address, or raise UnknownOperandError."""
        symbols = self._elf.symbols
        namesakes = symbols.named(name) + symbols.starting_with(name.encode(errors="replace") + b"@")
        by_value = {
            symbol.value: symbol
            for symbol in namesakes
            if symbol.is_defined and (symbol.type == STT_TLS) == is_thread_local
        }
        candidates = list(by_value.values())
        if not candidates:
            raise UnknownOperandError(f"the file has no symbol {name}")
        if self._keeps_statics and len(candidates) == 1:
            return candidates[0]
        sure = self._in_same_source(candidates, site) or ([] if is_thread_local else self._used_at(candidates, site))
        if len(sure) == 1:
            return sure[0]
        if self._keeps_statics:
            raise UnknownOperandError(f"several variables are named {name}")
        raise UnknownOperandError(
            f"the file is stripped, so {name} may be another variable than the one that it exports"
        )

    def _addresses_formed_by(self, function: Function) -> set[int] | None:
        from markpatch.analysis.constant_scan import formed_addresses

        return formed_addresses(self._analysis, function)

    @functools.cached_property
    def _keeps_statics(self) -> bool:
        """Whether the symbol table has local symbols under the names of their files, unlike after `strip -x`."""
        if not self._elf.has_symbol_table:
            return False
        local_count = next(section.info for section in self._elf.symbol_file.sections if section.type == SHT_SYMTAB)
        is_in_file = False
        for index in range(min(local_count, len(self._elf.symbols), _FIRST_SYMBOLS)):
            symbol = self._elf.symbols[index]
            if symbol.type == STT_FILE:
                is_in_file = bool(symbol.name)
            elif is_in_file and symbol.type in (STT_OBJECT, STT_FUNC, STT_TLS) and not symbol.is_hidden:
                return True
        return False

    def _in_same_source(self, candidates: list[Symbol], site: int) -> list[Symbol]:
        """Return the statics from the source file of the site's function, if that is static too."""
        symbols = self._elf.symbols
        function = symbols.function_at(site)
        if function is None or not function.name or not self._keeps_statics:
            return []
        holders = [
            symbol for symbol in symbols.named(function.name) if symbol.value == function.start and _is_static(symbol)
        ]
        sources = {symbols.source_file_index(holder) for holder in holders}
        return [
            symbol for symbol in candidates if _is_static(symbol) and {symbols.source_file_index(symbol)} == sources
        ]

    def _used_at(self, candidates: list[Symbol], site: int) -> list[Symbol]:
        """Return the candidates that the site's function refers to. In one source file, a name means one variable."""
        function = self._analysis.program.function_containing(site)
        formed = (self._formed(function) if function else None) or set()
        # The start of a page may be only a step toward another address.
        exact = [address for address in formed if address % _PAGE]
        return [
            symbol
            for symbol in candidates
            if any(0 <= address - symbol.value < max(symbol.size, 1) for address in exact)
        ]


def _is_static(symbol: Symbol) -> bool:
    """Return whether a symbol was declared static. A linker also makes hidden globals local."""
    return symbol.is_local and not symbol.is_hidden
