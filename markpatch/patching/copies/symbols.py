"""Tells from a file's symbols which functions are a compiler's clones of another, and which share its code."""

from markpatch.elf.file import ElfFile
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, Symbol, SymbolTable
from markpatch.names import base_symbol, function_name, whole_name
from markpatch.regexes import regex

_CLONE = r"\.(?:isra|constprop|part|clone|specialized|argprom|argelim|simdclone)(?:\.\d+)?"
_RENAMING = r"\.(?:lto_priv|llvm|__uniq)\.\d+|\.\d+"  # It only keeps a static apart from those of other files.
_CLONE_SUFFIX = regex(rf"(?:{_RENAMING})*{_CLONE}(?:{_CLONE}|{_RENAMING})*")
_RENAMING_SUFFIX = regex(rf"(?:{_RENAMING})*")
_ANY_SUFFIX = regex(r"(?:\.\w+)+")
_FOLDING_LINKERS = b"LLD", b"mold"  # as they sign .comment


def plain_name(symbol: Symbol) -> str:
    """Return a symbol's name without its version."""
    return symbol.name.partition("@")[0]


def is_clone(name: str) -> bool:
    """Return whether a symbol is that of a compiler's clone, such as f.constprop.0 or f.part.0.isra.0."""
    return "." in name and _CLONE_SUFFIX.fullmatch(name, len(base_symbol(name))) is not None


def names_one_copy(name: str) -> bool:
    """Return whether a user's name is the symbol of one clone, version or part, and not that of the function."""
    return "." in name and _ANY_SUFFIX.fullmatch(name, len(base_symbol(name))) is not None and not _is_whole(name)


def is_part(name: str) -> bool:
    """Return whether a symbol is that of the rest of a function, which the compiler has split from its first tests."""
    return ".part" in name and is_clone(name)


def _is_whole(name: str) -> bool:
    """Return whether a symbol is that of a function itself, which link-time optimization may have renamed."""
    return _RENAMING_SUFFIX.fullmatch(name, len(base_symbol(name))) is not None


def _functions_after(symbols: SymbolTable, base: str) -> list[Symbol]:
    """Return the functions whose symbols are a name, with or without suffixes, but not their cold parts."""
    found = [*symbols.named(base), *symbols.starting_with(f"{base}.".encode(errors="replace"))]
    functions = (each for each in found if each.is_defined and each.type in (STT_FUNC, STT_GNU_IFUNC))
    return [each for each in functions if whole_name(each.name) == each.name]


def clones_of(symbols: SymbolTable, base: str) -> list[Symbol]:
    """Return the clones of any function of a name. The versions from `target_clones` are among them."""
    found = _functions_after(symbols, base)
    has_versions = any(each.name == f"{base}.resolver" for each in found)
    versions = [each for each in found if has_versions and each.type == STT_FUNC and not _is_whole(each.name)]
    return [each for each in found if is_clone(each.name) or (each in versions and not each.name.endswith(".resolver"))]


def may_be_clone_of(symbols: SymbolTable, clone: Symbol, function: Symbol) -> bool:
    """Return False if the symbols show that a clone is of another function with the same name."""
    source = symbols.source_file_index(clone)
    if source == symbols.source_file_index(function):
        return True
    wholes = [each for each in _functions_after(symbols, base_symbol(clone.name)) if _is_whole(each.name)]
    if any(each.is_local and symbols.source_file_index(each) == source for each in wholes):
        return False
    # A static function's clones are listed with it, unless link-time optimization has moved one of the two.
    return not _is_static(symbols, function) or not _is_static(symbols, clone)


def _is_static(symbols: SymbolTable, symbol: Symbol) -> bool:
    """Return whether a symbol is listed under a source file, and is not a hidden one that a linker has made local."""
    source = symbols.source_file(symbol)
    return source is not None and source.name not in ("", "<artificial>") and not symbol.is_hidden


def other_names(function: Symbol, at_its_address: list[Symbol]) -> list[Symbol]:
    """Return those symbols at a function's address that may be other functions of the source."""
    own = function_name(plain_name(function))
    found = {plain_name(each): each for each in at_its_address if each.type == function.type}  # not an IFUNC's resolver
    return [each for name, each in found.items() if function_name(name) != own]


def may_be_folded(elf: ElfFile, symbols: SymbolTable, first: Symbol, second: Symbol) -> bool:
    """Return whether two symbols at one address may be functions with equal code, as opposed to aliases.

    Only debug information can tell for certain.
    """
    names = first.name, second.name
    if all(name.startswith(("_Z", "_R")) for name in names):
        return True
    is_reserved = any(name.startswith("_") and not name.startswith(("_Z", "_R")) for name in names)
    if is_reserved or first.is_weak or second.is_weak or "@" in "".join(names):
        return False  # That is how libraries name their aliases.
    if _is_static(symbols, first) or _is_static(symbols, second):
        return True  # gcc folds those itself.
    comment = elf.dwarf_file.contents_named(".comment")
    return elf.section_named(".note.gnu.gold-version") is not None or any(name in comment for name in _FOLDING_LINKERS)
