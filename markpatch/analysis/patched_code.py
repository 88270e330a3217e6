"""The analysis of a file with named patches: its functions, their branch targets and their exits.

What is hard to find out, such as where a switch can lead, is taken from the code as it was before the patches. Only
the users' own assembly and the functions of their fixes are analysed anew.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from markpatch.analysis.branch_targets import BranchTargetFinder, BranchTargets, joined_targets
from markpatch.analysis.exits import Body, UnknownExitsError, body_of
from markpatch.analysis.listing import JUMPS, CodeListing, Role
from markpatch.analysis.outlines import Outlines
from markpatch.analysis.program import Function, Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.analysis.reachable import reachable
from markpatch.arch.neutral import Instruction, Transfer
from markpatch.classes import replace
from markpatch.elf.headers import PT_GNU_EH_FRAME
from markpatch.elf.patch_layout import MovedSite
from markpatch.elf.patched_view import PatchedView
from markpatch.elf.unwind import Frame, FrameSearch
from markpatch.model import IsaName, Marker


class _AllFrames(FrameSearch):
    """Searches the file's own unwind table, and that of each patch which has one apart."""

    def __init__(self, view: PatchedView) -> None:
        super().__init__(view)
        self._others = [
            (patch.added, FrameSearch(view, segment))
            for patch in view.patches
            for segment in patch.segments
            if segment.type == PT_GNU_EH_FRAME
        ]

    def at(self, address: int) -> Frame | None:
        search = next((search for added, search in self._others if address in added), None)
        return search.at(address) if search else super().at(address)


class PatchedProgram(Program):
    """The code of a view. Each trampoline counts as a function of its own here; `body_of` joins them to theirs."""

    def __init__(self, view: PatchedView, markers: Sequence[Marker]) -> None:
        super().__init__(view)
        self.view, self._markers = view, markers

    @functools.cached_property
    def original(self) -> ProgramAnalysis:
        """The analysis of the code as it was before the patches."""
        return ProgramAnalysis(Program(self.view.original), self._markers)

    @functools.cached_property
    def dwarf_frames(self) -> FrameSearch:
        return _AllFrames(self.view)

    def function_containing(self, address: int, isa: IsaName | None = None) -> Function | None:
        """Return a function together with any padding behind it that a patch site has taken."""
        function = super().function_containing(address, isa)
        if function is None:
            return None
        return function._replace(ranges=tuple((start, self._site_ends.get(end, end)) for start, end in function.ranges))

    @functools.cached_property
    def _site_ends(self) -> dict[int, int]:
        """The end of each patch site, by each address inside it."""
        return {address: moved.site.stop for moved in self.view.moved_sites for address in moved.site[1:]}

    def is_changed(self, function: Function) -> bool:
        """Return whether the patches have changed one of the file's own functions."""
        ranges = function.ranges
        if self._may_change_unnamed_parts and not self.view.is_in_patch(function.entry):
            with contextlib.suppress(UnknownExitsError):
                ranges = self._original_body(function).ranges
        return any(self.view.is_written(*span) for span in ranges)

    @functools.cached_property
    def _may_change_unnamed_parts(self) -> bool:
        """Whether a patch is in code without a symbol, which may be the cold part of any function."""
        own = (self.original.program.function_containing(span.start) for span in self.view.written)
        return any(function and function.name is None and not self.view.is_in_plt(function.entry) for function in own)

    def _original_body(self, function: Function) -> Body:
        return body_of(self.original, self.original.program.function_containing(function.entry) or function)

    def body_of(self, function: Function) -> Body:
        """Return the code of a changed function, with its trampolines, and its exits. Raises UnknownExitsError.

        The way into a wrapper is no exit: these are the exits of the original function, as `__real_F` calls it.
        """
        return _PatchedExits(self, function, self._original_body(function)).body()

    def reached_in(self, moved: MovedSite, span: range) -> list[Instruction]:
        """Return the instructions of some of a user's assembly that can run. Any other bytes of it may be data."""
        return list(reachable(self, self.view.isa_at(moved.site.start), span.start, span.__contains__))

    def stand_in(self, address: int) -> tuple[int, int]:
        """Return the instruction that the one at an address stands for, and how many more bytes are pushed there.

        Where a user's assembly leaves its function, the stack is as it was at the entry.
        """
        moved = self.view.trampoline_at(address)
        if moved is None:
            return address, 0
        original, pushed = moved.stand_ins[max(at for at in moved.stand_ins if at <= address)]
        if any(address in span for span in moved.user_code):
            function = self.function_containing(moved.site.start)
            instruction = function and self.instruction(function.isa, address)
            if function and instruction and self.leaves(instruction, function):
                return function.entry, 0
        return original, pushed

    def is_displaced_call(self, jump: Instruction) -> bool:
        """Return whether a jump is what a trampoline has made of a call."""
        moved = self.view.trampoline_at(jump.address)
        if moved is None or any(jump.address in span for span in moved.user_code):
            return False
        address = moved.stand_ins[jump.address][0]
        original = self.original.program.instruction(jump.isa, address) if address in moved.copies else None
        return original is not None and original.transfer is Transfer.CALL

    def leaves(self, instruction: Instruction, function: Function) -> bool:
        """Return whether an instruction that a user has written may leave a function."""
        target = instruction.target
        if instruction.transfer is not Transfer.JUMP or not isinstance(target, int):
            return instruction.transfer in (Transfer.RETURN, Transfer.JUMP)
        moved = self.view.trampoline_at(target)
        return (moved.site.start if moved else target) not in function


class _PatchedExits:
    """Finds the exits of one changed function."""

    def __init__(self, program: PatchedProgram, function: Function, original: Body) -> None:
        self._program, self._view = program, program.view
        self._function = function._replace(ranges=original.ranges)
        self._exits = {exit.address: exit for exit in original.exits}
        self._own_sites = [moved for moved in self._view.moved_sites if moved.site.start in self._function]

    def body(self) -> Body:
        """Return the function's parts and trampolines, and the exits in them."""
        parts = [self._with_sites(*span) for span in self._function.ranges]
        trampolines = [(moved.code.start, moved.code.stop) for moved in self._own_sites]
        listings = [self._listing(*span) for span in (*parts, *trampolines)]
        exits = [exit for exit in self._exits.values() if not self._view.is_written(exit.address, exit.end)]
        for listing in listings[: len(parts)]:
            exits += (each for each in listing.select(JUMPS | Role.RETURN) if self._is_written_exit(each))
        for moved, listing in zip(self._own_sites, listings[len(parts) :], strict=True):
            exits += (*self._copied_exits(moved, listing), *self._users_exits(moved, listing))
        return Body(listings, exits, (*parts, *trampolines))

    def _with_sites(self, start: int, end: int) -> tuple[int, int]:
        return start, max([end, *(moved.site.stop for moved in self._own_sites if start <= moved.site.start < end)])

    def _listing(self, start: int, end: int) -> CodeListing:
        listing = self._program.listing(self._function.isa, start, end)
        if listing.undecodable is not None:
            raise UnknownExitsError(f"the instruction at {listing.undecodable:#x} cannot be decoded")
        return listing

    def _is_written_exit(self, instruction: Instruction) -> bool:
        """Return whether an instruction among the function's own is an exit that a patch has put there."""
        address, view = instruction.address, self._view
        if not view.is_written(address, instruction.end):
            return False
        leads_to_trampoline = any(address in moved.site or address == moved.relay for moved in view.moved_sites)
        return not leads_to_trampoline and self._program.leaves(instruction, self._function)

    def _copied_exits(self, moved: MovedSite, listing: CodeListing) -> Iterator[Instruction]:
        """Yield the copy of each exit that a site has displaced, unless a patch has replaced that."""
        for address, start in moved.copies.items():
            if (exit := self._exits.get(address)) is None or any(start == span.start for span in moved.user_code):
                continue
            copy = [
                each
                for each in listing.select(JUMPS | Role.RETURN, range(start, moved.code.stop))
                if moved.stand_ins[each.address][0] == address and each.target not in moved.code
            ]
            if not copy:
                raise UnknownExitsError(f"a patch has moved its way out at {address:#x}, which is no jump")
            yield copy[0] if isinstance(exit.target, int) else replace(copy[0], target=exit.target)

    def _users_exits(self, moved: MovedSite, listing: CodeListing) -> Iterator[Instruction]:
        """Yield the exits in the user's own assembly."""
        for span in moved.user_code:
            for instruction in self._program.reached_in(moved, span):
                if listing.position_of(instruction.address) is None:
                    raise UnknownExitsError("the code of its patch cannot be told from that patch's data")
                if self._program.leaves(instruction, self._function):
                    yield instruction


class PatchedBranchTargets(BranchTargetFinder):
    """Finds the branch targets in a view."""

    def __init__(self, analysis: ProgramAnalysis, program: PatchedProgram) -> None:
        super().__init__(analysis)
        self._patched = program

    @functools.cached_property
    def _original(self) -> BranchTargetFinder:
        return BranchTargetFinder(self._patched.original)

    def _search(self, function: Function) -> BranchTargets:
        view = self._patched.view
        if not self._patched.can_sweep(function.isa):
            return super()._search(function)
        if view.is_in_patch(function.entry) and not view.trampoline_at(function.entry):
            return super()._search(function)
        found = self._index.targets(function.isa, function.entry, function.ranges)
        direct = BranchTargets(found.packed, found.pinned_count)
        if view.is_in_patch(function.entry):  # An indirect jump in a trampoline is a copy, or the user's own.
            return super()._search(function) if found.takes_label and self._has_users_jump(function) else direct
        original = self._patched.original.program.function_containing(function.entry, function.isa)
        return joined_targets(direct, self._original.of(original or function))

    def _has_users_jump(self, trampoline: Function) -> bool:
        """Return whether the user's assembly in a trampoline has an indirect jump."""
        moved = self._patched.view.trampoline_at(trampoline.entry)
        assert moved is not None
        jumps = (jump for it in self._patched.listings(trampoline) for jump in it.select(Role.INDIRECT_JUMP))
        return any(jump.address in span for jump in jumps for span in moved.user_code)


class PatchedOutlines(Outlines):
    """Gives outlines only for the functions that the patches have neither added nor changed."""

    def __init__(self, analysis: ProgramAnalysis, program: PatchedProgram) -> None:
        super().__init__(analysis)
        self._patched = program

    def _may_be_ordinary(self, function: Function) -> bool:
        is_patched = self._patched.view.is_in_patch(function.entry) or self._patched.is_changed(function)
        return not is_patched and super()._may_be_ordinary(function)
