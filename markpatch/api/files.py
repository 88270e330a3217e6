"""What the verbs that change a file share."""

import functools
import os
from collections.abc import Sequence

from markpatch.api import PathLike
from markpatch.errors import MarkpatchError
from markpatch.targets.file.target import FileTarget


def file_target(
    path: str, output: PathLike | None, in_place: bool, dry_run: bool, libraries: Sequence[str] = ()
) -> FileTarget:
    """The file as a target. If it is extended, the result is read back before it gets its name."""
    if (output is not None) + in_place + dry_run != 1:
        raise MarkpatchError(f"{path}: give exactly one of an output, in_place and dry_run")
    target = FileTarget(path, None if dry_run else os.fspath(path if output is None else output), libraries)
    target.checks.append(functools.partial(_check_extension, target))
    return target


def _check_extension(target: FileTarget, temporary: str) -> None:
    if target.is_extended:  # only then is pyelftools worth importing
        from markpatch.targets.file.verification import check_extended

        check_extended(target.elf, temporary)
