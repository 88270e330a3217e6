"""The part of the audit that `enable` runs first."""

from collections.abc import Sequence

from markpatch.arch.neutral import Transfer
from markpatch.checks import placement
from markpatch.checks.sites import sites_in_code
from markpatch.checks.targets import bad_targets
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.flow.evaluation import Evaluator
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.program import Program
from markpatch.flow.values import UNKNOWN, State, numbers
from markpatch.model import Branch, Marker, Site

_FIRST_STEPS = 12


def _plainly_sound(knowledge: Knowledge, marker: Marker, site: Site) -> bool:
    """Whether a nop site's call path starts by taking its own marker's address, as nearly all do.

    That is enough, and much cheaper than analysing its function.
    """
    evaluator, address = Evaluator(knowledge), site.call_path
    state: State = {}
    for _ in range(_FIRST_STEPS if isinstance(site.switch, Branch) else 0):
        instruction = knowledge.program.instruction(site.isa, address) if address else None
        if instruction is None or instruction.transfer is not Transfer.NEXT:
            break
        evaluator.step(instruction, state)
        if any(
            number in marker.controls
            for register, _ in instruction.sets
            for number in numbers(state.get(register, UNKNOWN))
        ):
            return True
        address = instruction.end
    return False


def check_switchable(elf: ElfFile, everything: Sequence[Marker], chosen: Sequence[Marker], state: str) -> list[str]:
    """Refuse markers whose switch to `state` would do nothing or crash. Returns notices of what is unsure."""
    refusals, notices = {}, {}
    knowledge = Knowledge(Program(elf), everything)
    doubtful = [
        marker for marker in chosen if not all(_plainly_sound(knowledge, marker, site) for site in marker.sites)
    ]
    for it in sites_in_code(knowledge, doubtful):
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
