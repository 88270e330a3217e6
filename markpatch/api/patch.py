"""`patch` puts the user's assembly in a file."""

import functools
import os
from collections.abc import Iterable, Sequence

from markpatch.api import PathLike
from markpatch.api.common.files import StoredTarget, change_file, destination_of
from markpatch.arch.assembler import start_assembler
from markpatch.elf.file import ElfFile
from markpatch.errors import MarkpatchError, RefusedError
from markpatch.markers import find_markers
from markpatch.model import Bytes, Insert, Outcome, Replace
from markpatch.patching.payloads.rewrites import Rewrites
from markpatch.patching.places import find_place
from markpatch.patching.target import Patch
from markpatch.progress import tracked, working


@working("patching")
def patch(
    path: PathLike,
    patches: Iterable[Replace | Insert | Bytes],
    *,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
) -> Outcome:
    """Put assembly or bytes into a linked or relocatable file: all the patches, or none.

    Give one of `output`, `in_place` and `dry_run`. Every place refers to the file as it was before any patch.
    """
    where, wanted = os.fspath(path), [patches] if isinstance(patches, Replace | Insert | Bytes) else list(patches)
    if not wanted:
        raise MarkpatchError(f"{where}: no patch was given")
    return change_file(where, destination_of(where, output, in_place, dry_run), functools.partial(_apply, wanted))


def _apply(patches: Sequence[Replace | Insert | Bytes], target: StoredTarget) -> Outcome:
    plans: dict[ElfFile, Rewrites] = {}
    refusals: list[str] = []
    with start_assembler() as assembler:
        for wanted in tracked(patches, "assembling"):
            try:
                elf, address = find_place(target.name, target.images(), wanted.place, isinstance(wanted, Bytes))
                if elf not in plans:
                    plans[elf] = Rewrites(elf, find_markers(elf), assembler)
                plans[elf].add(address, wanted)
            except RefusedError as error:
                refusals += error.lines()
    if refusals:
        raise RefusedError(*dict.fromkeys(refusals))
    committed = target.commit([Patch(elf, plan.steps(target)) for elf, plan in plans.items()])
    return Outcome((), tuple(committed.edits), tuple(committed.notices))
