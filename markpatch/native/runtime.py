"""Builds the runtime library, libmarkpatch, from c_src/runtime."""

import functools
from pathlib import Path

from markpatch.native.cache import cached, identity
from markpatch.native.compiler import Compiler, run_tool
from markpatch.progress import tracked
from markpatch.resources import c_files, include_dir

SHARED = "libmarkpatch.so"

_JOB = "the runtime"
# In a static program, the functions of the first would replace the C library's. The second is for preloading.
_ONLY_SHARED = ("user_changes", "early_listener")
# The compiler's own flags come after the defaults and before what the runtime cannot do without.
_DEFAULTS = ("-std=c11", "-O2", "-g", "-U_FORTIFY_SOURCE")  # musl lacks the fortified functions
_REQUIRED = ("-fPIC", "-fvisibility=hidden", "-fno-lto", "-pthread")
# The library is never unloaded, since markers point into it. It is bound at once, so that a first hit stays out of the
# dynamic linker.
_LINKING = f"-Wl,-soname,{SHARED},-z,nodelete,-z,now"


def compile_objects(compiler: Compiler, directory: Path) -> list[Path]:
    """Compile each source file of the runtime into `directory`, and return the object files."""
    command = [*compiler.program, *_DEFAULTS, f"-I{include_dir()}", *compiler.flags, *_REQUIRED]
    objects = {source: directory / f"{source.stem}.o" for source in c_files("runtime", "recorder")}
    for source, output in tracked(objects.items(), "compiling the runtime"):
        run_tool(_JOB, *command, "-c", source, "-o", output)
    return list(objects.values())


def link_shared(compiler: Compiler, objects: list[Path], output: Path) -> None:
    """Link the object files into libmarkpatch.so."""
    run_tool(_JOB, *compiler.program, *compiler.flags, "-shared", "-pthread", _LINKING, *objects, "-ldl", "-o", output)


def link_static(compiler: Compiler, objects: list[Path], output: Path) -> None:
    """Link the object files into libmarkpatch.a.

    The archive has a single member. Otherwise a program's link would leave out the constructor, which nothing refers
    to.
    """
    whole = objects[0].with_name("libmarkpatch.o")
    plain = [flag for flag in compiler.flags if not flag.startswith(("-fsanitize", "--coverage"))]
    members = [path for path in objects if path.stem not in _ONLY_SHARED]
    run_tool(_JOB, *compiler.program, *plain, "-r", "-nostdlib", *members, "-o", whole)
    archiver = run_tool(_JOB, *compiler.program, *compiler.flags, "-print-prog-name=ar").strip() or "ar"
    run_tool(_JOB, archiver, "rcsD", output, whole)


def compile_shared(compiler: Compiler, output: Path) -> None:
    """Build libmarkpatch.so from the sources."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="markpatch-") as scratch:
        link_shared(compiler, compile_objects(compiler, Path(scratch)), output)


def cached_runtime(compiler: Compiler) -> Path:
    """Return the path of libmarkpatch.so for these sources and this compiler, and build it if need be."""
    recipe = [_DEFAULTS, _REQUIRED, _LINKING, identity(compiler)]
    return cached(SHARED, recipe, functools.partial(compile_shared, compiler))
