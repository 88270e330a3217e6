"""Compiles c_src/usdt for the target, and puts it in a file."""

import functools
import itertools
import os
import platform
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from markpatch.elf.file import ElfFile
from markpatch.elf.unwind import read_entries
from markpatch.errors import RefusedError
from markpatch.resources import c_source_dir, include_dir
from markpatch.rewrite.extension import Extension
from markpatch.usdt.machine import ProbeMachine

_FLAGS = (
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-fPIE", "-ffreestanding", "-fbuiltin", "-mgeneral-regs-only"),
    *("-fvisibility=hidden", "-fno-stack-protector", "-fno-jump-tables", "-fasynchronous-unwind-tables"),
    *("-U_FORTIFY_SOURCE", "-nostdlib", "-static", "-Wl,--build-id=none,--entry=0"),
)


class FileFacts(NamedTuple):
    """A struct file, with addresses for its offsets. None is what the file does not have."""

    phase: int
    state_cache: int
    errno_function: int | None = None
    errno_slot: int | None = None
    errno_offset: int = 0
    iterate_slot: int | None = None
    next_init: int | None = None
    next_fini: int | None = None


class Support(NamedTuple):
    enter: int
    init: int
    fini: int


def _compilers(machine: ProbeMachine) -> Iterator[list[str]]:
    if machine.triple.startswith(platform.machine()):
        try:
            words = shlex.split(os.environ.get("CC", ""))
        except ValueError as error:
            raise RefusedError(f"cannot read the compiler command in $CC: {error}") from error
        # Its flags are for the user's own builds. -march, for one, would tie the patched file to this processor.
        yield list(itertools.takewhile(lambda word: not word.startswith(("-", "@")), words))
        yield ["cc"]
    yield [f"{machine.triple}-gcc"]
    yield ["clang", f"--target={machine.triple}", "-fuse-ld=lld"]


@functools.cache
def _compiled(machine: ProbeMachine) -> ElfFile | str:
    """The linked code, or why there is none."""
    sources = c_source_dir() / "usdt"
    why = f"there is no C compiler for {machine.isa}; install {machine.triple}-gcc, or clang and lld"
    for compiler in (compiler for compiler in _compilers(machine) if compiler and shutil.which(compiler[0])):
        with tempfile.TemporaryDirectory(prefix="markpatch-") as directory:
            output = Path(directory) / "support"
            inputs = [*sorted(sources.glob("*.c")), sources / f"{machine.isa}.S", f"-I{include_dir()}"]
            command = [*compiler, *_FLAGS, *machine.compiler_flags, "-T", sources / "link.ld", *inputs, "-o", output]
            result = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
            if result.returncode == 0:
                linked = ElfFile(str(output), output.read_bytes())
                if linked.section_named(".text") and linked.isa_at(0) == machine.isa:
                    return linked
            why = f"{compiler[0]} cannot compile the built-in probe: {result.stderr.strip()[:400]}"
    return why


def add_support(elf: ElfFile, extension: Extension, machine: ProbeMachine, facts: FileFacts) -> Support:
    linked = _compiled(machine)
    if isinstance(linked, str):
        raise RefusedError(f"{elf.path}: {linked}")
    text, frames = linked.section_named(".text"), linked.section_named(".eh_frame")
    assert text is not None and frames is not None  # link.ld makes them
    base = extension.add_code(linked.contents(text), 4096)  # adrp counts pages; the struct file comes first
    fields = [
        value if name == "errno_offset" else 0 if value is None else value - base - 4 * index
        for index, (name, value) in enumerate(facts._asdict().items())
    ]
    extension.rewrite_code(base, struct.pack(f"<{len(fields)}i", *fields))
    extension.add_frames(list(read_entries(linked.contents(frames), base + frames.address, linked.word)))
    starts = {}
    for function in linked.symbols.functions():
        name = (function.name or "").removeprefix("markpatch_")
        starts[name] = base + function.start
        extension.add_symbol(f"markpatch_{name}", starts[name], function.end - function.start)
    return Support(starts["enter"], starts["init"], starts["fini"])
