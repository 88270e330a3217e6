"""Plans a user's own patches: in place where they fit, and else in trampolines."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from markpatch.analysis.program import Program
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.assembler import Assembler
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait
from markpatch.elf.file import ElfFile
from markpatch.errors import RefusedError
from markpatch.model import Insert, IsaName, Marker, Replace
from markpatch.patching.detours import Detours, Need, PatchSite, fixed_sites
from markpatch.patching.instructions import SiteTooSmallError, past_the_start
from markpatch.patching.payloads.assembly import Assembly, padded
from markpatch.patching.relocations import Code
from markpatch.patching.steps import Step, set_code
from markpatch.patching.target import CodeSpace, Target
from markpatch.patching.trampolines import CodeMaker, Insertion, write_trampolines


class _Wish(NamedTuple):
    """One patch, assembled."""

    label: str  # its place, as the user wrote that
    instruction: Instruction
    assembly: Assembly


class RewritePlan:
    """Gathers the patches for one file."""

    def __init__(self, elf: ElfFile, markers: Sequence[Marker], assembler: Assembler) -> None:
        self._elf, self._assembler = elf, assembler
        self._known = ProgramAnalysis(Program(elf), markers)
        self._detours = Detours(self._known, fixed_sites(markers))
        self._replaced: dict[int, _Wish] = {}
        self._inserted: dict[int, list[_Wish]] = defaultdict(list)

    def add(self, address: int, patch: Replace | Insert) -> None:
        """Raises RefusedError."""
        label = hex(patch.place) if isinstance(patch.place, int) else patch.place
        try:
            self._check_expected(address, patch.expect)
            instruction = self._instruction_for(address, patch)
            assembly = Assembly(self._known, self._assembler, instruction.isa, instruction.address, patch.asm)
            assembly.at(instruction.address)
            for branch_target in assembly.branch_targets:
                self._check_branch_target(instruction.isa, branch_target)
        except (SiteTooSmallError, CannotEncodeError) as why:
            raise RefusedError(self._refusal(label, why)) from None
        self._detours.new_branch_targets |= assembly.branch_targets
        if isinstance(patch, Replace):
            self._replaced[address] = _Wish(label, instruction, assembly)
        else:
            self._inserted[instruction.address].append(_Wish(label, instruction, assembly))

    def _refusal(self, label: str, why: Exception | str) -> str:
        return f"{self._elf.path}: cannot patch {label}: {why}"

    def _check_expected(self, address: int, expect: bytes | str | None) -> None:
        if expect is None:
            return
        try:
            wanted = bytes.fromhex(re.sub(r"\b0[xX]|\\x|[,:\s]", "", expect)) if isinstance(expect, str) else expect
        except ValueError:
            wanted = b""
        if not wanted:
            raise SiteTooSmallError(
                f"the expected bytes, {expect!r}, are not pairs of hexadecimal digits, such as '31 c0'"
            )
        if (found := self._elf.read_stored(address, len(wanted))) != wanted:
            raise SiteTooSmallError(
                f"it has the bytes {found.hex(' ') or '(none)'}, and {wanted.hex(' ')} were expected"
            )

    def _instruction_for(self, address: int, patch: Replace | Insert) -> Instruction:
        _, code, index = self._detours.locate(address)
        instruction = code[index if isinstance(patch, Replace) else past_the_start(self._detours.pins, code, index)]
        if instruction.address in self._detours.fixed:
            raise SiteTooSmallError("it is a marker's site, which must stay as it is")
        if why := self._detours.pins.reason(instruction.address, instruction.end):
            raise SiteTooSmallError(f"`{instruction.text}` must stay as it is: {why}")
        if isinstance(patch, Replace):
            if address in self._replaced:
                raise SiteTooSmallError(f"the patch at {self._replaced[address].label} replaces the same instruction")
            if instruction.traits & Trait.LANDING_PAD and self._elf.needs_landing_pads:
                raise SiteTooSmallError("it is a landing pad, which indirect branches need; patch the next instruction")
            if instruction.block and instruction.block[0] == address:
                raise SiteTooSmallError("it gives the next instructions their conditions; replace those")
        return instruction

    def _check_branch_target(self, isa: IsaName, address: int) -> None:
        """A branch into the middle of an instruction is a slip far more often than a trick."""
        program = self._known.program
        routine = program.function_containing(address, isa)
        if routine is None or not program.can_sweep(routine.isa) or program.is_added(address):
            return
        for span in routine.ranges:
            for instruction in filter(None, program.sweep(routine.isa, *span).values()):
                start, end = instruction.block or (instruction.address, instruction.end)
                if start < address < end:
                    raise SiteTooSmallError(f"it would branch to {address:#x}, which is inside `{instruction.text}`")

    def steps(self, target: Target) -> list[Step]:
        """The steps for all the patches. Room is reserved only if some do not fit."""
        fitting = {address: code for address, wish in self._replaced.items() if (code := self._in_place(wish))}
        try:
            windows = self._windows(sorted(self._inserted.keys() | (self._replaced.keys() - fitting.keys())))
            moved = {instruction.address for window, _ in windows for instruction in window.instructions}
            insertions = {address: self._insertion(address, target) for address in moved}
            room_for = functools.partial(target.code_room, self._elf)
            detoured = write_trampolines(self._detours, room_for, insertions, windows)
        except CannotEncodeError as why:
            raise RefusedError(f"{self._elf.path}: the patches cannot be joined to the file's code: {why}") from None
        steps: list[Step] = []
        for address in sorted(fitting.keys() - moved):
            (label, instruction, _), code = self._replaced[address], fitting[address]
            data = padded(instruction.isa, code.data, len(instruction.code))
            steps.append(set_code(self._elf, label, instruction.isa, address, data, code.links))
        return steps + detoured.steps

    def _in_place(self, wish: _Wish) -> Code | None:
        """In a conditional block, what took an instruction's place would also take its condition."""
        code = wish.assembly.at(wish.instruction.address)
        return code if len(code.data) <= len(wish.instruction.code) and not wish.instruction.block else None

    def _windows(self, addresses: list[int]) -> list[tuple[PatchSite, str]]:
        """Those that hold these instructions, each with the subject of its steps."""
        needs = dict.fromkeys(self._inserted, Need()) | dict.fromkeys(self._replaced, Need(is_replaced=True))
        self._detours.start(needs, self._detours.fixed)
        windows: list[tuple[PatchSite, str]] = []
        refusals = []
        for address in addresses:
            label = (self._replaced.get(address) or self._inserted[address][0]).label
            try:
                if address not in self._detours.taken.claimed:
                    windows += [(self._without_replaced(it), label) for it in self._detours.plan_redirecting(address)]
            except SiteTooSmallError as why:
                refusals.append(self._refusal(label, f"there is no room for a jump to it: {why}"))
        if refusals:
            raise RefusedError(*refusals)
        return windows

    def _without_replaced(self, window: PatchSite) -> PatchSite:
        """Whatever a replaced instruction did, its replacement may go on to the next."""
        instructions = (
            Instruction(it.isa, it.address, it.code, "", "") if it.address in self._replaced else it
            for it in window.instructions
        )
        return window._replace(instructions=tuple(instructions))

    def _insertion(self, address: int, target: Target) -> Insertion:
        before, instead = self._inserted.get(address, []), self._replaced.get(address)
        if not before and not instead:
            return Insertion()
        room = target.code_room(self._elf, address)
        replacement = _maker(room, [instead]) if instead else None
        return Insertion(_maker(room, before), instead=replacement, reads_stack=True, may_call=True)


def _maker(room: CodeSpace, wishes: Sequence[_Wish]) -> CodeMaker:
    def code(_isa: IsaName, at: int) -> bytes:
        data = b""
        for wish in wishes:
            data += room.take(wish.assembly.at(at + len(data)))
        return data

    return code
