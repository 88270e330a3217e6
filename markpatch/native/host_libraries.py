"""Loads the shared libraries of ours that run inside markpatch itself, such as the drain."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from markpatch.elf.headers import read_header
from markpatch.errors import BadFileError, RefusedError
from markpatch.native.compiler import Compiler, CompilerError, compilers_for
from markpatch.resources import packaged_file

if TYPE_CHECKING:
    from pathlib import Path


def load_library(name: str, purpose: str, compile: Callable[[Compiler, Path], None], recipe: object) -> ctypes.CDLL:
    """Load the installed copy of a library, or else compile it once and cache it. Raises RefusedError.

    `purpose` completes "the code for" in messages. `recipe` is as for `cached`, without the compiler.
    """
    try:
        with open(sys.executable, "rb") as python:  # which may be for another architecture than the kernel
            architecture = read_header(sys.executable, python.read(4096)).architecture
    except (OSError, BadFileError):
        architecture = None
    packaged = architecture and packaged_file(architecture.name, name)
    why = [f"this installation has no compiled code for {purpose}, and there is no C compiler; install cc"]
    try:
        if packaged:
            return ctypes.CDLL(packaged)
        from markpatch.native.cache import cached_or_temporary, identity

        for compiler in compilers_for(architecture) if architecture else [Compiler(("cc",))]:
            build = functools.partial(compile, compiler)
            try:
                with cached_or_temporary(name, [recipe, identity(compiler)], build) as path:
                    return ctypes.CDLL(str(path))
            except CompilerError as error:
                why = error.lines()
    except OSError as error:
        why = [f"cannot load the code for {purpose}: {error}"]
    raise RefusedError(*why)
