"""`revert` takes a named patch out again."""

import functools
import os
from collections.abc import Iterable

from markpatch.api import PathLike
from markpatch.api.common.files import StoredTarget, change_file, destination_of, patches_of
from markpatch.model import NamedPatch, Outcome
from markpatch.progress import working


@working("reverting")
def revert(
    name: str,
    path: PathLike | None = None,
    *,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    pid: int | Iterable[int] | None = None,
    children: bool = False,
    module: str | None = None,
    wait: bool = True,
    despite_seccomp: bool = False,
) -> Outcome:
    """Take the patch of some name out of a linked or relocatable file, or out of running processes. Others stay.

    For a file, give one of `output`, `in_place` and `dry_run`. `pid` and what follows it are as for `patch`.
    """
    if path is None or pid is not None or children or module is not None or not wait:
        from markpatch.api.common.live_patches import LiveOptions, process_ids, revert_processes

        pids = process_ids(path, pid, has_destination=output is not None or in_place)
        return revert_processes(name, LiveOptions(pids, children, module, wait, dry_run, despite_seccomp))
    where = os.fspath(path)
    return change_file(where, destination_of(where, output, in_place, dry_run), functools.partial(_revert_file, name))


def _revert_file(name: str, stored: StoredTarget) -> Outcome:
    target = patches_of(stored)
    records = [record for elf in stored.images() for record in target.earlier_patches(elf) if record.name == name]
    committed, places = target.revert(name), tuple(place for record in records for place in record.places)
    return Outcome((), tuple(committed.edits), tuple(committed.notices), patch=NamedPatch(name, places))
