"""Builds our freestanding C as blocks that run at any address: the dispatchers, and the tracing agent.

The print guard for object files is built and found in the same way, but stays an object for the user's linker.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from markpatch.arch.interface import Architecture
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.native.compiler import Compiler, CompilerError, compilers_for, run_tool
from markpatch.resources import c_files, c_source_dir, include_dir, packaged_file

if TYPE_CHECKING:
    from pathlib import Path

DISPATCHER, CALL_DISPATCHER, TRACING_AGENT = "dispatcher", "call_dispatcher", "tracing_agent"
LINKED_GUARD = "print_guard.o"
# The folders of c_src from which each block is compiled.
BLOCKS = {
    DISPATCHER: ("dispatcher",),
    CALL_DISPATCHER: ("call_dispatcher",),
    TRACING_AGENT: ("dispatcher", "recorder", "tracing_agent"),
}

_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIE", "-ffreestanding", "-fbuiltin", "-fno-strict-aliasing"),
    *("-fvisibility=hidden", "-fno-stack-protector", "-fno-jump-tables", "-U_FORTIFY_SOURCE"),
    *("-g", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables"),  # so that every architecture gives a .debug_frame
    *("-nostdlib", "-static", "-Wl,--build-id=none,--entry=0"),
)
_OBJECT_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIC", "-ffreestanding", "-fbuiltin", "-fvisibility=hidden"),
    *("-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fasynchronous-unwind-tables", "-fno-lto", "-g0", "-c"),
)


def compile_block(name: str, architecture: Architecture, compiler: Compiler, output: Path) -> None:
    """Compile and link one block. Raises CompilerError, also if the compiler builds for another architecture."""
    sources = c_source_dir() / "dispatcher"
    arguments: list[str | Path]
    if name == LINKED_GUARD:
        arguments = [*_OBJECT_FLAGS, *c_files("print_guard")]
    else:
        folders = dict.fromkeys(["dispatcher", *BLOCKS[name]])  # Every block has the dispatcher's assembly.
        assembly = [c_source_dir() / folder / "arch" / f"{architecture.name}.S" for folder in folders]
        inputs = [*c_files(*BLOCKS[name]), *(path for path in assembly if path.exists())]
        arguments = [*_FLAGS, "-T", sources / "link.ld", *inputs]
    flags = [*architecture.toolchain.freestanding_flags, f"-I{include_dir()}"]
    run_tool(f"the {name}", *compiler.program, *compiler.flags, *arguments, *flags, "-o", output)
    if _opened(output).architecture is not architecture:
        raise CompilerError(f"`{compiler}` does not build for {architecture.name}")


def block_for(name: str, architecture: Architecture, where: str) -> ElfFile:
    """Return a block from the package, or else compile it once and cache it.

    `where` names the file that needs the block, for error messages.
    """
    if packaged := packaged_file(architecture.name, name):
        return _opened(packaged)
    why = [
        f"this installation has no added code for {architecture.name}, and there is no C compiler for it; "
        f"install {architecture.toolchain.triple}-gcc, or clang and lld"
    ]
    for compiler in compilers_for(architecture):
        try:
            return _compiled(name, architecture, compiler)
        except CompilerError as error:
            why = error.lines()
    raise RefusedError(f"{where}: {why[0]}", *why[1:])


def _compiled(name: str, architecture: Architecture, compiler: Compiler) -> ElfFile:
    """Return a block from the cache, and compile it first if need be."""
    from markpatch.native.cache import cached_or_temporary, identity

    build = functools.partial(compile_block, name, architecture, compiler)
    recipe = [architecture.name, architecture.toolchain, _FLAGS, _OBJECT_FLAGS, identity(compiler)]
    with cached_or_temporary(name, recipe, build) as path:
        return _opened(path)


def _opened(path: str | Path) -> ElfFile:
    with open(path, "rb") as file:
        return ElfFile(str(path), file.read())
