"""fence"""

import os
from collections.abc import Iterable

from markpatch.api import PathLike
from markpatch.checks.findings import Finding
from markpatch.checks.running import audit_file
from markpatch.elf.file import ElfFile
from markpatch.elf.opening import open_linked
from markpatch.errors import RefusedError
from markpatch.model import Outcome
from markpatch.rewrite.output import Source, choose_destination, write_copy
from markpatch.sites import find_markers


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
    from markpatch.rewrite.fences import FencePlan
    from markpatch.rewrite.verification import check_extended

    where = os.fspath(path)
    destination = choose_destination(where, output, in_place, dry_run)
    elf, status = open_linked(where)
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
    edits = plan.edits()

    def check(temporary: str) -> None:
        if plan.extension:
            check_extended(elf, temporary)
        if faults and (left := _unordered(audit_file(_reopened(where, temporary)))):
            raise RefusedError(f"{where}: the repaired file still fails the audit: {left[0].message}")

    notices = [f"{where}: not repaired: {f.message}" for f in findings if f.rule in ("undecided", "restore-saved")]
    all_edits = plan.extension.edits(edits) if plan.extension else edits
    if plan.extension:
        notices += plan.extension.notices
    if destination is not None:
        notices += write_copy(Source(where, elf.data, status), all_edits, destination, check)
    repaired = tuple(sorted({fault.marker for fault in faults if fault.marker}))
    return Outcome(repaired, tuple(edits + plan.additions), tuple(notices), repaired)


def _unordered(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.rule.endswith("-unordered")]


def _reopened(name: str, temporary: str) -> ElfFile:
    return ElfFile(name, open_linked(temporary)[0].data)
