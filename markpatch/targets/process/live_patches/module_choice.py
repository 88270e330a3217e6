"""Decides which of a process's modules a place or a wrapped function is in.

The C library comes last: its many names are seldom the ones that a user means, if the program has them too.
"""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence

from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.globs import matcher
from markpatch.patching.places import Spot, definitions, find_place, parse_named
from markpatch.regexes import regex
from markpatch.targets.process.modules import Module

_C_LIBRARY = regex(r"(lib(c|m|dl|rt|pthread|util|resolv)|ld(-linux|-musl)?[\w-]*)(-[.\d]+)?\.so[.\d]*")
_DELETED = " (deleted)"


def name_of(module: Module) -> str:
    """Return a module's file name, without its directory."""
    return os.path.basename(module.path.removesuffix(_DELETED))


def is_c_library(module: Module) -> bool:
    """Return whether a module is a part of the C library, or its dynamic linker."""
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
        except RefusedError:
            return False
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
