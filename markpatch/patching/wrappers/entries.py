"""Diverts a function's entry to its wrapper, and finds the way into the original.

The jump goes at the first instruction that can be moved. What comes before that stays where it is, and changes no
argument: a landing pad, the nop of a USDT probe, the kernel tracer's hook, or a marker's site, which may lead to two
such instructions.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from markpatch.analysis.calls import pc_thunk_register
from markpatch.analysis.clobbers import Clobbers, CodeEntry, callee_of
from markpatch.analysis.exits import UnknownExitsError, body_of
from markpatch.analysis.jump_tables import table_targets
from markpatch.analysis.listing import JUMPS, Role
from markpatch.analysis.program import Function
from markpatch.analysis.reachable import reachable
from markpatch.analysis.stack_arguments import stack_argument_size
from markpatch.arch import ISAS
from markpatch.arch.code import SCRATCH, WRAPPER_CODE
from markpatch.arch.neutral import SP, Instruction, Trait, Transfer
from markpatch.classes import NamedTuple
from markpatch.model import Branch
from markpatch.patching.code_buffer import CodeBuffer
from markpatch.patching.insertions import CodeContext, Group, Insertion, PatchPoint, Payload, Timing
from markpatch.patching.instructions import CannotPatchError, CodeMap
from markpatch.patching.relocations import Code


class _JumpToWrapper(Payload):
    """Leaves for the wrapper. The trampoline's code after it is the start of the original function."""

    leaves = True
    fits_in_it_block = False

    def __init__(self, landing_pad: bytes) -> None:
        self.landing_pad = landing_pad  # for calls of `__real_F` through a pointer

    def code(self, context: CodeContext) -> Code:
        assert self.destination is not None
        return Code(WRAPPER_CODE[context.isa].encoder.jump(context.address, self.destination) + self.landing_pad)


class _EntryPoint(NamedTuple):
    """The first movable instruction on one path from a function's start."""

    insertion: Insertion
    payload: _JumpToWrapper
    unsigning: bytes  # takes off the signature that the return address has by then, if it has one


class FunctionEntry:
    """The entry of one wrapped function."""

    def __init__(self, code_map: CodeMap, function: Function, switches: Mapping[int, Branch], subject: str) -> None:
        """`switches` are the file's marker sites, by address. Raises CannotPatchError."""
        self._code_map, self._program, self._function, self._switches = code_map, code_map.program, function, switches
        self._code, self._isa = WRAPPER_CODE[function.isa], ISAS[function.isa]
        pads = code_map.elf.architecture.landing_pads
        self.landing_pad = pads.for_calls[0] if pads and code_map.elf.needs_landing_pads else b""
        self._points: dict[int, _EntryPoint] = {}
        self._staying: dict[int, Instruction] = {}
        self._find_points(Group(subject, is_function=True), subject)

    @property
    def insertions(self) -> list[Insertion]:
        """What the planner has to place."""
        return [point.insertion for point in self._points.values()]

    def _find_points(self, group: Group, subject: str) -> None:
        """Follow each path from the function's start to its first movable instruction."""
        jumps, paths = self._own_jumps(), {self._function.entry: b""}
        waiting = [self._function.entry]
        for address in waiting:  # The list grows as it is walked.
            instruction = self._program.instruction(self._isa.name, address)
            if instruction is None:
                raise CannotPatchError(f"the instruction at {address:#x} cannot be decoded")
            loops = tuple(jump.address for jump in jumps if jump.target == address and jump.address not in paths)
            if not (onward := self._successors_if_staying(instruction)):
                self._check_no_table_leads_to(instruction, jumps)
                payload, point = _JumpToWrapper(self.landing_pad), PatchPoint(address, isa=self._isa.name)
                payload.moves_call = self._starts_with_light_call(instruction)
                insertion = Insertion(point._replace(skipped_by=loops), payload, group, subject)
                self._points[address] = _EntryPoint(insertion, payload, paths[address])
                continue
            # A jump to a landing pad is the function's tail call of itself.
            if (loops and not instruction.traits & Trait.LANDING_PAD) or any(way in self._staying for way in onward):
                raise CannotPatchError(f"a loop begins at {address:#x}, with an instruction that must stay there")
            self._staying[address] = instruction
            waiting += [way for way in onward if way not in paths]
            paths |= dict.fromkeys(onward, self._code.unsigning(instruction) or paths[address])

    def _successors_if_staying(self, instruction: Instruction) -> tuple[int, ...]:
        """Return where control goes after an instruction that must stay in place, or nothing if it can be moved."""
        if instruction.traits & Trait.LANDING_PAD or instruction.address in self._code_map.usdt_nops:
            return (instruction.end,)
        if self._code_map.pins.is_entry_hook(instruction.address):
            return (instruction.end,)
        return tuple(dict.fromkeys(self._code_map.analysis.switches.get(instruction.address, ())))

    def _starts_with_light_call(self, first: Instruction) -> bool:
        """Return whether a jump would cover the start of a call, whose callee runs only this file's code.

        Such a call is quick, so keeping its return address would cost much. Nor does it unwind, and so notice.
        """
        program, end, instruction = self._program, first.address + self._code.encoder.jump_size, first
        while instruction.transfer is Transfer.NEXT and instruction.end < end:
            instruction = program.instruction(first.isa, instruction.end) or first
            if instruction is first:
                return False
        is_call = instruction.transfer is Transfer.CALL and isinstance(instruction.target, int)
        if not is_call or not self._isa.pushes_return_address or pc_thunk_register(program, instruction):
            return False
        clobbers = Clobbers(self._code_map.analysis)
        if instruction.address not in self._function or clobbers.leads_outside(instruction):
            return False
        if clobbers.is_harmless(instruction) or not clobbers.tree(callee_of(instruction)).is_whole:
            return False
        # If the callee is wrapped too, in these cases its thunk is chosen by the return address.
        is_variadic = stack_argument_size(clobbers, callee_of(instruction), may_hand_on=False) is None
        own_code = clobbers.instructions(CodeEntry(first.isa, self._function.entry))
        return not is_variadic and not any(SCRATCH[first.isa].unusual_sizes(own_code).values())

    def _own_jumps(self) -> list[Instruction]:
        """Return the jumps in all parts of the function, and in the trampolines that it already has."""
        program, function = self._program, self._function
        if not program.can_sweep(function.isa):
            reached = reachable(program, function.isa, function.entry, self._may_be_own)
            return [instruction for instruction in reached if instruction.transfer is Transfer.JUMP]
        listings = program.listings(function)
        if any(listing.has(Role.JUMP_OUT | Role.INDIRECT_JUMP) for listing in listings):
            with contextlib.suppress(UnknownExitsError):  # It may have parts that no symbol names.
                listings = body_of(self._code_map.analysis, function).listings
        for listing in listings:
            if listing.undecodable is not None:
                raise CannotPatchError(f"the instruction at {listing.undecodable:#x} cannot be decoded")
        jumps = [jump for listing in listings for jump in listing.select(JUMPS)]
        added = {jump.target for jump in jumps if isinstance(jump.target, int) and program.is_added(jump.target)}
        jumps += [each for start in added for each in reachable(program, function.isa, start, program.is_added)]
        return [jump for jump in jumps if jump.transfer is Transfer.JUMP]

    def _may_be_own(self, address: int) -> bool:
        """Return whether code that the function jumps to may be its own, where code cannot be listed."""
        elf, function = self._code_map.elf, self._function
        return address in function if function.ranges else elf.is_code(address) and not elf.is_in_plt(address)

    def _check_no_table_leads_to(self, first: Instruction, jumps: Sequence[Instruction]) -> None:
        """Refuse a first instruction that is a case of a switch, as such a loop would enter the wrapper again."""
        if all(isinstance(jump.target, int) for jump in jumps) or SP in dict(first.sets):
            return
        if not self._program.can_sweep(first.isa):  # There, tables lead only forward.
            return
        from markpatch.analysis.dataflow import analyse

        function = self._function
        for table in analyse(self._code_map.analysis, function).tables:
            targets = list(table_targets(self._program, function, table, None))
            if first.address in targets and any(target in function and target != function.entry for target in targets):
                raise CannotPatchError("a switch in it jumps back to its first instruction, through a table")

    def lead_to(self, buffer: CodeBuffer, default: int, by_return_address: Mapping[int, int]) -> None:
        """Have the entry lead to a function, or for calls with some return addresses to others. All are pointers."""
        is_plain = not by_return_address and default & self._isa.architecture.mode_mask == self._isa.mode_bit
        for address, point in self._points.items():
            if is_plain and not point.unsigning:
                point.payload.destination = default - self._isa.mode_bit
                continue
            buffer.begin(self._isa.name, self._function.entry)
            point.payload.destination = buffer.start
            buffer.append(point.unsigning, address, 0)
            for return_address, callee in by_return_address.items():
                self._append_guarded(buffer, self._code.skip_unless_returning_to, (return_address,), callee)
            buffer.append(self._code.jump_to(buffer.end, default), self._function.entry, 0)
            buffer.finish()

    def _append_guarded(
        self, buffer: CodeBuffer, skip: Callable[..., bytes], condition: tuple[int, ...], pointer: int, at: int = 0
    ) -> None:
        """Append a jump that is taken only on a condition. `skip` writes the code that tests for that."""
        size, original = len(self._code.jump_to(buffer.end, pointer)), at or self._function.entry
        buffer.append(skip(buffer.end, *condition, size), original, 0)
        buffer.append(self._code.jump_to(buffer.end, pointer), original, 0)

    def original(self, buffer: CodeBuffer, resumes: Mapping[Payload, int]) -> int:
        """Return a pointer to the original function, once the trampolines have been written.

        That is the trampoline's own copy, unless something that has stayed in place must be done before it.
        """
        starts = {address: resumes[point.payload] for address, point in self._points.items()}
        if len(starts) == 1 and not any(point.unsigning for point in self._points.values()):
            return next(iter(starts.values())) - len(self.landing_pad) | self._isa.mode_bit
        return self._write_start(buffer, self._function.entry, starts)

    def _write_start(self, buffer: CodeBuffer, address: int, starts: Mapping[int, int]) -> int:
        """Write code that does what the instructions that have stayed do from an address on. Returns a pointer."""
        path = list(self._straight_path(address))
        last = path[-1]
        ways = self._code_map.analysis.switches.get(last) if last not in starts else None
        onward = [self._write_start(buffer, way, starts) for way in ways] if ways else [starts[last]]
        buffer.begin(self._isa.name, self._function.entry)
        buffer.append(self.landing_pad, address, 0)
        for instruction in map(self._staying.__getitem__, path[:-1]):
            if self._code.unsigning(instruction):
                buffer.append(instruction.code, instruction.address, 0)
        if ways:
            off, on = self._switches[last].off, self._switches[last].on or b""
            index = next((index for index in range(len(on)) if on[index] != off[index]), 0)
            self._append_guarded(buffer, self._code.skip_unless_byte_is, (last + index, off[index]), onward[0], last)
        buffer.append(self._code.jump_to(buffer.end, onward[-1] | self._isa.mode_bit), last, 0)
        buffer.finish()
        return buffer.start | self._isa.mode_bit

    def _straight_path(self, address: int) -> Iterator[int]:
        """Yield the addresses from one on, up to that of an entry point or of a marker's site."""
        yield address
        while address not in self._points and address not in self._switches:
            address = self._staying[address].end
            yield address


def run_after_wrappers(insertions: Sequence[Insertion], wrapping: Sequence[Insertion]) -> None:
    """Have other payloads at a wrapped entry run for a loop there too, which is redirected past the wrapper's."""
    entries = {insertion.point.address for insertion in wrapping}
    for insertion in insertions:
        point = insertion.point
        if point.address in entries and point.timing is Timing.BEFORE and not point.skipped_by:
            insertion.point = point._replace(timing=Timing.JUST_BEFORE)
