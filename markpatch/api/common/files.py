"""What the verbs that change a file share."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from markpatch.api import PathLike
from markpatch.classes import replace
from markpatch.elf.file import map_file
from markpatch.elf.opening import is_linked
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.model import Outcome
from markpatch.targets.file.target import FileTarget

if TYPE_CHECKING:
    from markpatch.targets.file.named_patches import FilePatches
    from markpatch.targets.objects.changes import ObjectChanges
    from markpatch.targets.objects.named_patches import ObjectPatches
    from markpatch.targets.objects.target import ObjectTarget

StoredTarget: TypeAlias = "FileTarget | ObjectTarget"


def destination_of(path: str, output: PathLike | None, in_place: bool, dry_run: bool) -> str | None:
    """Return the path to which the result is written, or None for a dry run."""
    if (output is not None) + in_place + dry_run != 1:
        raise MarkpatchError(f"{path}: give exactly one of an output, in_place and dry_run")
    return None if dry_run else os.fspath(path if output is None else output)


def change_file(
    path: str, destination: str | None, job: Callable[[StoredTarget], Outcome], libraries: Sequence[str] = ()
) -> Outcome:
    """Run a job on the file as a target. A file that grows is read back before it gets its name."""
    if is_linked(path, map_file(path)[0]):
        if not libraries:
            return job(_linked_target(path, destination))
        from markpatch.targets.process.launch.startup_libraries import plan_startup_libraries

        plan = plan_startup_libraries(path, destination, libraries)
        with plan.installed() if destination else contextlib.nullcontext():
            return job(_linked_target(path, destination, plan.names))
    if libraries:
        raise RefusedError(f"{path}: only a linked file can load a library; name the library when you link")
    from markpatch.targets.objects.target import ObjectTarget

    target = ObjectTarget(path, destination, _rewrite)
    try:
        outcome = job(target)
    except MarkpatchError as error:
        error.args = tuple(_for_users(target, line) for line in error.lines())
        raise
    return replace(outcome, notices=tuple(_for_users(target, notice) for notice in outcome.notices))


def patches_of(stored: StoredTarget) -> "FilePatches | ObjectPatches":
    """Return a file as the holder of named patches."""
    if isinstance(stored, FileTarget):
        from markpatch.targets.file.named_patches import FilePatches

        return FilePatches(stored)
    from markpatch.targets.objects.named_patches import ObjectPatches

    return ObjectPatches(stored)


def _linked_target(path: str, destination: str | None, libraries: Sequence[str] = ()) -> FileTarget:
    target = FileTarget(path, destination, libraries)
    target.checks.append(functools.partial(_check_extension, target))
    return target


def _for_users(target: "ObjectTarget", message: str) -> str:
    """Rewrite a message that starts with an object file's path, with SECTION+OFFSET for our made-up addresses."""
    from markpatch.analysis.object_text import with_places

    elf = next((elf for elf in target.images() if message.startswith(f"{elf.path}:")), None)
    return message if elf is None else f"{elf.path}{with_places(elf, message.removeprefix(elf.path))}"


def _check_extension(target: FileTarget, temporary: str) -> None:
    """Read back a written file that has got an added segment, before it gets its name."""
    if target.is_extended:
        from markpatch.targets.file.verification import check_extended

        check_extended(target.original, temporary)


def _rewrite(changes: "ObjectChanges", data: bytes) -> bytes:
    """Lay out an object file that grows. LIEF is imported only here, as that takes longer than most jobs."""
    try:
        from markpatch.targets.objects.layout import rewrite
    except ImportError as error:
        raise RefusedError(
            f"{changes.elf.path}: must grow, which takes LIEF, and this host has none ({error}); "
            "change the file on another host, or change the linked file"
        ) from error
    return rewrite(changes, data)
