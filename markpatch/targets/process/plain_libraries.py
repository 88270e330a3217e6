"""Finds the libraries of a process in which a trace of markers and USDT probes has nothing to do or to say."""

from collections.abc import Iterator

from markpatch.analysis.go_code import is_go
from markpatch.markers import find_markers
from markpatch.markers.runtimes import has_runtime
from markpatch.targets.process.lifecycle_hooks import lifecycle_hooks
from markpatch.targets.process.modules import FileVersion, Process


def plain_libraries(pid: int) -> Iterator[FileVersion]:
    """Yield the libraries that have no marker, USDT probe, lifecycle hook, runtime or Go code, from the last by name.

    These are the things that `ProbeMatcher` looks for. A library whose file cannot be opened is not plain.
    """
    with Process(pid) as process:
        for module in reversed(process.modules()):
            if module.is_executable or module.architecture is not process.architecture or not (file := module.file):
                continue
            if not (is_go(file) or has_runtime(module) or find_markers(file) or any(lifecycle_hooks(file))):
                yield module.version
