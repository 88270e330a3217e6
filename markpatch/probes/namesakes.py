"""Gives a name of its own to each of several functions of one file that have the same plain name."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import FunctionSymbol, SymbolTable
from markpatch.names import base_symbol, rust_hash
from markpatch.probes.name_patterns import QualifiedName, split_name
from markpatch.regexes import regex

if TYPE_CHECKING:
    from markpatch.dwarf.entries import Entry

_MAY_BE_STATIC = regex(r"^(?!_[ZR])|^_ZZ|L\d|_GLOBAL__N|\$_|Ul")  # Any other mangled symbol stands for one function.
_UNIQUE_SUFFIX = regex(r"^[^.]+\.\d+|\.(?:lto_priv|llvm|__uniq)\.\d+")
_COPY = regex(r"\.(?:isra|constprop|clone|specialized|argprom|argelim)\b")
_HASH_DIGITS = 8

# By the digit in its symbol, the tag of each variant of a constructor or destructor. The first gets the plain name.
_VARIANTS = {"1": "complete", "2": "base", "4": "unified", "3": "allocating", "0": "deleting"}


class Compilation(NamedTuple):
    """A run of the compiler, which is the origin of a function."""

    identity: Hashable
    path: str | None  # of its main source file


_SHARED = Compilation(None, None)  # of a function that is the same in every source file


class SourceFiles:
    """Finds where functions were compiled and written, by debug information or else by STT_FILE symbols."""

    def __init__(self, elf: ElfFile, symbols: SymbolTable) -> None:
        self._elf, self.symbols = elf, symbols
        self.by_debug_information = functools.cache(self._read_origin)

    def paths_of(self, function: FunctionSymbol) -> list[str]:
        """Return the paths of the file that was compiled to give a function, and of the file that defines it."""
        listed = self.by_symbols(function)
        return [*([listed.path] if listed and listed.path else []), *self._read_paths(function)]

    def by_symbols(self, function: FunctionSymbol) -> Compilation | None:
        """Return the origin of a function that has a local symbol under a source file's name."""
        file = self.symbols.source_file_of(function)
        return Compilation(file.position, file.name) if file and _can_qualify(file.name) else None

    def _read_origin(self, function: FunctionSymbol) -> Compilation | None:
        if not self._elf.dwarf_file.has_debug_information:
            return None
        from markpatch.dwarf.libdw import DebugInfoError

        try:
            unit = self._unit_of(function)
            return Compilation(unit, unit.name) if unit else None
        except DebugInfoError:
            return None  # The function's probes report that.

    def _read_paths(self, function: FunctionSymbol) -> list[str]:
        if not self._elf.dwarf_file.has_debug_information:
            return []
        from markpatch.dwarf.constants import At
        from markpatch.dwarf.debug_info import debug_info_of
        from markpatch.dwarf.libdw import DebugInfoError
        from markpatch.dwarf.lines import declared_at

        try:
            entry, unit = debug_info_of(self._elf).function_at(function.start, function.name), self._unit_of(function)
            declared = declared_at(entry) if entry else None
            folder = (unit.text(At.COMP_DIR) if unit else None) or ""
            paths = [path for path in (unit.name if unit else None, declared.file if declared else None) if path]
        except DebugInfoError:
            return []
        return [*paths, *(os.path.normpath(os.path.join(folder, path)) for path in paths)]

    def _unit_of(self, function: FunctionSymbol) -> "Entry | None":
        """Return a function's unit. After LTO, only the entry that it is a copy of lies in its source file's."""
        from markpatch.dwarf.debug_info import debug_info_of
        from markpatch.dwarf.functions import original_of

        entry = debug_info_of(self._elf).function_at(function.start, function.name)
        units = (original_of(entry).unit, entry.unit) if entry else ()
        return next((unit for unit in units if _can_qualify(unit.name or "")), None)


def _can_qualify(path: str) -> bool:
    """Return whether a path can come before a name. That of an object file, which LTO gives, says nothing."""
    return split_name(f"{path}:name").file == path and not path.endswith(".o")


def told_apart(plain: str, functions: Sequence[FunctionSymbol], files: SourceFiles) -> dict[str, list[FunctionSymbol]]:
    """Return the symbols of each function among some of one plain name, by its own name."""
    if "thunk to " in plain:  # There is one for each base class.
        return {plain: list(functions)}
    by_origin = _by_origin(functions, files)
    paths = {origin.path for origin in by_origin if origin.path}
    base_names = Counter(map(os.path.basename, paths))
    found: list[tuple[QualifiedName, list[FunctionSymbol]]] = []
    for origin, members in by_origin.items():
        file = origin.path if len(by_origin) > 1 else None
        if file and base_names[os.path.basename(file)] == 1:
            file = os.path.basename(file)
        found += ((QualifiedName(file, plain, tag), symbols) for tag, symbols in _tagged(members))
    counts, numbers, named = Counter(name for name, _ in found), Counter[QualifiedName](), {}
    for name, symbols in sorted(found, key=lambda item: item[1][0].start):
        if counts[name] > 1:
            numbers[name] += 1
            name = name._replace(tag=f"{name.tag}-{numbers[name]}" if name.tag else str(numbers[name]))
        named[str(name)] = symbols
    return named


def _by_origin(functions: Sequence[FunctionSymbol], files: SourceFiles) -> dict[Compilation, list[FunctionSymbol]]:
    """Group functions by the compilation that they are private to."""
    symbols = files.symbols
    public = [
        it
        for it in functions
        if not _unique_suffix(it) and (symbols.is_global(it) or not _may_be_static(it.name or ""))
    ]
    private = [function for function in functions if function not in public]
    listed = {files.by_symbols(function) for function in private}
    if not private or (not public and len(listed) == 1 and None not in listed):
        return {_SHARED: list(functions)}
    # Debug information is slow to read, and adds nothing if each function is listed under a name of its own.
    are_distinct = len({origin.path for origin in listed if origin}) == len(listed)
    is_settled = are_distinct and not (public and any(map(_is_copy, private)))
    homes = set() if is_settled else {files.by_debug_information(function) for function in public}
    origins: dict[int, Compilation] = dict.fromkeys((function.start for function in public), _SHARED)
    repeats = Counter[str]()
    for function in sorted(private, key=_is_copy):  # Originals come first.
        if function.start in origins:
            continue
        if not is_settled and (origin := files.by_debug_information(function)):
            origin = _SHARED if origin in homes else origin
        elif origin := files.by_symbols(function):
            # The symbols do not say which file a global function is from, so it gets the copies that lack an original.
            if _is_copy(function) and origin not in origins.values() and _SHARED in origins.values():
                origin = _SHARED
        else:
            symbol = function.name or ""
            unique, earlier = _unique_suffix(function), repeats[symbol]
            origin = Compilation((unique, earlier), None) if unique or earlier else _SHARED
            repeats[symbol] += 1
        origins[function.start] = origin
    grouped = defaultdict(list)
    for function in functions:
        grouped[origins[function.start]].append(function)
    return grouped


def _may_be_static(symbol: str) -> bool:
    return _MAY_BE_STATIC.search(symbol) is not None and rust_hash(symbol) is None


def _unique_suffix(function: FunctionSymbol) -> str:
    """Return what a compiler has added to tell statics apart after LTO, or nested functions."""
    symbol = function.name or ""
    return "".join(_UNIQUE_SUFFIX.findall(symbol)) if "." in symbol and rust_hash(symbol) is None else ""


def _is_copy(function: FunctionSymbol) -> bool:
    return _COPY.search(function.name or "") is not None


def _tagged(functions: list[FunctionSymbol]) -> list[tuple[str | None, list[FunctionSymbol]]]:
    """Split the functions of one origin by their mangled symbols, and give each a tag if its symbol suggests one."""
    stems = {function: base_symbol(function.name or "") for function in functions}
    if len({_unique_suffix(function) for function in functions if not _is_copy(function)}) > 1:
        stems = {function: stem + _unique_suffix(function) for function, stem in stems.items()}
    shared = os.path.commonprefix(list(stems.values()))  # noqa: RUF071 - these are not paths
    variants = {stem: stem[len(shared) : len(shared) + 1] for stem in stems.values()}
    are_variants = shared.endswith(("C", "D", "CI")) and _VARIANTS.keys() >= set(variants.values())
    if are_variants:
        functions = sorted(functions, key=lambda function: list(_VARIANTS).index(variants[stems[function]]))
    by_stem: dict[str, list[FunctionSymbol]] = defaultdict(list)
    stem_at: dict[int, str] = {}  # Aliases, and the copies of either, are one function.
    alias_of: dict[str, str] = {}
    for function in functions:
        stem = alias_of.setdefault(stems[function], stem_at.setdefault(function.start, stems[function]))
        by_stem[stem].append(function)
    if len(by_stem) == 1:
        return [(None, functions)]
    if are_variants:
        tags = [None, *(_VARIANTS[variants[stem]] for stem in list(by_stem)[1:])]
    else:
        tags = [(rust_hash(stem) or "")[:_HASH_DIGITS] or None for stem in by_stem]
    return list(zip(tags, by_stem.values(), strict=True))
