"""Finds the declarations of a fix that disagree with the target's debug information."""

import contextlib
from collections.abc import Iterator, Mapping

from markpatch.arch.code import STUBS
from markpatch.dwarf.constants import At, Tag
from markpatch.dwarf.debug_info import debug_info_of, unread_notice
from markpatch.dwarf.entries import Entry
from markpatch.dwarf.functions import has_types, is_in_c, parameters_of
from markpatch.dwarf.libdw import DebugInfoError
from markpatch.dwarf.name_search import NameSearch
from markpatch.dwarf.signatures import Signatures
from markpatch.dwarf.types import Category, Type
from markpatch.elf.file import ElfFile
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.elf.symbols import STT_FUNC, STT_OBJECT, STT_TLS, Symbol
from markpatch.errors import RefusedError
from markpatch.names import base_symbol, has_other_parameters, printable
from markpatch.patching.fixes.reading import Fixes
from markpatch.patching.places import definitions, find_place
from markpatch.patching.signatures.agreement import Signature, are_stored_alike, difference, signature_of
from markpatch.regexes import regex

_NO_CALL = 3  # DW_CC_nocall
_FOLDED = "the compiler of {} has optimized this static away, or split it up; give the fix a variable of its own"
_STRUCTOR = regex(r"_ZN.*[CD][0-5][EI]")  # the symbol of a constructor or a destructor


def described_function(elf: ElfFile, symbol: Symbol) -> Entry | None:
    """Return the entry that gives the types of a symbol's function, if there is one. Raises DebugInfoError."""
    if not elf.dwarf_file.has_debug_information:
        return None
    info, address, name = debug_info_of(elf), elf.code_address(symbol.value), base_symbol(symbol.name)
    found = info.function_at(address, name)
    if found is not None and all(span.start != address for span in found.ranges()):
        return None
    if found is None or (found.linkage_name or found.name) != name:  # It may be folded into another, or be an alias.
        namesakes = [
            each for _, each in NameSearch(info).definitions([name]) if (each.linkage_name or each.name) == name
        ]
        folded = [each for each in namesakes if not each.ranges() and not each.has(At.INLINE)]
        found = folded[0] if len(folded) == len(namesakes) == 1 else found
    return found if found and has_types(found) else None


class SignatureChecker:
    """Compares the fixes of one patch with a file that has debug information."""

    def __init__(self, elf: ElfFile, fixes: Fixes, defines: Mapping[str, str | int]) -> None:
        self._elf, self._fixes, self._defines = elf, fixes, defines
        self._convention, self._signatures = STUBS[elf.isa_at(0)].convention, Signatures()
        self.notices: list[str] = []  # for what could not be compared

    def check_wrapper(self, name: str, address: int | None) -> None:
        """Check `__wrap_F` and `__real_F`, given F's entry, or None if the file imports it. Raises RefusedError."""
        self._refuse(self._about_wrapper(name, address))

    def check_other_names(self) -> None:
        """Check the fixes' declarations of the file's own functions and variables. Raises RefusedError."""
        self._refuse(line for fix in self._fixes.objects for line in self._about_other_names(fix))

    def _refuse(self, disagreements: Iterator[str]) -> None:
        """Raise RefusedError with some lines, if there are any. What cannot be read gives a notice instead."""
        try:
            lines = list(disagreements)
        except DebugInfoError as why:
            self.notices.append(unread_notice(self._elf, why, "its signatures, or those of the fix,"))
            return
        if lines:
            raise RefusedError(*lines)

    def _about_wrapper(self, name: str, address: int | None) -> Iterator[str]:
        own = self._declaration(self._elf, name) if address is None else self._definition_at(address, name)
        if own is None:
            return
        heading = f"{self._elf.path}: cannot wrap '{printable(name)}'"
        if own.number(At.CALLING_CONVENTION) == _NO_CALL:
            yield f"{heading}: its compiler has dropped an argument or its result, so its signature no longer holds"
            return
        function = self._fixes.function(WRAP_PREFIX + name)
        wrapper = described_function(*function) if function else None
        if function and wrapper is None:
            self.notices.append(f"{function.elf.path}: has no debug information, so its signatures are not checked")
        declared = (self._declaration(fix, REAL_PREFIX + name) for fix in self._fixes.objects)
        for given in filter(None, [wrapper, *declared]):
            if why := self._difference(own, given, is_import=address is None):
                yield f"{heading}: the signature of {printable(given.name or '')} disagrees with it: {why}"
                yield from self._both(self._signatures.of(own), self._signatures.of(given))

    def _about_other_names(self, fix: ElfFile) -> Iterator[str]:
        """Compare a fix's declarations of the target's own functions and variables."""
        for name in self._names_from_target(fix) if fix.has_debug_information else ():
            if (symbol := self._symbol_for(name)) is None:
                if self._first(fix, Tag.VARIABLE, name) and self._is_folded(name):
                    yield f"{fix.path}: cannot link '{printable(name)}': {_FOLDED.format(self._elf.path)}"
                continue
            heading = f"{fix.path}: its declaration of '{printable(name)}' disagrees with {self._elf.path}"
            if symbol.type != STT_FUNC:
                own, given = self._variable(symbol), self._first(fix, Tag.VARIABLE, name)
                if own and given and not are_stored_alike(self._type_of(own), self._type_of(given)):
                    yield heading
                    yield from self._both(self._signatures.of_variable(own), self._signatures.of_variable(given))
            elif (given := self._declaration(fix, name)) and (own := self._definition_at(symbol.value, symbol.name)):
                why = self._difference(own, given, may_ignore_result=True)
                if why is not None:
                    yield f"{heading}: {why}"
                    yield from self._both(self._signatures.of(own), self._signatures.of(given))

    def _is_folded(self, name: str) -> bool:
        """Return whether the source has a static variable of which no symbol is left. A library may have a namesake."""
        if name in self._defines or self._elf.symbols.named(name) or self._elf.imports(name):
            return False
        found = NameSearch(debug_info_of(self._elf)).outside_functions(Tag.VARIABLE, name)
        statics = [each for each in found if not each.flag(At.EXTERNAL) and not each.flag(At.DECLARATION)]
        return bool(statics) and not self._elf.symbols.starting_with(name.encode(errors="replace") + b".lto_priv.")

    def _names_from_target(self, fix: ElfFile) -> Iterator[str]:
        """Yield the names that a fix uses and no fix defines."""
        for symbol in fix.own_symbols.starting_with(b""):
            if symbol.name and not symbol.is_defined and not symbol.name.startswith(REAL_PREFIX):
                namesakes = (each for other in self._fixes.objects for each in other.own_symbols.named(symbol.name))
                if not any(each.is_defined and not each.is_local for each in namesakes):
                    yield symbol.name

    def _symbol_for(self, name: str) -> Symbol | None:
        """Return the target's function or variable that a name of a fix surely stands for."""
        elf, place = self._elf, self._defines.get(name, name)
        found = definitions(elf, place) if isinstance(place, str) else []
        if name not in self._defines and elf.imports(name) and all(symbol.is_local for symbol in found):
            return None
        if name in self._defines and not found:
            with contextlib.suppress(RefusedError):
                found = elf.symbols.functions_starting_at(find_place(elf.path, [elf], place).address)[:1]
        found = [symbol for symbol in found if not symbol.is_local] or found
        return found[0] if len(found) == 1 and found[0].type in (STT_FUNC, STT_OBJECT, STT_TLS) else None

    def _definition_at(self, pointer: int, name: str) -> Entry | None:
        """Return the entry of the target's function at an address, unless its source does not tell how it is called."""
        symbols = self._elf.symbols.functions_starting_at(self._elf.code_address(pointer))
        symbol = next((each for each in symbols if each.name == name), symbols[0] if symbols else None)
        found = described_function(self._elf, symbol) if symbol and not has_other_parameters(symbol.name) else None
        return found if found and self._signatures.of(found) else None  # That leaves only C and C++.

    def _declaration(self, elf: ElfFile, name: str) -> Entry | None:
        """Return a declaration of a function that gives its types. Those that a compiler makes for itself do not."""
        if not elf.dwarf_file.has_debug_information:
            return None
        for found in NameSearch(debug_info_of(elf)).outside_functions(Tag.SUBPROGRAM, name):
            is_typed = found.flag(At.PROTOTYPED) or found.has(At.TYPE) or (not is_in_c(found) and parameters_of(found))
            is_written = found.number(At.DECL_LINE) and not (found.name or "").startswith("__builtin_")
            if found.flag(At.DECLARATION, is_own=True) and is_typed and is_written:
                return found
        return None

    def _first(self, elf: ElfFile, tag: int, name: str) -> Entry | None:
        return next(NameSearch(debug_info_of(elf)).outside_functions(tag, name), None)

    def _variable(self, symbol: Symbol) -> Entry | None:
        """Return the definition of one of the target's variables, if only one has its name."""
        found = NameSearch(debug_info_of(self._elf)).outside_functions(Tag.VARIABLE, symbol.name.partition("@")[0])
        defined = [each for each in found if each.has(At.LOCATION, is_own=True) and each.has(At.TYPE)]
        return defined[0] if len(defined) == 1 else None

    def _type_of(self, variable: Entry) -> Type:
        return Type(variable.reference(At.TYPE), self._elf.pointer_size)

    def _difference(
        self, own: Entry, given: Entry, is_import: bool = False, may_ignore_result: bool = False
    ) -> str | None:
        first, second = (signature_of(each, self._elf.pointer_size) for each in (own, given))
        if first.convention == _NO_CALL:
            return "its compiler has dropped an argument or its result"
        is_ignored = may_ignore_result and second.result.category is Category.VOID
        returns_this = _STRUCTOR.match(own.linkage_name or "") and second.result.category is Category.POINTER
        if (is_ignored and first.result.category is not Category.RECORD) or returns_this:  # Some ABIs have it so.
            second = second._replace(result=first.result)
        if is_import:
            second = _with_optional_words(first, second)
        return difference(first, second, self._convention)

    def _both(self, own: str | None, given: str | None) -> list[str]:
        return [f"  in the target: {printable(own or '?')}", f"  in the fix:    {printable(given or '?')}"]


def _with_optional_words(own: Signature, given: Signature) -> Signature:
    """Take any integers and pointers that a fix names in place of `...` for that, as in `open(path, flags, mode)`."""
    if not own.is_variadic or given.is_variadic or own.parameters is None or given.parameters is None:
        return given
    fixed, extra = given.parameters[: len(own.parameters)], given.parameters[len(own.parameters) :]
    are_words = all(each.is_integer or each.category is Category.POINTER for each in extra)
    return given._replace(parameters=fixed, is_variadic=True) if extra and are_words else given
