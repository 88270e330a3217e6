"""Built runtimes, kept where only the user can change them: what is here runs inside their programs."""

import fcntl
import hashlib
import os
import shlex
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from markpatch.errors import RefusedError, WriteError
from markpatch.resources import c_source_dir

Builder = Callable[[Path, str], object]  # builds the runtime in a directory, with a compiler

_WAY_OUT = "or set XDG_CACHE_HOME to a directory of your own"


def cached_runtime(build: Builder, cc: str) -> Path:
    """The shared runtime for these sources and this compiler, built now if need be."""
    key = _key(cc)
    try:
        root = _private_directory()
        entry = root / f"runtime-{key}"
        library = entry / "libmarkpatch.so"
        if library.exists():
            return library
        with open(root / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                with tempfile.TemporaryDirectory(prefix="building-", dir=root) as scratch:
                    build(Path(scratch, "runtime"), cc)
                    shutil.rmtree(entry, ignore_errors=True)
                    os.rename(Path(scratch, "runtime"), entry)  # so an entry is whole, or absent
    except OSError as error:
        raise WriteError(
            f"{error.filename or 'the cache'}: cannot keep the runtime there: {error.strerror}; mend that, {_WAY_OUT}"
        ) from error
    return library


def _private_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME", "")
    parent = Path(os.path.realpath(base if os.path.isabs(base) else os.path.expanduser("~/.cache")))
    root = parent / "markpatch"
    if set(str(root)) & set(": $"):
        raise RefusedError(f"{root}: LD_PRELOAD cannot name a path with a space, a colon or a $; set XDG_CACHE_HOME")
    for above in reversed(root.parents):  # whoever can rename one of these can replace the cache
        if not above.exists():
            above.mkdir(mode=0o700, exist_ok=True)
        status = above.stat()
        shared = status.st_mode & (stat.S_IWOTH if status.st_gid == os.getegid() else stat.S_IWOTH | stat.S_IWGRP)
        if status.st_uid not in (os.geteuid(), os.stat("/").st_uid) or (shared and not status.st_mode & stat.S_ISVTX):
            raise RefusedError(
                f"{above}: another user could replace the runtime cached below it; mend that, {_WAY_OUT}"
            )
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o777 != 0o700:
        raise RefusedError(f"{root}: the cache must be a directory of your own with mode 0700; remove it, {_WAY_OUT}")
    return root


def _key(cc: str) -> str:
    try:
        words = shlex.split(cc)
    except ValueError as error:
        raise RefusedError(f"cannot read the compiler command `{cc}`: {error}") from error
    if not words or not shutil.which(words[0]):
        raise RefusedError(f"the runtime needs a C compiler, and `{cc}` was not found; install one, or give --cc")
    parts: list[object] = [words]
    for program in filter(None, map(shutil.which, words)):  # in `ccache gcc`, both count
        status = os.stat(program)
        parts.append((os.path.realpath(program), status.st_size, status.st_mtime_ns))
    sources = c_source_dir()
    for path in sorted([*sources.glob("include/**/*"), *sources.glob("runtime/**/*")]):
        if path.is_file():
            parts.append((str(path.relative_to(sources)), hashlib.sha256(path.read_bytes()).digest()))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
