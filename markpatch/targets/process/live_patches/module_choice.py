"""Decides which of a process's modules a place or a wrapped function is in.

The C library comes last: its many names are seldom the ones that a user means, if the program has them too.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence

from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.globs import matcher
from markpatch.patching.places import SeveralPlacesError, Spot, definitions, find_place, parse_named
from markpatch.regexes import regex
from markpatch.targets.process.modules import Module

_C_LIBRARY = regex(
    r"(lib(c|m|dl|rt|pthread|util|resolv|gcc_s|stdc\+\+|c\+\+)|ld(-linux|-musl)?[\w-]*)(-[.\d]+)?\.so[.\d]*"
)
_DELETED = " (deleted)"


def name_of(module: Module) -> str:
    """Return a module's file name, without its directory."""
    return os.path.basename(module.path.removesuffix(_DELETED))


def is_c_library(module: Module) -> bool:
    """Return whether a module is a part of the C or C++ library, or the dynamic linker."""
    return not module.is_executable and _C_LIBRARY.fullmatch(name_of(module)) is not None


def matching_modules(where: str, modules: Sequence[Module], pattern: str | None) -> list[Module]:
    """Return the modules whose path, file name or SONAME matches a pattern. Raises RefusedError if none does."""
    if pattern is None:
        return list(modules)
    matches = matcher(pattern)

    def names(module: Module) -> list[str]:
        return [module.path.removesuffix(_DELETED), name_of(module), (module.file and module.file.soname) or ""]

    if found := [module for module in modules if any(map(matches, filter(None, names(module))))]:
        return found
    raise RefusedError(f"{where}: none of its modules matches '{pattern}'; it has {_listed(modules)}")


def _listed(modules: Iterable[Module]) -> str:
    """Name some modules as --module takes them."""
    modules = list(modules)
    names = list(map(name_of, modules))
    return ", ".join(name if names.count(name) == 1 else it.path for name, it in zip(names, modules, strict=True))


class ModuleChooser:
    """Chooses among the modules that the user has allowed."""

    def __init__(self, where: str, files: Mapping[Module, ElfFile]) -> None:
        self._where, self._files = where, files
        self._executable = next((module for module in files if module.is_executable), None)
        self.has_found_any = False  # whether any module has had a name that was asked for
        self.hints: list[str] = []  # of other choices, in case the patch is refused

    def for_wrappers(self, wrapped: Sequence[str]) -> ElfFile:
        """Return the file into which the wrappers of some functions are linked. Raises RefusedError.

        That is the module which defines them, so that they take every call. But the functions of the C library are
        wrapped in the executable if that imports them, since a wrapper is likely to use the C library itself.
        """
        defined = {module: {it for it in wrapped if definitions(elf, it)} for module, elf in self._files.items()}
        known = {module: defined[module].union(filter(elf.imports, wrapped)) for module, elf in self._files.items()}
        most = max(map(len, known.values()))
        if not most:
            return next(iter(self._files.values()))  # The linker will say what is missing.
        holders = [module for module in self._files if len(known[module]) == most]
        definers = [module for module in holders if defined[module]]
        standard = set[str]().union(*(names for module, names in defined.items() if is_c_library(module)))
        executable = self._executable if self._executable in holders else None
        if executable:
            definers = [module for module in definers if module is executable or defined[module] - standard]
        chosen = self._only_one(definers or ([executable] if executable else holders), f"{', '.join(wrapped)} is in")
        if executable and chosen is not executable:
            self.hints.append(
                f"{self._where}: the fix was linked into {name_of(chosen)}; to wrap only the executable's calls, and "
                f"to use its variables, give --module {name_of(executable)}"
            )
        return self._files[chosen]

    def find(self, place: str | int, may_be_data: bool) -> Spot:
        """Return the one address that a PLACE stands for. Raises RefusedError."""
        name, number = None, None
        with contextlib.suppress(ValueError):
            name, number = (None, place) if isinstance(place, int) else parse_named(place)
        if name is None and number is not None:
            return self._at_address(number, may_be_data)
        definers = [module for module, elf in self._files.items() if name and definitions(elf, name)]
        others = [self._executable] if definers else list(self._files)
        found = definers + [it for it in others if it and it not in definers and self._has(it, place, may_be_data)]
        if not found:  # This raises, with the cause.
            return find_place(self._where, list(self._files.values()), place, may_be_data)
        elf = self._files[self._only_one(found, f"{place} is in")]
        return find_place(elf.path, [elf], place, may_be_data)

    def _has(self, module: Module, place: str | int, may_be_data: bool) -> bool:
        try:
            find_place(self._where, [self._files[module]], place, may_be_data)
        except RefusedError as error:
            return isinstance(error, SeveralPlacesError)
        return True

    def _at_address(self, address: int, may_be_data: bool) -> Spot:
        """Return the spot for a run-time address, or else for an address of the executable or the only module."""
        for module, elf in self._files.items():
            if address in module.span:
                self.has_found_any = True
                return find_place(elf.path, [elf], address - module.bias, may_be_data)
        module = self._executable or self._only_one(list(self._files), f"{address:#x} could be in")
        self.has_found_any = True
        return find_place(module.path, [self._files[module]], address, may_be_data)

    def _only_one(self, modules: Sequence[Module], subject: str) -> Module:
        """Return the module that is meant of those that have something. Raises RefusedError if that is not clear."""
        self.has_found_any = True
        preferred = [module for module in modules if not is_c_library(module)] or modules
        if len(preferred) > 1:
            raise RefusedError(
                f"{self._where}: {subject} {len(preferred)} modules, {_listed(preferred)}; choose one with --module"
            )
        return preferred[0]
