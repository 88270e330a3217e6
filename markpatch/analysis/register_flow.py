"""Follows the values of scratch registers through code: where each comes from, and whether anything uses it."""

from collections.abc import Iterator

from markpatch import enums
from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.clobbers import Clobbers, CodeEntry, callee_of
from markpatch.analysis.listing import Role
from markpatch.analysis.plain_imports import arguments_of, results_of
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH
from markpatch.arch.neutral import Instruction, Trait, Transfer, bytes_pushed
from markpatch.arch.scratch import NO_REGISTERS, Registers
from markpatch.classes import dataclass
from markpatch.model import IsaName

_DEEPEST = 4  # of the calls within calls whose inputs are worked out


@dataclass(slots=True)
class Uses:
    """What becomes of the values that some registers have at one point."""

    read: Registers = NO_REGISTERS  # An instruction has them as operands.
    pushed: Registers = NO_REGISTERS  # They are pushed, which compilers also do only to move the stack pointer.
    passed: Registers = NO_REGISTERS  # They may be arguments of a call, or reach code that cannot be followed.
    returned: Registers = NO_REGISTERS  # They are still there at a return.

    @property
    def inputs(self) -> Registers:
        """The registers that may be used before a return."""
        return self.read | self.pushed | self.passed


class Provenance(enums.Enum):
    """Where the value of a register may come from."""

    UNREAD_WRITE = enums.auto()  # an instruction of the function, with no use since
    READ_WRITE = enums.auto()  # the same, but it has been used
    ELSEWHERE = enums.auto()  # it may be an argument of the function, or the result of a call


class RegisterFlow:
    """Follows registers through the code of one file."""

    def __init__(self, analysis: ProgramAnalysis, clobbers: Clobbers) -> None:
        self._analysis, self._program, self._clobbers = analysis, analysis.program, clobbers
        self._earlier: dict[int, list[Instruction]] = {}
        self._inputs: dict[CodeEntry, Registers] = {}

    def uses_from(
        self, isa: IsaName, start: int, registers: Registers, depth: int = 0, are_arguments: bool = False
    ) -> Uses:
        """Return what becomes of some registers on all paths from an address, through any tail calls.

        With `are_arguments`, a value ends once its lowest byte is overwritten.
        """
        scratch, uses = SCRATCH[isa], Uses()
        waiting, followed = [(CodeEntry(isa, start), registers)], dict[int, Registers]()
        while waiting:
            (isa, address), live = waiting.pop()
            if not (live := live - followed.get(address, NO_REGISTERS)):
                continue
            followed[address] = followed.get(address, NO_REGISTERS) | live
            if ways := self._analysis.switches.get(address):
                waiting += [(CodeEntry(isa, way), live) for way in ways]
                continue
            if (instruction := self._program.instruction(isa, address)) is None:
                uses.passed |= live
                continue
            use = scratch.use(instruction)
            if are_arguments:
                live -= use.restarted
            if bytes_pushed(instruction) > 0:
                uses.pushed |= live & use.read
            else:
                uses.read |= live & use.read
            waiting += self._onward(instruction, live - use.replaced, uses, depth)
        return uses

    def _onward(
        self, instruction: Instruction, live: Registers, uses: Uses, depth: int
    ) -> Iterator[tuple[CodeEntry, Registers]]:
        """Yield where control goes after an instruction and what is left there. Note what a call or a return uses."""
        transfer, following = instruction.transfer, CodeEntry(instruction.isa, instruction.end)
        is_branch = transfer in (Transfer.CALL, Transfer.JUMP)
        is_harmless = is_branch and self._clobbers.is_harmless(instruction)
        if transfer is Transfer.NEXT or instruction.condition is not None:
            yield following, live
        if transfer is Transfer.RETURN or (transfer is Transfer.JUMP and is_harmless):
            uses.returned |= live
        elif forged := self._clobbers.forged_return(instruction):
            uses.returned |= live
            uses.passed |= live if forged.stores else NO_REGISTERS
        elif is_branch and self._clobbers.leads_outside(instruction):
            uses.passed |= live and live & arguments_of(instruction.isa, self._clobbers.import_of(instruction))
        elif transfer is Transfer.CALL and isinstance(instruction.target, int) and not is_harmless:
            callee = callee_of(instruction)
            uses.passed |= live & self._inputs_of(callee, depth + 1)
            yield following, live - self._clobbers.written(callee)
        elif transfer is Transfer.CALL:
            uses.passed |= NO_REGISTERS if is_harmless else live & SCRATCH[instruction.isa].inputs
            yield following, live
        elif transfer is Transfer.JUMP and isinstance(instruction.target, int):
            yield callee_of(instruction), live
        elif transfer is Transfer.JUMP:
            uses.passed |= live
            uses.returned |= live

    def _inputs_of(self, callee: CodeEntry, depth: int) -> Registers:
        """Return the registers that a function of this file may take as arguments."""
        possible = SCRATCH[callee.isa].inputs
        if depth > (1 if self._clobbers.tree(callee).is_opaque else _DEEPEST):
            return possible
        if callee not in self._inputs:
            self._inputs[callee] = possible  # for a function that calls itself
            self._inputs[callee] = self.uses_from(*callee, possible, depth).inputs
        return self._inputs[callee]

    def origins(self, function: Function | None, goal: Instruction, register: str) -> set[Provenance]:
        """Return where a register's value before an instruction may come from. With none, it has no value there."""
        scratch, found = SCRATCH[goal.isa], set[Provenance]()
        unknown = {Provenance.ELSEWHERE} if register in scratch.basic else set()
        if function is None:
            return unknown
        waiting, seen = [(goal, False)], set()
        while waiting:
            instruction, is_read = waiting.pop()
            if (earlier := self._earlier.get(instruction.address)) is None:
                earlier = self._earlier[instruction.address] = list(self._predecessors(function, instruction))
            if instruction.address == function.entry:
                found |= unknown if register in _inputs_at_entry(function) else set()
            elif not earlier and not instruction.traits & Trait.PADDING:
                found |= unknown
            for before in earlier:
                if (before.address, is_read) in seen:
                    continue
                seen.add((before.address, is_read))
                use = scratch.use(before)
                if before.transfer is Transfer.CALL and register in self._overwritten_by(before):
                    found |= unknown if register in results_of(goal.isa, self._clobbers.import_of(before)) else set()
                    goes_on = before.condition is not None
                else:
                    if register in use.written:
                        is_used = is_read or self._finds_got(function, before)
                        found.add(Provenance.READ_WRITE if is_used else Provenance.UNREAD_WRITE)
                    goes_on = register not in use.written or before.condition is not None
                if goes_on:
                    waiting.append((before, is_read or register in use.read))
        return found

    def _finds_got(self, function: Function, instruction: Instruction) -> bool:
        """Return whether an instruction turns the program counter into the GOT's address, which may go unused."""
        earlier = self._predecessors(function, instruction) if ISAS[instruction.isa].got_register else ()
        return any(pc_thunk_register(self._program, call) for call in earlier)

    def _overwritten_by(self, call: Instruction) -> Registers:
        if self._clobbers.leads_outside(call):
            return SCRATCH[call.isa].all
        return self._clobbers.written(callee_of(call)) if isinstance(call.target, int) else NO_REGISTERS

    def _predecessors(self, function: Function, instruction: Instruction) -> Iterator[Instruction]:
        """Yield the instructions of a function that may run just before one. An indirect jump may lead to any."""
        address = instruction.address
        sites = [site for site, ways in self._analysis.switches.items() if address in ways]
        for listing in self._program.listings(function):
            before = listing.instruction_over(address - 1)
            if before and before.falls_through:
                yield before
            yield from listing.jumps_to(address)
            yield from filter(None, map(listing.instruction_at, sites))
            yield from (jump for jump in listing.select(Role.INDIRECT_JUMP) if jump.transfer is Transfer.JUMP)

    def left_for_caller(self, callee: CodeEntry) -> tuple[Registers, Registers]:
        """Return the registers that a function writes and then returns with, and those of them that it never reads."""
        left = unread = NO_REGISTERS
        for instruction in self._clobbers.instructions(callee):
            written = SCRATCH[callee.isa].use(instruction).written
            if written and instruction.transfer is Transfer.NEXT:
                uses = self.uses_from(callee.isa, instruction.end, written)
                left, unread = left | uses.returned, unread | uses.returned - uses.inputs
        return left, unread


def _inputs_at_entry(function: Function) -> Registers:
    """Return the registers that may have values as a function begins. One with no name may be a cold part."""
    scratch = SCRATCH[function.isa]
    if function.name == "main":
        return scratch.arguments.intersection(ISAS[function.isa].argument_registers[:3])
    return scratch.inputs if function.name else scratch.all
