"""Works out which scratch registers a function and its callees overwrite.

gcc's -fipa-ra does the same as it compiles, and lets callers keep values in the others. It takes a call of anything
whose code it has not seen to overwrite them all.
"""

from collections.abc import Collection, Iterator

from markpatch.analysis.listing import Role
from markpatch.analysis.program import Function, Program
from markpatch.analysis.reachable import reachable
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH
from markpatch.arch.neutral import Instruction, Load, Trait, Transfer
from markpatch.arch.scratch import NO_REGISTERS, Registers
from markpatch.classes import NamedTuple
from markpatch.model import IsaName

_MOST_CALLEES = 100  # that are followed from one function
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

    def __init__(self, program: Program, harmless_imports: Collection[str] = ()) -> None:
        """In an object file, a call of one of `harmless_imports` counts as overwriting nothing."""
        self.program, self._elf, self._harmless = program, program.elf, harmless_imports
        self._trees: dict[CodeEntry, CallTree] = {}
        self._written: dict[CodeEntry, Registers] = {}

    def function_of(self, callee: CodeEntry) -> Function | None:
        """Return the function that starts at a callee, if its code can be listed."""
        function = self.program.function_containing(callee.address, callee.isa)
        is_start = function is not None and function.entry == callee.address
        return function if is_start and self.program.can_sweep(callee.isa) else None

    def instructions(self, callee: CodeEntry, roles: int | None = None) -> Iterator[Instruction]:
        """Yield a function's instructions, or at least those with some roles."""
        if function := self.function_of(callee):
            for listing in self.program.listings(function):
                yield from listing if roles is None else listing.select(roles)
        else:
            yield from reachable(self.program, *callee, self._is_own_code)

    def _is_own_code(self, address: int) -> bool:
        return self._elf.is_code(address) and not self._elf.is_in_plt(address)

    def is_harmless(self, branch: Instruction) -> bool:
        """Return whether a branch leads to one of the harmless imports."""
        return isinstance(branch.target, int) and self._elf.import_at(branch.target) in self._harmless

    def leads_outside(self, branch: Instruction) -> bool:
        """Return whether a call or a jump surely leads to a function that its compiler knew nothing of."""
        target = branch.target
        if isinstance(target, int):
            return not self._is_own_code(target) and not self.is_harmless(branch)
        if branch.transfer is Transfer.JUMP:
            slot = target.address if isinstance(target, Load) else None
            return isinstance(slot, int) and self._elf.import_in_slot(slot) is not None
        function = self.program.function_containing(branch.address, branch.isa)
        start = function.part_at(branch.address)[0] if function else max(branch.address - 4, 0)
        return not SCRATCH[branch.isa].may_keep_registers(branch, self._elf.read_up_to(start, branch.address - start))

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
                if not isinstance(branch.target, int) or len(members) == _MOST_CALLEES:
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
