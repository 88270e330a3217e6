"""Finding room for a jump at an instruction: which neighbours must move to a trampoline with it."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from markpatch.analysis.branch_targets import NO_BRANCH_TARGETS, BranchTargetFinder, UnknownBranchTargetsError
from markpatch.analysis.program import Function
from markpatch.analysis.program_analysis import ProgramAnalysis
from markpatch.arch.code import DECODERS, ENCODERS
from markpatch.arch.decoder import LOOKAHEAD
from markpatch.arch.encoder import CannotEncodeError
from markpatch.arch.neutral import Instruction, Trait, Transfer
from markpatch.model import Branch, IsaName, Marker
from markpatch.patching.instructions import Located, SiteTooSmallError, locate
from markpatch.patching.relocations import Pins, moved_code

_MOST_NEIGHBOURS = 6
_DEEPEST_REDIRECTION = 3  # of jumps that move because their targets do
_LONGEST_EXCLUSIVE = 32  # instructions


class PatchSite(NamedTuple):
    """Neighbouring instructions that move together."""

    instructions: tuple[Instruction, ...]
    hop: int | None  # the padding that holds the long jump, if the window has room only for a short one
    donor: "PatchSite | None" = None  # instructions that move only to make that padding

    @property
    def isa(self) -> IsaName:
        """That of the instructions, and of their trampoline."""
        return self.instructions[0].isa

    @property
    def start(self) -> int:
        """The address of the first."""
        return self.instructions[0].address

    @property
    def end(self) -> int:
        """The address after the last."""
        return self.instructions[-1].end


class _Taking(NamedTuple):
    """What one window has added to a Taken."""

    claimed: set[int]
    spare: range
    used: set[int]  # the spare place that holds its long jump


@dataclass
class Taken:
    """What the windows so far have done to the code."""

    claimed: set[int] = field(default_factory=set)  # the bytes that they overwrite
    spare: set[int] = field(default_factory=set)  # places among those that have room for another window's long jump
    redirected: list[Instruction] = field(default_factory=list)  # the jumps that must go to a moved instruction's copy
    _changes: list[_Taking] = field(default_factory=list)  # those that may yet be taken back
    _attempts: int = 0  # blocks of `all_or_nothing` that are open

    def add(self, window: PatchSite) -> None:
        """Note what a window overwrites."""
        encoder = ENCODERS[window.isa]
        if window.donor:
            self.add(window.donor)
        claimed, spare = set(range(window.start, window.end)), range(0)
        if window.hop is not None:
            claimed.update(range(window.hop, window.hop + encoder.jump_size))
        if encoder.short_jump_size and window.instructions[-1].transfer is not Transfer.CALL:
            unused = window.start + (encoder.jump_size if window.hop is None else encoder.short_jump_size)
            spare = range(unused, window.end - encoder.jump_size + 1, encoder.jump_size)
        claim = _Taking(claimed - self.claimed, spare, self.spare & {window.hop})
        if self._attempts:
            self._changes.append(claim)
        self.claimed |= claim.claimed
        self.spare -= claim.used
        self.spare.update(spare)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Takes back what the block has added if that raises NoRoomError."""
        changes, redirected = len(self._changes), len(self.redirected)
        self._attempts += 1
        try:
            yield
        except SiteTooSmallError:
            del self.redirected[redirected:]
            while len(self._changes) > changes:
                claim = self._changes.pop()
                self.claimed -= claim.claimed
                self.spare.difference_update(claim.spare)
                self.spare |= claim.used
            raise
        finally:
            self._attempts -= 1


def fixed_sites(markers: Iterable[Marker]) -> set[int]:
    """The instructions that a table or a note records, which must stay where they are."""
    sites = (site for marker in markers for site in marker.sites)
    return {site.address for site in sites if site.usdt or isinstance(site.switch, Branch)}


class Need(NamedTuple):
    """What is known of an instruction that will get a window."""

    mode: IsaName | None = None  # given only if the address is sure to be an instruction's
    reads_link: bool = False  # what is inserted there reads the register that a call writes
    is_replaced: bool = False  # it is not going to run, so it need not be one that can move


class Detours:
    """Chooses the windows of one image, so that none disturbs another."""

    def __init__(self, analysis: ProgramAnalysis, fixed: Iterable[int]) -> None:
        """`fixed` are instructions that must stay where they are, such as the sites of markers."""
        self.program = analysis.program
        self._elf = analysis.elf
        self._finder = BranchTargetFinder(analysis)
        self.fixed = set(fixed)
        self.pins = Pins(self._elf)
        self.new_branch_targets: set[int] = set()  # where code that is not yet written leads
        self.reserved: set[int] = set()  # bytes that later windows will want, and that so are not lent to others
        self.taken = Taken()
        self._wanted: Mapping[int, Need] = {}

    def locate(self, address: int) -> Located:
        """The instruction at an address. Raises NoRoomError."""
        return locate(self.program, self._finder, address, self._wanted.get(address, Need()).mode)

    def plan(self, address: int) -> PatchSite:
        """Choose and claim the instructions to move, the fewest that will do. Nothing may branch between them."""
        reasons = []
        for attempt in self._attempts(address, redirecting=False):
            if isinstance(attempt, PatchSite):
                self.taken.add(attempt)
                return attempt
            reasons.append(attempt)
        raise SiteTooSmallError(reasons[0] if reasons else "its function is too short for a jump")

    def plan_redirecting(self, address: int, depth: int = 0) -> list[PatchSite]:
        """As `plan`, but where there is no other room, the direct jumps that lead into the window go to its copy.

        A short jump cannot reach the copy, so it moves too. Those windows come after the first.
        """
        try:
            return [self.plan(address)]
        except SiteTooSmallError as why:
            refusal = why
        if depth >= _DEEPEST_REDIRECTION or not self.program.can_sweep(self.program.elf.isa_at(address)):
            raise refusal
        for attempt in self._attempts(address, redirecting=True):
            if isinstance(attempt, PatchSite):
                with contextlib.suppress(SiteTooSmallError), self.taken.all_or_nothing():
                    return self._claim_redirecting(attempt, depth)
        raise refusal

    def _claim_redirecting(self, window: PatchSite, depth: int) -> list[PatchSite]:
        routine = self.locate(window.start).routine
        windows = [window]
        self.taken.add(window)
        for before, entered in itertools.pairwise(window.instructions):
            jumps = self._finder.jumps_to(routine, entered.address)
            if jumps is None or not (jumps or before.falls_through or entered.traits & Trait.PADDING):
                raise SiteTooSmallError(f"not every way to {entered.address:#x} is known")
            for jump in jumps:
                if jump.address in self.fixed or self.pins.reason(jump.address, jump.end):
                    raise SiteTooSmallError(f"a jump that must stay as it is leads to {entered.address:#x}")
                if self._wanted.get(jump.address, Need()).is_replaced:
                    raise SiteTooSmallError(f"a jump that is being replaced leads to {entered.address:#x}")
                self.taken.redirected.append(jump)
                if jump.address not in self.taken.claimed and not reaches_far(jump):
                    windows += self.plan_redirecting(jump.address, depth + 1)
        return windows

    def forget(self) -> None:
        """Let go of what has been decoded and searched. The windows so far stay taken."""
        self._finder.forget()
        self.program.forget(0)

    def start(self, wanted: Mapping[int, Need], fixed: Iterable[int]) -> None:
        """Forget any windows, and be told of the instructions that will need one."""
        self._wanted, self.fixed, self.taken = wanted, set(fixed), Taken()

    def _attempts(self, address: int, redirecting: bool) -> Iterator[PatchSite | str]:
        """Each window that holds an instruction, best first, or else why it will not do."""
        routine, code, index = self.locate(address)
        encoder = ENCODERS[routine.isa]
        if address in self.fixed:
            raise SiteTooSmallError("it is a marker's site, which must stay where it is")
        if pinned := self.pins.reason(address, code[index].end):
            raise SiteTooSmallError(f"`{code[index].text}` at {address:#x} cannot be moved: {pinned}")
        if _in_exclusive_sequence(code, index):
            raise SiteTooSmallError("it is in an exclusive-access sequence, which added code could make fail for ever")
        branch_targets, doubt = NO_BRANCH_TARGETS, None
        try:
            branch_targets = self._finder.of(routine) if DECODERS[routine.isa].nearby else NO_BRANCH_TARGETS
        except UnknownBranchTargetsError as why:
            doubt = f"it cannot be shown that nothing branches into its neighbours: {why}"
        for size in filter(None, (encoder.jump_size, encoder.short_jump_size)):
            for first, last in _spans(code, index, size):
                if doubt and (first != last or size != encoder.jump_size):
                    yield doubt
                    continue
                try:
                    yield self._window(routine, code, first, last, branch_targets.all, size, redirecting)
                except SiteTooSmallError as why:
                    yield str(why)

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
        encoder, moved = ENCODERS[routine.isa], tuple(code[first : last + 1])
        for before, instruction in itertools.pairwise(moved):
            if before.end != instruction.address:
                raise SiteTooSmallError(f"data lies at {before.end:#x}")
            if not before.falls_through and not instruction.traits & Trait.PADDING and not redirecting:
                raise SiteTooSmallError(f"the code at {instruction.address:#x} is entered from elsewhere")
        entered = branch_targets.intersection(range(moved[0].address + 1, moved[-1].end))
        is_nop_and_call = len(moved) == 2 and moved[0].traits & Trait.PADDING and encoder.flag_for_nop
        if redirecting and (moved[-1].transfer is not Transfer.CALL or is_nop_and_call):
            entered -= {instruction.address for instruction in moved}
        entered |= self.new_branch_targets.intersection(range(moved[0].address + 1, moved[-1].end))
        if entered:
            raise SiteTooSmallError(f"something may branch to {min(entered):#x}, which would move")
        for position, instruction in enumerate(moved, first):
            try:
                self._check_free(instruction, moved)
                if _in_exclusive_sequence(code, position) or instruction.traits & Trait.OPENS_EXCLUSIVE:
                    raise CannotEncodeError("it is part of an exclusive-access sequence")
                if not self._wanted.get(instruction.address, Need()).is_replaced:
                    self._check_movable(instruction, moved, size)
            except CannotEncodeError as why:
                raise SiteTooSmallError(
                    f"`{instruction.text}` at {instruction.address:#x} cannot be moved: {why}"
                ) from None
        if size >= encoder.jump_size:
            return PatchSite(moved, None)
        if (hop := self._padding(routine, moved, branch_targets)) is not None:
            return PatchSite(moved, hop)
        donor = self._donor(routine, moved)
        return PatchSite(moved, donor.start + encoder.jump_size, donor)

    def _donor(self, routine: Function, moved: tuple[Instruction, ...]) -> PatchSite:
        """Nearby instructions with room for their own jump and another: in this function, or else in a neighbour."""
        encoder, start, end = ENCODERS[routine.isa], moved[0].address, moved[-1].end
        reach = encoder.decoder.nearby
        neighbours = self.program.functions_between(start - reach, start + reach, routine.isa)
        for lender in dict.fromkeys([routine, *neighbours]):
            for code, first, last in self._runs_near(lender, start):
                is_apart = code[last].end <= start or code[first].address >= end
                is_apart &= self._elf.keeps_distance(start, code[first].address)
                is_apart &= self.reserved.isdisjoint(range(code[first].address, code[last].end))
                if not is_apart or any(instruction.address in self._wanted for instruction in code[first : last + 1]):
                    continue
                with contextlib.suppress(SiteTooSmallError, CannotEncodeError, UnknownBranchTargetsError):
                    encoder.short_jump(start, code[first].address + encoder.jump_size)
                    return self._window(lender, code, first, last, self._finder.of(lender).all, 2 * encoder.jump_size)
        raise SiteTooSmallError("there is no padding nearby to jump through")

    def _runs_near(self, routine: Function, address: int) -> Iterator[tuple[list[Instruction], int, int]]:
        """Runs of a function's instructions that are as long as two jumps, each as indexes into a list."""
        encoder = ENCODERS[routine.isa]
        for span in routine.ranges:
            code = list(filter(None, self.program.sweep(routine.isa, *span).values()))
            for index, instruction in enumerate(code):
                if abs(instruction.address - address) <= encoder.decoder.nearby + encoder.jump_size:
                    for first, last in itertools.islice(_spans(code, index, 2 * encoder.jump_size), 1):
                        yield code, first, last

    def _check_free(self, instruction: Instruction, moved: tuple[Instruction, ...]) -> None:
        """Raises CannotEncodeError unless its bytes may be overwritten."""
        if instruction.address in self.fixed:
            raise CannotEncodeError("it is a marker's site")
        if self.taken.claimed.intersection(range(instruction.address, instruction.end)):
            raise CannotEncodeError("it is already patched")
        if instruction.block and not moved[0].address <= instruction.block[0] < instruction.block[1] <= moved[-1].end:
            raise CannotEncodeError("it is part of an IT block")
        if why := self.pins.reason(instruction.address, instruction.end):
            raise CannotEncodeError(why)

    def _check_movable(self, instruction: Instruction, moved: tuple[Instruction, ...], size: int) -> None:
        """Raises CannotEncodeError unless it can run elsewhere. `size` is that of the jump that will lead there."""
        encoder = ENCODERS[instruction.isa]
        if instruction.traits & Trait.LANDING_PAD:
            raise CannotEncodeError("it is a landing pad")
        is_filler = instruction.traits & Trait.PADDING and instruction is not moved[0]
        if instruction.traits & Trait.SYSTEM_CALL or (instruction.transfer is Transfer.STOP and not is_filler):
            raise CannotEncodeError("the kernel reports or relies on its address")
        if instruction.transfer is Transfer.CALL:
            if instruction is not moved[-1] or size != encoder.jump_size:
                raise CannotEncodeError("moving it would change its return address")
            if any(self._wanted.get(it.address, Need()).reads_link for it in moved):
                raise CannotEncodeError("the call to its copy would change an operand of the probe")
            encoder.check_movable_call(moved, self._elf.needs_landing_pads)
        elif not instruction.traits & Trait.PADDING:
            moved_code(self._elf, instruction, instruction.address)

    def _padding(self, routine: Function, moved: tuple[Instruction, ...], branch_targets: frozenset[int]) -> int | None:
        """Bytes that nothing runs, within a short jump's reach."""
        encoder, start = ENCODERS[routine.isa], moved[0].address
        reach = encoder.decoder.nearby
        for at in range(start - reach, start + reach):
            if at in self.taken.spare and self._elf.keeps_distance(start, at):
                with contextlib.suppress(CannotEncodeError):
                    encoder.short_jump(start, at)
                    return at
        for begin, end in self.program.dead_padding(routine.isa, start - reach, start + reach):
            if not self._elf.keeps_distance(start, begin) or self._follows_replaced(routine.isa, begin):
                continue
            # What follows an entry is live, even if it looks like padding.
            end = next((at for at in range(begin, end) if at in branch_targets or self._is_spoken_for(at)), end)
            for at in range(begin, end - encoder.jump_size + 1):
                span = range(at, at + encoder.jump_size)
                is_free = self.taken.claimed.isdisjoint(span) and self.reserved.isdisjoint(span)
                if is_free and (span.stop <= start or at >= moved[-1].end):
                    if at != begin and at - 1 not in self.taken.claimed:
                        continue  # so that what is left still decodes as whole instructions
                    try:
                        encoder.short_jump(start, at)
                    except CannotEncodeError:
                        continue
                    return at
        return None

    def _follows_replaced(self, isa: IsaName, address: int) -> bool:
        """What replaces a jump or a return may run on into the padding after it."""
        before = (at for at in range(address - LOOKAHEAD, address) if self._wanted.get(at, Need()).is_replaced)
        replaced = (self.program.instruction(isa, at) for at in before)
        return any(instruction and instruction.end == address for instruction in replaced)

    def _is_spoken_for(self, address: int) -> bool:
        is_named = address in self.fixed or address in self._wanted or address in self.new_branch_targets
        return is_named or self.pins.reason(address, address + 1) is not None


def reaches_far(jump: Instruction) -> bool:
    """Whether it can be pointed at a room without moving."""
    try:
        ENCODERS[jump.isa].retarget(jump, jump.address)
    except CannotEncodeError:
        return False
    return True


def _spans(code: list[Instruction], index: int, size: int) -> Iterator[tuple[int, int]]:
    """The shortest runs of at least `size` bytes that hold an instruction and split no IT block, later ones first."""
    for first in range(index, max(index - _MOST_NEIGHBOURS, -1), -1):
        for last in range(index, min(index + _MOST_NEIGHBOURS + 1, len(code))):
            block = code[last].block
            if code[last].end - code[first].address >= size and (block is None or block[1] == code[last].end):
                yield first, last
                break


def _in_exclusive_sequence(code: list[Instruction], index: int) -> bool:
    for instruction in reversed(code[max(index - _LONGEST_EXCLUSIVE, 0) : index]):
        if instruction.traits & (Trait.OPENS_EXCLUSIVE | Trait.CLOSES_EXCLUSIVE):
            return bool(instruction.traits & Trait.OPENS_EXCLUSIVE)
    return bool(code[index].traits & Trait.CLOSES_EXCLUSIVE)
