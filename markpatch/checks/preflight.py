"""The part of the audit that `enable` runs before it switches a marker."""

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
    """Raise RefusedError if switching the chosen markers to `state` would do nothing or would crash.

    `everything` is all of the file's markers. Returns notices about the checks that could not be decided.
    """
    refusals, notices = {}, {}
    analysis = ProgramAnalysis(Program(elf), everything)
    doubtful = [marker for marker in chosen if not is_obviously_sound(analysis, marker)]
    for context in sites_in_code(analysis, doubtful):
        findings = [finding for target, finding in bad_targets(context) if target == state]
        findings += placement.dispatch_folded(context)
        if state == "call" and not findings:
            findings += placement.call_folded(context)
        for finding in findings:
            if finding.severity == "error":
                refusals[context.name] = (
                    f"{elf.path}: cannot switch '{context.name}': {finding.message} [{finding.rule}]; {finding.fix}"
                )
            else:
                notices[context.name] = f"{elf.path}: '{context.name}': {finding.message}"
    if refusals:
        raise RefusedError(*refusals.values())
    return list(notices.values())
