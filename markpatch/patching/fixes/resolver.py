"""Finds what each name of the fixes stands for, in the order that docs/linking.md gives."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.objects import GOT_SYMBOL
from markpatch.elf.patch_records import REAL_PREFIX, WRAP_PREFIX
from markpatch.elf.symbols import STT_FUNC, STT_GNU_IFUNC, STT_TLS, Symbol
from markpatch.errors import RefusedError
from markpatch.names import printable
from markpatch.patching.fixes.definitions import (
    CannotLinkError,
    Definition,
    FixedNumber,
    GotOrigin,
    Imported,
    InPiece,
    LinkPiece,
    OpenName,
)
from markpatch.patching.fixes.reading import Fixes
from markpatch.patching.fixes.sections import MOST_BYTES, FixObject
from markpatch.patching.fixes.space import ImportedSymbol, ImportFinder, LinkTarget
from markpatch.patching.fixes.target_names import TargetNames
from markpatch.patching.instructions import CodeMap
from markpatch.patching.places import near_names
from markpatch.regexes import regex

if TYPE_CHECKING:
    from markpatch.patching.fixes.archives import HelperArchives

_HANDLE_SYMBOL = "__dso_handle"
_ALIASES = {"__stack_chk_fail_local": "__stack_chk_fail"}  # libc_nonshared.a has the first, which calls the second
_STANDARD_LIBRARYS = regex(r"_Z(GV)?Z*N?K?(St|9__gnu_cxx)")  # Its inline variables only cache constants.
_LARGEST_COMMON_ALIGNMENT = 1 << 16


class OwnedSymbol(NamedTuple):
    """A symbol of one of the object files."""

    owner: FixObject
    symbol: Symbol


class NameResolver:
    """The names of one link. It takes in more object files, from the compiler's archives, as they are needed."""

    def __init__(self, fixes: Fixes, code_map: CodeMap, defines: Mapping[str, str | int], target: LinkTarget) -> None:
        """Raises RefusedError if a name has two definitions."""
        self.objects = [FixObject(elf) for elf in fixes.objects]
        self.own_data: list[LinkPiece] = []  # what no section holds: the common symbols
        self._elf, self._target, self._names = code_map.elf, target, TargetNames(code_map)
        self._wrapped, self._defines = fixes.wrapped, defines
        self._globals: dict[str, OwnedSymbol] = {}
        self._known: dict[str, Definition] = {}
        clashes = [why for owner in self.objects for symbol in owner.defined if (why := self._enter(owner, symbol))]
        if clashes:
            raise RefusedError(*clashes)

    def unused_defines(self) -> list[str]:
        """Return the names of --define that no fix has."""
        names = {symbol.name for owner in self.objects for symbol in owner.symbols if not symbol.is_local}
        return [name for name in self._defines if not names & {name, WRAP_PREFIX + name, REAL_PREFIX + name}]

    def definition_of(self, owner: FixObject, symbol: Symbol) -> Definition:
        """Return what a symbol of an object file stands for. Raises CannotLinkError."""
        if symbol.is_local:
            return self._in_object(owner, symbol) if symbol.position else FixedNumber(0)
        if symbol.name not in self._known:
            found = self._find(symbol.name, symbol.is_weak)
            if found is None:
                return FixedNumber(0)
            self._known[symbol.name] = found
        return self._known[symbol.name]

    def outside_fixes(self, name: str) -> Definition:
        """Return what a name stands for in the target or in a library. Raises CannotLinkError."""
        found = self._outside(name) or self._in_standard_library(name)
        if found is None:
            raise CannotLinkError(self._why_missing(name))
        return found

    def _enter(self, owner: FixObject, symbol: Symbol) -> str | None:
        """Record a definition if it is global and the best so far. Returns a message if it clashes with another."""
        if symbol.is_local:
            return None
        name, new = printable(symbol.name), OwnedSymbol(owner, symbol)
        earlier = self._globals.setdefault(symbol.name, new)
        if owner.may_be_repeated(symbol):
            are_common = symbol.section == earlier.symbol.section == headers.SHN_COMMON
            if are_common and symbol.size > earlier.symbol.size:
                self._globals[symbol.name] = new
            return None
        if earlier is not new and not earlier.owner.may_be_repeated(earlier.symbol):
            return f"{owner.path}: '{name}' is defined in {earlier.owner.path} too"
        self._globals[symbol.name] = new
        if symbol.name in self._defines:
            return f"{owner.path}: it defines '{name}' itself, so --define cannot; declare it extern"
        if not symbol.name.startswith(WRAP_PREFIX) and self._is_global_in_target(symbol.name):
            way = f"name it {WRAP_PREFIX}{name} to replace" if symbol.type == STT_FUNC else "declare it extern to use"
            return f"{owner.path}: {self._elf.path} defines '{name}' too; {way} that one, or else make it static"
        return None

    def _is_global_in_target(self, name: str) -> bool:
        try:
            return self._names.global_named(name) is not None
        except CannotLinkError:
            return True

    def _find(self, name: str, is_weak: bool) -> Definition | None:
        """Return what a global name stands for, or None if it is weak and nothing has it."""
        if own := self._globals.get(name):
            return self._preferred_to(own) or self._in_object(*own)
        if name == GOT_SYMBOL:
            return GotOrigin()
        if name == _HANDLE_SYMBOL and name not in self._defines:
            return self._handle()
        if name.startswith(REAL_PREFIX) and name.removeprefix(REAL_PREFIX) in self._wrapped:
            if name in self._defines:
                raise CannotLinkError(f"it is the wrapped function; give --define {name.removeprefix(REAL_PREFIX)}")
            return OpenName(name)
        if name in self._wrapped and name not in self._defines and self._names.import_named(name):
            return self._find(WRAP_PREFIX + name, is_weak)  # as with the linker's --wrap
        if name not in self._defines:
            name = _ALIASES.get(name) or name.removeprefix(REAL_PREFIX)
        found = self._outside(name)
        if found or is_weak:
            return found
        # The archives come last, as only they take running a compiler. But they spare loading libgcc_s for arithmetic.
        found = self._in_standard_library(name)
        is_gccs = isinstance(found, Imported) and "gcc" in (found.symbol.library or "") and "Unwind" not in name
        if found is None or is_gccs:
            found = self._in_archives(name) or found
        if found is None:
            raise CannotLinkError(self._why_missing(name))
        return found

    def _preferred_to(self, own: OwnedSymbol) -> Definition | None:
        """Return the target's definition of what a fix defines only weakly, if the fix is to share it.

        A fix keeps its own copy of an inline function, which it may have changed. It must share an inline variable.
        """
        owner, symbol = own
        if not owner.may_be_repeated(symbol) or symbol.name.startswith(WRAP_PREFIX):
            return None
        if symbol.name in self._defines:
            return self._names.at_place(self._defines[symbol.name])
        is_inline = owner.is_in_group(symbol)
        if is_inline and (symbol.type == STT_FUNC or symbol.name.startswith("DW.ref.")):
            return None
        imported = self._names.import_named(symbol.name)
        if imported and not imported.is_weak:
            return Imported(ImportedSymbol(imported.name, symbol.type, imported.position))
        found = self._names.global_named(symbol.name) or (self._names.static_named(symbol.name) if is_inline else None)
        if found is None and is_inline and self._may_hide(owner, symbol):
            raise CannotLinkError(
                f"all the files of a program share it, and the stripped {self._elf.path} may have it too; give "
                f"--define {symbol.name}=ADDRESS, or if it is the fix's own, put it in an unnamed namespace"
            )
        return found

    def _may_hide(self, owner: FixObject, symbol: Symbol) -> bool:
        """Return whether the target may have, under no name, an inline variable of which two copies would differ."""
        section = owner.elf.sections[symbol.section]
        is_state = section.flags & headers.SHF_WRITE and not section.name.startswith(".data.rel.ro")
        if self._elf.has_symbol_table or not is_state or _STANDARD_LIBRARYS.match(symbol.name):
            return False
        return bool(self._elf.dynamic_symbols.starting_with(b"_Z")) or not self._elf.needed

    def _in_object(self, owner: FixObject, symbol: Symbol) -> Definition:
        """Return the place of a symbol that an object file defines."""
        sections = owner.elf.sections
        if symbol.type == STT_TLS or (
            symbol.section < len(sections) and sections[symbol.section].flags & headers.SHF_TLS
        ):
            raise CannotLinkError(
                "a fix cannot have thread-local variables of its own, as each thread's block is laid out already; "
                "use pthread_getspecific"
            )
        if symbol.type == STT_GNU_IFUNC:
            raise CannotLinkError("a fix cannot define an indirect function (IFUNC); make the choice in a plain one")
        if symbol.section == headers.SHN_ABS:
            return FixedNumber(symbol.value)
        if symbol.section == headers.SHN_COMMON:
            align = max(symbol.value, 1)
            if align & align - 1 or align > _LARGEST_COMMON_ALIGNMENT or symbol.size > MOST_BYTES:
                raise CannotLinkError(f"{symbol.size} bytes that are aligned to {align} are too many")
            return self._new_data(symbol.name, symbol.size, align)
        place = owner.place_of(symbol)
        if place is None:
            raise CannotLinkError("it is in a section that is not loaded")
        return place

    def _new_data(self, name: str, size: int, align: int) -> InPiece:
        self.own_data.append(LinkPiece(name, b"", size, align, is_writable=True))
        return InPiece(self.own_data[-1])

    def _handle(self) -> Definition:
        """Return the address by which destructors are tied to the file, and so are run when it is unloaded."""
        found = self._names.global_named(_HANDLE_SYMBOL) or self._names.static_named(_HANDLE_SYMBOL)
        if found:
            return found
        if self._elf.is_main_program:  # It is never unloaded, so any address serves.
            return self._new_data(_HANDLE_SYMBOL, self._elf.pointer_size, self._elf.pointer_size)
        if handle := self._names.handle_of_library():
            return handle
        raise CannotLinkError(f"destructors need it, and {self._elf.path} does not show where it is; give --define")

    def _outside(self, name: str) -> Definition | None:
        """Return what a name stands for by --define, in the target, or in a library that the target loads."""
        if name in self._defines:
            return self._names.at_place(self._defines[name])
        if found := self._names.global_named(name):
            return found
        imported = self._names.import_named(name)
        if imported and not imported.is_weak:
            return Imported(ImportedSymbol(name, imported.type, imported.position))
        if found := self._names.static_named(name):
            return found
        if self._names.has_only_copies(name):  # A library's namesake would be something else.
            return None
        plain, _, version = name.partition("@")
        provided = self._finder.find(plain, version.lstrip("@") or None)
        if provided and imported:
            provided = ImportedSymbol(name, provided.type, imported.position)
        return Imported(provided) if provided else None

    def _in_standard_library(self, name: str) -> Definition | None:
        if self._names.has_only_copies(name):
            return None
        plain, _, version = name.partition("@")
        provided = self._finder.find_in_standard_libraries(plain, version.lstrip("@") or None)
        return Imported(provided) if provided else None

    def _in_archives(self, name: str) -> Definition | None:
        """Take in the member of the compiler's archives that defines a name, if there is one."""
        elf = self._archives.member_defining(name)
        if elf is None:
            return None
        owner = FixObject(elf)
        self.objects.append(owner)
        for symbol in owner.defined:
            if not symbol.is_local:
                self._globals.setdefault(symbol.name, OwnedSymbol(owner, symbol))
        return self._in_object(*self._globals[name])

    def _why_missing(self, name: str) -> str:
        path = self._elf.path
        if self._names.has_only_copies(name):
            return (
                f"{path} has only {', '.join(self._names.copies_of(name))}, which the compiler made of it, with "
                f"arguments that may differ; bind one with --define {name}=PLACE"
            )
        why = f"{path} does not define it, and {self._finder.why_missing()}"
        if statics := self._names.copies_of(name):
            if statics[1:] and b"clang" in self._elf.contents_named(".comment"):
                return f"{why}; clang has split a static of that name into {', '.join(statics)}"
            return f"{why}; for a function's static variable, give --define {name}={statics[0]}"
        if not self._elf.has_symbol_table:
            return f"{why}; the file is stripped, so if it is one of its own, give --define {name}=ADDRESS"
        return why + near_names([self._elf], name)

    @functools.cached_property
    def _finder(self) -> ImportFinder:
        return self._target.import_finder(self._elf)

    @functools.cached_property
    def _archives(self) -> "HelperArchives":
        from markpatch.patching.fixes.archives import HelperArchives

        return HelperArchives(self._elf)
