"""Checks that a file will still start once `enable --load` has made it load some libraries.

A probe library need not link the runtime, and nothing preloads the runtime into a patched file. So the file is made to
load a copy. That is put beside the probe library, because markpatch's build cache is private and may be deleted.
"""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.elf.library_search import MuslSearch
from markpatch.elf.link_map import LinkMap
from markpatch.elf.opening import open_linked
from markpatch.errors import RefusedError, WriteError
from markpatch.native.runtime import SHARED
from markpatch.targets.process.launch.command import ASAN_LIBRARIES, gains_privileges
from markpatch.targets.process.runtime.preload import runtime_to_open

_RUNTIME_FUNCTIONS = ("mark_attach", "mark_detach")
_ORIGIN = ("$ORIGIN", "${ORIGIN}")


class StartupLibraries(NamedTuple):
    """The libraries that a file is to load at start."""

    names: list[str]  # as its DT_NEEDED entries will have them
    runtime_source: str | None = None  # the path of a runtime that is still to be copied
    runtime_copy: str = ""  # the path that the copy is to have

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Put the runtime in its place, and take it away again if the block fails."""
        if self.runtime_source is None:
            yield
            return
        try:
            _copy_whole(self.runtime_source, self.runtime_copy)
        except OSError as error:
            raise WriteError(
                f"{self.runtime_copy}: the probe library needs the runtime, which cannot be written beside it: "
                f"{error.strerror}; move the library, or link it with -lmarkpatch and an absolute -rpath"
            ) from error
        try:
            yield
        except BaseException:
            os.unlink(self.runtime_copy)
            raise


def plan_startup_libraries(path: str, destination: str | None, libraries: Sequence[str]) -> StartupLibraries:
    """Return what the file at `path` must load, once it is at `destination`. Refuses if it would not start then."""
    program, _ = open_linked(path)
    names = [_recorded_name(program, library) for library in dict.fromkeys(libraries)]
    if program.is_program and program.interpreter is None:
        return StartupLibraries(names)  # Changing the file is refused, as it is static.
    link_map = _linked(program, destination, names)
    plan = StartupLibraries(names)
    probes = [_found(link_map, name, destination) for name in names]
    for name, probe in zip(names, probes, strict=True):
        if probe and _lacks_runtime(link_map, probe):
            plan = _with_runtime(link_map, names, name, probe, destination)
            link_map = _linked(program, destination, [*names, plan.runtime_source or plan.names[-1]])
            break
    _check_links(link_map, _linked(program, destination, []), list(filter(None, probes)))
    return plan


def _linked(program: ElfFile, destination: str | None, names: Sequence[str]) -> LinkMap:
    """Return what the program would load at `destination`, with these libraries added."""
    link_map = LinkMap(program, {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}, destination)
    link_map.add(names)
    return link_map


def _recorded_name(program: ElfFile, name: str) -> str:
    """Return the DT_NEEDED name for a library: a file's full path, or a bare name for the dynamic linker to find."""
    if name.startswith(_ORIGIN):
        if gains_privileges(program.path):
            raise RefusedError(f"{name}: the dynamic linker rejects $ORIGIN in a privileged program; give a full path")
        return name
    if "/" not in name and not os.path.exists(name) and ".so" in name:
        return name
    _check_is_library(program, open_linked(name)[0])
    return os.path.abspath(name)


def _check_is_library(program: ElfFile, library: ElfFile) -> None:
    if library.architecture is not program.architecture or library.is_program:
        raise RefusedError(f"{library.path}: is not a shared library for the machine of {program.path}")


def _is_for_this_system(link_map: LinkMap) -> bool:
    """Return whether the file could start here at all. If not, the libraries of its own system cannot be seen."""
    own_missing = [name for name, needed_by in link_map.missing if needed_by is link_map.program]
    return link_map.search is not None and not any(name.startswith("libc.") for name in own_missing)


def _found(link_map: LinkMap, name: str, destination: str | None) -> ElfFile | None:
    """Return the library that a name leads to, or None if only the file's own system can tell."""
    (library,) = link_map.add([name])
    if library is None and not _is_for_this_system(link_map):
        origin = os.path.dirname(os.path.realpath(destination or link_map.program.path))
        path = os.path.join(origin, name.partition("/")[2]) if name.startswith(_ORIGIN) else name
        library = open_linked(path)[0] if os.path.isabs(path) and os.path.exists(path) else None
    elif library is None:
        raise RefusedError(
            f"{name}: the dynamic linker would not find a library for {link_map.program.path} by this name, "
            "so the program would not start; put the library in its place first, or give its path"
        )
    if library:
        _check_is_library(link_map.program, library)
        if destination and os.path.exists(destination) and os.path.samefile(destination, library.path):
            raise RefusedError(f"{destination}: is a library that the result would load; give another output")
    return library


def _lacks_runtime(link_map: LinkMap, probe: ElfFile) -> bool:
    """Return whether a probe library needs the runtime, and nothing would load that."""
    if any(missing.name == SHARED for missing in link_map.missing):
        return True
    if not _is_for_this_system(link_map):
        return probe.imports(*_RUNTIME_FUNCTIONS) and SHARED not in (*probe.needed, *link_map.program.needed)
    undefined = (name for library in link_map.libraries for name in _RUNTIME_FUNCTIONS if library.imports(name))
    return not all(map(link_map.defines, undefined))


def _with_runtime(
    link_map: LinkMap, names: list[str], probe_name: str, probe: ElfFile, destination: str | None
) -> StartupLibraries:
    """Plan for the runtime beside a probe library. One that is there already is used as it is."""
    program = link_map.program
    copy = os.path.join(os.path.dirname(probe.path), SHARED)
    name = os.path.join(os.path.dirname(probe_name), SHARED) if "/" in probe_name else copy
    if destination and os.path.realpath(destination) == os.path.realpath(copy):
        raise RefusedError(f"{destination}: is where the runtime must go; give another output")
    if not os.path.lexists(copy):
        is_musl = isinstance(link_map.search, MuslSearch) or "ld-musl" in (program.interpreter or "")
        return StartupLibraries([*names, name], runtime_to_open(program.architecture, is_musl, program.path), copy)
    if os.lstat(copy).st_uid not in (0, os.geteuid(), os.stat(probe.path).st_uid):
        raise RefusedError(f"{copy}: would be loaded as the runtime, but is another user's; move {probe.path}")
    _found(link_map, name, destination)
    return StartupLibraries([*names, name])


def _check_links(link_map: LinkMap, before: LinkMap, probes: Sequence[ElfFile]) -> None:
    """Refuse for any fault that the libraries add to those that the file had `before`."""
    if not _is_for_this_system(link_map):
        return
    program = link_map.program
    consequence = f"so {program.path} would not start"
    old_paths = {file.path for file in (program, *before.libraries)}
    added = [library for library in link_map.libraries if library.path not in old_paths]
    for name, needed_by in link_map.missing:
        if needed_by in added and all(name != old.name for old in before.missing):
            raise RefusedError(
                f"{needed_by.path}: needs {name}, which is not found from every directory and without "
                f"LD_LIBRARY_PATH, {consequence}; link it with an -rpath that is absolute or starts with $ORIGIN"
            )
    probe_paths = {probe.path for probe in probes}
    for library in added:
        if os.path.basename(library.path).startswith(ASAN_LIBRARIES):
            raise RefusedError(
                f"{library.path}: must be a program's first library, {consequence}; "
                "build the probe library without -fsanitize=address, or the program with it"
            )
        for version in link_map.missing_versions(library):
            raise RefusedError(f"{library.path}: needs version {version}, {consequence}; build it on this system")
        # A library of the file's own that cannot be seen from here may define anything.
        if before.missing or not (library.path in probe_paths or library.soname == SHARED):
            continue
        for symbol in link_map.undefined_symbols(library):
            if not program.imports(symbol):
                raise RefusedError(
                    f"{library.path}: nothing defines its symbol '{symbol}', {consequence}; "
                    "link it with the library that has that, or link the program with -rdynamic"
                )


def _copy_whole(source: str, destination: str) -> None:
    """Copy a library so that no program can see a part of it. Whoever may run the program must be able to read it."""
    with tempfile.TemporaryDirectory(prefix=".markpatch-", dir=os.path.dirname(destination)) as scratch:
        copy = Path(scratch, SHARED)
        copy.write_bytes(Path(source).read_bytes())
        copy.chmod(stat.S_IRWXU | stat.S_IRGRP | stat.S_IXGRP | stat.S_IROTH | stat.S_IXOTH)
        copy.rename(destination)
