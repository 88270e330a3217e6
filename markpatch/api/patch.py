"""`patch` puts the user's code in a file or in running processes."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping

from markpatch.api import PathLike
from markpatch.api.common.files import StoredTarget, change_file, destination_of, patches_of
from markpatch.errors import MarkpatchError
from markpatch.model import Outcome
from markpatch.patching.located_patches import PatchAtPlace
from markpatch.patching.named_patch import PatchRequest, PatchTarget, build_patch, outcome_of
from markpatch.patching.places import place_text
from markpatch.progress import working
from markpatch.targets.file.target import FileTarget


@working("patching")
def patch(
    path: PathLike | None,
    patches: Iterable[PatchAtPlace] = (),
    *,
    fixes: Iterable[PathLike] = (),
    name: str | None = None,
    defines: Mapping[str, str | int] | None = None,
    ignore_copies: bool = False,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    pid: int | Iterable[int] | None = None,
    children: bool = False,
    module: str | None = None,
    wait: bool = True,
    despite_seccomp: bool = False,
) -> Outcome:
    """Put a named patch in a linked or relocatable file, or in running processes: all of it, or nothing.

    For a file, give one of `output`, `in_place` and `dry_run`. Every place refers to the file as it was before any
    patch. For processes, give None as the path, and `pid`. With `children` their descendants are patched too. `module`
    is a pattern for the executable or the libraries to look in. Without `wait`, the patch goes in even under a thread
    that is in a function which changes.
    """
    where = "patch" if path is None else os.fspath(path)
    at_places = [patches] if isinstance(patches, PatchAtPlace) else list(patches)
    fix_paths = [os.fspath(fix) for fix in ([fixes] if isinstance(fixes, str | os.PathLike) else fixes)]
    if not at_places and not fix_paths:
        raise MarkpatchError(f"{where}: no patch was given")
    if name is None:
        name = os.path.splitext(os.path.basename(fix_paths[0]))[0] if fix_paths else place_text(at_places[0].place)
    if not name:
        raise MarkpatchError(f"{where}: a patch's name cannot be empty")
    request = PatchRequest(name, at_places, fix_paths, defines or {}, ignore_copies, despite_seccomp)
    if path is None or pid is not None or children or module is not None or not wait:
        from markpatch.api.common.live_patches import LiveOptions, patch_processes, process_ids

        pids = process_ids(path, pid, has_destination=output is not None or in_place)
        return patch_processes(request, LiveOptions(pids, children, module, wait, dry_run, despite_seccomp))
    destination = destination_of(where, output, in_place, dry_run)
    if destination and os.path.exists(destination):
        for fix in fix_paths:
            if os.path.exists(fix) and os.path.samefile(fix, destination):
                raise MarkpatchError(f"{destination}: is a FIX, which the output would overwrite")
    return change_file(where, destination, functools.partial(_patch_file, request))


def _patch_file(request: PatchRequest, stored: StoredTarget) -> Outcome:
    with stored.copying_ahead() if request.fixes and isinstance(stored, FileTarget) else contextlib.nullcontext():
        return _apply(request, patches_of(stored))


def _apply(request: PatchRequest, target: PatchTarget) -> Outcome:
    parts = build_patch(request, target)
    return outcome_of(request.name, parts, target.commit(request.name, parts))
