"""Compiles the source file of a fix, with the compiler and the flags that suit its target."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import islice

from markpatch.arch import architecture_of_host
from markpatch.classes import NamedTuple
from markpatch.elf.file import ElfFile
from markpatch.native.compiler import Compiler, CompilerError, parse_compiler, run_tool

# An undeclared function would be taken to return an int, and so lose half of a pointer.
_C_FLAGS = ("-Werror=implicit-function-declaration",)
_DEFAULT_FLAGS = ("-O2", "-g")
_NEEDED_FLAGS = ("-fPIC", "-fno-lto", "-funwind-tables", "-fasynchronous-unwind-tables")  # these follow the user's
_SAMPLED_FUNCTIONS = 256


class CompiledSource(NamedTuple):
    """An object file's bytes, and what the compiler printed."""

    data: bytes
    warnings: list[str]


def compile_source(path: str, is_cxx: bool, target: ElfFile) -> CompiledSource:
    """Compile a source file for a target. Raises CompilerError."""
    compiler = compiler_for(target, is_cxx)
    if compiler is None:
        raise CompilerError(
            f"{path}: there is no {'C++' if is_cxx else 'C'} compiler for {target.architecture.title}; install "
            f"{target.architecture.toolchain.triple}-{'g++' if is_cxx else 'gcc'}, name one with "
            f"${'CXX' if is_cxx else 'CC'}, or give an object file that `cc -c -fPIC` has made elsewhere"
        )
    is_protected = target.needs_landing_pads or target.allows_shadow_stack
    suiting = target.architecture.static_linking.compiler_flags(is_protected, _mode_bit(target), target.header.flags)
    flags = [*_DEFAULT_FLAGS, *(() if is_cxx else _C_FLAGS), *suiting, *compiler.flags, *_users_flags(is_cxx)]
    with tempfile.TemporaryDirectory(prefix="markpatch-") as folder:
        output, source = os.path.join(os.path.abspath(folder), "fix.o"), _as_argument(path, folder)
        command = [*compiler.program, *flags, *_NEEDED_FLAGS, "-c", *source, "-o", output]
        try:
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise CompilerError(f"{path}: cannot run {command[0]}: {error.strerror}") from error
        if result.returncode or not os.path.isfile(output):
            how = f"exited with status {result.returncode}" if result.returncode else "wrote no object file"
            raise CompilerError(f"{path}: cannot be compiled: {command[0]} {how}", *result.stderr.splitlines())
        with open(output, "rb") as file:
            return CompiledSource(file.read(), result.stderr.splitlines())


def _as_argument(path: str, folder: str) -> list[str]:
    """Return the arguments that name a source file, so that no compiler takes it for an option or a list of options.

    A compiler passes the file's base name on to its parts, so one that starts with @ is given through a link.
    """
    directory, name = os.path.split(os.path.abspath(path))
    if name.startswith("@"):
        link = os.path.join(os.path.abspath(folder), f"_{name[1:]}")
        os.symlink(os.path.join(directory, name), link)
        return ["-iquote", directory, link]
    return [os.path.join(".", path) if path.startswith(("-", "@")) else path]


def _users_flags(is_cxx: bool) -> list[str]:
    """Return the flags in $CPPFLAGS and $CFLAGS. For C++, $CXXFLAGS takes the place of the second if it is set."""
    flags = _words_of("CPPFLAGS")
    if not is_cxx:
        return flags + _words_of("CFLAGS")
    return flags + (_words_of("CXXFLAGS") or [flag for flag in _words_of("CFLAGS") if not flag.startswith("-std=")])


def _words_of(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise CompilerError(f"cannot read the flags in ${variable}: {error}") from None


def _mode_bit(target: ElfFile) -> int:
    """Return the mode bit of most of a file's functions, or else of its entry point."""
    mask = target.architecture.mode_mask
    if not mask:
        return 0
    pointers = [*islice(filter(None, target.symbols.function_starts()), _SAMPLED_FUNCTIONS)] or [target.header.entry]
    return mask if 2 * sum(1 for pointer in pointers if pointer & mask) >= len(pointers) else 0


def compiler_for(target: ElfFile, is_cxx: bool = False) -> Compiler | None:
    """Return the best installed compiler for a target, with any flags of $CC or $CXX. Raises CompilerError."""
    return next((compiler for compiler in _candidates(target, is_cxx) if compiler.is_installed), None)


def _candidates(target: ElfFile, is_cxx: bool) -> Iterator[Compiler]:
    """Yield the compilers that may build for a target, best first. The user's is passed over if it does not."""
    toolchain, host = target.architecture.toolchain, architecture_of_host()
    variable, own, gnu, llvm = ("CXX", "c++", "g++", "clang++") if is_cxx else ("CC", "cc", "gcc", "clang")
    if text := os.environ.get(variable, "").strip():
        user = parse_compiler(text, f"${variable}")
        if not user.is_installed:
            raise CompilerError(f"cannot run {user.program[0]}, which ${variable} names: it is not installed")
        if target.architecture is host or toolchain.sibling_flag in user.flags or _builds_for(user, target):
            yield user
        elif "clang" in os.path.basename(user.program[-1]):
            yield Compiler(user.program, (*user.flags, f"--target={toolchain.triple}"))
    if target.architecture is host:
        if not is_cxx and any(name == "libc.so" or "musl" in name for name in target.needed):
            yield Compiler(("musl-gcc",))
        yield from (Compiler((own,)), Compiler((gnu,)))
    yield Compiler((f"{toolchain.triple}-{gnu}",))
    if host and toolchain.sibling == host.name:
        yield Compiler((own,), (toolchain.sibling_flag,))
    yield Compiler((llvm,), (f"--target={toolchain.triple}",))


def _builds_for(compiler: Compiler, target: ElfFile) -> bool:
    """Return whether a compiler says that it builds for a target's architecture."""
    toolchain = target.architecture.toolchain
    triple = run_tool("a fix", *compiler.program, *compiler.flags, "-dumpmachine")
    return bool(re.match(f"{toolchain.host_names}|{toolchain.triple.partition('-')[0]}(?![0-9])", triple))
