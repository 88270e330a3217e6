"""Refuses to put a patch in or take it out where that would disturb a trace, a debugger or another patch."""

from collections.abc import Iterable, Iterator, Sequence

from markpatch.classes import NamedTuple
from markpatch.elf.image import overlap
from markpatch.errors import RefusedError
from markpatch.patching.steps import SetBytes
from markpatch.patching.target import Patch
from markpatch.probes.tail_calls import address_of_mark
from markpatch.targets.process.live_patches.records import LivePart, PartRecord, WriteKind
from markpatch.targets.process.modules import Module
from markpatch.targets.process.patch_sets import PatchSets

_LANDING_PAD_SIZE = 4  # A PLT entry's jump may follow one.


class _Taken(NamedTuple):
    """Some bytes of a module that have been changed."""

    span: range
    by: str  # for messages
    way_out: str


def _taken_by_probes(patch_sets: PatchSets) -> Iterator[_Taken]:
    for write in patch_sets.to_undo:
        span = range(write.address, write.address + len(write.new))
        yield _Taken(span, f"the probe '{write.subject}'", "end the trace, or disable the probe, first")


def _taken_by_patches(module: Module, parts: Iterable[LivePart]) -> Iterator[_Taken]:
    for part in parts:
        if part.is_in_place and part.module is module:
            name = part.record.name
            yield from (_Taken(write.span, f"the patch '{name}'", "revert that first") for write in part.record.writes)


def explain_changed(
    module: Module, spans: Iterable[range], patch_sets: PatchSets, parts: Iterable[LivePart]
) -> list[str]:
    """Return a message for each probe or patch that has changed any of some bytes."""
    taken = [*_taken_by_probes(patch_sets), *_taken_by_patches(module, parts)]
    found = (each for span in spans for each in taken if overlap(each.span, span))
    return list(dict.fromkeys(f"{module.path}: {each.by} has changed the same code; {each.way_out}" for each in found))


def check_untraced(module: Module, record: PartRecord, patch_sets: PatchSets, added: range = range(0)) -> None:
    """Raise RefusedError if a function that a part changes has probes. They were planned for the code that it has.

    `added` are the run-time addresses of the part's own code, if that is in use.
    """
    own_code = range(added.start - module.bias, added.stop - module.bias)
    for taken in _taken_by_probes(patch_sets):
        if any(overlap(taken.span, function) for function in record.functions):
            raise RefusedError(
                f"{module.path}: {taken.by} is in a function that '{record.name}' changes; {taken.way_out}"
            )
        if taken.span.start in own_code:
            raise RefusedError(f"{module.path}: {taken.by} is in the code of '{record.name}'; {taken.way_out}")


def _check_no_call_is_followed(module: Module, record: PartRecord, patch_sets: PatchSets) -> None:
    """Raise RefusedError if a trace awaits the return of an import whose calls a part leads elsewhere."""
    for key in patch_sets.listeners():
        if key.is_import_mark:
            entry = address_of_mark(key)
            for write in record.writes:
                if write.address - entry in (0, _LANDING_PAD_SIZE):
                    raise RefusedError(
                        f"{module.path}: cannot patch {write.subject}: a trace follows a tail call through it; "
                        "end the trace first"
                    )


def check_free(module: Module, record: PartRecord, patch_sets: PatchSets, parts: Sequence[LivePart]) -> None:
    """Raise RefusedError unless a new part and all that a module has already keep out of each other's way."""
    if messages := explain_changed(module, (write.span for write in record.writes), patch_sets, parts):
        raise RefusedError(*messages)
    check_untraced(module, record, patch_sets)
    _check_no_call_is_followed(module, record, patch_sets)
    for taken in (*_taken_by_probes(patch_sets), *_taken_by_patches(module, parts)):
        if inside := record.resume_points.intersection(taken.span[1:]):
            raise RefusedError(
                f"{module.path}: '{record.name}' would branch to {min(inside):#x}, which {taken.by} has displaced; "
                f"{taken.way_out}"
            )
    for write in record.writes:
        if module.read(write.address, len(write.old)) != write.old:
            raise RefusedError(
                f"{module.path}: cannot patch {write.subject}: the code at {write.address:#x} is not as in the file; "
                "is another tracer using it?"
            )
        if write.kind is WriteKind.CODE and (inside := patch_sets.resume_points.intersection(write.span[1:])):
            raise RefusedError(
                f"{module.path}: cannot patch {write.subject}: the code of an earlier trace or patch leads to "
                f"{min(inside):#x}"
            )


def check_apart_from_hooks(module: Module, record: PartRecord, hooks: Iterable[Patch]) -> None:
    """Raise RefusedError if the hooks for unwinders, which go in together with a part, need any of its code."""
    own = [*(write.span for write in record.writes), *record.functions]
    for hook in hooks:
        assert isinstance(hook.image, Module)
        for step in hook.steps if hook.image.span == module.span else ():
            changed = range(step.address, step.address + len(step.new)) if isinstance(step, SetBytes) else range(0)
            if any(overlap(changed, span) for span in own):
                raise RefusedError(
                    f"{module.path}: '{record.name}' changes code that markpatch must hook, so that exceptions can "
                    f"pass through added code ({step.subject})"
                )
