"""The runtime library, c_src/runtime."""

import functools
import tempfile
from pathlib import Path

from markpatch.native.cache import cached, identity
from markpatch.native.compiler import Compiler, run_tool
from markpatch.resources import c_files, include_dir

SHARED = "libmarkpatch.so"

_JOB = "the runtime"
# The compiler's own flags come after the defaults and before what the runtime cannot do without.
_DEFAULTS = ("-std=c11", "-O2", "-g", "-U_FORTIFY_SOURCE")  # musl lacks the fortified functions
_REQUIRED = ("-fPIC", "-fvisibility=hidden", "-fno-lto", "-pthread")
# Never unloaded, as markers point into it; bound at once, so that a first hit stays out of the loader.
_LINKING = f"-Wl,-soname,{SHARED},-z,nodelete,-z,now"


def compile_objects(compiler: Compiler, directory: Path) -> list[Path]:
    """One in the directory for each source file."""
    command = [*compiler.program, *_DEFAULTS, f"-I{include_dir()}", *compiler.flags, *_REQUIRED]
    objects = {source: directory / f"{source.stem}.o" for source in c_files("runtime", "recorder")}
    for source, output in objects.items():
        run_tool(_JOB, *command, "-c", source, "-o", output)
    return list(objects.values())


def link_shared(compiler: Compiler, objects: list[Path], output: Path) -> None:
    """Write libmarkpatch.so."""
    run_tool(_JOB, *compiler.program, *compiler.flags, "-shared", "-pthread", _LINKING, *objects, "-ldl", "-o", output)


def link_static(compiler: Compiler, objects: list[Path], output: Path) -> None:
    """Write libmarkpatch.a. It has one member, or a link would leave out the constructor, which nothing names."""
    whole = objects[0].with_name("libmarkpatch.o")
    plain = [flag for flag in compiler.flags if not flag.startswith(("-fsanitize", "--coverage"))]
    run_tool(_JOB, *compiler.program, *plain, "-r", "-nostdlib", *objects, "-o", whole)
    archiver = run_tool(_JOB, *compiler.program, *compiler.flags, "-print-prog-name=ar").strip() or "ar"
    run_tool(_JOB, archiver, "rcsD", output, whole)


def compile_shared(compiler: Compiler, output: Path) -> None:
    """Write libmarkpatch.so from the sources."""
    with tempfile.TemporaryDirectory(prefix="markpatch-") as scratch:
        link_shared(compiler, compile_objects(compiler, Path(scratch)), output)


def cached_runtime(compiler: Compiler) -> Path:
    """libmarkpatch.so for these sources and this compiler, built now if need be."""
    recipe = [_DEFAULTS, _REQUIRED, _LINKING, identity(compiler)]
    return cached(SHARED, recipe, functools.partial(compile_shared, compiler))
