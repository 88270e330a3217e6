"""Looks up the new imports of a fix in the libraries that a stored file would load."""

import contextlib
import functools
import os

from markpatch.arch import architecture_of_host
from markpatch.elf.file import ElfFile
from markpatch.elf.library_search import search_of
from markpatch.elf.link_map import LinkMap
from markpatch.elf.versions import exported_symbol
from markpatch.patching.fixes.space import ImportedSymbol, ImportFinder

# What a compiler links with by default or by a well-known flag. Before glibc 2.34, the last four held much of libc.
_STANDARD_LIBRARIES = (
    *("libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6", "libatomic.so.1"),
    *("libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1"),
)


class LibraryImports(ImportFinder):
    """The symbols of the libraries that are installed here for a file."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf = elf

    def find(self, name: str, version: str | None) -> ImportedSymbol | None:
        return self._first_with(self._loaded, name, version)

    def find_in_standard_libraries(self, name: str, version: str | None) -> ImportedSymbol | None:
        if not self._loaded and self._is_static:
            return None
        for library in _STANDARD_LIBRARIES:
            missing = len(self._link_map.missing)
            (file,) = self._link_map.add([library])
            is_loadable = file is not None and len(self._link_map.missing) == missing
            if file and is_loadable and (found := self._first_with([file], name, version)):
                return found._replace(library=library, is_new_library=True)
        return None

    def why_missing(self) -> str:
        if self._is_static:
            return "it is statically linked, so it can import nothing"
        if self._link_map.search is None:
            return "its dynamic linker is not installed here, so its libraries cannot be searched"
        missing = [library.name for library in self._link_map.missing]
        hint = f", though {', '.join(missing)} cannot be found; set LD_LIBRARY_PATH" if missing else ""
        return f"nor does any library that it loads{hint}"

    @property
    def _is_static(self) -> bool:
        return not self._elf.dynamic or (self._elf.is_program and self._elf.interpreter is None)

    @functools.cached_property
    def _link_map(self) -> LinkMap:
        # What is preloaded here need not be where the file runs.
        environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        return LinkMap(self._elf, environment, linker=_other_linker(self._elf), preloads=False)

    @functools.cached_property
    def _loaded(self) -> list[ElfFile]:
        """The libraries that the file loads as it is, in the order in which they are searched."""
        return [] if self._is_static else list(self._link_map.libraries)

    def _first_with(self, libraries: list[ElfFile], name: str, version: str | None) -> ImportedSymbol | None:
        for library in libraries:
            if found := exported_symbol(library, name, version):
                return ImportedSymbol(name, found.symbol.type, None, self._link_map.name_of(library), found.version)
        return None


def _other_linker(elf: ElfFile) -> str | None:
    """Return the dynamic linker to go by, for a file that names none that is installed and may not suit Python's.

    It is musl's, or that of a cross toolchain.
    """
    is_for_musl = any(name == "libc.so" or name.startswith("libc.musl") for name in elf.needed)
    if elf.interpreter and os.path.isfile(elf.interpreter):
        return None
    is_for_musl |= "musl" in (elf.interpreter or "")
    if elf.architecture is architecture_of_host() and elf.needed and not is_for_musl:
        return None if elf.interpreter is None else _installed_linker(elf, "ld-linux")
    return _installed_linker(elf, "ld-musl" if is_for_musl else "ld-linux")


def _installed_linker(elf: ElfFile, prefix: str) -> str | None:
    """Return the path of a dynamic linker for a file's architecture whose name has a prefix, if there is one."""
    triple = elf.architecture.toolchain.triple
    for folder in (f"/usr/{triple}/lib", f"/lib/{triple}", "/lib", "/lib64"):
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(folder)):
                search = search_of(os.path.join(folder, name)) if name.startswith(prefix) else None
                if search and search.linker.architecture is elf.architecture:
                    return search.linker.path
    return None
