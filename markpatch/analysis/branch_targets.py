"""Finds branch targets: the addresses at which control may arrive other than from the instruction before.

Instructions may be displaced by a jump only if none but the first is a branch target. So the search errs toward too
many. The code index decodes a function and its neighbours, and scans the raw bytes of the whole file for anything that
could be a branch, a pointer or a jump table. This module adds landing pads, and the targets that only data flow shows.
"""

import array
import functools
from collections.abc import Collection, Iterator

from markpatch.analysis.calls import pc_thunk_register, retpoline_register
from markpatch.analysis.jump_tables import table_targets
from markpatch.analysis.listing import CodeListing, Role
from markpatch.analysis.module_scan import scanned_index
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import DECODERS
from markpatch.arch.neutral import Instruction, Op, Transfer
from markpatch.classes import NamedTuple
from markpatch.elf.exception_tables import landing_pads
from markpatch.model import IsaName
from markpatch.native.code_index import CodeIndex, RawScan

_ADDRESS_SIZE = 8


class UnknownBranchTargetsError(Exception):
    """The branch targets in a function cannot be determined. The message says why."""


class BranchTargets(NamedTuple):
    """The addresses in and near a function at which control may arrive.

    They are kept packed, since sets would take kilobytes for each function.
    """

    packed: bytes  # 64-bit addresses, the pinned ones first
    pinned_count: int

    @property
    def all(self) -> frozenset[int]:
        """Every target."""
        return _unpacked(self.packed)

    @property
    def pinned(self) -> frozenset[int]:
        """The targets that something other than a direct jump may lead to."""
        return _unpacked(self.packed[: self.pinned_count * _ADDRESS_SIZE])


@functools.lru_cache(maxsize=32)
def _unpacked(addresses: bytes) -> frozenset[int]:
    return frozenset(memoryview(addresses).cast("Q"))


def _packed(addresses: Collection[int]) -> bytes:
    return array.array("Q", [address % (1 << 8 * _ADDRESS_SIZE) for address in addresses]).tobytes()


def joined_targets(first: BranchTargets, second: BranchTargets) -> BranchTargets:
    """Return the targets that either of two searches has found."""
    pinned = first.pinned | second.pinned
    return BranchTargets(_packed([*pinned, *(first.all | second.all) - pinned]), len(pinned))


class BranchTargetFinder:
    """Finds the branch targets in the functions of one file, and caches them."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis = analysis
        self._elf = analysis.elf
        self._program = analysis.program
        self._found: dict[Function, BranchTargets | UnknownBranchTargetsError] = {}

    @property
    def _index(self) -> CodeIndex:
        return scanned_index(self._analysis)

    def raw_scan(self, isa: IsaName) -> RawScan | None:
        """Return the scan for code that cannot be told from data, if the instruction set needs one."""
        return self._index.raw_scan(isa)

    def of(self, function: Function) -> BranchTargets:
        """Return the branch targets of a function, or raise UnknownBranchTargetsError. Either outcome is cached."""
        if (found := self._found.get(function)) is None:
            try:
                found = self._search(function)
            except UnknownBranchTargetsError as why:
                found = why
            self._found[function] = found
        if isinstance(found, UnknownBranchTargetsError):
            raise found
        return found

    def has_searched(self, function: Function) -> bool:
        """Return whether the outcome for a function is cached, so that `of` would answer at once."""
        return function in self._found

    def forget(self) -> None:
        """Drop the cached outcomes."""
        self._found.clear()

    def _search(self, function: Function) -> BranchTargets:
        """Combine what the code index finds with a function's landing pads and the targets of its indirect jumps."""
        program = self._program
        if not program.can_sweep(function.isa):
            return self._without_symbols(function)
        listings = program.listings(function)
        for listing in listings:
            if listing.undecodable is not None:
                raise UnknownBranchTargetsError(f"the instruction at {listing.undecodable:#x} cannot be decoded")
        found = self._index.targets(function.isa, function.entry, function.ranges)
        pinned: list[int] = []
        for listing in listings:
            if (frame := program.frame_at(listing.start)) and frame.handlers is not None:
                pinned += landing_pads(self._elf, frame)
        may_compute = found.has_other_jump and self._may_compute_targets(function, listings, found.takes_label)
        if may_compute or (found.takes_label and self._jumps_by_retpoline(listings)):
            pinned += self._indirect_targets(function)
        return BranchTargets(
            _packed(pinned) + found.packed if pinned else found.packed, len(pinned) + found.pinned_count
        )

    def _without_symbols(self, function: Function) -> BranchTargets:
        """Find the targets among a few instructions, where code cannot be told from data.

        No jump near them is known for certain, so every target is pinned.
        """
        ((start, end),) = function.ranges
        raw = self.raw_scan(function.isa)
        if raw is None or raw.takes_label(function.entry):
            raise UnknownBranchTargetsError("its function may jump to an address that it computes from a label")
        found = self.guessed(function.isa, range(start, end)) | {start}
        return BranchTargets(_packed(found), len(found))

    def guessed(self, isa: IsaName, around: range) -> set[int]:
        """Return the addresses in a short range that raw bytes anywhere in the file may lead to."""
        found, raw = set(self._index.guesses(isa, around)), self.raw_scan(isa)
        for frame in filter(None, {self._program.frame_at(address) for address in around}):
            found |= {frame.start, *landing_pads(self._elf, frame)}
        return {address for address in found if address in around} | (raw.branch_targets(around) if raw else set())

    def jumps_to(self, function: Function, target: int) -> list[Instruction] | None:
        """Return every direct jump to an instruction of a function, or None if anything else may lead there."""
        if target in self.of(function).pinned:
            return None
        jumps = []
        for end in sorted(set(self._index.branches_to(function.isa, target))):
            holder = self._instruction_over(function.isa, end - 1)
            if holder is None:
                return None
            if holder.end == end:  # otherwise the bytes only look like a branch
                if (holder.transfer, holder.target) != (Transfer.JUMP, target):
                    return None
                jumps.append(holder)
        return jumps

    def _instruction_over(self, isa: IsaName, address: int) -> Instruction | None:
        """Return the instruction that the byte at an address is part of, if its function can be decoded that far."""
        function = self._program.function_containing(address, isa)
        listings = self._program.listings(function) if function else []
        return next(filter(None, (listing.instruction_over(address) for listing in listings)), None)

    def _may_compute_targets(self, function: Function, listings: list[CodeListing], takes_label: bool) -> bool:
        """Return whether a function has an indirect jump whose targets the code index may not have found."""
        # Code can compute a target only from a table or a whole pointer, or from the address of one of its own labels.
        if DECODERS[function.isa].scans_find_tables and not takes_label:
            if not ISAS[function.isa].got_register:
                return False
            readers = (reader for listing in listings for reader in listing.select(Role.CALL | Role.UNUSUAL))
            if not any(map(self._reads_pc_for_label, readers)):
                return False
        jumps = (jump for listing in listings for jump in listing.select(Role.INDIRECT_JUMP))
        return any(jump.transfer is Transfer.JUMP for jump in jumps)

    def _jumps_by_retpoline(self, listings: list[CodeListing]) -> bool:
        """Return whether a function jumps to a retpoline thunk. Raises UnknownBranchTargetsError if one is inline."""
        for call in (call for listing in listings for call in listing.select(Role.CALL_INSIDE)):
            if not pc_thunk_register(self._program, call):
                raise UnknownBranchTargetsError(f"the call at {call.address:#x} may stand for an indirect jump")
        jumps = (jump for listing in listings for jump in listing.select(Role.JUMP_OUT))
        return any(retpoline_register(self._program, jump) for jump in jumps)

    def _indirect_targets(self, function: Function) -> Iterator[int]:
        """Yield the targets of a function's indirect jumps, or raise UnknownBranchTargetsError."""
        for listing in self._program.listings(function):  # Lifting shows a few of those to be direct after all.
            yield from (jump.target for jump in listing.select(Role.INDIRECT_JUMP) if isinstance(jump.target, int))
        try:
            yield from self._targets_from_dataflow(function)
        except UnknownBranchTargetsError:
            raw = self.raw_scan(function.isa)
            if raw is None or any(raw.takes_label(start) for start, _ in function.ranges):
                raise
            for start, end in function.ranges:
                yield from raw.branch_targets(range(start, end))

    def _targets_from_dataflow(self, function: Function) -> Iterator[int]:
        """Yield the targets of indirect jumps by data-flow analysis, or raise UnknownBranchTargetsError."""
        from markpatch.analysis.dataflow import analyse

        graph = analyse(self._analysis, function)
        if graph.why_incomplete:
            raise UnknownBranchTargetsError(graph.why_incomplete)
        for node in graph.unresolved:
            if not graph.effects[node].leaves_frame:
                raise UnknownBranchTargetsError(f"the targets of the jump at {node.address:#x} are unknown")
        for table in graph.tables:
            yield from table_targets(self._program, function, table, None)
        for node, instruction in graph.instructions.items():
            if instruction.transfer is Transfer.JUMP and not isinstance(instruction.target, int):
                yield from (
                    successor.address
                    for successor in graph.successors[node]
                    if successor.address != instruction.end or instruction.condition is None
                )

    def _reads_pc_for_label(self, instruction: Instruction) -> bool:
        """Return whether an instruction copies the pc into a register, other than to find the GOT."""
        got, program = self._analysis.got, self._program
        pc = instruction.end
        if (register := pc_thunk_register(program, instruction)) is None and instruction.transfer is Transfer.NEXT:
            register = next((name for name, value in instruction.sets if value == instruction.address), None)
            pc = instruction.address
        if register is None or (following := program.instruction(instruction.isa, instruction.end)) is None:
            return False
        return got is None or dict(following.sets).get(register) != Op("add", (register, got - pc & 0xFFFFFFFF))
