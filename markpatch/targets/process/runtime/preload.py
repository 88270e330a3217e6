"""Chooses, and if need be builds, the runtime that a program is given."""

import functools
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from markpatch.arch import architecture_of_host
from markpatch.arch.interface import Architecture
from markpatch.elf.file import ElfFile
from markpatch.elf.link_map import LinkMap
from markpatch.elf.opening import open_linked
from markpatch.errors import RefusedError
from markpatch.native.cache import cached
from markpatch.native.compiler import Compiler, CompilerError, compilers_for, parse_compiler, users_compiler
from markpatch.native.runtime import SHARED, cached_runtime
from markpatch.resources import packaged_file

IN_FILE = "switch its markers with `markpatch enable`"

_NOT_IN_PRELOAD = set(": $")


def runtime_for(program: ElfFile, cc: str | None) -> str:
    """Return the path of the runtime to preload into a program.

    It is built with `cc` or $CC if either names a compiler. Otherwise it is the packaged one, or else is built with any
    compiler that is installed.
    """
    architecture = program.architecture
    if cc is not None:
        return _built_with(program, parse_compiler(cc))
    if architecture is not architecture_of_host() and not os.path.exists(program.interpreter or ""):
        raise RefusedError(
            f"{program.path}: it is built for {architecture.name}, and its dynamic linker is not here; "
            f"name a compiler for it with --cc, or {IN_FILE}"
        )
    user = users_compiler()
    if user and user.is_installed and open_linked(str(cached_runtime(user)))[0].architecture is architecture:
        return _built_with(program, user)
    if packaged := _packaged(program):
        return packaged
    failure = CompilerError(
        f"{program.path}: this installation has no runtime that it can load, and building one needs a C compiler "
        f"for {architecture.name}; install one, or give --cc"
    )
    for compiler in compilers_for(architecture):
        try:
            return _built_with(program, compiler)
        except CompilerError as error:  # it may lack the libraries of this architecture
            failure = error
    raise failure


def runtime_to_open(architecture: Architecture, is_musl: bool, where: str) -> str:
    """Return the path of a runtime that a running process can dlopen. With musl that takes a build of its own."""
    if not is_musl and (packaged := packaged_file(architecture.name, SHARED)):
        return packaged
    compilers = compilers_for(architecture)
    if is_musl:
        compilers = [Compiler(("musl-gcc",)), *compilers] if architecture is architecture_of_host() else compilers
        installed = (compiler for compiler in compilers if compiler.is_installed)
        compilers = [compiler._replace(flags=(*compiler.flags, "-DMARKPATCH_FOR_DLOPEN")) for compiler in installed]
    failure = CompilerError(f"{where}: building a runtime that it can load needs a C compiler for {architecture.name}")
    for compiler in compilers:
        try:
            return str(cached_runtime(compiler))
        except CompilerError as error:  # it may lack the libraries of this architecture
            failure = error
    raise failure


def _built_with(program: ElfFile, compiler: Compiler) -> str:
    if not compiler.is_installed:
        raise RefusedError(f"the runtime needs a C compiler, and `{compiler}` was not found; install one, or give --cc")
    runtime, _ = open_linked(_preloadable(cached_runtime(compiler)))
    if runtime.architecture is not program.architecture:
        raise CompilerError(
            f"{program.path}: it is built for {program.architecture.name}, but `{compiler}` builds the runtime for "
            f"{runtime.architecture.name}; name a compiler for it with --cc, or {IN_FILE}"
        )
    return runtime.path


def _packaged(program: ElfFile) -> str | None:
    """Return the packaged runtime, or None if there is none, or it needs a newer C library than the program's."""
    packaged = packaged_file(program.architecture.name, SHARED)
    if packaged is None:
        return None
    runtime = Path(packaged)
    if _NOT_IN_PRELOAD & set(str(runtime)):
        runtime = cached(SHARED, [runtime, runtime.stat().st_mtime_ns], functools.partial(shutil.copyfile, runtime))
    path = _preloadable(runtime)
    return None if why_unloadable(program, path, os.environ) else path


def _preloadable(path: Path) -> str:
    if _NOT_IN_PRELOAD & set(str(path)):
        raise RefusedError(f"{path}: LD_PRELOAD cannot name a path with a space, a colon or a $; set XDG_CACHE_HOME")
    return str(path)


def why_unloadable(program: ElfFile, runtime: str, environment: Mapping[str, str]) -> str | None:
    """Say what a runtime needs that the program's C library lacks, or return None."""
    link_map = LinkMap(program, {"LD_LIBRARY_PATH": environment.get("LD_LIBRARY_PATH", "")})
    (library,) = link_map.add([os.path.abspath(runtime)])
    if library is None:  # The program's dynamic linker is of an unknown kind.
        return None
    lacking = [missing.name for missing in link_map.missing if missing.needed_by is library]
    lacking += [*link_map.missing_versions(library), *link_map.undefined_symbols(library)]
    return f"it needs {lacking[0]}" if lacking else None
