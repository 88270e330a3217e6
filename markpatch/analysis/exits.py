"""Finds the exit points of a function: its returns and its tail jumps."""

import functools

from markpatch.analysis.calls import pc_thunk_register, retpoline_register
from markpatch.analysis.indirect_jumps import LOOK_BACK, IndirectJumps
from markpatch.analysis.listing import JUMPS, CodeListing, Role
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch import ISAS
from markpatch.arch.neutral import SP, Instruction, Trait, Transfer
from markpatch.classes import NamedTuple, replace
from markpatch.elf.unwind import next_entry

MARKER_THUNKS = "__markpatch1_thunk"  # a marker's call path jumps to one of these, which jumps back
_CALLS_INSIDE = "it calls into its own code, as a retpoline does, so not every return is its own"
_MAY_LEAVE = Role.RETURN | Role.JUMP_OUT | Role.INDIRECT_JUMP


class UnknownExitsError(Exception):
    """The exit points of a function cannot be determined. The message says why."""


class Body(NamedTuple):
    """A function's code, including its cold parts that have no symbol, and the exits in it."""

    listings: list[CodeListing]
    exits: list[Instruction]  # An indirect jump among these may also stay in the function; see indirect_jumps.py.
    ranges: tuple[tuple[int, int], ...]  # the (start, end) of each part

    def select(self, roles: int) -> list[Instruction]:
        """Return the instructions that have any of some roles, each in its own part."""
        return [instruction for listing in self.listings for instruction in listing.select(roles)]

    def instruction_at(self, address: int) -> Instruction | None:
        """Return the instruction that starts at an address, if there is one."""
        for listing in self.listings:
            if instruction := listing.instruction_at(address):
                return instruction
        return None

    def jumps_to(self, address: int) -> list[Instruction]:
        """Return the direct jumps to an address."""
        return [jump for listing in self.listings for jump in listing.jumps_to(address)]


def body_of(analysis: ProgramAnalysis, function: Function) -> Body:
    """Decode a function and find its exit points. Raises UnknownExitsError."""
    return _ExitFinder(analysis, function).find()


class _ExitFinder:
    """Finds the parts and the exit points of one function. Only its returns and its jumps elsewhere are looked at."""

    def __init__(self, analysis: ProgramAnalysis, function: Function) -> None:
        self._analysis, self._program, self._function = analysis, analysis.program, function

    def find(self) -> Body:
        """Decode the function and each cold part that it jumps to, and pick out the exits."""
        listings = list(map(self._listing, self._function.ranges))
        if cold := self._part_entered_by_table(listings):
            self._function = self._function.with_part(cold)
            listings.append(self._listing(cold))
        branches: list[tuple[CodeListing, int, Instruction]] = []
        for listing in listings:  # The list grows as parts are found.
            listings += self._parts_entered_by_flags(listing)
            for position in listing.positions(_MAY_LEAVE):
                if (target := listing.direct_target(position)) is not None and target in self._function:
                    continue
                branch = listing.at(position)
                if target is not None and (part := self._part_entered_by(branch)):
                    self._function = self._function.with_part(part)
                    listings.append(self._listing(part))
                else:
                    branches.append((listing, position, branch))
        exits, inner_returns = [], self._inner_returns(listings)
        for listing, position, branch in branches:
            if branch.transfer is Transfer.RETURN and branch.address not in inner_returns:
                exits.append(branch)
            elif branch.transfer is Transfer.JUMP and (exit := self._as_exit(branch, listing, position)):
                exits.append(exit)
        if listings and (way_on := self._way_into_next_function(listings[-1], has_exits=bool(exits))):
            exits.append(way_on)
        return Body(listings, exits, self._function.ranges)

    def _parts_entered_by_flags(self, listing: CodeListing) -> list[CodeListing]:
        """Add to the function the cold parts that some code's flags lead to while they are on, and list them."""
        parts = []
        for address, ways in self._program.flag_ways.items():
            if address not in self._function or not ways or ways[-1] in self._function:
                continue
            if listing.position_of(address) is not None:
                if (frame := self._program.frame_at(ways[-1])) is None:
                    raise UnknownExitsError(f"a flag in it leads to {ways[-1]:#x}, whose bounds are not known")
                self._function = self._function.with_part((frame.start, frame.end))
                parts.append(self._listing((frame.start, frame.end)))
        return parts

    def _inner_returns(self, listings: list[CodeListing]) -> list[int]:
        """Return the address of each return from a thunk within the function that only reads the program counter.

        Raises UnknownExitsError for any other call into the function's own middle.
        """
        function, returns = self._function, list[int]()
        if len(listings) == 1 and not listings[0].has(Role.CALL_INSIDE):
            return returns
        targets = set().union(*(listing.call_targets() for listing in listings))
        inner = {target for start, end in function.ranges for target in targets if start <= target < end}
        for target in inner - {function.entry}:
            calls = (call for listing in listings for call in listing.select(Role.CALL) if call.target == target)
            thunk = self._program.instruction(function.isa, target)
            for call in calls:
                if thunk is None or not pc_thunk_register(self._program, call):
                    raise UnknownExitsError(_CALLS_INSIDE)
                returns.append(thunk.end)
        return returns

    def _way_into_next_function(self, code: CodeListing, has_exits: bool) -> Instruction | None:
        """Return the last instruction as a tail jump, if it runs on into the next function, as assembly may.

        A compiler's function can seem to do so too, but only where it ends with code that is never reached.
        """
        last, elf = code.last, self._analysis.elf
        if last is None or not last.falls_through or last.transfer is Transfer.CALL or last.traits & Trait.SYSTEM_CALL:
            return None
        if (has_exits and elf.symbols.function_at(self._function.entry)) or self._function.name is None:
            return None
        following = self._program.function_containing(last.end) if elf.is_code(last.end) else None
        if following is None or following.entry != last.end or self._has_frame(last):
            return None
        real = next((other for other in reversed(code) if not other.traits & Trait.PADDING), last)
        if not real.falls_through or real.transfer is Transfer.CALL or real.traits & Trait.SYSTEM_CALL:
            return None
        if last.transfer is not Transfer.NEXT or SP in dict(last.sets):
            raise UnknownExitsError(f"it runs on into the next function, at {last.end:#x}")
        return replace(last, transfer=Transfer.JUMP, target=last.end, condition=None)

    def _listing(self, span: tuple[int, int]) -> CodeListing:
        listing = self._program.listing(self._function.isa, *span)
        if listing.undecodable is not None:
            raise UnknownExitsError(f"the instruction at {listing.undecodable:#x} cannot be decoded")
        return listing

    def _jumps_out(self, jump: Instruction) -> bool:
        """Return whether an instruction is a direct jump that leaves the function."""
        if jump.transfer is not Transfer.JUMP or not isinstance(jump.target, int) or jump.target in self._function:
            return False
        symbol = self._analysis.elf.symbols.function_at(jump.target)
        if self._program.is_added(jump.target):
            raise UnknownExitsError("markpatch has added code to it in its file")
        is_label = jump.target == jump.end  # what the compiler knows to be unreachable may lie past the end
        is_thunk = symbol and (symbol.name or "").startswith(MARKER_THUNKS)
        return not is_thunk and not (is_label and self._has_frame(jump))

    def _has_frame(self, instruction: Instruction) -> bool:
        """Return whether the function is known to have a frame on the stack at an instruction."""
        isa = ISAS[instruction.isa]
        entry_depth = isa.pointer_size if isa.pushes_return_address else 0
        return self._program.stack_depth(instruction.address) not in (None, entry_depth)

    def _part_entered_by(self, jump: Instruction) -> tuple[int, int] | None:
        """Return the range of the cold part without a symbol that a jump enters, if it enters one.

        Unlike a tail-called function, such a part is entered with a frame on the stack, or jumps back, or is never
        left.
        """
        assert isinstance(jump.target, int)
        elf = self._analysis.elf
        if elf.architecture.unwind_index or elf.symbols.function_at(jump.target):
            return None
        frame = self._program.frame_at(jump.target)
        if frame is None or frame.start in self._function or not self._jumps_out(jump):
            return None
        if self._has_frame(jump):
            return None if retpoline_register(self._program, jump) else (frame.start, frame.end)
        if jump.condition is None:
            return None
        branches = self._program.listing(self._function.isa, frame.start, frame.end).select(JUMPS | Role.RETURN)
        targets = [branch.target for branch in branches if branch.transfer in (Transfer.JUMP, Transfer.RETURN)]
        jumps_back = any(target in self._function and target != self._function.entry for target in targets)
        is_never_left = all(isinstance(target, int) and frame.start <= target < frame.end for target in targets)
        return (frame.start, frame.end) if jumps_back or is_never_left else None

    def _part_entered_by_table(self, listings: list[CodeListing]) -> tuple[int, int] | None:
        """Return the range of a cold part without a symbol that may be reached only through a jump table.

        gcc writes such a part's unwind entry right after its function's, and the linker puts its code further ahead.
        """
        elf, program, entry = self._analysis.elf, self._program, self._function.entry
        if elf.has_symbol_table or len(listings) != 1 or not listings[0].positions(Role.INDIRECT_JUMP):
            return None
        own = None if elf.architecture.unwind_index else program.frame_at(entry)
        if own is None or (following := next_entry(elf, own)) is None:
            return None
        address, start = following
        frame = program.frame_at(start) if start < entry and not elf.symbols.function_at(start) else None
        if frame is None or frame.entry != address:
            return None
        part, span = (frame.start, frame.end), range(frame.start, frame.end)
        if (first := program.instruction(self._function.isa, frame.start)) and self._has_frame(first):
            return part
        direct = (jump for jump in listings[0].select(Role.JUMP_OUT) if isinstance(jump.target, int))
        if any(jump.target in span and self._part_entered_by(jump) for jump in direct):  # So tables do not matter.
            return part
        return part if IndirectJumps(self._analysis, self._function, self._has_frame).has_case_in(span) else None

    def _as_exit(self, branch: Instruction, listing: CodeListing, position: int) -> Instruction | None:
        """Return the jump at a position in a listing as an exit, if it may leave the function."""
        if self._jumps_out(branch):
            register = retpoline_register(self._program, branch)
            if register is None or branch.condition is not None:
                return branch
            branch = replace(branch, target=register)
        if isinstance(branch.target, int):
            return None
        return self._indirect_jumps.as_exit(branch, listing[max(position - LOOK_BACK, 0) : position])

    @functools.cached_property
    def _indirect_jumps(self) -> IndirectJumps:
        return IndirectJumps(self._analysis, self._function, self._has_frame)
