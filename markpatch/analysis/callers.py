"""Finds the direct calls of a function, and how much of the stack each caller has taken by then."""

from collections.abc import Iterator

from markpatch.analysis.clobbers import Clobbers, CodeEntry, callee_of
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import SP, Instruction, Transfer, bytes_pushed
from markpatch.classes import NamedTuple
from markpatch.model import IsaName


class UnknownCallersError(Exception):
    """Not every direct call of a function can be found. The message says why."""


class DirectCall(NamedTuple):
    """A call that leads to a function, by itself or through tail calls."""

    instruction: Instruction
    caller: Function | None  # None if its bounds are not known
    callee: CodeEntry  # what it calls: the function, or another that ends in a jump to it

    @property
    def return_address(self) -> int:
        """The pointer that the function returns to."""
        return self.instruction.end | ISAS[self.instruction.isa].mode_bit


class StackUse(NamedTuple):
    """The bytes by which a function has lowered the stack pointer since its entry."""

    size: int
    is_exact: bool  # If not, it has also lowered it by an amount that varies.


class Callers:
    """Finds the callers of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis, clobbers: Clobbers) -> None:
        self._analysis, self._program, self._clobbers = analysis, analysis.program, clobbers
        self._branches: dict[int, list[tuple[Instruction, Function | None]]] = {}

    def calls_of(self, callee: CodeEntry) -> list[DirectCall]:
        """Return the calls whose compiler may have known what a function does. Raises UnknownCallersError.

        Those that come through a tail call are among them, unless the function that makes it is opaque.
        """
        calls, entries = [], [callee]
        for entry in entries:  # The list grows as it is walked.
            for branch, function in self.branches_to(entry):
                is_added = self._program.is_added(branch.address)
                if branch.transfer is Transfer.CALL:
                    calls += [] if is_added else [DirectCall(branch, function, entry)]
                elif is_added:
                    raise UnknownCallersError(f"an earlier patch may have moved a call of it to {branch.address:#x}")
                elif function is None:
                    raise UnknownCallersError(f"it is not known what function jumps to it at {branch.address:#x}")
                elif (jumper := CodeEntry(function.isa, function.entry)) not in entries:
                    entries += [] if self._clobbers.tree(jumper).is_opaque else [jumper]
        return calls

    def known_calls_of(self, callee: CodeEntry) -> list[DirectCall]:
        """Return the direct calls and tail calls of a function from others, or none if they cannot all be found."""
        try:
            branches = self.branches_to(callee)
        except UnknownCallersError:
            return []
        return [DirectCall(call, by, callee) for call, by in branches if not by or by.entry != callee.address]

    def branches_to(self, callee: CodeEntry) -> list[tuple[Instruction, Function | None]]:
        """Return each direct call or jump to an address, with its function. Raises UnknownCallersError."""
        if callee.address not in self._branches:
            found = list(self._search(callee))
            if not found and self._is_called_by_address(callee.address):
                raise UnknownCallersError("it is called through registers, as in the large code model")
            self._branches[callee.address] = found
        return self._branches[callee.address]

    def _search(self, callee: CodeEntry) -> Iterator[tuple[Instruction, Function | None]]:
        program = self._program
        for isa in (each.name for each in program.elf.architecture.instruction_sets):
            for block in program.blocks:
                for guess in program.index.branch_guesses(isa, block, callee.address):
                    function = program.function_containing(guess, isa) if program.can_sweep(isa) else None
                    listing = program.listing(function.isa, *function.part_at(guess)) if function else None
                    if listing is not None and (listing.undecodable is None or guess < listing.undecodable):
                        branch = listing.instruction_over(guess)
                    else:
                        branch = program.instruction(isa, guess)
                        if branch and len(branch.code) < ENCODERS[isa].jump_size and self._is_padding(guess, isa):
                            continue
                    if branch and branch.isa == isa and branch.target == callee.address and callee_of(branch) == callee:
                        yield branch, function

    def _is_padding(self, address: int, isa: IsaName) -> bool:
        """Return whether an address lies between functions, in code whose functions can all be listed."""
        return self._program.can_sweep(isa) and self._program.function_containing(address, isa) is None

    def _is_called_by_address(self, address: int) -> bool:
        """Return whether the code has a function's address, or its distance from the GOT, as a 64-bit constant."""
        elf = self._program.elf
        if elf.pointer_size != 8:
            return False
        value = address - (self._analysis.got or 0) if elf.is_position_independent else address
        return any(value.to_bytes(8, "little", signed=True) in block.code for block in self._program.blocks)

    def stack_use(self, call: DirectCall) -> StackUse | None:
        """Return how much of the stack a caller has taken at a call, if that can be told."""
        isa, address = ISAS[call.instruction.isa], call.instruction.address
        depth = self._program.stack_depth(address)
        if depth is not None and depth >= 0:
            return StackUse(depth - isa.pointer_size * isa.pushes_return_address, is_exact=True)
        return self._follow_stack(call.caller, address) if call.caller else None

    def _follow_stack(self, function: Function, goal: int) -> StackUse | None:
        """Add up the changes to the stack pointer on the shortest path from a function's entry to an instruction."""
        isa, at_switch = ISAS[function.isa], None
        # Where arguments are on the stack, a callee may pop some.
        waiting, seen = [(function.entry, StackUse(0, is_exact=not isa.stack_arguments))], set()
        for address, use in waiting:  # The list grows as it is walked.
            if address == goal:
                return use
            if address in seen or address not in function:
                continue
            seen.add(address)
            if (instruction := self._program.instruction(function.isa, address)) is None:
                continue
            if instruction.transfer is Transfer.NEXT and instruction.condition is None and SP in dict(instruction.sets):
                pushed = bytes_pushed(instruction)
                use = StackUse(max(use.size + pushed, 0), use.is_exact and pushed != 0)
            waiting += [(way, use) for way in self._program.flag_ways.get(address, ())]
            if instruction.falls_through:
                waiting.append((instruction.end, use))
            if instruction.transfer is Transfer.JUMP and isinstance(instruction.target, int):
                waiting.append((instruction.target, use))
            elif instruction.transfer is Transfer.JUMP:
                at_switch = max(at_switch or use, use)
        return at_switch and StackUse(at_switch.size, is_exact=False)
