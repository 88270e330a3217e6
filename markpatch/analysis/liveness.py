"""Finds whether a program still needs its flags, its link register or its red zone at an instruction."""

import functools
from collections.abc import Iterable, Mapping

from markpatch.analysis.branch_targets import BranchTargetFinder, UnknownBranchTargetsError
from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.listing import Role
from markpatch.analysis.program import Function, Program
from markpatch.arch import ISAS
from markpatch.arch.code import SEQUENCES
from markpatch.arch.neutral import SP, Trait, Transfer
from markpatch.arch.sequences import LINK, NO_STATE, RED_ZONE, State
from markpatch.classes import NamedTuple
from markpatch.model import IsaName

_MOST_STEPS = 20_000
_FOR_CALLEE = frozenset([LINK])  # A function that is jumped to needs the return address, and no flag.


class PlannedChange(NamedTuple):
    """What the patches that are planned for an instruction add to it."""

    reads: State = NO_STATE
    targets: frozenset[int] = frozenset()  # where they may branch to
    sets: State | None = None  # if the instruction is replaced, what of its results the new code is sure to give too


class Liveness:
    """Follows the code of one function, and what that jumps to, from any instruction on."""

    def __init__(
        self, program: Program, finder: BranchTargetFinder, function: Function, changes: Mapping[int, PlannedChange]
    ) -> None:
        self._program, self._finder, self._function, self._changes = program, finder, function, changes
        self._isa: IsaName = function.isa
        self._sequences = SEQUENCES[function.isa]

    def needed(self, start: int, state: State) -> State:
        """Return the part of some state that may be read before it is set, once control is at an address."""
        found: set[str] = set()
        pending, seen = [(start, state)], set[tuple[int, State]]()
        while pending and len(seen) < _MOST_STEPS:
            address, open_state = step = pending.pop()
            open_state -= found
            if step in seen or not open_state:
                continue
            seen.add(step)
            reads, sets, successors = self._effect(address)
            found |= open_state & reads
            pending += [(successor, open_state - sets) for successor in successors]
        return frozenset(found).union(*(open_state for _, open_state in pending))

    def _effect(self, address: int) -> tuple[State, State, Iterable[int]]:
        """Return what the instruction at an address reads, what it is sure to set, and what may run next."""
        program = self._program
        instruction = program.instruction(self._isa, address) if program.elf.is_code(address) else None
        if instruction is None:
            return _FOR_CALLEE, NO_STATE, ()
        change = self._changes.get(address, PlannedChange())
        if change.sets is not None:
            return change.reads, change.sets, [instruction.end, *change.targets]
        use = self._sequences.state_use(instruction)
        reads, successors = use.reads | change.reads, [*change.targets, *program.flag_ways.get(address, ())]
        if address in self._function and self._sequences.reads_red_zone(instruction, self._has_leaf_frame):
            reads |= {RED_ZONE}
        is_call = instruction.transfer is Transfer.CALL and not pc_thunk_register(program, instruction)
        if instruction.falls_through and not (is_call and instruction.condition is None):  # A callee keeps none of it.
            successors.append(instruction.end)
        if instruction.transfer is Transfer.JUMP:
            if isinstance(instruction.target, int) and not instruction.traits & Trait.CHANGES_MODE:
                successors.append(instruction.target)
            else:
                reads |= _FOR_CALLEE
                successors += self._computed_targets() if address in self._function else ()
        return reads, use.sets, successors

    def _computed_targets(self) -> Iterable[int]:
        """Return where the function's indirect jumps may lead, as far as that is known."""
        try:
            targets = self._finder.of(self._function).pinned
        except UnknownBranchTargetsError:
            return ()
        function = self._function
        if not self._program.can_sweep(self._isa):
            return ()
        listings = self._program.listings(function)
        starts = (at for at in targets if any(listing.position_of(at) is not None for listing in listings))
        return [at for at in starts if at != function.entry]

    @functools.cached_property
    def _has_leaf_frame(self) -> bool:
        """Whether the function copies the stack pointer to the frame pointer, and makes no call."""
        if not self._sequences.red_zone_size:
            return False
        listings, frame_registers = self._program.listings(self._function), ISAS[self._isa].frame_registers
        if any(listing.has(Role.CALL) for listing in listings):
            return False
        assignments = (pair for listing in listings for instruction in listing for pair in instruction.sets)
        return any(register in frame_registers and value == SP for register, value in assignments)
