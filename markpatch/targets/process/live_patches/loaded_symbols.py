"""Looks up symbols among the modules that a process has loaded, as its dynamic linker would for one of them."""

import functools
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf import headers
from markpatch.elf.file import ElfFile
from markpatch.elf.relocations import DT_DEBUG, DT_FLAGS_1, read_dynamic, word_code
from markpatch.elf.symbols import STT_FUNC, Symbol
from markpatch.elf.versions import exported_symbol, version_of
from markpatch.errors import RefusedError
from markpatch.patching.fixes.space import ImportedSymbol, ImportFinder
from markpatch.targets.process.live_patches.module_choice import name_of
from markpatch.targets.process.modules import Module
from markpatch.targets.process.ptrace.tracee import OutOfDateError

_DF_1_NODELETE = 8
_MOST_LINKS = 100_000
_PATIENCE = 2.0  # seconds


class LoadedSymbol(NamedTuple):
    """The definition that a name is bound to."""

    module: Module
    symbol: Symbol

    @property
    def address(self) -> int:
        """Its run-time address, unless it is thread-local. For an indirect function, that of the resolver."""
        return self.symbol.value + (0 if self.symbol.section == headers.SHN_ABS else self.module.bias)


class _ModuleLink(NamedTuple):
    """An entry of the dynamic linker's list of modules: a struct link_map."""

    address: int
    name: str  # by which it was opened, which may be a symbolic link's


class LoadedSymbols(ImportFinder):
    """The symbols that a fix in one module may use: those of the modules that stay loaded for as long as that does."""

    def __init__(self, module: Module, modules: Sequence[Module], file_of: Callable[[Module], ElfFile]) -> None:
        self._module, self._modules, self.file_of = module, modules, file_of
        self._process = module.process
        self._missed: tuple[str, str | None] = "", None  # the latest name and version that were not found

    def find(self, name: str, version: str | None) -> ImportedSymbol | None:
        for module in self._scope:
            if found := exported_symbol(self.file_of(module), name, version):
                return ImportedSymbol(name, found.symbol.type, None, module.path, found.version)
        self._missed = name, version
        return None

    def why_missing(self) -> str:
        if not self._links:
            return "it is statically linked, so it can import nothing"
        for module in self._modules:
            if module not in self._scope and exported_symbol(self.file_of(module), *self._missed):
                return f"{name_of(module)}, which does, was opened with dlopen and could be closed under the fix"
        return f"nor does any library that process {self._process.pid} has loaded, and a live patch loads no other"

    def definition_of(self, wanted: ImportedSymbol) -> LoadedSymbol | None:
        """Return the definition of an import, or of an export that another module may interpose."""
        file, version = self.file_of(self._module), wanted.version
        if wanted.position is not None:
            own = file.dynamic_symbol(wanted.position)
            if own.is_defined and own.is_protected:
                return LoadedSymbol(self._module, own)
            version = version_of(file, own)
        # What the module imports itself may come from a library that was opened with RTLD_GLOBAL. The dynamic linker
        # keeps that loaded only once it has bound the name, so such a name is found by the module's own GOT, or not.
        for module in self._scope:
            found = exported_symbol(self.file_of(module), wanted.name, version)
            if found is None and version:  # A definition that has no version serves for any.
                found = exported_symbol(self.file_of(module), wanted.name)
                found = found if found and found.version is None else None
            if found:
                return LoadedSymbol(module, found.symbol)
        self._missed = wanted.name, version
        return None

    def canonical_address(self, name: str) -> int | None:
        """Return the program's PLT entry for a function, if every module is to take that as the function's address."""
        for module in self._modules[:1]:
            for symbol in self.file_of(module).dynamic_symbols.named(name):
                if module.is_executable and not symbol.is_defined and symbol.type == STT_FUNC and symbol.value:
                    return module.bias + symbol.value
        return None

    def link_of(self, module: Module) -> int | None:
        """Return the address of the dynamic linker's struct link_map for a module."""
        return self._links[module].address if module in self._links else None

    @functools.cached_property
    def _scope(self) -> list[Module]:
        """The modules to search, in order: those loaded at start, the module's own, and others that cannot go."""
        in_order = list(self._links)
        if not in_order:
            return [self._module]
        last = max(map(in_order.index, self._with_needed(in_order[0])))  # Preloaded libraries come before that.
        may_close = any(self.file_of(module).imports("dlclose") for module in in_order)
        staying = (
            it for it in in_order if not may_close or self.file_of(it).dynamic.get(DT_FLAGS_1, 0) & _DF_1_NODELETE
        )
        return list(dict.fromkeys([*in_order[: last + 1], *self._with_needed(self._module), *staying]))

    def _with_needed(self, first: Module) -> list[Module]:
        """Return a module and all that it needs, breadth first."""
        by_name: dict[str | None, Module] = {}
        for module, link in reversed(self._links.items()):
            by_name |= dict.fromkeys([link.name, os.path.basename(link.name), self.file_of(module).soname], module)
        found = [first]
        for module in found:
            needed = (by_name.get(name) for name in self.file_of(module).needed)
            found += [library for library in dict.fromkeys(needed) if library and library not in found]
        return found

    @functools.cached_property
    def _links(self) -> dict[Module, _ModuleLink]:
        """The modules in the order in which they were loaded. It is empty for a static program."""
        by_dynamic = {
            module.bias + segment.address: module
            for module in self._modules
            if (segment := module.segment_of_type(headers.PT_DYNAMIC))
        }
        links = {by_dynamic[dynamic]: link for dynamic, link in self._read_links() if dynamic in by_dynamic}
        return links if len(links) > 1 else {}

    def _read_links(self) -> Iterator[tuple[int, _ModuleLink]]:
        """Yield each entry of the list that debuggers read, with the address of its module's dynamic section."""
        if not any(self.file_of(module).needed for module in self._modules):
            return
        address = self._first_link()
        for _ in range(_MOST_LINKS):
            if not address:
                return
            _, name, dynamic, following = self._read_words(address)
            yield dynamic, _ModuleLink(address, os.fsdecode(self._process.read(name, 4096).partition(b"\0")[0]))
            address = following

    def _first_link(self) -> int:
        """Return the address of the list's first entry, at a moment when the dynamic linker is not changing it."""
        tags = (entry for module in self._modules for entry in read_dynamic(module))
        debug = next((value for tag, value in tags if tag == DT_DEBUG and value), None)
        deadline = time.monotonic() + _PATIENCE
        while debug and time.monotonic() < deadline:
            _, first, _, state = self._read_words(debug)
            if not state & 0xFFFFFFFF:
                return first
            time.sleep(0.001)
        raise RefusedError(f"process {self._process.pid}: its dynamic linker is still loading libraries; try again")

    def _read_words(self, address: int) -> tuple[int, ...]:
        """Return the first four words of a struct r_debug or a struct link_map."""
        layout = struct.Struct(f"<4{word_code(self._module.pointer_size)}")
        if len(data := self._process.read(address, layout.size)) < layout.size:
            raise OutOfDateError
        return layout.unpack(data)
