"""`fence` inserts memory barriers into a file."""

import functools
import os
from collections.abc import Iterable, Sequence

from markpatch.analysis.object_text import with_places
from markpatch.api import PathLike
from markpatch.api.common.files import StoredTarget, change_file, destination_of
from markpatch.checks.audit import audit_file
from markpatch.checks.findings import Finding
from markpatch.elf.compression import unpacked
from markpatch.elf.file import ElfFile, map_file
from markpatch.elf.opening import parse_all
from markpatch.errors import RefusedError
from markpatch.markers import find_markers
from markpatch.model import Outcome
from markpatch.patching.payloads.fences import Fences
from markpatch.patching.places import check_direct, find_place
from markpatch.patching.target import Patch
from markpatch.progress import working


@working("adding barriers")
def fence(
    path: PathLike,
    *,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    before: int | str | Iterable[int | str] = (),
) -> Outcome:
    """Insert the barriers that the audit finds missing, all of them or none.

    With `before`, insert a full barrier before each of those instructions instead. Each is a PLACE, as for `patch`.
    """
    where, places = os.fspath(path), [before] if isinstance(before, int | str) else list(before)
    job = functools.partial(_add_full_barriers, places) if places else _repair
    return change_file(where, destination_of(where, output, in_place, dry_run), job)


def _add_full_barriers(places: Sequence[int | str], target: StoredTarget) -> Outcome:
    plans: dict[ElfFile, Fences] = {}
    for place in places:
        elf, address = spot = find_place(target.name, target.images(), place)
        check_direct(spot, place)
        if elf not in plans:
            plans[elf] = Fences(elf, find_markers(elf))
        plans[elf].full_barrier(address)
    committed = target.commit([Patch(elf, plan.steps(target)) for elf, plan in plans.items()])
    return Outcome((), tuple(committed.edits), tuple(committed.notices))


def _repair(target: StoredTarget) -> Outcome:
    """Insert a barrier for each ordering fault that the audit finds. Refuses if any has no repair."""
    findings = {elf: audit_file(elf) for elf in target.images()}
    everything = [finding for own in findings.values() for finding in own]
    faults = _unordered(everything)
    if hopeless := [
        f"{f.path}: cannot be repaired: {f.message} (at {f.address:#x}); {f.fix}" for f in faults if not f.repair
    ]:
        raise RefusedError(*hopeless)
    patches = []
    for elf, own in findings.items():
        if repairs := [fault.repair for fault in _unordered(own) if fault.repair]:
            plan = Fences(elf, find_markers(elf))
            plan.repair(repairs)
            patches.append(Patch(elf, plan.steps(target)))
    if faults:
        target.checks.append(functools.partial(_check_repaired, target.name))
    committed = target.commit(patches)
    notices = [f"{f.path}: not repaired: {f.message}" for f in everything if f.rule in ("undecided", "restore-saved")]
    repaired = tuple(sorted({fault.marker for fault in faults if fault.marker}))
    return Outcome(repaired, tuple(committed.edits), tuple(notices + committed.notices), repaired)


def _unordered(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.rule.endswith("-unordered")]


def _check_repaired(name: str, temporary: str) -> None:
    """Audit the written file before it gets its name, and refuse it if an ordering fault is left."""
    for _, elf in parse_all(name, unpacked(name, map_file(temporary)[0])):
        if left := _unordered(audit_file(elf)):
            raise RefusedError(
                f"{elf.path}: the repaired file still fails the audit: {with_places(elf, left[0].message)}"
            )
