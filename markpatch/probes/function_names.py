"""Finds a file's functions by the names that a trace shows for them.

Demangling all the symbols of a large C++ program takes a second. But an identifier in a demangled name is nearly always
spelled out in the symbol too, so only the symbols that contain one of a pattern's identifiers are demangled.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from markpatch.arch import ISAS
from markpatch.elf.debug_files import function_symbols
from markpatch.elf.file import TRAMPOLINE_PREFIX, ElfFile
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, FunctionSymbol, Symbol, SymbolTable
from markpatch.names import traced_name, whole_name
from markpatch.probes.name_patterns import NamePattern, split_name
from markpatch.regexes import regex

if TYPE_CHECKING:
    from markpatch.probes.namesakes import SourceFiles

Namesakes = Mapping[str, list[FunctionSymbol]]  # by name; an alias is there under each of its names

_COMPILERS_THUNKS = r"__\w+\.get_pc_thunk\.|__\w+_(indirect|return)_thunk|__llvm_(external_)?retpoline"
_NOT_FUNCTIONS = regex(rf"{TRAMPOLINE_PREFIX}|__markpatch1_|__mark_empty_function|{_COMPILERS_THUNKS}")
_IDENTIFIER = regex(r"(?<![\w.])(?P<letters>[A-Za-z_]+)\w*", re.ASCII)
_MOST_SEARCHES = 32  # After this many searches of the string table, it is quicker to name every function once.

# These are the words that a demangler writes for a code in a symbol, without any digits that follow them.
_DEMANGLERS_WORDS = """
    void wchar_t bool char signed unsigned short int long __int float double __float decimal half _Float bfloat _BitInt
    _Accum _Fract _Sat auto decltype nullptr nullptr_t complex imaginary vector pixel objc_object id u l ul ll ull f L
    const volatile restrict noexcept throw requires this friend typename template struct union enum enable_if abi
    std allocator string istream ostream iostream basic_string basic_istream basic_ostream basic_iostream char_traits
    operator new delete co_await sizeof alignof typeid static_cast dynamic_cast const_cast reinterpret_cast true false
    anonymous namespace lambda unnamed block literal fp T N TT at offset inf nan
    vtable VTT typeinfo name for covariant return thunk to construction in thread local wrapper routine initialization
    non virtual guard variable reference temporary initializer module parameter object invocation function transaction
    clone parm i isize usize str as dyn mut fn unsafe extern closure shim
"""


class FunctionNames:
    """The functions of one file that have symbols, without their cold parts.

    Each name stands for one function of the source and the compiler's copies of it. Where functions would share a
    plain name, `namesakes` gives them longer ones.
    """

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf
        self._all: Namesakes | None = None  # by plain name
        self._by_identifier: dict[str, Namesakes] = {}  # the functions whose symbols contain each, by plain name
        self._told_apart: dict[str, Namesakes] = {}  # for each plain name that has several symbols

    def all(self) -> Namesakes:
        """Return every function."""
        return {name: functions for plain in self.plain_names() for name, functions in self._sharing(plain).items()}

    def plain_names(self) -> Namesakes:
        """Return every function by its plain name, which several may share."""
        if self._all is None:
            unsized = (self._function(symbol) for symbol in self._symbols.without_size() if symbol.type != STT_NOTYPE)
            self._all = _by_name(itertools.chain(self._symbols.functions(), unsized))
        return self._all

    def matching(self, text: str) -> list[str]:
        """Return the names of the functions that the PATTERN of -f matches."""
        pattern, names = NamePattern(text), list[str]()
        candidates = self._candidates(pattern.name)
        if pattern.may_be_literal and (spelled := list(filter(pattern.spells, candidates))):
            return [name for plain in spelled for name in self._sharing(plain) if self._is(pattern, name)]
        are_all = candidates is self._all and not pattern.is_qualified
        for plain, functions in candidates.items():
            if not pattern.takes_plain_name(plain):
                if pattern.takes_symbol_of(functions):
                    sharing = self._sharing(plain).items()
                    names += (name for name, its in sharing if pattern.takes_symbol_of(its) and self._is(pattern, name))
            elif are_all and len(functions) == 1:
                names.append(plain)
            else:
                names += (name for name in self._sharing(plain) if self._is(pattern, name))
        if text not in candidates and self.untyped_labels(text):
            names.append(text)
        return names

    def _is(self, pattern: NamePattern, name: str) -> bool:
        """Return whether a function has the source file and the tag that a pattern asks for, if it asks for any."""
        if not pattern.is_qualified:
            return True
        paths = (path for function in self.named(name) for path in self._source_files.paths_of(function))
        return pattern.takes_tag(split_name(name).tag) and pattern.takes_source(paths)

    def named(self, name: str) -> list[FunctionSymbol]:
        """Return the symbols of the function of one name, or else the untyped labels of that name."""
        if self._all is not None and len(only := self._all.get(name, ())) == 1:
            return list(only)
        found = self._sharing(split_name(name).plain).get(name) or self._sharing(name).get(name)
        return found or self.untyped_labels(name)

    def with_plain_name(self, plain: str) -> list[FunctionSymbol]:
        """Return the symbols of all the functions that share a plain name."""
        return self._candidates_for_name(plain).get(plain, [])

    @property
    def has_mini_debug_info(self) -> bool:
        """Whether the file is stripped, but has the names of its functions in .gnu_debugdata."""
        return self._symbols is not self._elf.symbols

    def _sharing(self, plain: str) -> Namesakes:
        """Return the functions that have a plain name, each under its own name."""
        functions = self.with_plain_name(plain)
        if all(function.start == functions[0].start for function in functions):
            return {plain: functions} if functions else {}
        if plain not in self._told_apart:
            from markpatch.probes.namesakes import told_apart

            self._told_apart[plain] = told_apart(plain, functions, self._source_files)
        return self._told_apart[plain]

    @functools.cached_property
    def _source_files(self) -> "SourceFiles":
        from markpatch.probes.namesakes import SourceFiles

        return SourceFiles(self._elf, self._symbols)

    def _candidates(self, pattern: str) -> Namesakes:
        """Return at least the functions whose plain name or symbol a glob matches, but maybe not their namesakes."""
        identifiers = list(_spelled_identifiers(pattern.partition("(")[0])) or list(_spelled_identifiers(pattern))
        if self._all is not None or not identifiers or len(self._by_identifier) >= _MOST_SEARCHES:
            return self.plain_names()
        rarest = identifiers[-1]  # A function's own name is rarer than its class's or its namespace's.
        if rarest not in self._by_identifier:
            symbols = filter(_is_function, self._symbols.containing(rarest.encode()))
            functions = sorted(map(self._function, reversed(list(symbols))), key=lambda function: function.start)
            self._by_identifier[rarest] = _by_name(functions)
        return self._by_identifier[rarest]

    def _candidates_for_name(self, name: str) -> Namesakes:
        """Return the result of an earlier search that must have found every function of a name, or search anew."""
        if self._all is not None:
            return self._all
        for identifier, found in self._by_identifier.items():
            if identifier in name and _leading_letters(identifier) not in _DEMANGLERS_WORDS:
                return found
        return self._candidates(name)

    def untyped_labels(self, name: str) -> list[FunctionSymbol]:
        """Return the global labels in code that have a name and no type. Any may be data, so no glob matches one."""
        labels = (symbol for symbol in self._symbols.named(name) if symbol.type == STT_NOTYPE and not symbol.is_local)
        return [self._function(label) for label in labels if label.is_defined and self._elf.is_code(label.value)]

    @functools.cached_property
    def _symbols(self) -> SymbolTable:
        return function_symbols(self._elf)

    def _function(self, symbol: Symbol) -> FunctionSymbol:
        """Return the function of a symbol. If that has no size, the end is found only when the function is traced."""
        start = self._elf.code_address(symbol.value)
        if symbol.size and symbol.type != STT_NOTYPE:
            return FunctionSymbol(symbol.name, start, start + symbol.size, symbol.value - start)
        return FunctionSymbol(symbol.name, start, start, ISAS[self._elf.isa_at(start)].mode_bit)


def _is_function(symbol: Symbol) -> bool:
    return symbol.is_defined and symbol.type in (STT_FUNC, STT_GNU_IFUNC)


def _by_name(functions: Iterable[FunctionSymbol]) -> Namesakes:
    """Group functions by their names, and take the versions off their symbols."""
    found: dict[str, list[FunctionSymbol]] = defaultdict(list)
    for function in functions:
        symbol, has_version, _ = (function.name or "").partition("@")
        if symbol and whole_name(symbol) == symbol and not _NOT_FUNCTIONS.match(symbol):
            found[traced_name(symbol)].append(function._replace(name=symbol) if has_version else function)
    return dict(found)


def _leading_letters(identifier: str) -> str:
    return re.split(r"\d", identifier, maxsplit=1)[0]


def _spelled_identifiers(pattern: str) -> Iterator[str]:
    """Yield identifiers, or parts of them, that are in the symbol of every function whose name a glob matches."""
    plain = pattern.partition("[")[0] + "?" * ("[" in pattern)  # A set is like a wildcard, and the rest is passed over.
    for match in _IDENTIFIER.finditer(plain):
        is_whole = {plain[match.start() - 1 : match.start()], plain[match.end() : match.end() + 1]}.isdisjoint("*?")
        if match["letters"] not in (_DEMANGLERS_WORDS.split() if is_whole else _DEMANGLERS_WORDS):
            yield match[0]
