"""`revert` takes a named patch out again."""

import functools
import os

from markpatch.api import PathLike
from markpatch.api.common.files import StoredTarget, change_file, destination_of, patches_of
from markpatch.errors import MarkpatchError
from markpatch.model import Outcome
from markpatch.progress import working


@working("reverting")
def revert(
    name: str,
    path: PathLike | None = None,
    *,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Take the patch of some name out of a linked or relocatable file. Any other patches stay.

    Give one of `output`, `in_place` and `dry_run`.
    """
    if path is None:
        raise MarkpatchError(f"give the file from which to revert '{name}'")
    where = os.fspath(path)
    return change_file(where, destination_of(where, output, in_place, dry_run), functools.partial(_revert_file, name))


def _revert_file(name: str, stored: StoredTarget) -> Outcome:
    committed = patches_of(stored).revert(name)
    return Outcome((), tuple(committed.edits), tuple(committed.notices))
