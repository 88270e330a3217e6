"""The part of the audit that `enable` runs first."""

from collections.abc import Sequence

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.checks import placement
from markpatch.checks.bad_targets import bad_targets
from markpatch.checks.fast_path import is_obviously_sound
from markpatch.checks.sites import sites_in_code
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.model import Marker


def check_switchable(elf: ElfFile, everything: Sequence[Marker], chosen: Sequence[Marker], state: str) -> list[str]:
    """Refuse markers whose switch to `state` would do nothing or crash. Returns notices of what is unsure."""
    refusals, notices = {}, {}
    analysis = ProgramAnalysis(Program(elf), everything)
    doubtful = [marker for marker in chosen if not is_obviously_sound(analysis, marker)]
    for it in sites_in_code(analysis, doubtful):
        findings = [finding for target, finding in bad_targets(it) if target == state]
        findings += placement.dispatch_folded(it)
        if state == "call" and not findings:
            findings += placement.call_folded(it)
        for finding in findings:
            if finding.severity == "error":
                refusals[it.name] = (
                    f"{elf.path}: cannot switch '{it.name}': {finding.message} [{finding.rule}]; {finding.fix}"
                )
            else:
                notices[it.name] = f"{elf.path}: '{it.name}': {finding.message}"
    if refusals:
        raise RefusedError(*refusals.values())
    return list(notices.values())
