"""Decides whether markers can be switched in a process while its threads keep running (docs/live.md)."""

import os
from collections.abc import Iterable, Sequence

from markpatch.elf.file import ElfFile
from markpatch.markers.runtimes import has_runtime
from markpatch.patching.steps import MemoryEdit
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.procfs.maps import tracer_of


def must_stop(
    process: Process, modules: Sequence[Module], edits: Iterable[tuple[Module, Sequence[MemoryEdit]]]
) -> bool:
    """Return whether the threads must be stopped for these edits, which come with their modules.

    This is also true of a process under a debugger, so that the attempt to stop it gives the refusal.
    """
    edited = set()
    for module, own in edits:
        if not all(_is_one_store(module, edit) for edit in own):
            return True
        edited.add(module)
    if any(map(has_runtime, modules)) or tracer_of(process.pid):
        return True
    # Between our check and our write, a library could be closed and other memory take its place.
    return not edited <= _linked_at_start(modules) and any(map(_may_close_libraries, modules))


def _is_one_store(module: Module, edit: MemoryEdit) -> bool:
    """Return whether no thread can see the edit half made, though the kernel copies it with memcpy.

    That holds for one byte, and with some kernels for an instruction.
    """
    if sum(old != new for old, new in zip(edit.old, edit.new, strict=True)) <= 1:
        return True
    return module.architecture.is_written_whole(edit.offset, len(edit.new))


def _may_close_libraries(module: Module) -> bool:
    return module.file is None or module.file.imports("dlclose")


def _linked_at_start(modules: Sequence[Module]) -> set[Module]:
    """Return the executable and the libraries that it needs, as far as their names show that for certain."""
    linked = [module for module in modules if module.is_executable]
    for module in linked:
        if module.file is None:
            continue
        for name in module.file.needed:
            namesakes = [other for other in modules if other.file and _answers_to(other.file, name)]
            if len(namesakes) == 1 and namesakes[0] not in linked:
                linked += namesakes
    return set(linked)


def _answers_to(library: ElfFile, name: str) -> bool:
    return name == library.soname or os.path.basename(name) == os.path.basename(library.path)
