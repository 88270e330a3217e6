"""Keeps a named patch out of the way of those that a file has already, so that they can leave in any order.

The new patch is planned on the code as it was before any of them. It must change none of their bytes, and cover no
instruction that their code leads to.
"""

from collections.abc import Sequence

from markpatch.arch.code import lift
from markpatch.elf.patch_records import PatchRecord
from markpatch.errors import RefusedError
from markpatch.patching.instructions import CodeMap
from markpatch.patching.planner import Plan
from markpatch.patching.steps import SetBytes, Step


class EarlierPatches:
    """The named patches that one file has."""

    def __init__(self, records: Sequence[PatchRecord], code_map: CodeMap) -> None:
        """Pin the bytes of the patches in `code_map`."""
        self._records, self._path = records, code_map.elf.path
        self.branch_targets = frozenset[int]().union(*(record.branch_targets for record in records))
        for record in records:
            for write in record.writes:
                code_map.pins.keep(write.span, f"the patch '{record.name}' has taken it; revert that first")

    def check_apart(self, steps: Sequence[Step]) -> None:
        """Raise RefusedError if any step of the new patch disturbs an earlier one."""
        for record in self._records:
            taken = {address for write in record.writes for address in write.span}
            for step in steps:
                if not isinstance(step, SetBytes):
                    continue
                shared = taken.intersection(range(step.address, step.address + len(step.new)))
                if address := min(shared, default=None) or record.branch_target_in(step.address, len(step.new)):
                    raise RefusedError(
                        f"{self._path}: cannot patch {step.subject}: it would change {address:#x}, which the patch "
                        f"'{record.name}' needs; revert that first"
                    )


def next_number(records: Sequence[PatchRecord]) -> int:
    """Return the number for a patch that comes after some others."""
    return max((record.number for record in records), default=0) + 1


def branch_targets_of(plan: Plan, steps: Sequence[Step]) -> frozenset[int]:
    """Return where a patch's trampolines lead back to, and where the instructions that it overwrites have led."""
    elf, targets = plan.code_map.elf, set(plan.resume_points)
    for step in steps:
        if isinstance(step, SetBytes) and elf.is_code(step.address) and not plan.claims.site_over(step.address):
            instructions = lift(elf.isa_at(step.address), step.old, step.address)
            targets.update(each.target for each in instructions if isinstance(each.target, int))
    for insertion, code in plan.in_place.items():  # What replaces a jump or a return may run on.
        targets.add(insertion.point.address + len(code.data))
    return frozenset(filter(elf.is_code, targets))
