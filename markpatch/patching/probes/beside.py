"""Finds room for probe points in code that is running, and that other tracers may be using.

A probe's nop stays where it is. gdb and the kernel put their breakpoint on it whenever they like, and the
kernel then goes on just after it, whatever was there. So the jump takes the place of the instruction after
the nop, or of the one before, provided that every way through that instruction also passes the nop.
Failing that, the jumps that lead in after the nop are pointed past the stub.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.elf.file import ElfFile
from markpatch.flow.entrances import UnknownEntrancesError
from markpatch.flow.knowledge import Knowledge
from markpatch.flow.program import Program, Routine
from markpatch.model import Marker
from markpatch.patching.detours import Detours, Need, Taken, Window, fixed_sites, reaches_far
from markpatch.patching.locating import NoRoomError
from markpatch.patching.probes.operands import Resolver
from markpatch.patching.probes.planning import PlannedPoint, describe_probe, need_of
from markpatch.patching.probes.points import Probe, ProbePoint
from markpatch.patching.probes.stubs import Anchor

_PAGE = 4096  # the kernel may finish a write up to the end of one, and no further
_MOST_FROM_ENTRY = 8
_LONGEST_PADDING = 20  # that a jump and its filler can take up


class Obstacles(NamedTuple):
    """What a process has, and its file has not."""

    exits: frozenset[int]  # where earlier trampolines lead back to; a thread may still be in one
    is_intact: Callable[[int, int], bool]  # whether the bytes from one address to another are the file's


class Placement(NamedTuple):
    """Where some points go, by their addresses."""

    windows: list[Window]
    anchors: dict[int, Anchor]
    refusals: dict[int, str]


class _Answer(NamedTuple):
    """A placement, which holds for any process that has these spans as in the file."""

    placement: Placement
    taken: Taken
    relied_on: list[tuple[int, int]]


class _Candidate(NamedTuple):
    anchor: Anchor
    is_entered: bool = False  # jumps lead to its instruction without passing the nop


class RunningDetours(Detours):
    """Chooses windows that can be written, and undone, with one write each."""

    obstacles: Obstacles
    relied_on: list[tuple[int, int]]  # the spans that `is_intact` has been asked about

    def plan(self, address: int) -> Window:
        """A window of one instruction is best, as no thread can be in the middle of it."""
        if window := self._alone(address):
            self.taken.add(window)
            return window
        reasons, windows = [], []
        for attempt in self._attempts(address, redirecting=False):
            if not isinstance(attempt, Window):
                reasons.append(attempt)
            elif attempt.donor or any(not it.traits & Trait.PADDING for it in attempt.instructions[1:]):
                windows.append(attempt)
            else:
                windows.insert(0, attempt)
                break
        if not windows:
            raise NoRoomError(reasons[0] if reasons else "its function is too short for a jump")
        self.taken.add(windows[0])
        return windows[0]

    def _alone(self, address: int) -> Window | None:
        """For an instruction that holds a jump, or that is all of a function and has padding behind it.

        Nothing branches into a nop, or into the instructions that a function starts with, so this spares the search.
        """
        routine, code, first = self.locate(address)
        if self._finder.has_searched(routine):
            return None
        size, last = ENCODERS[routine.isa].jump_size, first
        if routine.name and routine.ranges == ((address, code[first].end),):
            last = next((index for index in range(first, len(code)) if code[index].end >= address + size), first)
        with contextlib.suppress(NoRoomError):
            if code[last].end - address >= size:
                return self._window(routine, code, first, last, frozenset(), size)
        return None

    def plan_bypassed(self, address: int) -> list[Window]:
        """The window at an instruction that jumps lead to, and those of the jumps that cannot reach its copy."""
        routine, code, index = self.locate(address)
        jumps = self._finder.jumps_to(routine, address)
        if jumps is None or code[index].transfer is Transfer.CALL or any(it.address in self.fixed for it in jumps):
            raise NoRoomError("other code leads to both sides of it")
        before = self.taken.copy()
        try:
            windows = [self.plan(address)]
            for jump in jumps:
                self.taken.redirected.append(jump)
                if jump.address in self.taken.claimed:
                    continue
                if reaches_far(jump):
                    self._check_writable(jump.address, jump.end)
                else:
                    windows.append(self.plan(jump.address))
        except NoRoomError:
            self.taken = before
            raise
        return windows

    def entrances_of(self, routine: Routine) -> frozenset[int]:
        """Raises NoRoomError."""
        try:
            return self._finder.of(routine).all
        except UnknownEntrancesError as why:
            raise NoRoomError(f"it cannot be shown that nothing branches into its neighbours: {why}") from None

    def _window(
        self,
        routine: Routine,
        code: list[Instruction],
        first: int,
        last: int,
        entrances: frozenset[int],
        size: int,
        redirecting: bool = False,
    ) -> Window:
        moved = code[first : last + 1]
        if any(it.block for it in moved) or (len(moved) > 1 and any(it.transfer is Transfer.CALL for it in moved)):
            raise NoRoomError(f"a thread could not be moved out of the code at {moved[0].address:#x}")
        if inside := [at for at in range(moved[0].address + 1, moved[-1].end) if at in self.obstacles.exits]:
            raise NoRoomError(f"the code of an earlier trace leads to {inside[0]:#x}")
        self._check_writable(moved[0].address, moved[-1].end)
        window = super()._window(routine, code, first, last, entrances, size)
        if window.hop is not None and window.donor is None:
            self._check_writable(window.hop, window.hop + ENCODERS[window.isa].jump_size, _LONGEST_PADDING)
        return window

    def _check_writable(self, start: int, end: int, most: int = 0) -> None:
        if start // _PAGE != (max(end, start + most) - 1) // _PAGE:
            raise NoRoomError(f"the code at {start:#x} lies across two pages")
        self.relied_on.append((start, end))
        if not self.obstacles.is_intact(start, end):
            raise NoRoomError(f"the code at {start:#x} is not as in the file; is another tracer using it?")


class BesidePlanner:
    """Plans for one file, in any number of processes. What it learns of the code is kept."""

    def __init__(self, elf: ElfFile, markers: Sequence[Marker]) -> None:
        self._knowledge = Knowledge(Program(elf), markers)
        self._fixed = fixed_sites(markers)
        self._nops = {site.address for marker in markers if marker.is_unpatched_probe for site in marker.sites}
        self.detours = RunningDetours(self._knowledge, self._fixed)
        self._known: dict[tuple[frozenset[int], frozenset[int]], _Answer] = {}  # by points and exits
        self._describe = functools.cache(
            functools.partial(describe_probe, self._knowledge.program, Resolver(self._knowledge))
        )

    def describe(self, probe: Probe) -> list[PlannedPoint]:
        """Raises UnpatchableError."""
        return self._describe(probe._replace(points=tuple(probe.points)))

    def place(self, points: Iterable[ProbePoint], obstacles: Obstacles) -> Placement:
        """`detours` then describes the result."""
        by_address = {point.address: point for point in points}
        question = frozenset(by_address), obstacles.exits
        if (known := self._known.get(question)) and all(obstacles.is_intact(*span) for span in known.relied_on):
            self.detours.taken = known.taken
            return known.placement
        self.detours.relied_on = []
        placement = self._place(by_address, obstacles)
        if all(obstacles.is_intact(*span) for span in self.detours.relied_on):
            self._known[question] = _Answer(placement, self.detours.taken, self.detours.relied_on)
        return placement

    def _place(self, by_address: dict[int, ProbePoint], obstacles: Obstacles) -> Placement:
        needs = {address: need_of(point) for address, point in by_address.items()}
        self.detours.obstacles = obstacles
        # Where a jump is no longer than the nop, neighbours never move, and so nothing is known of their entrances.
        self.detours.start(needs, self._fixed - {it.address for it in by_address.values() if _holds_a_jump(it)})
        placement = Placement([], {}, {})
        choices: dict[int, list[_Candidate]] = {}
        for address, point in sorted(by_address.items()):
            try:
                choices[address] = self._candidates(point)
            except NoRoomError as why:
                placement.refusals[address] = str(why)
                continue
            for anchor, _ in choices[address]:
                reads_link = needs[address].reads_link or needs.get(anchor.address, Need()).reads_link
                needs[anchor.address] = Need(point.isa, reads_link)
        moved: set[int] = set()
        for address, candidates in choices.items():
            self._place_at_one(address, candidates, moved, placement)
        return placement

    def _place_at_one(self, address: int, candidates: list[_Candidate], moved: set[int], placement: Placement) -> None:
        reasons = []
        for anchor, is_entered in candidates:
            try:
                if is_entered and anchor not in placement.anchors.values():
                    windows = self.detours.plan_bypassed(anchor.address)
                else:
                    windows = [] if anchor.address in moved else [self.detours.plan(anchor.address)]
            except NoRoomError as why:
                reasons.append(str(why))
                continue
            moved.update(instruction.address for window in windows for instruction in window.instructions)
            placement.windows.extend(windows)
            placement.anchors[address] = anchor
            return
        placement.refusals[address] = reasons[0] if reasons else "other code leads to both sides of it"

    def _candidates(self, point: ProbePoint) -> list[_Candidate]:
        routine, code, index = self.detours.locate(point.address)
        if code[index].block:
            raise NoRoomError("it is in an IT block")
        if point.address not in self._nops:
            return _from_entry(code[index:])
        if _holds_a_jump(point):
            return [_Candidate(Anchor(point.address))]
        entrances = self.detours.entrances_of(routine)
        found = [*self._following(code, index, entrances), *self._preceding(code, index, entrances)]
        return sorted(found, key=lambda candidate: candidate.is_entered)

    def _following(self, code: list[Instruction], index: int, entrances: frozenset[int]) -> Iterator[_Candidate]:
        for before, instruction in itertools.pairwise(code[index:]):
            is_entered, is_nop = instruction.address in entrances, instruction.address in self._nops
            if instruction.address != before.end or (is_entered and is_nop):
                return
            if not is_nop:
                yield _Candidate(Anchor(instruction.address), is_entered)
                return

    def _preceding(self, code: list[Instruction], index: int, entrances: frozenset[int]) -> Iterator[_Candidate]:
        for position in range(index, 0, -1):
            before, instruction = code[position - 1], code[position]
            if instruction.address in entrances or instruction.address != before.end:
                return
            if before.address not in self._nops:
                if before.falls_through and before.transfer is not Transfer.CALL:
                    yield _Candidate(Anchor(before.address, is_after=True))
                return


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
