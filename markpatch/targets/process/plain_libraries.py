"""Finds the modules of a process in which a trace of markers and USDT probes need not search."""

from collections.abc import Iterator

from markpatch.analysis.go_code import is_go
from markpatch.markers import find_markers, usdt
from markpatch.markers.runtimes import has_runtime
from markpatch.targets.process.lifecycle_hooks import lifecycle_hooks
from markpatch.targets.process.modules import Module, Process
from markpatch.targets.process.open_files import FileVersion


def hookless_executable(modules: list[Module]) -> Iterator[FileVersion]:
    """Yield the executable among a process's modules, if it has no lifecycle hook."""
    for module in modules[:1]:
        if module.is_executable and module.file and not any(lifecycle_hooks(module.file)):
            yield module.version


def plain_libraries(process: Process, modules: list[Module]) -> Iterator[FileVersion]:
    """Yield the libraries that have no marker, USDT probe, lifecycle hook, runtime or Go code, from the last.

    These are the things that `ProbeMatcher` looks for. A library whose file cannot be opened is not plain.
    """
    for module in reversed(modules):
        if module.is_executable or module.architecture is not process.architecture or not (file := module.file):
            continue
        if is_go(file) or file.section_named(usdt.SECTION) or has_runtime(module):  # These are quick to tell.
            continue
        if not find_markers(file) and not any(lifecycle_hooks(file)):
            yield module.version
