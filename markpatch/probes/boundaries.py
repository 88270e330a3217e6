"""Chooses the instructions at which a function's calls are seen to begin and to end."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from markpatch.analysis.exits import Body, UnknownExitsError, body_of
from markpatch.analysis.listing import JUMPS, Role
from markpatch.analysis.outlines import Outline, Outlines
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.code import ENCODERS, STUBS
from markpatch.arch.neutral import FLAGS, SP, Instruction, Load, Trait, Transfer, bytes_pushed
from markpatch.classes import dataclass
from markpatch.model import IsaName
from markpatch.probes.locations import Locator
from markpatch.probes.probe import FunctionBoundary, JumpCheck, UnpatchableError

if TYPE_CHECKING:
    from markpatch.dwarf.prologues import PrologueEnds

_PLAIN_ENTRY, _PLAIN_RETURN = FunctionBoundary(is_entry=True), FunctionBoundary()
_SMALLEST_PAGE = 4096


@dataclass(slots=True)
class BoundaryPoint:
    """An instruction at which a call begins or ends."""

    address: int
    boundary: FunctionBoundary
    pushed: int | None  # the bytes from the stack pointer at this point to the frame; None after the prologue
    original: int | None = None  # the instruction that this one is a copy of, if a patch has displaced that


@dataclass(slots=True)
class Boundaries:
    """The points of one function."""

    function: Function
    entries: list[BoundaryPoint]
    exits: list[BoundaryPoint]
    outline: Outline | None = None  # if the points are just its entry and its exits


class BoundaryFinder:
    """Finds the boundaries of one file's functions."""

    def __init__(self, analysis: ProgramAnalysis, outlines: Outlines, locator: Locator, usdt_nops: set[int]) -> None:
        """`usdt_nops` are the addresses of the file's USDT probes, which must stay where they are."""
        self._analysis, self._program, self._outlines = analysis, analysis.program, outlines
        self._locator, self._usdt_nops = locator, usdt_nops

    @functools.cached_property
    def _prologue_ends(self) -> PrologueEnds | None:
        if not self._analysis.elf.dwarf_file.has_debug_information:
            return None
        from markpatch.dwarf.prologues import PrologueEnds

        return PrologueEnds(self._analysis.elf)

    def _has_prologue_end(self, addresses: range) -> bool:
        return self._prologue_ends is not None and self._prologue_ends.has_any(addresses)

    def of(self, function: Function) -> Boundaries:
        """Return the entries and the exits of a function. Raises UnpatchableError."""
        outline = self._outlines.of(function)
        if outline and self._has_plain_entry(outline):
            found, obstacle = _from_outline(function, outline), self._locator.file_obstacle(function.isa)
        else:
            try:
                body = self._body_of(function)
            except UnknownExitsError as why:
                raise UnpatchableError(str(why)) from None
            entries = self._entry_points(function, body)
            found = Boundaries(function, entries, [self._exit_point(function, body, exit) for exit in body.exits])
            obstacle = self._locator.obstacle_in(function.isa, body.listings)
        if obstacle:
            raise UnpatchableError(f"at {found.entries[0].address:#x}, {obstacle}")
        return found

    def _body_of(self, function: Function) -> Body:
        return body_of(self._analysis, function)

    def _jumps_to(self, body: Body, address: int) -> list[Instruction]:
        return body.jumps_to(address)

    def entries_after_prologue(self, function: Function, end: int) -> list[BoundaryPoint] | None:
        """Return entries at the end of a prologue, or None unless every call comes there. Raises UnpatchableError."""
        body, prologue = self._body_of(function), range(function.entry, end)
        if any(exit.address in prologue for exit in body.exits):
            return None
        for jump in body.select(JUMPS):
            is_from_prologue = jump.address in prologue
            is_into_prologue = isinstance(jump.target, int) and jump.target in prologue
            if is_from_prologue != is_into_prologue and not (is_from_prologue and jump.target == end):
                return None
        return self._entry_points(function, body, end)

    def entry_without_loop(self, isa: IsaName, start: int) -> BoundaryPoint:
        """Return the entry of a function that is known to have no loop there. Raises UnpatchableError."""
        instruction = self._program.instruction(isa, start)
        while instruction and instruction.traits & Trait.LANDING_PAD:
            instruction = self._program.instruction(isa, instruction.end)
        if instruction is None:
            raise UnpatchableError("its first instruction is not known")
        address, pushed = self._past_short_prologue(instruction, Body([], [], ()))
        if why := self._locator.obstacle(address, isa):
            raise UnpatchableError(f"at {address:#x}, {why}")
        return BoundaryPoint(address, _PLAIN_ENTRY, pushed)

    def _has_plain_entry(self, outline: Outline) -> bool:
        """Return whether `_entry_points` would have no reason to pass over the entry of an outline."""
        entry = outline.entry
        if entry in self._usdt_nops or entry in self._analysis.switches or _ends_a_page(entry):
            return False
        return not self._has_prologue_end(range(entry + 1, entry + ENCODERS[outline.function.isa].jump_size))

    def _exit_point(self, function: Function, body: Body, exit: Instruction) -> BoundaryPoint:
        """Return the point at a return or a tail jump."""
        is_conditional = exit.condition is not None
        target = exit.target if isinstance(exit.target, int) else None
        if is_conditional and target is None:
            raise UnpatchableError(f"it returns only on a condition at {exit.address:#x}")
        if exit.transfer is Transfer.RETURN:
            return BoundaryPoint(exit.address, _PLAIN_RETURN, _still_to_pop(exit))
        if isinstance(exit.target, Load) and isinstance(slot := exit.target.address, int):  # as under -fno-plt
            target = slot if self._analysis.elf.import_in_slot(slot) else None
        check = self._jump_check(function, body, exit) if target is None else None
        boundary = FunctionBoundary(if_taken=is_conditional, jumps_from=function.entry, jumps_to=target, check=check)
        return BoundaryPoint(exit.address, boundary, _still_to_pop(exit))

    def _jump_check(self, function: Function, body: Body, exit: Instruction) -> JumpCheck | None:
        """Return the check for an exit that is an indirect jump. One whose target cannot be read counts as a call."""
        if exit.transfer is not Transfer.JUMP or isinstance(exit.target, int):
            return None
        if (target := self._locator.jump_target(exit)) is None:
            return None
        after_entry = function.entry + ISAS[function.isa].alignment
        labels = (range(after_entry if start == function.entry else start, end) for start, end in body.ranges)
        return JumpCheck(target, tuple(labels))

    def _entry_points(self, function: Function, body: Body, prologue_end: int | None = None) -> list[BoundaryPoint]:
        """Return a point at the first movable instruction on each path from a function's start, or its prologue's end.

        The instructions that must stay, such as a landing pad, change no argument.
        """
        points, starts = [], [prologue_end or function.entry]
        prologue = range(function.entry, starts[0])
        for address in starts:  # the list grows as it is walked
            instruction = body.instruction_at(address)
            if instruction is None:
                raise UnpatchableError("it has no instruction that can be moved")
            jumps = self._jumps_to(body, address)
            loops = tuple(jump.address for jump in jumps if jump.address not in starts and jump.address not in prologue)
            if not (onward := self._successors_if_fixed(instruction)):
                at, pushed = (address, 0) if loops or prologue else self._past_short_prologue(instruction, body)
                entry = FunctionBoundary(is_entry=True, loops=loops) if loops else _PLAIN_ENTRY
                points.append(BoundaryPoint(at, entry, None if prologue else pushed))
            elif loops or set(onward) & set(starts):
                raise UnpatchableError(f"a loop begins at {address:#x}, with an instruction that must stay there")
            starts += onward
        return points

    def _past_short_prologue(self, first: Instruction, body: Body) -> tuple[int, int]:
        """Return the address for an entry point, and how many bytes have been pushed by then.

        There are three reasons to put it after instructions that change no argument, if those are too short to hold
        a jump. A call that follows the set-up of the frame can only be displaced by itself. gdb's breakpoint at the end
        of the prologue would land inside the jump, whereas it does no harm at the jump's start. And no jump can be
        written safely at the last byte of a page.
        """
        if body.listings and not self._has_reason_to_skip(first, body):
            return first.address, 0
        convention = STUBS[first.isa].convention
        frame_registers = {*ISAS[first.isa].preserved_registers, FLAGS}
        harmless = frame_registers | ({convention.result} - set(convention.integers))
        instruction, pushed, is_frame_setup, chosen = first, 0, True, (first.address, 0)
        while instruction.address - first.address < ENCODERS[first.isa].jump_size:
            is_first_call = instruction.transfer is Transfer.CALL and is_frame_setup and _is_easier(instruction, first)
            ends_prologue = self._has_prologue_end(range(instruction.address, instruction.address + 1))
            is_better = is_first_call or ends_prologue or _ends_a_page(chosen[0])
            if instruction is not first and is_better:
                targets = (jump.target for jump in body.select(JUMPS) if jump.transfer is Transfer.JUMP)
                if any(
                    not isinstance(target, int) or first.address < target <= instruction.address for target in targets
                ):
                    break
                chosen = instruction.address, pushed
            following = body.instruction_at(instruction.end) or self._program.instruction(first.isa, instruction.end)
            sets = dict(instruction.sets)
            is_plain = instruction.transfer is Transfer.NEXT and not instruction.traits and not instruction.condition
            if not following or not is_plain or not sets or not sets.keys() <= harmless:
                break
            if SP in sets and bytes_pushed(instruction) <= 0:
                break
            is_frame_setup &= sets.keys() <= frame_registers
            instruction, pushed = following, pushed + bytes_pushed(instruction)
        return chosen

    def _has_reason_to_skip(self, first: Instruction, body: Body) -> bool:
        """Return whether one of those reasons may hold for a jump that starts at an instruction."""
        if _ends_a_page(first.address):
            return True
        inside = range(first.end, first.address + ENCODERS[first.isa].jump_size)
        for listing in body.listings:
            positions = listing.positions_in(inside)
            if listing.has(Role.CALL, positions.start, positions.stop):
                return True
        return self._has_prologue_end(inside)

    def _successors_if_fixed(self, instruction: Instruction) -> tuple[int, ...]:
        """Return where control goes after an instruction that must stay in place, or nothing if it can be moved."""
        if instruction.traits & Trait.LANDING_PAD or instruction.address in self._usdt_nops:
            return (instruction.end,)
        return self._analysis.switches.get(instruction.address, ())


def _from_outline(function: Function, outline: Outline) -> Boundaries:
    """Return the boundaries of an ordinary function. At each, the stack pointer is as the call has left it."""
    exits = []
    for address, target in outline.exits.items():
        boundary = _PLAIN_RETURN if target is None else FunctionBoundary(jumps_from=function.entry, jumps_to=target)
        exits.append(BoundaryPoint(address, boundary, 0))
    return Boundaries(function, [BoundaryPoint(outline.entry, _PLAIN_ENTRY, 0)], exits, outline)


def _is_easier(call: Instruction, first: Instruction) -> bool:
    """Return whether a call makes a better patch site than the instructions before it, from `first` on.

    A short call, or one across two pages, would have to be emulated, which a shadow stack does not allow.
    """
    encoder = ENCODERS[call.isa]
    is_in_one_page = call.address // _SMALLEST_PAGE == (call.end - 1) // _SMALLEST_PAGE
    is_replaceable = len(call.code) >= encoder.jump_size and is_in_one_page
    return is_replaceable or call.address - first.address < (encoder.short_jump_size or encoder.jump_size)


def _ends_a_page(address: int) -> bool:
    """Return whether an address is the last of a page, for the smallest size of page."""
    return (address + 1) % _SMALLEST_PAGE == 0


def _still_to_pop(exit: Instruction) -> int:
    """Return how many bytes of its own an exit takes off the stack, as `pop {r4, pc}` does."""
    if ISAS[exit.isa].pushes_return_address or SP not in dict(exit.sets):
        return 0
    if not bytes_pushed(exit):
        raise UnpatchableError(f"where its return at {exit.address:#x} leaves the stack is not known")
    return -bytes_pushed(exit)
