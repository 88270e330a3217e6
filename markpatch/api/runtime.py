"""Builds the runtime library with the user's compiler."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import markpatch
from markpatch.errors import MarkpatchError, WriteError
from markpatch.resources import c_source_dir, include_dir

_SHARED = "libmarkpatch.so"
# The user's flags come after the defaults and before what the runtime cannot do without.
_DEFAULTS = ("-std=c11", "-O2", "-g", "-U_FORTIFY_SOURCE")  # musl lacks the fortified functions
_REQUIRED = ("-fPIC", "-fvisibility=hidden", "-fno-lto", "-pthread")
_PKG_CONFIG = """\
libdir=${{pcfiledir}}
includedir=${{pcfiledir}}/include

Name: markpatch
Description: Attaches probes to markers in a running program
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -lmarkpatch
Libs.private: -pthread -ldl
"""


def build_runtime(directory: str | os.PathLike[str], cc: str | None = None) -> Path:
    """Put libmarkpatch.so, libmarkpatch.a, markpatch.pc and include/ in a directory. Returns the first.

    `cc` is a compiler with any flags; the default is $CC, or else cc.
    """
    compiler, target = _compiler(cc), Path(directory)
    try:
        with tempfile.TemporaryDirectory(prefix="markpatch-") as scratch:
            _install(_build(compiler, Path(scratch)), target)
    except OSError as error:
        raise WriteError(f"{target}: cannot write the runtime: {error.strerror or error}") from error
    return target / _SHARED


def _compiler(cc: str | None) -> list[str]:
    text = (os.environ.get("CC") or "cc") if cc is None else cc
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise MarkpatchError(f"cannot read the compiler command {text!r}: {error}") from error
    if not words:
        raise MarkpatchError("the compiler command is empty; name a C compiler with --cc or $CC")
    return words


def _run(*command: str | Path) -> str:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise MarkpatchError(
            f"cannot run {command[0]}: {error.strerror}; install it, or name a C compiler with --cc or $CC"
        ) from error
    if result.returncode:
        raise MarkpatchError(
            f"cannot build the runtime: {command[0]} exited with status {result.returncode}",
            *result.stderr.splitlines(),
        )
    return result.stdout


def _build(compiler: list[str], scratch: Path) -> Path:
    first_flag = next((index for index, word in enumerate(compiler) if word.startswith("-")), len(compiler))
    command = [*compiler[:first_flag], *_DEFAULTS, f"-I{include_dir()}", *compiler[first_flag:], *_REQUIRED]
    objects = {source: scratch / f"{source.stem}.o" for source in sorted((c_source_dir() / "runtime").glob("*.c"))}
    for source, output in objects.items():
        _run(*command, "-c", source, "-o", output)

    built = scratch / "built"
    shutil.copytree(include_dir(), built / "include", copy_function=shutil.copyfile)
    # Never unloaded, as markers point into it; bound at once, so that a first hit stays out of the loader.
    linking = f"-Wl,-soname,{_SHARED},-z,nodelete,-z,now"
    _run(*compiler, "-shared", "-pthread", linking, *objects.values(), "-ldl", "-o", built / _SHARED)
    # One member, or a static link would leave out the constructor, which nothing names.
    whole = scratch / "libmarkpatch.o"
    plain = [word for word in compiler if not word.startswith(("-fsanitize", "--coverage"))]
    _run(*plain, "-r", "-nostdlib", *objects.values(), "-o", whole)
    _run(_run(*compiler, "-print-prog-name=ar").strip() or "ar", "rcsD", built / "libmarkpatch.a", whole)
    (built / "markpatch.pc").write_text(_PKG_CONFIG.format(version=markpatch.__version__))
    return built


def _install(built: Path, target: Path) -> None:
    """Files are renamed into place, so a program that has the old library mapped is unharmed."""
    names = [path.relative_to(built) for path in sorted(built.rglob("*")) if path.is_file()]
    names.sort(key=lambda name: name.name == _SHARED)  # last: where it exists, the rest does
    for name in names:
        if (target / name).is_dir():
            raise WriteError(f"{target / name}: cannot write the runtime: a directory is in the way")
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".markpatch-", dir=target) as staging:
        for index, name in enumerate(names):
            shutil.copy(built / name, Path(staging, str(index)))
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        for index, name in enumerate(names):
            Path(staging, str(index)).replace(target / name)
