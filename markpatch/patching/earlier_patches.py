"""Keeps a named patch out of the way of those that a file has already, so that they can leave in any order.

The new patch must change none of their bytes. Nor may it cover an instruction to which their code leads, or to which
the code that they have replaced will lead again.
"""

from collections.abc import Sequence

from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS, lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.neutral import Transfer
from markpatch.elf.patch_records import PatchRecord
from markpatch.errors import RefusedError
from markpatch.patching.instructions import CodeMap
from markpatch.patching.planner import Plan
from markpatch.patching.steps import SetBytes, Step


class EarlierPatches:
    """The named patches that one file has."""

    def __init__(self, records: Sequence[PatchRecord], code_map: CodeMap) -> None:
        """Pin the bytes of the patches in `code_map`."""
        self._records, self._path, self._program = records, code_map.elf.path, code_map.program
        self.branch_targets = frozenset[int]().union(*(record.branch_targets for record in records))
        for record in records:
            for write in record.writes:
                code_map.pins.keep(write.span, _taken_by(record))

    def check_free(self, address: int, place: str, is_overwritten: bool) -> None:
        """Raise RefusedError if an earlier patch has taken the address of a place.

        A fence, a USDT probe and a release's patch have no record. Code may be inserted before their jumps, but those
        cannot be overwritten, since they stand for more than one instruction.
        """
        for record in self._records:
            if any(address in write.span for write in record.writes):
                raise RefusedError(f"{self._path}: cannot patch {place}: {_taken_by(record)}")
        if is_overwritten and self._leads_to_added_code(address):
            raise RefusedError(
                f"{self._path}: cannot patch {place}: it leads to added code, and markpatch has put it there; "
                "start again from the original file"
            )

    def _leads_to_added_code(self, address: int) -> bool:
        """Return whether a patch site starts at an address: a jump, a short one to a relay, or nops and a call."""
        program, elf = self._program, self._program.elf
        if not program.has_added_code or not elf.is_code(address) or program.is_added(address):
            return False
        isa = elf.isa_at(address)
        instruction = first = program.instruction(isa, address)
        while instruction and instruction.code == ISAS[isa].nop and instruction.end - address < LOOKAHEAD:
            instruction = program.instruction(isa, instruction.end)
        if not instruction or not isinstance(target := instruction.target, int):
            return False
        if instruction is not first and instruction.transfer is not Transfer.CALL:
            return False
        if len(instruction.code) < ENCODERS[isa].jump_size and instruction.condition is None and elf.is_code(target):
            relay = program.instruction(isa, target)
            if relay and relay.transfer is Transfer.JUMP and isinstance(relay.target, int):
                target = relay.target
        return program.is_added(elf.code_address(target))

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


def _taken_by(record: PatchRecord) -> str:
    return f"the patch '{record.name}' has taken it; revert that first"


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
