"""Finds room for probe points in code that is running, and that other tracers may be using.

A probe's nop stays where it is. gdb and the kernel put their breakpoint on it whenever they like, and the
kernel then goes on just after it, whatever was there. So the jump takes the place of the instruction after
the nop, or of the one before, provided that every way through that instruction also passes the nop.
Failing that, the jumps that lead in after the nop are pointed past the stub.
A function's entry and exits have no nop, and move themselves.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.file import ElfFile
from markpatch.model import Marker
from markpatch.patching.detours import Need, PatchSite, Taken, fixed_sites
from markpatch.patching.instructions import SiteTooSmallError
from markpatch.patching.live_detours import Obstacles, RunningDetours
from markpatch.patching.probes.planner import need_of
from markpatch.patching.probes.stubs import Anchor
from markpatch.probes.probe import ProbePoint
from markpatch.probes.sources import ProbeSources
from markpatch.progress import tracked

_MOST_FROM_ENTRY = 8


class Placement(NamedTuple):
    """Where some points go."""

    windows: list[PatchSite]
    anchors: dict[ProbePoint, Anchor]
    refusals: dict[ProbePoint, str]  # for each function that is refused, one of its points; none of its others has room


class _Answer(NamedTuple):
    """A placement, which holds for any process that has these spans as in the file."""

    placement: Placement
    taken: Taken
    relied_on: list[tuple[int, int]]


class _Candidate(NamedTuple):
    anchor: Anchor
    is_entered: bool = False  # jumps lead to its instruction without passing the nop


class LivePlanner:
    """Plans for one file, in any number of processes. What it learns of the code is kept."""

    def __init__(self, elf: ElfFile, markers: Sequence[Marker]) -> None:
        self._analysis = ProgramAnalysis(Program(elf), markers)
        self._fixed = fixed_sites(markers)
        self.sources = ProbeSources(self._analysis, markers)
        self._nops = self.sources.usdt_nops
        self.detours = RunningDetours(self._analysis, self._fixed)
        self._known: dict[tuple[frozenset[ProbePoint], frozenset[int]], _Answer] = {}  # by points and exits

    def place(self, points: Iterable[ProbePoint], obstacles: Obstacles) -> Placement:
        """`detours` then describes the result."""
        in_order = sorted(dict.fromkeys(points), key=lambda point: point.address)
        question = frozenset(in_order), obstacles.exits
        if (known := self._known.get(question)) and all(obstacles.is_intact(*span) for span in known.relied_on):
            self.detours.taken = known.taken
            return known.placement
        self.detours.relied_on = []
        placement = self._place(in_order, obstacles)
        if all(obstacles.is_intact(*span) for span in self.detours.relied_on):
            self._known[question] = _Answer(placement, self.detours.taken, self.detours.relied_on)
        return placement

    def _place(self, points: list[ProbePoint], obstacles: Obstacles) -> Placement:
        needs = {point.address: need_of(point) for point in points}
        self.detours.obstacles = obstacles
        # Where a jump is no longer than the nop, neighbours never move, and so nothing is known of their entrances.
        self.detours.start(needs, self._fixed - {it.address for it in points if _holds_a_jump(it) and not it.boundary})
        self.detours.reserved = {at for point in points if point.boundary for at in _bytes_wanted(point)}
        placement = Placement([], {}, {})
        choices: dict[ProbePoint, list[_Candidate]] = {}
        functions: dict[str, list[ProbePoint]] = defaultdict(list)
        for point in points:
            if point.boundary:
                functions[point.boundary.function].append(point)
                continue
            try:
                choices[point] = self._candidates(point)
            except SiteTooSmallError as why:
                placement.refusals[point] = f"there is no room for a jump at {point.address:#x}: {why}"
                continue
            for anchor, _ in choices[point]:
                reads_link = needs[point.address].reads_link or needs.get(anchor.address, Need()).reads_link
                needs[anchor.address] = Need(point.isa, reads_link)
        moved: set[int] = set()
        for point, candidates in choices.items():
            self._place_at_one(point, candidates, moved, placement)
        shown_first = sorted(
            functions.values(), key=lambda its: any(it.boundary and it.boundary.is_tail_target for it in its)
        )
        for edges in tracked(shown_first, "finding room"):
            self._place_function(edges, moved, placement)
        return placement

    def _place_at_one(
        self, point: ProbePoint, candidates: list[_Candidate], moved: set[int], placement: Placement
    ) -> None:
        reasons = []
        for anchor, is_entered in candidates:
            try:
                if is_entered and anchor not in placement.anchors.values():
                    windows = self.detours.plan_bypassed(anchor.address)
                else:
                    windows = [] if anchor.address in moved else [self.detours.plan(anchor.address)]
            except SiteTooSmallError as why:
                reasons.append(str(why))
                continue
            moved.update(_moved_by(windows))
            placement.windows.extend(windows)
            placement.anchors[point] = anchor
            return
        reason = reasons[0] if reasons else "other code leads to both sides of it"
        placement.refusals[point] = f"there is no room for a jump at {point.address:#x}: {reason}"

    def _place_function(self, points: list[ProbePoint], moved: set[int], placement: Placement) -> None:
        """In a short function, the entry's window may take what a return needs. Then the return's can hold both."""
        reasons = []
        for order in (points, points[::-1]):
            windows: list[PatchSite] = []
            try:
                with self.detours.taken.all_or_nothing():
                    for point in order:
                        windows += self._edge_windows(point, moved, windows)
            except SiteTooSmallError as why:
                reasons.append(str(why))
                continue
            moved.update(_moved_by(windows))
            placement.windows.extend(windows)
            placement.anchors.update({point: _anchor_of_edge(point) for point in points})
            return
        placement.refusals[points[0]] = reasons[0]

    def _edge_windows(self, point: ProbePoint, moved: set[int], so_far: list[PatchSite]) -> list[PatchSite]:
        assert point.boundary
        program, address, windows = self.detours.program, point.address, []
        instruction = program.instruction(point.isa, address)
        loops = [jump for at in point.boundary.loops if (jump := program.instruction(point.isa, at))]
        loops = [
            jump for jump in loops if not point.boundary.is_tail_target or jump not in self.detours.taken.redirected
        ]
        try:
            if loops and instruction and instruction.transfer is Transfer.CALL:
                raise SiteTooSmallError("a loop begins there, with a call")
            if address not in moved and not any(it.start <= address < it.end for it in so_far):
                windows = [self.detours.plan_quickly(address)]
            return windows + self.detours.redirect(loops)
        except SiteTooSmallError as why:
            raise SiteTooSmallError(f"there is no room for a jump at {address:#x}: {why}") from None

    def _candidates(self, point: ProbePoint) -> list[_Candidate]:
        routine, code, index = self.detours.locate(point.address)
        if code[index].block:
            raise SiteTooSmallError("it is in an IT block")
        if point.address not in self._nops and point.fields:  # a system call, which cannot move itself
            return list(self._preceding(code, index, frozenset()))
        if point.address not in self._nops:
            return _from_entry(code[index:])
        if _holds_a_jump(point):
            return [_Candidate(Anchor(point.address))]
        branch_targets = self.detours.branch_targets_of(routine)
        found = [*self._following(code, index, branch_targets), *self._preceding(code, index, branch_targets)]
        return sorted(found, key=lambda candidate: candidate.is_entered)

    def _following(self, code: list[Instruction], index: int, branch_targets: frozenset[int]) -> Iterator[_Candidate]:
        for before, instruction in itertools.pairwise(code[index:]):
            is_entered, is_nop = instruction.address in branch_targets, instruction.address in self._nops
            if instruction.address != before.end or (is_entered and is_nop):
                return
            if not is_nop:
                yield _Candidate(Anchor(instruction.address), is_entered)
                return

    def _preceding(self, code: list[Instruction], index: int, branch_targets: frozenset[int]) -> Iterator[_Candidate]:
        for position in range(index, 0, -1):
            before, instruction = code[position - 1], code[position]
            if instruction.address in branch_targets or instruction.address != before.end:
                return
            if before.address not in self._nops:
                if before.falls_through and before.transfer is not Transfer.CALL:
                    yield _Candidate(Anchor(before.address, is_after=True))
                return


def _bytes_wanted(point: ProbePoint) -> range:
    """An entry's window most likely starts with it, and an exit's ends with it."""
    size = ENCODERS[point.isa].jump_size
    start = point.address if point.boundary and point.boundary.is_entry else point.address + 1 - size
    return range(start, start + size)


def _anchor_of_edge(point: ProbePoint) -> Anchor:
    assert point.boundary
    return Anchor(point.address, is_exit=not point.boundary.is_entry, if_taken=point.boundary.if_taken)


def _moved_by(windows: Iterable[PatchSite]) -> Iterator[int]:
    return (instruction.address for window in windows for instruction in window.instructions)


def _holds_a_jump(point: ProbePoint) -> bool:
    return len(ISAS[point.isa].nop) >= ENCODERS[point.isa].jump_size


def _from_entry(code: list[Instruction]) -> list[_Candidate]:
    """A landmark has no operands, so any of its first few instructions will do. A long one is best."""
    first = []
    for instruction in code[:_MOST_FROM_ENTRY]:
        if instruction.traits & Trait.SYSTEM_CALL:
            break
        if not instruction.traits & Trait.LANDING_PAD:
            first.append(instruction)
        if instruction.transfer is not Transfer.NEXT:
            break
    first.sort(key=lambda instruction: len(instruction.code) < ENCODERS[instruction.isa].jump_size)
    return [_Candidate(Anchor(instruction.address)) for instruction in first]
