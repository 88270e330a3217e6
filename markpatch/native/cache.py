"""The cache of compiled code. Only the user may be able to change it, since that code runs inside their programs."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from importlib.util import source_hash
from pathlib import Path

from markpatch.errors import RefusedError, WriteError
from markpatch.native.compiler import Compiler
from markpatch.progress import working
from markpatch.resources import c_source_dir, c_source_files

_WAY_OUT = "or set XDG_CACHE_HOME to a directory of your own"


class UnsafeCacheError(RefusedError):
    """The cache's directory cannot be trusted."""


def cached(name: str, recipe: object, build: Callable[[Path], object]) -> Path:
    """Return the path of a cached file. If it is missing, `build` is first called with a path to write it to.

    The `repr` of `recipe` must cover all that the file depends on, apart from our C sources.
    """
    key = source_hash(repr([name, recipe, _source_digests()]).encode()).hex()
    try:
        root = _private_directory()
        file = root / key / name
        if file.exists():
            return file
        import tempfile

        with working(f"compiling {name}"), open(root / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                with tempfile.TemporaryDirectory(prefix="building-", dir=root) as scratch:
                    build(Path(scratch, name))
                    file.parent.mkdir(exist_ok=True)
                    os.rename(Path(scratch, name), file)  # so it is whole, or absent
    except OSError as error:
        raise WriteError(
            f"{error.filename or 'the cache'}: cannot keep {name} there: {error.strerror}; mend that, {_WAY_OUT}"
        ) from error
    return file


@contextlib.contextmanager
def cached_or_temporary(name: str, recipe: object, build: Callable[[Path], object]) -> Iterator[Path]:
    """Give the path of a cached file. If the cache cannot be used, the file is built for this block only.

    Patching and tracing must not depend on having a home directory.
    """
    with contextlib.ExitStack() as cleanup:
        try:
            path = cached(name, recipe, build)
        except (UnsafeCacheError, WriteError):
            import tempfile

            path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="markpatch-")), name)
            with working(f"compiling {name}"):
                build(path)
        yield path


def identity(compiler: Compiler) -> list[object]:
    """Return values, for a recipe, that change when a compiler is replaced. In `ccache gcc`, both programs count."""
    import shutil

    parts: list[object] = [compiler]
    for program in filter(None, map(shutil.which, compiler.program)):
        status = os.stat(program)
        parts.append((os.path.realpath(program), status.st_size, status.st_mtime_ns))
    return parts


def _source_digests() -> list[tuple[str, bytes]]:
    """Hash each C source as Python does for its own bytecode. Importing hashlib would take longer than this."""
    sources, digests = c_source_dir(), []
    for name in c_source_files():
        with open(os.path.join(sources, name), "rb") as file:
            digests.append((name, source_hash(file.read())))
    return digests


def _private_directory() -> Path:
    """Create the cache's directory if need be and return it. Raises UnsafeCacheError if others could change it."""
    base = os.environ.get("XDG_CACHE_HOME", "")
    parent = Path(os.path.realpath(base if os.path.isabs(base) else os.path.expanduser("~/.cache")))
    root = parent / "markpatch"
    for above in reversed(root.parents):  # whoever can rename one of these can replace the cache
        if not above.exists():
            above.mkdir(mode=0o700, exist_ok=True)
        status = above.stat()
        shared = status.st_mode & (stat.S_IWOTH if status.st_gid == os.getegid() else stat.S_IWOTH | stat.S_IWGRP)
        if status.st_uid not in (os.geteuid(), os.stat("/").st_uid) or (shared and not status.st_mode & stat.S_ISVTX):
            raise UnsafeCacheError(
                f"{above}: another user could replace the code cached below it; mend that, {_WAY_OUT}"
            )
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o777 != 0o700:
        raise UnsafeCacheError(
            f"{root}: the cache must be a directory of your own with mode 0700; remove it, {_WAY_OUT}"
        )
    return root
