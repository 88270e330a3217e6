"""Chooses and runs a C compiler."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from markpatch.arch import architecture_of_host
from markpatch.arch.interface import Architecture
from markpatch.classes import NamedTuple
from markpatch.errors import RefusedError

if TYPE_CHECKING:
    from pathlib import Path


class CompilerError(RefusedError):
    """A compiler cannot be run, or has failed. The first line says which, and any others are the compiler's output."""


class Compiler(NamedTuple):
    """A compiler command, split at its first flag."""

    program: tuple[str, ...]  # several words in `ccache gcc`
    flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        import shlex

        return shlex.join([*self.program, *self.flags])

    @property
    def is_installed(self) -> bool:
        """Whether the command's first word names a program that exists."""
        import shutil

        return bool(self.program and shutil.which(self.program[0]))


def parse_compiler(text: str, source: str = "--cc or $CC") -> Compiler:
    """Parse a compiler command. `source` says where the user gave it, for error messages."""
    import shlex

    try:
        words = shlex.split(text)
    except ValueError as error:
        raise CompilerError(f"cannot read the compiler command {text!r} from {source}: {error}") from error
    first_flag = next((index for index, word in enumerate(words) if word.startswith(("-", "@"))), len(words))
    if not first_flag:
        raise CompilerError(f"the compiler command is empty; name a C compiler with {source}")
    return Compiler(tuple(words[:first_flag]), tuple(words[first_flag:]))


def users_compiler() -> Compiler | None:
    """Return the compiler in $CC with its flags, if that is set."""
    text = os.environ.get("CC", "").strip()
    return parse_compiler(text, "$CC") if text else None


def compilers_for(architecture: Architecture) -> list[Compiler]:
    """Return the installed compilers that may build for an architecture, best first.

    $CC comes without its flags, which are for the user's own builds: -march would tie our code to one processor.
    """
    toolchain, host, user = architecture.toolchain, architecture_of_host(), users_compiler()
    own = [user.program, ("cc",)] if user else [("cc",)]
    compilers = [Compiler(program) for program in own] if architecture is host else []
    compilers.append(Compiler((f"{toolchain.triple}-gcc",)))
    if host and toolchain.sibling == host.name:
        compilers += [Compiler(program, (toolchain.sibling_flag,)) for program in own]
    compilers.append(Compiler(("clang",), (f"--target={toolchain.triple}", "-fuse-ld=lld")))
    return [compiler for compiler in compilers if compiler.is_installed]


def run_tool(job: str, *command: str | Path) -> str:
    """Run a compiler or one of its helpers, and return its output. `job` is what it is to build."""
    import subprocess

    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompilerError(
            f"cannot run {command[0]}: {error.strerror}; install it, or name a C compiler with --cc or $CC"
        ) from error
    if result.returncode:
        raise CompilerError(
            f"cannot build {job}: {command[0]} exited with status {result.returncode}", *result.stderr.splitlines()
        )
    return result.stdout
