"""`runtime` builds libmarkpatch with the user's compiler."""

import os
import shutil
import tempfile
from pathlib import Path

import markpatch
from markpatch.errors import WriteError
from markpatch.native.compiler import Compiler, parse_compiler, users_compiler
from markpatch.native.runtime import SHARED, compile_objects, link_shared, link_static
from markpatch.progress import working
from markpatch.resources import include_dir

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


@working("building the runtime")
def build_runtime(directory: str | os.PathLike[str], cc: str | None = None) -> Path:
    """Put libmarkpatch.so, libmarkpatch.a, markpatch.pc and include/ in a directory. Returns the .so's path.

    `cc` is a compiler with any flags; the default is $CC, or else cc.
    """
    compiler = (users_compiler() or Compiler(("cc",))) if cc is None else parse_compiler(cc)
    target = Path(directory)
    try:
        with tempfile.TemporaryDirectory(prefix="markpatch-") as scratch:
            _install(_build(compiler, Path(scratch)), target)
    except OSError as error:
        raise WriteError(f"{target}: cannot write the runtime: {error.strerror or error}") from error
    return target / SHARED


def _build(compiler: Compiler, scratch: Path) -> Path:
    built, objects = scratch / "built", compile_objects(compiler, scratch)
    shutil.copytree(include_dir(), built / "include", copy_function=shutil.copyfile)
    link_shared(compiler, objects, built / SHARED)
    link_static(compiler, objects, built / "libmarkpatch.a")
    (built / "markpatch.pc").write_text(_PKG_CONFIG.format(version=markpatch.__version__))
    return built


def _install(built: Path, target: Path) -> None:
    """Install the built files by renaming, so that a program that has the old library mapped is unharmed."""
    names = [path.relative_to(built) for path in sorted(built.rglob("*")) if path.is_file()]
    names.sort(key=lambda name: name.name == SHARED)  # The .so comes last, so where it exists the rest does too.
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
