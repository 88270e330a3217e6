"""Finds branch targets: the addresses at which control may arrive other than from the instruction before.

Instructions may be displaced by a jump only if none but the first is a branch target. So the search errs toward too
many: it scans raw bytes for anything that could be a branch, a pointer or a jump table.
"""

import bisect
import functools
import itertools
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.dataflow import analyse
from markpatch.analysis.far_branches import FarBranches
from markpatch.analysis.jump_tables import MOST_ENTRIES, table_targets
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import DECODERS
from markpatch.arch.decoder import RawScan
from markpatch.arch.neutral import Instruction, Op, Transfer
from markpatch.elf.code_references import referred_code
from markpatch.elf.exception_tables import landing_pads
from markpatch.elf.objects import ObjectFile
from markpatch.elf.pointers import data_ranges, pointers_between
from markpatch.model import IsaName

_OFFSET = struct.Struct("<i")
_NUMBER = re.compile(r"(- )?(0x[0-9a-f]+)")


class UnknownBranchTargetsError(Exception):
    """The branch targets in a function cannot be determined. The message says why."""


class BranchTargets(NamedTuple):
    """The addresses in and near a function at which control may arrive."""

    all: frozenset[int]
    pinned: frozenset[int]  # the targets that something other than a direct jump may lead to
    near_jumps: dict[int, list[Instruction]]  # by target: the direct jumps in and near the function


class _FileScan(NamedTuple):
    """The addresses that the raw bytes of the whole file may lead to."""

    pinned: set[int]  # the targets of pointers, symbols and tables
    in_order: list[int]  # `pinned`, sorted and limited to the code
    branches: FarBranches

    def targets_in(self, span: range) -> set[int]:
        """Return the possible targets within a range."""
        first, last = (bisect.bisect_left(self.in_order, address) for address in (span.start, span.stop))
        return {*self.in_order[first:last], *self.branches.targets_in(span)}


class _OutgoingTargets(NamedTuple):
    """The addresses that one function's own instructions may lead to."""

    named: tuple[int, ...]  # call targets, and constants that may be labels
    jumps: tuple[tuple[int, Instruction], ...]  # (target, jump) for each direct jump


def _up_to(function: Function, limit: int) -> Function:
    """Cut a neighbouring function off at `limit`. Only far branches can come back from beyond that."""
    if len(function.ranges) == 1 and function.ranges[0][1] <= limit:
        return function
    ranges = tuple((start, min(end, limit) if start < limit else end) for start, end in function.ranges)
    return Function(function.name, function.entry, function.isa, ranges)


class BranchTargetFinder:
    """Finds the branch targets in the functions of one file, and caches them."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        self._analysis = analysis
        self._elf = analysis.elf
        self._program = analysis.program
        self._found: dict[Function, BranchTargets | UnknownBranchTargetsError] = {}
        self._file_scan = functools.cache(self._scan_file)
        self.raw_scan = functools.cache(self._raw_scan)
        self._cached_outgoing_targets = functools.lru_cache(maxsize=256)(
            self._outgoing_targets
        )  # each function is a neighbour of many

    def of(self, function: Function) -> BranchTargets:
        """Return the branch targets of a function, or raise UnknownBranchTargetsError. Either outcome is cached."""
        if function not in self._found:
            try:
                self._found[function] = self._search(function)
            except UnknownBranchTargetsError as why:
                self._found[function] = why
        if isinstance(found := self._found[function], UnknownBranchTargetsError):
            raise found
        return found

    def has_searched(self, function: Function) -> bool:
        """Return whether the outcome for a function is cached, so that `of` would answer at once."""
        return function in self._found

    def forget(self) -> None:
        """Drop the cached outcomes."""
        self._found.clear()

    def _search(self, function: Function) -> BranchTargets:
        """Combine the scan of the whole file with the decoded instructions of a function and its neighbours."""
        if not self._program.can_sweep(function.isa):
            return self._without_symbols(function)
        reach = DECODERS[function.isa].nearby
        scan = self._file_scan(function.isa)
        pinned = set(self._indirect_targets(function))
        guessed: set[int] = set()
        neighbours: set[Function] = set()
        for start, end in function.ranges:
            targets = scan.targets_in(range(start - reach, end + reach + 1))
            # Only a direct branch, which the sweeps find, goes into the middle of an instruction.
            swept = self._program.sweep(function.isa, start, end)
            guessed.update(guess for guess in targets if guess in swept or not start <= guess < end)
            for neighbour in self._program.functions_between(start - 2 * reach, end + 2 * reach, function.isa):
                neighbours.add(neighbour if neighbour == function else _up_to(neighbour, end + 2 * reach))
            if frame := self._program.frame_at(start):
                pinned.update(landing_pads(self._elf, frame))
        jumps: dict[int, list[Instruction]] = defaultdict(list)
        for neighbour in neighbours:
            outgoing = self._cached_outgoing_targets(neighbour)
            pinned.update(outgoing.named)
            for target, jump in outgoing.jumps:
                jumps[target].append(jump)
        pinned |= guessed & scan.pinned
        return BranchTargets(frozenset(pinned | guessed | jumps.keys()), frozenset(pinned), dict(jumps))

    def _outgoing_targets(self, function: Function) -> _OutgoingTargets:
        jumps = (branch for branch in self._instructions(function) if branch.transfer is Transfer.JUMP)
        direct = tuple((jump.target, jump) for jump in jumps if isinstance(jump.target, int))
        return _OutgoingTargets(tuple(self._named_in(function)), direct)

    def _without_symbols(self, function: Function) -> BranchTargets:
        """Find the targets among a few instructions, where code cannot be told from data.

        No jump near them is known for certain, so every target is pinned.
        """
        ((start, end),) = function.ranges
        raw = self.raw_scan(function.isa)
        if raw is None or raw.takes_label(function.entry):
            raise UnknownBranchTargetsError("its function may jump to an address that it computes from a label")
        found = frozenset(self.guessed(function.isa, range(start, end)) | {start})
        return BranchTargets(found, found, {})

    def guessed(self, isa: IsaName, around: range) -> set[int]:
        """Return the addresses in a short range that raw bytes anywhere in the file may lead to."""
        found, raw = self._file_scan(isa).targets_in(around), self.raw_scan(isa)
        for frame in filter(None, {self._program.frame_at(address) for address in around}):
            found |= {frame.start, *landing_pads(self._elf, frame)}
        return {address for address in found if address in around} | (raw.branch_targets(around) if raw else set())

    def jumps_to(self, function: Function, target: int) -> list[Instruction] | None:
        """Return every direct jump to an instruction of a function, or None if anything else may lead there."""
        branch_targets = self.of(function)
        if target in branch_targets.pinned:
            return None
        jumps = {jump.end: jump for jump in branch_targets.near_jumps.get(target, ())}
        for end in self._file_scan(function.isa).branches.ends_of(target):
            if end in jumps:
                continue
            holder = self._instruction_over(function.isa, end - 1)
            if holder is None:
                return None
            if holder.end == end:  # otherwise the bytes only look like a branch
                if (holder.transfer, holder.target) != (Transfer.JUMP, target):
                    return None
                jumps[end] = holder
        return [jumps[end] for end in sorted(jumps)]

    def _instruction_over(self, isa: IsaName, address: int) -> Instruction | None:
        """Return the instruction that the byte at an address is part of, if its function can be decoded that far."""
        function = self._program.function_containing(address, isa)
        code = self._instructions(function) if function else ()
        return next((instruction for instruction in code if instruction.address <= address < instruction.end), None)

    def _instructions(self, function: Function) -> Iterator[Instruction]:
        for start, end in function.ranges:
            yield from filter(None, self._program.sweep(function.isa, start, end).values())

    def _named_in(self, function: Function) -> Iterator[int]:
        """Yield the starts of a function's parts, its call targets, and its constants that may be labels."""
        got = self._analysis.got if ISAS[function.isa].got_register else None
        yield from (start for start, _ in function.ranges)
        for instruction in self._instructions(function):
            if isinstance(instruction.target, int):
                if instruction.transfer is not Transfer.JUMP:
                    yield instruction.target
            elif "0x" in instruction.operands:
                for sign, digits in _NUMBER.findall(instruction.operands):
                    if not self._elf.is_position_independent:
                        yield int(digits, 16)
                    if got:
                        yield got + int(digits, 16) * (-1 if sign else 1)
            if (label := DECODERS[function.isa].formed_address(instruction)) is not None:
                yield label

    def _indirect_targets(self, function: Function) -> Iterator[int]:
        """Yield the targets of a function's indirect jumps that the raw scans would not find."""
        for start, end in function.ranges:
            for address, instruction in self._program.sweep(function.isa, start, end).items():
                if instruction is None:
                    raise UnknownBranchTargetsError(f"the instruction at {address:#x} cannot be decoded")
        code = list(self._instructions(function))
        if not any(i.transfer is Transfer.JUMP and not isinstance(i.target, int) for i in code):
            return
        # Code can compute a target only from a table or a whole pointer, or from the address of one of its own labels.
        scans_find_tables = DECODERS[function.isa].scans_find_tables
        if scans_find_tables and not any(self._takes_label(function, instruction) for instruction in code):
            return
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

    def _takes_label(self, function: Function, instruction: Instruction) -> bool:
        """Return whether an instruction may take the address of a label in its own function."""
        if (label := DECODERS[function.isa].formed_address(instruction)) is not None:
            return label in function
        if ISAS[function.isa].got_register and self._counts_from_label(function, instruction):
            return True
        constants = (
            int(digits, 16) for _, digits in _NUMBER.findall(instruction.operands) if instruction.target is None
        )
        return not self._elf.is_position_independent and any(c in function and c != function.entry for c in constants)

    def _counts_from_label(self, function: Function, instruction: Instruction) -> bool:
        """Return whether code takes a label's offset from the GOT, or reads the pc other than to find the GOT."""
        got, program = self._analysis.got, self._program
        if instruction.mnemonic in ("lea", "add") and got:
            numbers = _NUMBER.findall(instruction.operands)
            labels = (got + int(digits, 16) * (-1 if sign else 1) for sign, digits in numbers)
            return any(label in function and label != function.entry for label in labels)
        pc = instruction.end
        if (register := pc_thunk_register(program, instruction)) is None:
            register = next((name for name, value in instruction.sets if value == instruction.address), None)
            pc = instruction.address
        following = program.instruction(function.isa, instruction.end)
        if register is None or following is None:
            return False
        return got is None or dict(following.sets).get(register) != Op("add", (register, got - pc & 0xFFFFFFFF))

    def _raw_scan(self, isa: IsaName) -> RawScan | None:
        return DECODERS[isa].raw_scan(self._program.blocks, self._elf.is_position_independent)

    def _scan_file(self, isa: IsaName) -> _FileScan:
        """Collect what the file's pointers, symbols, marker sites and tables may lead to."""
        elf = self._elf
        low, high = elf.code_ranges[0][0], elf.code_ranges[-1][1]
        found = {elf.code_address(value) for _, value in pointers_between(elf, low, high) if isinstance(value, int)}
        found.update(map(elf.code_address, elf.symbols.addresses()))
        found.update(target for targets in self._analysis.switches.values() for target in targets)
        found.update(referred_code(elf) if isinstance(elf, ObjectFile) else [elf.code_address(elf.header.entry)])
        found.update(self._offset_tables(isa))
        if ISAS[isa].got_register and (got := self._analysis.got):
            for start, end in data_ranges(elf):
                data = elf.read(start, end - start)[-start % 4 :]
                found.update(got + offset for (offset,) in struct.iter_unpack("<i", data[: len(data) & ~3]))
        in_order = sorted(at for at in found if low <= at < high)
        return _FileScan(found, in_order, FarBranches(DECODERS[isa], self._program.blocks))

    def _offset_tables(self, isa: IsaName) -> Iterator[int]:
        """Yield the targets of everything that may be a table of 32-bit offsets.

        A table ends where the next may start.
        """
        elf = self._elf
        bases = sorted(set().union(*map(DECODERS[isa].table_bases, self._program.blocks)))
        low, high = elf.code_ranges[0][0], elf.code_ranges[-1][1]
        for segment in elf.loads:
            end = segment.address + segment.file_size
            own = bases[bisect.bisect_left(bases, segment.address) : bisect.bisect_left(bases, end)]
            data, shift = elf.data, segment.offset - segment.address
            if isinstance(elf, ObjectFile):  # what it stores is not yet relocated
                data, shift = elf.read_up_to(segment.address, segment.file_size * bool(own)), -segment.address
            # Most are strings. The top byte of a first entry that leads into the code is one of a few.
            tops = {top & 0xFF for top in range((low - end) >> 24, ((high - segment.address) >> 24) + 1)} | {0, 0xFF}
            pairs = itertools.pairwise([*own, end])
            for base, limit in [pair for pair in pairs if pair[0] + 3 < end and data[pair[0] + shift + 3] in tops]:
                for at in range(base, min(limit, base + 4 * MOST_ENTRIES, end - 3), 4):
                    target = base + _OFFSET.unpack_from(data, at + shift)[0]
                    if target in (base, base - 1):
                        continue  # the upper half of an entry, in the large code model
                    if not low <= target < high:
                        break
                    yield target
