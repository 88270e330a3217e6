"""The wheels of `make dist`, built once for all the tests that install one."""

import hashlib
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from support.build_cache import ROOT, cached_directory
from support.tools import TRIPLES, check, need

_COMPILERS = ["cc", *dict.fromkeys(f"{triple}-gcc" for triple in TRIPLES.values())]
_GENERATED = shutil.ignore_patterns(".git", ".venv", "build", "built", "dist", "__pycache__", ".*_cache")


def copy_checkout(destination):
    """Copy the working tree without anything that was built in it, and return the copy."""
    return shutil.copytree(ROOT, destination, ignore=_GENERATED)


def release_wheel(machine):
    """Return the wheel that `make dist` builds for a machine, which is named as `uname -m` prints it."""
    need(*_COMPILERS)
    with tempfile.TemporaryDirectory(prefix="markpatch-dist-") as scratch:
        checkout = copy_checkout(Path(scratch, "checkout"))

        def build(directory):
            settings = f"MACHINE={machine}", f"VENV={sys.prefix}", f"--old-file={sys.prefix}/developing"
            environment = with_caching_compilers(Path(scratch, "bin"))
            check("make", "dist", *settings, cwd=checkout, env=environment, timeout=900)
            shutil.copy(*checkout.glob("dist/*.whl"), directory)

        (wheel,) = cached_directory(f"wheel-{machine}-{_digest(checkout)}", build).iterdir()
    return wheel


def with_caching_compilers(directory):
    """Fill a directory with stand-ins for the compilers, and return an environment in which a build uses them."""
    directory.mkdir()
    for name in _COMPILERS:
        command = shlex.join([sys.executable, "-S", "-m", "support.caching_compiler", shutil.which(name)])
        (directory / name).write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT / "tests"))} exec {command} "$@"\n')
        (directory / name).chmod(0o755)
    return os.environ | {"PATH": f"{directory}:{os.environ['PATH']}"}


def _digest(checkout):
    """Return a digest of the files that decide what is in a wheel."""
    files = [*checkout.iterdir(), *checkout.glob("markpatch/**/*"), *checkout.glob("c_src/**/*")]
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, files)):
        digest.update(bytes(file.relative_to(checkout)) + file.read_bytes())
    return digest.hexdigest()[:16]
