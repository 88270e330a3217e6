"""enable and disable, in a file or a running process"""

import os
from collections.abc import Sequence

from markpatch.api import PathLike
from markpatch.api.files import file_target
from markpatch.elf.opening import open_linked
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.model import Outcome
from markpatch.patching.choosing import Selector, parse_selector
from markpatch.patching.sites import Wanted
from markpatch.patching.switching import Request, switch
from markpatch.targets.process.target import change_process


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
) -> Outcome:
    """Switch on the markers that match, all of them or none.

    Give one of `output`, `in_place` and `dry_run`. The markers call the built-in probe, unless
    `inline` chooses the one compiled into each site, or `probe` names a function of the file.

    USDT probes print their operands with the format of a `PATTERN=FORMAT`, else with `format`, or
    else as numbers. Of those that only a glob matches, any that cannot be patched are left off and
    named in the notices. `load` are libraries that the file is to load at start.
    """
    where = os.fspath(path)
    wanted = _wanted_state(where, inline, probe)
    libraries = [_library_name(where, library) for library in ([load] if isinstance(load, str | os.PathLike) else load)]
    selectors = list(map(parse_selector, patterns)) if patterns or not libraries else None
    return switch(file_target(where, output, in_place, dry_run, libraries), Request(selectors, wanted, probe, format))


def disable(
    path: PathLike,
    *patterns: str,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Switch off the markers that match, undoing every edit that `enable` made for them."""
    request = Request(list(map(parse_selector, patterns)), "off")
    return switch(file_target(os.fspath(path), output, in_place, dry_run), request)


def enable_process(
    pid: int, *patterns: str, inline: bool = False, probe: str | None = None, dry_run: bool = False
) -> Outcome:
    """Switch on the markers that match in a running process, all of them or none. Its files do not change."""
    wanted = _wanted_state(f"process {pid}", inline, probe)
    return _switch_process(pid, Request(list(map(Selector, patterns)), wanted, probe), dry_run)


def disable_process(pid: int, *patterns: str, dry_run: bool = False) -> Outcome:
    """Switch them off. A marker with probes attached through the runtime stays on for those."""
    return _switch_process(pid, Request(list(map(Selector, patterns)), "off"), dry_run)


def _switch_process(pid: int, request: Request, dry_run: bool) -> Outcome:
    return change_process(pid, lambda target: switch(target, request), dry_run)


def _wanted_state(where: str, inline: bool, probe: str | None) -> Wanted:
    if inline and probe is not None:
        raise MarkpatchError(f"{where}: a marker runs either its inline probe or a named one, not both")
    return "inline" if inline else "call"


def _library_name(where: str, library: PathLike) -> str:
    """A file is recorded by its full path. Anything else without a slash is left for the dynamic linker to find."""
    name = os.fspath(library)
    if name.startswith(("$ORIGIN", "${ORIGIN}")) or ("/" not in name and not os.path.exists(name) and ".so" in name):
        return name
    target, loaded = open_linked(where)[0], open_linked(name)[0]
    if loaded.architecture is not target.architecture or loaded.is_program:
        raise RefusedError(f"{name}: is not a shared library for the machine of {where}")
    return os.path.abspath(name)
