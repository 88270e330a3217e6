"""`list -f` gives the functions that -f would choose, with their signatures and whether they can be traced."""

import os
from collections.abc import Iterator, Sequence

from markpatch.api import PathLike
from markpatch.api.common.sources import Sources
from markpatch.classes import dataclass
from markpatch.dwarf.line_names import source_line
from markpatch.elf.file import DEBUG_FILE, ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.elf.opening import open_all
from markpatch.errors import BadFileError, MarkpatchError, RefusedError
from markpatch.probes.keys import ProbeKey, ValueRequest
from markpatch.probes.probe import ENTRY, ProbeKind, UnpatchableError
from markpatch.progress import tracked, working
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.modules import Process, left_out
from markpatch.tracing.control.function_matcher import FunctionChooser
from markpatch.tracing.control.function_refusals import function_refusals
from markpatch.tracing.control.line_matcher import LineChooser
from markpatch.tracing.function_selector import parse_function

_NOT_LINKED = "it is in an object file, and a trace needs a linked program"


@dataclass(frozen=True, slots=True)
class ListedFunction:
    """A function, or one of a compiler's copies of it. What debug information does not say is None.

    A copy of a source line has its own name, address and line, and the symbol and signature of the function around it.
    """

    name: str  # as a trace shows it
    symbol: str
    module: str  # the path of its file
    address: int  # as it was linked
    signature: str | None
    file: str | None
    line: int | None
    refusal: str | None  # why a trace would skip it; None if it can be traced


@dataclass(frozen=True, slots=True)
class FunctionListing:
    """The functions that match, by module and then by name."""

    functions: tuple[ListedFunction, ...]
    notices: tuple[str, ...]


@working("listing")
def list_functions(
    *functions: str, paths: Sequence[PathLike] | PathLike = (), pid: int | None = None, libs: bool = False
) -> FunctionListing:
    """Return the functions of some files or of a process that match, where each of `functions` is as for `-f`.

    With `libs`, a path may be a command's name, and its libraries are searched as a trace would search them.
    Raises NoSuchMarkerError for a pattern that matches nothing.
    """
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not functions:
        raise MarkpatchError("no function was given; '*' lists them all")
    if bool(names) == (pid is not None):
        raise MarkpatchError("give either files or a process")
    lister = _Lister(functions)
    for name in dict.fromkeys(names):
        lister.add_file(name, libs)
    if pid is not None:
        lister.add_process(pid)
    return lister.finish(", ".join(names) or f"process {pid}")


class _Lister:
    """Collects the functions that match in any number of files."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._cache = ModuleCache()
        selectors = list(map(parse_function, patterns))
        self._selectors = [selector for selector in selectors if not source_line(selector.pattern)]
        self._lines = LineChooser([each for each in selectors if each not in self._selectors], ValueRequest())
        self._choosers: list[FunctionChooser] = []
        self._functions: list[ListedFunction] = []
        self._notices: list[str] = []

    def add_file(self, name: str, libs: bool) -> None:
        """Search a file, each member of an archive, or a program and its libraries."""
        if libs:
            from markpatch.targets.process.launch.libraries import program_and_libraries

            program, *libraries = program_and_libraries(name)
            chosen = self._choose(program, libraries)
        elif files := list(open_all(name)):
            chosen = self._choose(None, files)
        else:
            raise BadFileError(f"{name}: it is an archive with no object file in it")
        for file, keys in chosen.items():
            if file.is_debug_file:
                raise BadFileError(f"{file.path}: {DEBUG_FILE}")
            if isinstance(file, ObjectFile):
                self._add(file, keys, dict.fromkeys(keys, _NOT_LINKED))
            else:
                self._add(file, keys, function_refusals(self._cache, file, keys))

    def add_process(self, pid: int) -> None:
        """Search a process. What other tracers have patched in it may be in the way."""
        from markpatch.targets.process.target import ProcessTarget

        with Process(pid, files=self._cache.files) as process:
            target = ProcessTarget(process, self._cache, dry_run=True)
            modules = [module for module in target.modules if module.architecture is process.architecture]
            self._notices += left_out(process, modules)
            self._notices += (
                f"{module.path}: its file cannot be opened any more, so its functions are not seen"
                for module in modules
                if module.file is None
            )
            by_file = {file: module for module, file in self._cache.files_as_patched(modules).items()}
            executable = next((file for file, module in by_file.items() if module.is_executable), None)
            libraries = [file for file in by_file if file is not executable]
            for file, keys in self._choose(executable, libraries).items():
                probes = target.probes_of(by_file[file])
                self._add(file, keys, function_refusals(self._cache, file, keys, probes.running_code, probes.listeners))

    def finish(self, where: str) -> FunctionListing:
        """Return the result. Raises NoSuchMarkerError."""
        for selector in self._selectors:
            if all(selector in chooser.unmatched() for chooser in self._choosers):
                raise self._choosers[0].complaint(where, selector)
        for error in self._lines.errors(where).values():
            raise error
        return FunctionListing(tuple(self._functions), tuple(self._notices))

    def _choose(self, executable: ElfFile | None, libraries: Sequence[ElfFile]) -> dict[ElfFile, list[ProbeKey]]:
        """Return the probes of a trace of one program. The names in it do not depend on any other program's."""
        self._choosers.append(chooser := FunctionChooser(self._selectors, ValueRequest(), self._cache))
        keys = chooser.keys(executable, libraries)
        for file, lines in self._lines.keys(executable, libraries).items():
            keys[file] = [*keys.get(file, ()), *lines]
        return keys

    def _add(self, file: ElfFile, keys: Sequence[ProbeKey], refusals: dict[ProbeKey, str]) -> None:
        reasons = {key.place: refusals[key] for key in keys if key in refusals}
        entries = [key for key in keys if key.kind == ProbeKind.FUNCTION_ENTRY]
        sources = Sources(file, "signatures and lines")
        found = [
            function
            for key in tracked(entries, "reading signatures")
            for function in self._copies(file, key, sources, reasons.get(key.place))
        ]
        for key in keys:
            if key.kind == ProbeKind.SOURCE_LINE:
                found += self._line_copies(file, key, sources, reasons.get(key.place))
        self._functions += sorted(found, key=lambda function: (function.name, function.address))
        self._notices += sources.notices
        if not file.dwarf_file.has_debug_information:
            self._notices.append(f"{file.path}: it has no debug information, so signatures and lines are unknown")
            self._notices += (f"{file.path}: its debug file is not used: {why}" for why in file.rejected_debug_files)

    def _copies(self, file: ElfFile, key: ProbeKey, sources: Sources, refusal: str | None) -> Iterator[ListedFunction]:
        """Yield each piece of code that a function's entry probe covers."""
        assert isinstance(key.place, str)
        by_start = {symbol.start: symbol for symbol in reversed(self._cache.function_names(file).named(key.place))}
        for start, symbol in by_start.items():
            signature, source = sources.declaration_at(start, symbol.name)
            yield ListedFunction(
                key.name.removesuffix(ENTRY),
                symbol.name or "",
                file.path,
                file.public_address(start),
                signature,
                source.file if source else None,
                source.line if source else None,
                refusal,
            )

    def _line_copies(
        self, file: ElfFile, key: ProbeKey, sources: Sources, refusal: str | None
    ) -> Iterator[ListedFunction]:
        """Yield each place at which a source line is traced. Raises RefusedError if none is known."""
        try:
            if isinstance(file, ObjectFile):
                raise UnpatchableError(_NOT_LINKED)
            points = self._cache.describe(file, key).points
        except UnpatchableError as why:
            raise RefusedError(key.refusal(file.path, str(why))[1]) from None
        typed = source_line(key.name)
        assert typed is not None
        for address in dict.fromkeys(point.address for point in points):
            function = file.symbols.function_at(address)
            symbol = function.name if function else None
            signature = sources.declaration_at(function.start, symbol)[0] if function else None
            found = sources.line_at(address)  # A statement can share its address with one on another line.
            path, line = found if found and found.line == typed[1] else typed
            yield ListedFunction(key.name, symbol or "", file.path, address, signature, path, line, refusal)
