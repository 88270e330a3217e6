"""`enable` switches markers on, in a file or in a running process."""

import functools
import os
from collections.abc import Sequence

from markpatch.analysis.seccomp_use import installs_filter, installs_filter_with_libraries
from markpatch.api import PathLike
from markpatch.api.common.files import change_file, destination_of
from markpatch.api.common.process_switches import switch_family
from markpatch.elf.file import ElfFile
from markpatch.elf.objects import ObjectFile
from markpatch.errors import MarkpatchError
from markpatch.model import Outcome
from markpatch.patching.marker_switcher import Wanted
from markpatch.patching.selectors import parse_selector
from markpatch.patching.switch import Request, switch
from markpatch.patching.target import Target
from markpatch.progress import working
from markpatch.targets.process.module_cache import ModuleCache
from markpatch.targets.process.procfs.maps import has_unknown_filter
from markpatch.targets.process.standard_error import stderr_problem
from markpatch.targets.process.target import ProcessTarget


@working("enabling")
def enable(
    path: PathLike,
    *patterns: str,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    inline: bool = False,
    probe: str | None = None,
    format: str | None = None,
    load: Sequence[PathLike] = (),
    despite_seccomp: bool = False,
) -> Outcome:
    """Switch on the markers that match, all of them or none. A flag is switched only by its exact name.

    Give one of `output`, `in_place` and `dry_run`. The markers call the built-in probe, unless
    `inline` chooses the one compiled into each site, or `probe` names a function of the file.

    USDT probes print their operands with the format of a `PATTERN=FORMAT`, else with `format`, or
    else as numbers. Of those that only a glob matches, any that cannot be patched are left off and
    named in the notices. `load` are libraries that the file is to load at start. If one needs the
    runtime and does not link it, the file also loads a libmarkpatch.so that is written beside that library.

    A file that installs a seccomp filter is not made to print, unless `despite_seccomp` says that the filter allows it.
    """
    where = os.fspath(path)
    wanted = _wanted_state(where, inline, probe)
    libraries = [os.fspath(library) for library in ([load] if isinstance(load, str | os.PathLike) else load)]
    selectors = list(map(parse_selector, patterns)) if patterns or not libraries else None
    request = Request(selectors, wanted, probe, format, loads_libraries=bool(libraries))
    job = functools.partial(_enable_file, request, despite_seccomp)
    return change_file(where, destination_of(where, output, in_place, dry_run), job, libraries)


def _enable_file(request: Request, despite_seccomp: bool, target: Target) -> Outcome:
    if request.prints and not despite_seccomp:
        request = request._replace(is_confined=functools.partial(_installs_filter, target))
    return switch(target, request)


def _installs_filter(target: Target) -> bool:
    """Return whether the target's code, or a library that it needs, installs a seccomp filter.

    Unlinked object files are not examined.
    """
    files = [image.stored for image in target.images()]
    linked = [file for file in files if isinstance(file, ElfFile) and not isinstance(file, ObjectFile)]
    return any(map(installs_filter if target.is_running else installs_filter_with_libraries, linked))


@working("enabling")
def enable_process(
    pid: int,
    *patterns: str,
    inline: bool = False,
    probe: str | None = None,
    dry_run: bool = False,
    format: str | None = None,
    children: bool = False,
    despite_seccomp: bool = False,
) -> Outcome:
    """Switch on the markers and USDT probes that match in a running process, all of them or none.

    Its files do not change. With `children` its descendants are switched too, each in its turn; one
    that cannot be is named in the notices. A flag is switched only by its exact name, at all its sites at once.
    """
    wanted = _wanted_state(f"process {pid}", inline, probe)
    request = Request(list(map(parse_selector, patterns)), wanted, probe, format)
    return switch_family(
        pid, request, _enable_in_process, ModuleCache(despite_seccomp), dry_run=dry_run, children=children
    )


def _enable_in_process(target: ProcessTarget, request: Request) -> Outcome:
    """Switch markers on in one process. For the built-in probe, first find out whether it could print safely."""
    if request.prints:
        is_confined = functools.partial(_is_confined, target)
        request = request._replace(stderr_problem=stderr_problem(target.process.pid), is_confined=is_confined)
    return switch(target, request)


def _is_confined(target: ProcessTarget) -> bool:
    """Return whether a process has or installs a seccomp filter that the user has not vouched for."""
    if target.module_cache.despite_seccomp:
        return False
    return has_unknown_filter(target.process.pid) or _installs_filter(target)


def _wanted_state(where: str, inline: bool, probe: str | None) -> Wanted:
    if inline and probe is not None:
        raise MarkpatchError(f"{where}: a marker runs either its inline probe or a named one, not both")
    return "inline" if inline else "call"
