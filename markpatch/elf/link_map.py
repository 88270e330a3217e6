"""Finds the libraries that a program loads at start, by reading files alone.

Asking the dynamic linker, as ldd does, would run code that the program names: the linker itself, and audit libraries.
"""

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.library_search import GlibcSearch, LibrarySearch, MuslSearch, Requester, own_linker, search_of
from markpatch.elf.opening import open_linked
from markpatch.elf.relocations import DT_AUXILIARY, DT_FILTER
from markpatch.elf.versions import defined_versions, needed_versions
from markpatch.errors import MarkpatchError, RefusedError

_MOST_LIBRARIES = 10_000


class MissingLibrary(NamedTuple):
    """A library that is needed, and is nowhere to be found."""

    name: str
    needed_by: ElfFile


class LinkMap:
    """A program or a library, and the libraries that the dynamic linker would load with it, in that order."""

    def __init__(
        self,
        program: ElfFile,
        environment: Mapping[str, str],
        path: str | None = None,
        linker: str | None = None,
        preloads: bool = True,
    ) -> None:
        """`path` is where the program will be when it runs, if that is not where it is now.

        `linker` stands in for a dynamic linker that is not installed. Libraries are then looked for beside it too.
        """
        self._last_resorts = [os.path.dirname(linker)] if linker else []
        self.program = program
        self.libraries: list[ElfFile] = []
        self.missing: list[MissingLibrary] = []
        self.linker_path = linker or program.interpreter or (own_linker() if program.needed else None)
        self.search: LibrarySearch | None = search_of(self.linker_path) if self.linker_path else None
        self._root = Requester(program, os.path.dirname(os.path.realpath(path or program.path)))
        self._by_name: dict[str, ElfFile] = {}
        self._by_real_path = {os.path.realpath(program.path): program}
        self._waiting: deque[tuple[Requester, ...]] = deque([(self._root,)])
        if self.search and program.interpreter and preloads:
            for name in self.search.preloads(environment):
                self._load(name, (self._root,), environment, from_anywhere=False)
        self._load_waiting(environment, from_anywhere=False)

    def add(self, names: Sequence[str]) -> list[ElfFile | None]:
        """Load libraries as if the program needed them, and return each, or None if it is missing.

        They and what they need must be found whatever the working directory and the environment are.
        """
        added = [self._load(name, (self._root,), {}, from_anywhere=True) for name in names]
        self._load_waiting({}, from_anywhere=True)
        return added

    def name_of(self, library: ElfFile) -> str:
        """Return the name by which one of the libraries was asked for."""
        return library.soname or next((name for name, file in self._by_name.items() if file is library), library.path)

    def defines(self, name: str) -> bool:
        """Return whether any of the files exports a symbol."""
        # musl's linker binds a name such as fstat64, for code that was built with glibc, to the plain function.
        names = {name, re.sub("64(_r)?$", r"\1", name)} if isinstance(self.search, MuslSearch) else {name}
        tables = [file.dynamic_symbols for file in (self.program, *self.libraries)]
        symbols = (symbol for table in tables for known in names for symbol in table.named(known))
        return any(symbol.is_defined and not symbol.is_local for symbol in symbols)

    def undefined_symbols(self, library: ElfFile) -> list[str]:
        """Return the symbols that a library cannot do without, and that none of the files exports."""
        imports = (symbol for symbol in library.dynamic_symbols.in_section(0) if symbol.name and not symbol.is_weak)
        return [symbol.name for symbol in imports if not self.defines(symbol.name)]

    def missing_versions(self, library: ElfFile) -> Iterator[str]:
        """Yield the symbol versions that a library needs, and that are not there. musl ignores versions."""
        if not isinstance(self.search, GlibcSearch):
            return
        for name, version in needed_versions(library):
            defined = defined_versions(self._by_name[name]) if name in self._by_name else None
            if defined and version not in defined:
                yield f"{version} of {name}"

    def _load_waiting(self, environment: Mapping[str, str], from_anywhere: bool) -> None:
        """Load, breadth first, what the libraries that have been found so far need."""
        while self._waiting:
            chain = self._waiting.popleft()
            file = chain[0].file
            for name in file.needed + file.dynamic_strings(DT_FILTER):
                if self._load(name, chain, environment, from_anywhere) is None:
                    self.missing.append(MissingLibrary(name, file))
            for name in file.dynamic_strings(DT_AUXILIARY):
                self._load(name, chain, environment, from_anywhere)

    def _load(
        self, name: str, chain: tuple[Requester, ...], environment: Mapping[str, str], from_anywhere: bool
    ) -> ElfFile | None:
        """Return the library that a name leads to, or None. `chain` starts with the file that needs it."""
        if name in self._by_name or self.search is None:
            return self._by_name.get(name)
        linker = self.search.linker
        is_linker = name == linker.soname and linker.architecture is self.program.architecture
        paths = [linker.path] if is_linker else self.search.candidates(name, chain, environment)
        for path in itertools.chain(paths, (os.path.join(folder, name) for folder in self._last_resorts)):
            if from_anywhere and not os.path.isabs(path):
                continue
            if library := self._open(path, chain):
                if "$" not in name:  # $ORIGIN means another directory to each file.
                    self._by_name[name] = library
                return library
        return None

    def _open(self, path: str, chain: tuple[Requester, ...]) -> ElfFile | None:
        """Return the library at a path. Like the linker, this passes over one for another machine."""
        if not os.path.isfile(path):
            return None
        if known := self._by_real_path.get(os.path.realpath(path)):
            return known
        if len(self.libraries) == _MOST_LIBRARIES:
            raise RefusedError(f"{self.program.path}: it needs more than {_MOST_LIBRARIES} libraries")
        with contextlib.suppress(MarkpatchError):
            library, _ = open_linked(path)
            if library.architecture is self.program.architecture:
                if library.soname and isinstance(self.search, GlibcSearch):
                    self._by_name.setdefault(library.soname, library)
                self._by_real_path[os.path.realpath(path)] = library
                self.libraries.append(library)
                self._waiting.append((Requester(library, os.path.dirname(os.path.abspath(path))), *chain))
                return library
        return None
