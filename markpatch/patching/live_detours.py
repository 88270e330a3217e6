"""Windows for code that is running."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from markpatch.analysis.branch_targets import UnknownBranchTargetsError
from markpatch.analysis.program import Function
from markpatch.arch.code import ENCODERS
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.patching.detours import Detours, PatchSite, reaches_far
from markpatch.patching.instructions import SiteTooSmallError

_PAGE = 4096  # the kernel may finish a write up to the end of one, and no further
_LONGEST_PADDING = 20  # that a jump and its filler can take up


class Obstacles(NamedTuple):
    """What a process has, and its file has not."""

    exits: frozenset[int]  # where earlier trampolines lead back to; a thread may still be in one
    is_intact: Callable[[int, int], bool]  # whether the bytes from one address to another are the file's


class RunningDetours(Detours):
    """Chooses windows that can be written, and undone, with one write each."""

    obstacles: Obstacles
    relied_on: list[tuple[int, int]]  # the spans that `is_intact` has been asked about

    def plan(self, address: int) -> PatchSite:
        """A window of one instruction is best, as no thread can be in the middle of it."""
        if window := self._alone(address):
            self.taken.add(window)
            return window
        reasons, windows = [], []
        for attempt in self._attempts(address, redirecting=False):
            if not isinstance(attempt, PatchSite):
                reasons.append(attempt)
            elif attempt.donor or any(not it.traits & Trait.PADDING for it in attempt.instructions[1:]):
                windows.append(attempt)
            else:
                windows.insert(0, attempt)
                break
        if not windows:
            raise SiteTooSmallError(reasons[0] if reasons else "its function is too short for a jump")
        self.taken.add(windows[0])
        return windows[0]

    def _alone(self, address: int) -> PatchSite | None:
        """For an instruction that holds a jump, or that is all of a function and has padding behind it.

        Nothing branches into a nop, or into the instructions that a function starts with, so this spares the search.
        """
        routine, code, first = self.locate(address)
        if self._finder.has_searched(routine):
            return None
        size, last = ENCODERS[routine.isa].jump_size, first
        if routine.name and routine.ranges == ((address, code[first].end),):
            last = next((index for index in range(first, len(code)) if code[index].end >= address + size), first)
        with contextlib.suppress(SiteTooSmallError):
            if code[last].end - address >= size:
                return self._window(routine, code, first, last, frozenset(), size)
        return None

    def plan_quickly(self, address: int) -> PatchSite:
        """The first window that will do. There may be tens of thousands to find."""
        return super().plan(address)

    def plan_bypassed(self, address: int) -> list[PatchSite]:
        """The window at an instruction that jumps lead to, and those of the jumps that cannot reach its copy."""
        routine, code, index = self.locate(address)
        jumps = self._finder.jumps_to(routine, address)
        if jumps is None or code[index].transfer is Transfer.CALL or any(it.address in self.fixed for it in jumps):
            raise SiteTooSmallError("other code leads to both sides of it")
        with self.taken.all_or_nothing():
            return [self.plan(address), *self.redirect(jumps)]

    def redirect(self, jumps: Sequence[Instruction]) -> list[PatchSite]:
        """Have jumps go to their target's copy. Returns the windows of those that cannot reach it."""
        windows = []
        for jump in jumps:
            self.taken.redirected.append(jump)
            if jump.address in self.taken.claimed:
                continue
            if reaches_far(jump):
                self._check_writable(jump.address, jump.end)
            else:
                windows.append(self.plan(jump.address))
        return windows

    def branch_targets_of(self, routine: Function) -> frozenset[int]:
        """Raises NoRoomError."""
        try:
            return self._finder.of(routine).all
        except UnknownBranchTargetsError as why:
            raise SiteTooSmallError(f"it cannot be shown that nothing branches into its neighbours: {why}") from None

    def _window(
        self,
        routine: Function,
        code: list[Instruction],
        first: int,
        last: int,
        branch_targets: frozenset[int],
        size: int,
        redirecting: bool = False,
    ) -> PatchSite:
        moved = code[first : last + 1]
        if any(it.block for it in moved) or (len(moved) > 1 and any(it.transfer is Transfer.CALL for it in moved)):
            raise SiteTooSmallError(f"a thread could not be moved out of the code at {moved[0].address:#x}")
        if inside := [at for at in range(moved[0].address + 1, moved[-1].end) if at in self.obstacles.exits]:
            raise SiteTooSmallError(f"the code of an earlier trace leads to {inside[0]:#x}")
        self._check_writable(moved[0].address, moved[-1].end)
        window = super()._window(routine, code, first, last, branch_targets, size)
        if window.hop is not None and window.donor is None:
            self._check_writable(window.hop, window.hop + ENCODERS[window.isa].jump_size, _LONGEST_PADDING)
        return window

    def _check_writable(self, start: int, end: int, most: int = 0) -> None:
        if start // _PAGE != (max(end, start + most) - 1) // _PAGE:
            raise SiteTooSmallError(f"the code at {start:#x} lies across two pages")
        self.relied_on.append((start, end))
        if not self.obstacles.is_intact(start, end):
            raise SiteTooSmallError(f"the code at {start:#x} is not as in the file; is another tracer using it?")
