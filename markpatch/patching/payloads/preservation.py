"""Keeps what a function still needs, and a user's assembly would change without naming it.

That is the flags, the link register, the red zone, and the signature on a return address. The general registers are
the user's own to keep, since changing one is what most patches are for.
"""

from collections.abc import Mapping

from markpatch.analysis.liveness import Liveness, PlannedChange
from markpatch.analysis.program import Function
from markpatch.analysis.signed_returns import authentication_at
from markpatch.arch.code import SEQUENCES
from markpatch.arch.neutral import Instruction, Transfer, bytes_pushed
from markpatch.arch.sequences import LINK, NO_STATE, RED_ZONE, Enclosure, Line, State
from markpatch.elf.objects import ObjectFile
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.payloads.assembly import Assembly
from markpatch.patching.payloads.side_effects import CodeExit, SideEffects

_MOST_IN_PROLOGUE = 16  # instructions


class Preservation:
    """Decides what must be kept around one patch, and has its assembly surrounded with the code for that."""

    def __init__(
        self, code_map: CodeMap, function: Function, instruction: Instruction, assembly: Assembly, replaces: bool
    ) -> None:
        """`instruction` is the one that the patch comes before, or that it `replaces`."""
        self._code_map, self._function, self._instruction = code_map, function, instruction
        self._assembly, self._replaces = assembly, replaces
        self._sequences = SEQUENCES[instruction.isa]
        self._effects = SideEffects(self._sequences, assembly.instructions)

    def followed_by(self, later: PlannedChange) -> PlannedChange:
        """Return what this patch does at its instruction, followed by the `later` patches there."""
        reads, targets, sets = later
        if self._replaces:
            sets = self._own_results().intersection(*(way_out.state.given for way_out in self._effects.exits))
        return PlannedChange(reads | self._effects.reads, targets | self._assembly.branch_targets, sets)

    def apply(self, changes: Mapping[int, PlannedChange]) -> None:
        """Surround the assembly, given all the patches that may run after it. Raises CannotPatchError."""
        code_map, sequences = self._code_map, self._sequences
        self._check_signing_stays(changes)
        liveness = Liveness(code_map.program, code_map.branch_finder, self._function, changes)
        lost = NO_STATE.union(*(self._lost(liveness, way_out) for way_out in self._effects.exits))
        if lost and not self._effects.is_self_contained:
            raise CannotPatchError(_cannot_keep(lost, sequences.red_zone_size))
        before, after = sequences.keeping(lost) if lost else Enclosure([], [])
        at_exits: dict[int, list[Line]] = {}
        for way_out in self._effects.exits:
            if way_out.branch is not None:
                at_exits[way_out.branch.statement] = [*after, *self._authentication(way_out)]
        if before or any(at_exits.values()):
            self._assembly.surround(before, after, at_exits)

    def _check_signing_stays(self, changes: Mapping[int, PlannedChange]) -> None:
        """Refuse to take away just one of the instructions that sign the return address and that check it."""
        sequences, function = self._sequences, self._function

        def takes_part(instruction: Instruction | None) -> bool:
            return instruction is not None and (
                instruction.text in sequences.authentication or sequences.authenticates(instruction)
            )

        runs_on = any(way_out.branch is None for way_out in self._effects.exits)
        if not (self._replaces and runs_on and takes_part(self._instruction)):
            return
        others = (at for at, change in changes.items() if at in function and change.sets is not None)
        code = [self._code_map.program.instruction(function.isa, at) for at in others]
        if not any(map(takes_part, [*code, *(written.instruction for written in self._assembly.instructions)])):
            raise CannotPatchError(
                f"without `{self._instruction.text}`, the check of the return address would fail; use --insert"
            )

    def _own_results(self) -> State:
        """Return what a replaced instruction sets, which its replacement may therefore set in its own way."""
        if not self._replaces:
            return NO_STATE
        sequences, instruction = self._sequences, self._instruction
        use = sequences.state_use(instruction)
        results = use.sets | use.may_set
        if instruction.transfer is Transfer.CALL:
            return sequences.flags | {LINK, RED_ZONE}
        return results | (sequences.flags if results & sequences.flags else NO_STATE)

    def _lost(self, liveness: Liveness, way_out: CodeExit) -> State:
        """Return what the program needs after one way out, and has lost by then. Raises CannotPatchError."""
        branch, state = way_out
        changed = state.changed - (self._own_results() if branch is None else self._own_results() - {LINK})
        if RED_ZONE in changed and not self._may_have_filled_red_zone():
            changed -= {RED_ZONE}
        if branch is None:
            lost = liveness.needed(self._instruction.end if self._replaces else self._instruction.address, changed)
        elif branch.outer_target is not None:
            lost = liveness.needed(branch.outer_target, changed)
        else:
            lost = changed & {LINK} if self._needs_link(branch.instruction) else NO_STATE
        if self._replaces and state.is_comparison_unused:
            return lost & {LINK, RED_ZONE}  # The flags are what the user wants the function to see.
        if lost - {LINK, RED_ZONE} and (self._replaces or state.is_comparison_unused):
            raise CannotPatchError(
                "it changes flags that the function is still going to test. To keep them, save and restore them; "
                "to set them, use --replace, with a comparison as the last instruction that does"
            )
        return lost

    def _needs_link(self, branch: Instruction) -> bool:
        """Return whether a return, or a jump to a function that is not known, depends on the link register."""
        return branch.transfer is Transfer.JUMP or LINK in self._sequences.state_use(branch).reads

    def _may_have_filled_red_zone(self) -> bool:
        """Return False in the kernel, which has none, or if the function has so far stored only by pushing."""
        elf, address = self._code_map.elf, self._function.entry
        if isinstance(elf, ObjectFile) and elf.is_kernel_module:
            return False
        for _ in range(_MOST_IN_PROLOGUE):
            if address == self._instruction.address:
                return False
            instruction = self._code_map.program.instruction(self._function.isa, address)
            if instruction is None or instruction.transfer is not Transfer.NEXT:
                break
            if instruction.stores and bytes_pushed(instruction) <= 0:
                break
            address = instruction.end
        return True

    def _authentication(self, way_out: CodeExit) -> list[Line]:
        """Return the line that takes the signature off the return address, if a way out leaves the function with it.

        A jump from the function's body, with a frame still on the stack, is to something that never returns.
        """
        branch, state = way_out
        assert branch is not None
        function, program, target = self._function, self._code_map.program, branch.outer_target
        if state.is_authenticated or (target in function and target != function.entry):
            return []
        needed = authentication_at(program, function, self._instruction.address)
        if needed is None:
            return []
        has_frame = program.stack_depth(self._instruction.address) != 0 and self._may_have_frame()
        is_leaving = branch.instruction.transfer is Transfer.RETURN or LINK in state.given or not has_frame
        return [needed] if is_leaving else []

    def _may_have_frame(self) -> bool:
        """Return False if the patch comes straight after the instruction that signs the return address."""
        instruction = self._instruction
        before = self._code_map.program.instruction(instruction.isa, instruction.address - len(instruction.code))
        return before is None or before.text not in self._sequences.authentication


def _cannot_keep(lost: State, red_zone_size: int) -> str:
    """Return the message for code that changes what the function needs, where markpatch cannot keep that for it."""
    if lost - {LINK, RED_ZONE}:
        harm, cure = "changes flags that the function is still going to test", "save and restore them"
    elif LINK in lost:
        harm, cure = (
            "makes a call, which overwrites the link register while that is still needed",
            "save and restore it",
        )
    else:
        harm = "overwrites the red zone below the stack pointer, where the function keeps variables"
        cure = f"first move the stack pointer down by {red_zone_size}, with lea"
    return f"it {harm}, and markpatch cannot prevent that for this code; {cure}"
