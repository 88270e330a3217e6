"""`disable` switches markers off, in a file or in a running process."""

import functools
import os

from markpatch.api import PathLike
from markpatch.api.common.files import change_file, destination_of
from markpatch.api.common.process_switches import switch_family
from markpatch.model import Outcome
from markpatch.patching.selectors import parse_selector
from markpatch.patching.switch import Request, switch
from markpatch.progress import working
from markpatch.targets.process.module_cache import ModuleCache


@working("disabling")
def disable(
    path: PathLike,
    *patterns: str,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Switch off the markers that match, undoing every edit that `enable` made for them.

    A flag is switched only by its exact name.
    """
    where = os.fspath(path)
    job = functools.partial(switch, request=Request(list(map(parse_selector, patterns)), "off"))
    return change_file(where, destination_of(where, output, in_place, dry_run), job)


@working("disabling")
def disable_process(pid: int, *patterns: str, dry_run: bool = False, children: bool = False) -> Outcome:
    """Switch off the markers and USDT probes that match in a running process.

    A marker that a trace records, or that has probes attached through the runtime, stays on. A flag is switched only
    by its exact name, at all its sites at once.
    """
    request = Request(list(map(parse_selector, patterns)), "off")
    return switch_family(pid, request, switch, ModuleCache(), dry_run=dry_run, children=children)
