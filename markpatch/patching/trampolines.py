"""Writing the windows' trampolines, and the jumps that lead to them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markpatch.arch import ISAS
from markpatch.arch.cfi import UnwindRuleWriter
from markpatch.arch.code import ENCODERS, lift
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Trait, Transfer, bytes_pushed
from markpatch.elf.file import TRAMPOLINE_PREFIX
from markpatch.model import IsaName
from markpatch.patching.detours import Detours, PatchSite
from markpatch.patching.relocations import call_as_jump, moved_code
from markpatch.patching.steps import AddedCode, SetBytes, Step, code_text, set_code
from markpatch.patching.target import CodeSpace

CodeMaker = Callable[[IsaName, int], bytes]  # for an instruction set and an address
CodeSpaceFinder = Callable[[int], CodeSpace]  # for the address of the code that is to move there


@dataclass(frozen=True, slots=True)
class Insertion:
    """What a trampoline runs at one moved instruction."""

    before: CodeMaker | None = None
    after: CodeMaker | None = None
    instead: CodeMaker | None = None
    just_before: CodeMaker | None = None  # also for the jumps that are pointed past `before`
    reads_stack: bool = False  # so the stack pointer must be as it was in the function
    may_call: bool = False  # so a return address cannot wait in a register


class _Trampoline(NamedTuple):
    subject: str
    isa: IsaName
    start: int
    size: int


class Detoured(NamedTuple):
    """The steps that lead to some trampolines, and where a thread that is in their way can go on instead."""

    steps: list[Step]
    copies: dict[int, int]  # for each moved instruction but a window's first
    shortcuts: dict[int, int]  # for each new instruction but a window's first


def write_trampolines(
    detours: Detours,
    room_for: CodeSpaceFinder,
    insertions: Mapping[int, Insertion],
    windows: Sequence[tuple[PatchSite, str]],
) -> Detoured:
    """Put a trampoline for each window in its room. Each step comes under its window's subject.

    `insertions` are by the address of a moved instruction. Raises CannotEncodeError.
    """
    trampolines = _Trampolines(detours, room_for, insertions)
    for window, subject in windows:
        trampolines.add(window, subject)
    steps: list[Step] = [step for window, _ in windows for step in trampolines.entries(window)]
    steps += trampolines.redirect()
    return Detoured([*steps, *trampolines.added_code()], trampolines.copies(), trampolines.shortcuts)


class _Trampolines:
    def __init__(self, detours: Detours, room_for: CodeSpaceFinder, insertions: Mapping[int, Insertion]) -> None:
        self._detours = detours
        self._elf = detours.program.elf
        self._room_for = room_for
        self._insertions = insertions
        self._written: dict[int, _Trampoline] = {}  # by the start of the window
        self._onward: dict[int, bytes] = {}  # the long jumps that short ones lead to, by address
        self._moved_bytes: set[int] = set()
        self._redirected_to = {jump.target for jump in detours.taken.redirected}
        self._branch_targets: dict[int, int] = {}  # by moved instruction: its copy, or what was inserted before that
        self._bypasses: dict[int, int] = {}  # the same, but past `before`
        self._copies: dict[int, int] = {}  # by moved instruction
        self.shortcuts: dict[int, int] = {}

    def copies(self) -> dict[int, int]:
        return {address: copy for address, copy in self._branch_targets.items() if address not in self._written}

    def add(self, window: PatchSite, subject: str) -> None:
        """Put the window's trampoline in the room."""
        if window.donor:
            self.add(window.donor, f"{subject} (room)")
        trampoline = self._written[window.start] = self._write(window, subject)
        if window.hop is not None:
            self._onward[window.hop] = ENCODERS[window.isa].jump(window.hop, trampoline.start)
            self.shortcuts[window.hop] = trampoline.start
            self._describe_relay(window, window.hop)

    def _describe_relay(self, window: PatchSite, hop: int) -> None:
        room, code = self._room_for(window.start), self._onward[hop]
        frame = UnwindRuleWriter(ISAS[window.isa], hop, room.load_bias(self._elf))
        frame.row(hop, window.start, 0)
        room.add_relay(frame.up_to(hop + len(code)), code)

    def entries(self, window: PatchSite) -> Iterator[SetBytes]:
        """The changes to the file's own code that lead to the trampoline."""
        isa, (subject, _, start, _) = window.isa, self._written[window.start]
        encoder = ENCODERS[isa]
        if window.donor:
            yield from self.entries(window.donor)
        if window.instructions[-1].transfer is Transfer.CALL:
            source = window.end - encoder.jump_size
            sign = encoder.flag_for_nop or b"" if self._is_call_entered(window) else b""
            nops = ISAS[isa].nop * ((source - window.start - len(sign)) // len(ISAS[isa].nop))
            self.shortcuts |= dict.fromkeys(range(window.start + 1, source + 1), window.start)
            entry = nops + sign + encoder.call(source, start, window.isa)
        else:
            entry = (
                encoder.jump(window.start, start)
                if window.hop is None
                else encoder.short_jump(window.start, window.hop)
            )
        while onward := self._onward_within(window, window.start + len(entry)):
            entry += onward
        if window.hop is not None and window.hop not in self._moved_bytes:
            end = self._padding_end(isa, window.hop)
            yield self._filled(f"{subject} (padding)", isa, window.hop, self._onward[window.hop], end)
        yield self._filled(subject, isa, window.start, entry, window.end)

    def _onward_within(self, window: PatchSite, at: int) -> bytes:
        """What follows the window's own jump from `at` on: the next of other windows' long jumps, after any filler."""
        hop = next((address for address in range(at, window.end) if address in self._onward), None)
        filler = ENCODERS[window.isa].filler
        return b"" if hop is None else filler * ((hop - at) // len(filler)) + self._onward[hop]

    def redirect(self) -> Iterator[SetBytes]:
        """Point the branches that led into a window at the copy. Gives the steps of those that have not moved."""
        for branch in self._detours.taken.redirected:
            assert isinstance(branch.target, int)
            # A jump to a window's start would do as it is. It is redirected only to pass over what was inserted there.
            places = self._bypasses if branch.target in self._written else self._branch_targets
            encoder, target = ENCODERS[branch.isa], places[branch.target]
            if (at := self._copies.get(branch.address)) is not None:
                code = encoder.relocate(dataclasses.replace(branch, target=target), at)
                self._room_for(branch.address).rewrite_code(at, code)
            else:
                yield set_code(
                    self._elf, "branch to moved code", branch.isa, branch.address, encoder.retarget(branch, target)
                )

    def added_code(self) -> Iterator[AddedCode]:
        for origin, (subject, isa, start, size) in self._written.items():
            code = self._room_for(origin).code_at(start, size)
            yield AddedCode(f"{subject} (added code)", start, code, code_text(isa, code, start), origin)

    def _write(self, window: PatchSite, subject: str) -> _Trampoline:
        room = self._room_for(window.start)
        isa, start = window.isa, room.next_address(4)
        encoder, writer = ENCODERS[isa], _TrampolineWriter(isa, start, room.load_bias(self._elf))
        is_call = window.instructions[-1].transfer is Transfer.CALL
        needs_stack = len(window.instructions) > 1 or self._insertions.get(window.start, Insertion()).reads_stack
        hide = encoder.hide_return_address() if is_call and needs_stack else b""
        return_address = ISAS[isa].pointer_size if is_call and ISAS[isa].pushes_return_address else 0
        pushed = 0 if hide else return_address
        writer.put(hide, window.start, return_address)
        bypass = writer.at if self._is_call_entered(window) else None
        if bypass:
            writer.put(encoder.jump_on_call_flag(bypass, bypass), window.start, pushed)
        for instruction in window.instructions:
            address, insertion = instruction.address, self._insertions.get(instruction.address, Insertion())
            self._branch_targets[address] = writer.at
            if insertion.before:
                writer.put(insertion.before(isa, writer.at), address, pushed)
            self._bypasses[address] = writer.at
            if insertion.just_before:
                writer.put(insertion.just_before(isa, writer.at), address, pushed)
            self._copies[address] = writer.at
            if instruction.transfer is Transfer.CALL:
                if hide or any(self._insertions.get(it.address, Insertion()).may_call for it in window.instructions):
                    writer.put(encoder.restore_return_address(instruction, writer.at), address, pushed)
                writer.put(room.take(call_as_jump(self._elf, instruction, writer.at)), address, return_address)
            elif insertion.instead:
                writer.put(insertion.instead(isa, writer.at), address, pushed)
            elif not instruction.traits & Trait.PADDING:
                writer.put(room.take(moved_code(self._elf, instruction, writer.at)), address, pushed)
            if insertion.after and instruction.transfer is not Transfer.CALL:
                writer.put(insertion.after(isa, writer.at), instruction.end, pushed)
        if not is_call and self._is_left_at_its_end(window):
            writer.put(encoder.jump(writer.at, window.end), window.end, 0)
        if bypass:
            call = window.instructions[-1].address
            writer.rewrite(bypass, encoder.jump_on_call_flag(bypass, self._branch_targets[call]))
            self._branch_targets[call] = writer.at
            writer.put(encoder.flag_for_call, call, 0)
            writer.put(encoder.jump(writer.at, window.end - encoder.jump_size), call, 0)
        room.add_code(writer.code, 4)
        room.add_frame(writer.frame.up_to(writer.at))
        function = self._elf.symbols.function_at(window.start)
        name = f"{TRAMPOLINE_PREFIX}{function.name if function else hex(window.start)}"
        room.add_symbol(name, start | ISAS[isa].mode_bit, len(writer.code))
        self._moved_bytes.update(range(window.start, window.end))
        return _Trampoline(subject, isa, start, len(writer.code))

    def _is_call_entered(self, window: PatchSite) -> bool:
        """Whether it ends in a call that jumps lead to, past the nop before it."""
        last = window.instructions[-1]
        return last.transfer is Transfer.CALL and last.address != window.start and last.address in self._redirected_to

    def _is_left_at_its_end(self, window: PatchSite) -> bool:
        reached = True
        for instruction in window.instructions:
            reached = (reached or instruction.address in self._redirected_to) and instruction.falls_through
        return reached

    def _padding_end(self, isa: IsaName, at: int) -> int:
        """The end of the padding instruction that a jump at `at` ends in, unless another jump follows it."""
        program, encoder = self._detours.program, ENCODERS[isa]
        jump_end = at + encoder.jump_size
        if jump_end in self._detours.taken.claimed:
            return jump_end
        # `at` can be inside an instruction, behind another jump. So decode from where the padding begins.
        runs = program.dead_padding(isa, at - 2 * encoder.decoder.nearby, jump_end)
        end = next(begin for begin, stop in runs if begin <= at < stop)
        while end < jump_end and (instruction := program.instruction(isa, end)):
            end = instruction.end
        return end

    def _filled(self, subject: str, isa: IsaName, address: int, code: bytes, end: int) -> SetBytes:
        filler = ENCODERS[isa].filler
        return set_code(self._elf, subject, isa, address, code + filler * ((end - address - len(code)) // len(filler)))


class _TrampolineWriter:
    """A trampoline's code and its unwinding rules, as they grow."""

    def __init__(self, isa: IsaName, start: int, load_bias: int | None) -> None:
        self._isa = isa
        self._start = start
        self.code = b""
        self.frame = UnwindRuleWriter(ISAS[isa], start, load_bias)

    @property
    def at(self) -> int:
        """The address of the next instruction."""
        return self._start + len(self.code)

    def put(self, code: bytes, original: int, pushed: int) -> None:
        """Add instructions that stand for the one at `original`, with `pushed` more bytes on the stack than there."""
        offset = 0
        while offset < len(code):
            decoded = lift(self._isa, code[offset : offset + LOOKAHEAD], self.at + offset)
            if not decoded:
                raise CannotEncodeError(f"the code for {original:#x} does not decode as it was meant")
            for instruction in decoded:
                self.frame.row(instruction.address, original, pushed)
                if instruction.transfer is Transfer.CALL:
                    self.frame.inside_call(instruction.address, instruction.end, original)
                pushed += bytes_pushed(instruction)
                offset += len(instruction.code)
        self.code += code

    def rewrite(self, address: int, code: bytes) -> None:
        offset = address - self._start
        self.code = self.code[:offset] + code + self.code[offset + len(code) :]
