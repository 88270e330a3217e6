"""fence"""

import functools
import os
from collections.abc import Iterable

from markpatch.api import PathLike
from markpatch.api.files import file_target
from markpatch.checks.findings import Finding
from markpatch.checks.running import audit_file
from markpatch.elf.file import ElfFile
from markpatch.elf.opening import open_linked
from markpatch.errors import RefusedError
from markpatch.markers import find_markers
from markpatch.model import Outcome
from markpatch.patching.fences import FencePlan
from markpatch.patching.target import Patch


def fence(
    path: PathLike,
    *,
    output: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    before: int | Iterable[int] = (),
) -> Outcome:
    """Insert the barriers that the audit finds missing, all of them or none.

    With `before`, insert a full barrier before each of those instructions instead.
    """
    where = os.fspath(path)
    target = file_target(where, output, in_place, dry_run)
    elf = target.elf
    addresses = [before] if isinstance(before, int) else list(before)
    findings = [] if addresses else audit_file(elf)
    faults = _unordered(findings)
    if hopeless := [
        f"{where}: cannot be repaired: {f.message} (at {f.address:#x}); {f.fix}" for f in faults if not f.repair
    ]:
        raise RefusedError(*hopeless)
    plan = FencePlan(elf, find_markers(elf))
    plan.repair(fault.repair for fault in faults if fault.repair)
    for address in addresses:
        plan.full_barrier(elf.code_address(address))
    if faults:
        target.checks.append(functools.partial(_check_repaired, where))
    committed = target.commit([Patch(elf, plan.steps(target))])
    notices = [f"{where}: not repaired: {f.message}" for f in findings if f.rule in ("undecided", "restore-saved")]
    repaired = tuple(sorted({fault.marker for fault in faults if fault.marker}))
    return Outcome(repaired, tuple(committed.edits), tuple(notices + committed.notices), repaired)


def _unordered(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.rule.endswith("-unordered")]


def _check_repaired(name: str, temporary: str) -> None:
    if left := _unordered(audit_file(ElfFile(name, open_linked(temporary)[0].data))):
        raise RefusedError(f"{name}: the repaired file still fails the audit: {left[0].message}")
