"""Works out which scratch registers a function and its callees overwrite.

gcc's -fipa-ra does the same as it compiles, and lets callers keep values in the others. It takes a call of anything
whose code it has not seen to overwrite them all.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator

from markpatch.analysis.calls import retpoline_register
from markpatch.analysis.exits import UnknownExitsError, body_of
from markpatch.analysis.listing import JUMPS, Role
from markpatch.analysis.plt import import_behind
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.reachable import reachable
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH
from markpatch.arch.neutral import SP, Instruction, Load, Trait, Transfer, bytes_pushed
from markpatch.arch.scratch import NO_REGISTERS, Registers
from markpatch.classes import NamedTuple
from markpatch.model import IsaName

_MOST_CALLEES = 100  # that are followed from one function
_LONGEST_TRAP = 16  # bytes of the loop that follows the call in a retpoline
_PROFILERS = "mcount", "_mcount", "__gnu_mcount_nc", "__fentry__"
_MAY_LEAVE = Role.CALL | Role.JUMP_OUT | Role.INDIRECT_JUMP


class CodeEntry(NamedTuple):
    """Code that is called or jumped to."""

    isa: IsaName
    address: int


def callee_of(branch: Instruction) -> CodeEntry:
    """Return where a direct call or jump leads."""
    assert isinstance(branch.target, int)
    return CodeEntry(ISAS[branch.isa].other_mode if branch.traits & Trait.CHANGES_MODE else branch.isa, branch.target)


class CallTree(NamedTuple):
    """What a function may run of its own file's code."""

    members: list[CodeEntry]  # the function, and whatever it calls or jumps to directly, at any depth
    is_opaque: bool  # whether it makes a call that a compiler must take to overwrite every scratch register
    is_whole: bool  # whether it runs nothing but its members


class Clobbers:
    """Finds the call trees of one file's functions, and what they overwrite."""

    def __init__(self, analysis: ProgramAnalysis, harmless_imports: Collection[str] = ()) -> None:
        """In an object file, a call of one of `harmless_imports` counts as overwriting nothing."""
        self._analysis, self._harmless = analysis, harmless_imports
        self.program, self._elf = analysis.program, analysis.elf
        self._imports: dict[int, str | None] = {}
        self._trees: dict[CodeEntry, CallTree] = {}
        self._exits: dict[Function, set[int]] = {}  # of each function that can have no switch
        self._written: dict[CodeEntry, Registers] = {}

    def function_of(self, callee: CodeEntry) -> Function | None:
        """Return the function or the cold part that some code is in, if that can be listed."""
        program = self.program
        return program.function_containing(callee.address, callee.isa) if program.can_sweep(callee.isa) else None

    def instructions(self, callee: CodeEntry, roles: int | None = None) -> Iterator[Instruction]:
        """Yield a function's instructions, or at least those with some roles."""
        if function := self.function_of(callee):
            for listing in self.program.listings(function):
                yield from listing if roles is None else listing.select(roles)
        else:
            yield from reachable(self.program, *callee, self.is_own_code)

    def is_own_code(self, address: int) -> bool:
        """Return whether an address is in the file's code, and not in its PLT."""
        return self._elf.is_code(address) and not self._elf.is_in_plt(address)

    def is_harmless(self, branch: Instruction) -> bool:
        """Return whether a branch leads to one of the harmless imports, or to a profiler, which compilers overlook."""
        if self._is_profiled:
            return self.import_of(branch) in (*self._harmless, *_PROFILERS)
        return isinstance(branch.target, int) and self._elf.import_at(branch.target) in self._harmless

    @functools.cached_property
    def _is_profiled(self) -> bool:
        return self._elf.imports(*_PROFILERS)

    def import_of(self, branch: Instruction) -> str | None:
        """Return the name of the import that a call or a jump leads to, if that is known."""
        elf, target = self._elf, branch.target
        if not isinstance(target, int):
            slot = target.address if isinstance(target, Load) else None
            return elf.import_in_slot(slot) if isinstance(slot, int) else None
        if target not in self._imports:
            is_entry = elf.is_in_plt(target)
            name = import_behind(self._analysis, *callee_of(branch)) if is_entry else elf.import_at(target)
            self._imports[target] = name
        return self._imports[target]

    def forged_return(self, call: Instruction) -> Instruction | None:
        """For a call in a retpoline or a return thunk, return the instruction that replaces or drops its address."""
        is_near = isinstance(call.target, int) and 0 < call.target - call.end < _LONGEST_TRAP
        first = self.program.instruction(*callee_of(call)) if is_near and call.transfer is Transfer.CALL else None
        if first is None or not (bytes_pushed(first) < 0 or any(store.address == SP for store in first.stores)):
            return None
        second = self.program.instruction(first.isa, first.end)
        return first if second and second.transfer is Transfer.RETURN else None

    def leads_outside(self, branch: Instruction) -> bool:
        """Return whether a call or a jump surely leads to a function that its compiler knew nothing of."""
        if self.is_harmless(branch):
            return False
        if isinstance(branch.target, int):
            is_retpoline = branch.transfer is Transfer.CALL and retpoline_register(self.program, branch) is not None
            return is_retpoline or not self.is_own_code(branch.target)
        if branch.transfer is Transfer.JUMP:
            return self.import_of(branch) is not None or self._is_tail_call(branch)
        function = self.program.function_containing(branch.address, branch.isa)
        start = function.part_at(branch.address)[0] if function else max(branch.address - 4, 0)
        return not SCRATCH[branch.isa].may_keep_registers(branch, self._elf.read_up_to(start, branch.address - start))

    def _is_tail_call(self, jump: Instruction) -> bool:
        """Return whether an indirect jump surely leaves its function, as that has no code for a table to lead to."""
        program = self.program
        function = program.function_containing(jump.address, jump.isa) if program.can_sweep(jump.isa) else None
        if function is None:
            return False
        if function not in self._exits:
            self._exits[function] = set()
            if self._is_all_reached_directly(function):
                with contextlib.suppress(UnknownExitsError):
                    self._exits[function] = {each.address for each in body_of(self._analysis, function).exits}
        return jump.address in self._exits[function]

    def _is_all_reached_directly(self, function: Function) -> bool:
        """Return whether a direct jump leads to whatever follows each of a function's jumps and returns."""
        listings = self.program.listings(function)
        for listing in listings:
            for position in listing.positions(JUMPS | Role.RETURN):
                rest = map(listing.at, range(position + 1, len(listing)))
                block = next((each for each in rest if not each.traits & Trait.PADDING), None)
                is_next = listing.at(position).falls_through
                if block and not is_next and not any(part.jumps_to(block.address) for part in listings):
                    return False
        return True

    def tree(self, root: CodeEntry) -> CallTree:
        """Return a function's call tree. The search ends as soon as the tree is found to be opaque."""
        if root not in self._trees:
            self._trees[root] = self._search(root)
        return self._trees[root]

    def _search(self, root: CodeEntry) -> CallTree:
        members, is_whole = [root], True
        for member in members:  # The list grows as it is walked.
            function = self.function_of(member)
            is_whole &= not function or all(part.undecodable is None for part in self.program.listings(function))
            for branch in self.instructions(member, _MAY_LEAVE):
                if branch.transfer not in (Transfer.CALL, Transfer.JUMP) or self.is_harmless(branch):
                    continue
                if self.leads_outside(branch):
                    return CallTree(members, is_opaque=True, is_whole=False)
                forged = self.forged_return(branch)
                if not isinstance(branch.target, int) or len(members) == _MOST_CALLEES or (forged and forged.stores):
                    is_whole = False
                    continue
                is_followed = branch.target in function if function else branch.transfer is Transfer.JUMP
                if not is_followed and callee_of(branch) not in members:
                    members.append(callee_of(branch))
        return CallTree(members, is_opaque=False, is_whole=is_whole)

    def written(self, root: CodeEntry) -> Registers:
        """Return the registers that a function's call tree is known to write. No caller keeps a value in those."""
        scratch, tree = SCRATCH[root.isa], self.tree(root)
        if tree.is_opaque:
            return scratch.all
        for member in tree.members:
            if member not in self._written:
                uses = map(scratch.use, self.instructions(member))
                self._written[member] = NO_REGISTERS.union(*(use.written for use in uses))
        return NO_REGISTERS.union(*(self._written[member] for member in tree.members))

    def touched(self, root: CodeEntry) -> Registers:
        """Return the registers that a function's call tree may change. The lifter is not trusted to know them all."""
        scratch, tree = SCRATCH[root.isa], self.tree(root)
        if not tree.is_whole:
            return scratch.all
        uses = [scratch.use(instruction) for member in tree.members for instruction in self.instructions(member)]
        return NO_REGISTERS.union(*(use.read | use.written | use.disturbed for use in uses))
